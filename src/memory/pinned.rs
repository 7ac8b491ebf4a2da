//! Host memory that a device can reach.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::{Readable, View, ViewMut, Writable, staging};
use crate::capture;
use crate::completion::{Completion, WaitMode};
use crate::current::{current_device, in_callers_context};
use crate::device::allocation::{Allocation, Use};
use crate::device::pool::Purpose;
use crate::device::stream_state::StreamState;
use crate::device::uses::Hazard;
use crate::element::{self, Element, byte_len};
use crate::error::{Error, Result};
use crate::util::{fork, offload};

/// Elements in page-locked host memory, from a pool.
///
/// Copies to and from a pinned buffer run at the bus's full speed, and the buffer can be a kernel's
/// argument. The host must await access to the elements, so host access cannot race with device
/// access.
///
/// ```
/// # use gpu_futures::{Buffer, PinnedBuffer, Result};
/// # #[tokio::main] async fn main() -> Result<()> {
/// let mut host = PinnedBuffer::<u8>::zeros(3).await?;
/// host.copy_from(&Buffer::full(3, 7)?)?;
/// assert_eq!(*host.read().await?, [7, 7, 7]);
/// # Ok(()) }
/// ```
///
/// No work can write the buffer while the host borrows its elements:
///
/// ```compile_fail,E0502
/// # async fn f(mut host: gpu_futures::PinnedBuffer<u8>) -> gpu_futures::Result<()> {
/// let values = host.read().await?;
/// host.fill(1)?;
/// assert_eq!(values[0], 0);
/// # Ok(()) }
/// ```
pub struct PinnedBuffer<T> {
    allocation: Arc<Allocation>,
    len: usize,
    element: PhantomData<fn() -> T>,
}

impl<T: Element> PinnedBuffer<T> {
    /// Allocates `len` zeros in pinned memory for the current device.
    ///
    /// This waits for the work that still uses dropped pinned memory, rather than pin more, at the
    /// [limit](crate::Device::set_pinned_limit) or if there are more than 256 MiB of such memory.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`](crate::Error::OutOfMemory) or
    /// [`Error::SizeOverflow`](crate::Error::SizeOverflow).
    ///
    /// # Cancel safety
    ///
    /// Starts at the first poll. If the future is dropped, the memory goes to the pool.
    pub fn zeros(len: usize) -> impl Future<Output = Result<Self>> {
        in_callers_context(async move {
            let device = current_device()?;
            let bytes = byte_len::<T>(len)?;
            fork::check()?;
            Allocation::pinned_backlog(&device).await;
            let zeroed = move |allocation: Arc<Allocation>| {
                // SAFETY: the block is idle, and has no other handle.
                unsafe { View::<T>::new(&allocation, len).region().slice_mut::<u8>() }.fill(0);
                Self::from_allocation(allocation, len)
            };
            let allocation = Allocation::pinned(&device, bytes, Purpose::PinnedBuffer).await?;
            if bytes <= staging::INLINE {
                return Ok(zeroed(allocation));
            }
            offload::run(move || Ok(zeroed(allocation))).await
        })
    }

    /// `allocation` must be pinned, have room for `len` elements, and have no other handle.
    pub(crate) fn from_allocation(allocation: Arc<Allocation>, len: usize) -> Self {
        Self { allocation, len, element: PhantomData }
    }

    /// Waits for the work that writes this buffer, then borrows its elements.
    ///
    /// # Errors
    ///
    /// The fault of that work.
    ///
    /// # Cancel safety
    ///
    /// Starts at the first poll. Dropping the future ends only the wait.
    pub async fn read(&self) -> Result<PinnedRef<'_, T>> {
        HostAccess::acquire(Use::read(&self.allocation)).await?.lend(self.len)
    }

    /// Like [`read`](Self::read), but the result owns the buffer. So it can be sent elsewhere, or become
    /// the body of an HTTP response, with no copy.
    ///
    /// ```
    /// # use gpu_futures::{Buffer, PinnedBuffer, Result};
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// let mut host = PinnedBuffer::<u8>::zeros(3).await?;
    /// host.copy_from(&Buffer::full(3, b'a')?)?;
    /// let body = bytes::Bytes::from_owner(host.read_owned().await?);
    /// assert_eq!(body, "aaa");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// As [`read`](Self::read).
    ///
    /// # Cancel safety
    ///
    /// Starts at the first poll. Dropping the future drops the buffer.
    pub async fn read_owned(self) -> Result<OwnedPinnedRef<T>> {
        // The result takes over the borrow's access, and ends it when the result is dropped.
        std::mem::forget(self.read().await?);
        Ok(OwnedPinnedRef(self))
    }

    /// Like [`read`](Self::read), but blocks the calling thread. In async code, await `read`
    /// instead.
    ///
    /// # Errors
    ///
    /// As [`read`](Self::read).
    pub fn blocking_read(&self) -> Result<PinnedRef<'_, T>> {
        HostAccess::block(Use::read(&self.allocation))?.lend(self.len)
    }

    /// Waits for all work that uses this buffer, then borrows its elements mutably.
    ///
    /// # Errors
    ///
    /// The fault of the work that wrote the buffer, until a fill or a copy overwrites the buffer.
    ///
    /// # Cancel safety
    ///
    /// Starts at the first poll. Dropping the future ends only the wait.
    pub async fn write(&mut self) -> Result<PinnedMut<'_, T>> {
        HostAccess::acquire(Use::update(&self.allocation)).await?.lend_mut(self.len)
    }

    /// Like [`write`](Self::write), but blocks the calling thread. In async code, await `write`
    /// instead.
    ///
    /// # Errors
    ///
    /// As [`write`](Self::write).
    pub fn blocking_write(&mut self) -> Result<PinnedMut<'_, T>> {
        HostAccess::block(Use::update(&self.allocation))?.lend_mut(self.len)
    }
}

