//! Memory on a device.

use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use tokio::io::AsyncRead;

use super::{Readable, View, ViewMut, Writable, fill, io, staging};
use crate::capture;
use crate::current::{current_stream, in_callers_context};
use crate::device::allocation::Allocation;
use crate::element::{Element, byte_len};
use crate::error::Result;
use crate::stream::Stream;

/// Enough zero bytes for the largest `PlainData` structure.
static ZEROS: [u8; 64 << 10] = [0; 64 << 10];

/// Elements in a device's memory.
///
/// A buffer tracks its last write and each stream's last read, so it can be used on any stream:
/// streams wait for each other where needed, and the caller never waits. A buffer may be dropped
/// while work still uses it.
///
/// ```
/// # use gpu_futures::{Buffer, Result};
/// # #[tokio::main] async fn main() -> Result<()> {
/// let mut buffer = Buffer::from_slice(&[1, 2, 3, 4]).await?;
/// buffer.view_mut(1..3)?.fill(0)?;
/// assert_eq!(buffer.to_vec().await?, [1, 0, 0, 4]);
/// # Ok(()) }
/// ```
///
/// Work reads through `&` and writes through `&mut`, so it cannot alias a buffer that it writes:
///
/// ```compile_fail,E0502
/// # fn f(mut buffer: gpu_futures::Buffer<u8>) -> gpu_futures::Result<()> {
/// buffer.copy_from(&buffer)?;
/// # Ok(()) }
/// ```
///
/// ```compile_fail,E0502
/// # fn f(mut buffer: gpu_futures::Buffer<u8>) -> gpu_futures::Result<()> {
/// let from = buffer.view(0..4)?;
/// buffer.view_mut(2..6)?.copy_from(&from)?;
/// # Ok(()) }
/// ```
///
/// ```compile_fail,E0502
/// # async fn f(mut buffer: gpu_futures::Buffer<u8>) -> gpu_futures::Result<()> {
/// let download = buffer.to_vec();
/// buffer.fill(1)?;
/// download.await?;
/// # Ok(()) }
/// ```
pub struct Buffer<T> {
    pub(crate) allocation: Arc<Allocation>,
    len: usize,
    element: PhantomData<fn() -> T>,
}

impl<T: Element> Buffer<T> {
    /// `allocation` must have room for `len` elements, and must have no other handle.
    pub(crate) fn from_allocation(allocation: Arc<Allocation>, len: usize) -> Self {
        Self { allocation, len, element: PhantomData }
    }

    /// Allocates a buffer with whatever contents an earlier buffer left. The caller must overwrite
    /// them.
    pub(crate) fn uninitialized(stream: &Stream, len: usize) -> Result<Self> {
        Ok(Self::from_allocation(Allocation::on_device(stream, byte_len::<T>(len)?)?, len))
    }

    /// Creates a buffer of `len` zeros on the current stream, without waiting for the fill.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`](crate::Error::OutOfMemory) or
    /// [`Error::SizeOverflow`](crate::Error::SizeOverflow).
    pub fn zeros(len: usize) -> Result<Self> {
        // `T::default()` is not used, because a structure's default may not be all zeros.
        Self::full(len, bytemuck::checked::pod_read_unaligned(&ZEROS[..size_of::<T>()]))
    }

    /// Creates a buffer of `len` copies of `value` on the current stream, without waiting for the
    /// fill.
    ///
    /// # Errors
    ///
    /// As [`zeros`](Self::zeros).
    pub fn full(len: usize, value: T) -> Result<Self> {
        let stream = current_stream()?;
        let fill =
            |mut buffer: Self| fill::fill(&stream, buffer.as_view_mut(), value).map(|_| buffer);
        if !capture::is_active() {
            return fill(Self::uninitialized(&stream, len)?);
        }
        // The buffer may outlive the capture and be read before the graph is launched. So the fill
        // is both run immediately and recorded.
        let make = || Ok(fill(Self::uninitialized(&stream, len)?)?.allocation);
        let allocation = capture::allocate(len.saturating_mul(size_of::<T>()), make)?;
        fill(Self::from_allocation(allocation, len))
    }