/// A guard for the host's access to a pinned buffer. Once it is acquired, all work that conflicts
/// with the access has ended, and no graph can queue more until the guard is dropped.
struct HostAccess<'a>(Use<'a>);

impl<'a> HostAccess<'a> {
    /// Registers the access with the allocation. This comes before the wait, so that repeated graph
    /// launches cannot starve the host.
    fn count(used: Use<'a>) -> Result<Self> {
        fork::check()?;
        if capture::races_with(used) {
            return Err(Error::Capture { what: "wait for captured work, which has not run" });
        }
        *used.allocation.uses.lock().host.count(used.writes()) += 1;
        Ok(Self(used))
    }

    /// Lists the work that the host must wait for. Call this only after any graph launch that began
    /// before `count` has released the allocation's submit lock.
    fn hazards(&self) -> impl Iterator<Item = (Hazard, WaitMode)> + use<> {
        let mut hazards = Vec::new();
        self.0.allocation.uses.lock().hazards(None, self.0.access, &mut hazards);
        hazards.into_iter().map(|hazard| {
            let stream = StreamState::of(&hazard.place.timeline);
            (hazard, stream.map_or(WaitMode::Poll, |state| state.settings.mode))
        })
    }

    async fn acquire(used: Use<'a>) -> Result<Self> {
        let access = Self::count(used)?;
        while used.allocation.submit_lock.try_lock().is_none() {
            tokio::task::yield_now().await;
        }
        for (Hazard { place, is_source }, mode) in access.hazards() {
            if is_source {
                Completion::new(place, mode).await?
            } else {
                _ = place.settled(mode).await;
            }
        }
        // In a forked child, `settled` returns before the place has passed.
        fork::check().map(|()| access)
    }

    fn block(used: Use<'a>) -> Result<Self> {
        let access = Self::count(used)?;
        drop(used.allocation.submit_lock.lock());
        for (Hazard { place, is_source }, mode) in access.hazards() {
            if is_source {
                Completion::new(place, mode).synchronize()?
            } else {
                _ = place.settle(mode);
            }
        }
        Ok(access)
    }

    fn lend<T: Element>(self, len: usize) -> Result<PinnedRef<'a, T>> {
        // SAFETY: all writes have passed, and the buffer's borrow and `self` prevent new writes.
        let bytes = unsafe { View::<T>::new(self.0.allocation, len).region().slice() };
        Ok(PinnedRef { values: element::checked(bytes)?, _access: self })
    }

    /// Borrows the elements mutably. `self` must be a write access, which comes from a mutable
    /// borrow of the buffer.
    fn lend_mut<T: Element>(self, len: usize) -> Result<PinnedMut<'a, T>> {
        // SAFETY: all uses have passed, and the buffer's borrow and `self` prevent new uses.
        let bytes = unsafe { View::<T>::new(self.0.allocation, len).region().slice_mut() };
        element::checked::<T>(bytes)?;
        Ok(PinnedMut { values: bytemuck::checked::cast_slice_mut::<u8, T>(bytes), _access: self })
    }
}

impl Drop for HostAccess<'_> {
    fn drop(&mut self) {
        *self.0.allocation.uses.lock().host.count(self.0.writes()) -= 1;
    }
}

/// The elements of a [`PinnedBuffer`], borrowed for reading.
pub struct PinnedRef<'a, T> {
    values: &'a [T],
    _access: HostAccess<'a>,
}

/// The elements of a [`PinnedBuffer`], borrowed for writing.
pub struct PinnedMut<'a, T> {
    values: &'a mut [T],
    _access: HostAccess<'a>,
}

/// A [`PinnedBuffer`] whose elements can be read. No work can write the buffer while this lives.
pub struct OwnedPinnedRef<T>(PinnedBuffer<T>);

impl<T: Element> OwnedPinnedRef<T> {
    /// Ends the access, and returns the buffer for further work.
    pub fn into_inner(self) -> PinnedBuffer<T> {
        PinnedBuffer::from_allocation(Arc::clone(&self.0.allocation), self.0.len)
    }
}

impl<T: Element> Deref for OwnedPinnedRef<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        let start = self.0.as_view().region().pointer::<T>();
        // SAFETY: `read_owned` has checked the elements, and its access keeps work from writing them.
        unsafe { std::slice::from_raw_parts(start, self.0.len) }
    }
}

/// The bytes of the elements, in the machine's byte order.
impl<T: Element> AsRef<[u8]> for OwnedPinnedRef<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }
}

impl<T> Drop for OwnedPinnedRef<T> {
    fn drop(&mut self) {
        drop(HostAccess(Use::read(&self.0.allocation)));
    }
}

impl<T: Element + fmt::Debug> fmt::Debug for OwnedPinnedRef<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

impl<T> Deref for PinnedRef<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.values
    }
}

impl<T> Deref for PinnedMut<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.values
    }
}

impl<T> DerefMut for PinnedMut<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        self.values
    }
}

impl<T: fmt::Debug> fmt::Debug for PinnedRef<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.values.fmt(f)
    }
}

impl<T: fmt::Debug> fmt::Debug for PinnedMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.values.fmt(f)
    }
}

impl<T: Element> Readable for PinnedBuffer<T> {
    type Element = T;

    fn as_view(&self) -> View<'_, T> {
        View::new(&self.allocation, self.len)
    }
}

impl<T: Element> Writable for PinnedBuffer<T> {
    fn as_view_mut(&mut self) -> ViewMut<'_, T> {
        ViewMut(self.as_view())
    }
}