    /// Like [`zeros`](Self::zeros), without the fill.
    ///
    /// # Safety
    ///
    /// No element may be read before it has been written. Until then an element holds whatever an
    /// earlier buffer or another process left. The emulator reports the use of such an element.
    ///
    /// # Errors
    ///
    /// As [`zeros`](Self::zeros).
    pub unsafe fn uninit(len: usize) -> Result<Self> {
        let allocation = Allocation::unwritten_on_device(&current_stream()?, byte_len::<T>(len)?)?;
        Ok(Self::from_allocation(allocation, len))
    }

    /// Uploads `values` on the current stream. The future is ready once `values` has been read and
    /// the last chunk is queued.
    ///
    /// The calling task copies the slice, a chunk per poll, since a borrow cannot safely be sent to
    /// another thread. For large data [`from_vec`](Self::from_vec) is faster.
    ///
    /// # Cancel safety
    ///
    /// Starts at the first poll. If the future is dropped or leaked, queued chunks still finish.
    pub fn from_slice(values: &[T]) -> impl Future<Output = Result<Self>> {
        in_callers_context(async move {
            let stream = current_stream()?;
            stream.ready().await?;
            let mut buffer = Self::uninitialized(&stream, values.len())?;
            staging::upload_slice(&stream, buffer.as_view_mut(), values).await?;
            Ok(buffer)
        })
    }

    /// Like [`from_slice`](Self::from_slice), but several threads share the copying.
    ///
    /// # Cancel safety
    ///
    /// Starts at the first poll. If the future is dropped or leaked, started chunks still finish.
    pub fn from_vec(values: Vec<T>) -> impl Future<Output = Result<Self>> {
        in_callers_context(async move {
            let stream = current_stream()?;
            stream.ready().await?;
            let mut buffer = Self::uninitialized(&stream, values.len())?;
            staging::upload_vec(&stream, buffer.as_view_mut(), values).await?;
            Ok(buffer)
        })
    }
}

impl<T: Element + Pod> Buffer<T> {
    /// Uploads the next `len` elements of `reader`, in the machine's byte order, on the current stream.
    /// The future is ready once they have been read and the last chunk is queued.
    ///
    /// The reader writes straight into pinned memory, a chunk at a time, while the device copies earlier
    /// chunks. No byte after the last element is read, so one reader can fill several buffers.
    ///
    /// ```no_run
    /// # use gpu_futures::Buffer;
    /// # async fn f() -> Result<(), Box<dyn std::error::Error>> {
    /// let mut file = tokio::fs::File::open("weights.bin").await?;
    /// let weights = Buffer::<f32>::from_reader(&mut file, 768 * 768).await?;
    /// let bias = Buffer::<f32>::from_reader(&mut file, 768).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::ShortRead`](crate::Error::ShortRead) if the reader ends early, or
    /// [`Error::System`](crate::Error::System) with the reader's error. If the buffer cannot be allocated,
    /// nothing is read.
    ///
    /// # Cancel safety
    ///
    /// Starts at the first poll. If the future is dropped, the bytes that it has read are lost.
    pub fn from_reader(reader: impl AsyncRead, len: usize) -> impl Future<Output = Result<Self>> {
        in_callers_context(async move {
            let stream = current_stream()?;
            stream.ready().await?;
            let mut buffer = Self::uninitialized(&stream, len)?;
            io::read(&stream, buffer.as_view_mut().cast()?, reader).await?;
            Ok(buffer)
        })
    }
}

impl<T: Element> Readable for Buffer<T> {
    type Element = T;

    fn as_view(&self) -> View<'_, T> {
        View::new(&self.allocation, self.len)
    }
}

impl<T: Element> Writable for Buffer<T> {
    fn as_view_mut(&mut self) -> ViewMut<'_, T> {
        ViewMut(self.as_view())
    }
}
