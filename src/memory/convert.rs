//! Makes buffers from existing memory without a copy: by splitting, casting or borrowing it.

use std::sync::Arc;

use bytemuck::Pod;
use parking_lot::Mutex;

use super::{Buffer, Readable};
use crate::backend::Memory;
use crate::device::allocation::Allocation;
use crate::element::{self, Element, byte_len};
use crate::error::{Error, Result};
use crate::stream::Stream;
use crate::util::offload;
use crate::{capture, submit};

const MAX_PARTS: usize = 1 << 22;
/// The host memory that one part takes, including its handle and the allocator's overhead.
const PART_BYTES: usize = 400;
/// A part takes up to this much more for each pending use that it inherits.
const USE_BYTES: usize = 100;
/// glibc grows the heap in arenas of this size, and maps twice this size in order to align an
/// arena.
const ARENA_BYTES: usize = 64 << 20;

const _: () = assert!(size_of::<Allocation>() + size_of::<Buffer<u8>>() + 32 <= PART_BYTES);

impl<T: Element> Buffer<T> {
    /// Splits the buffer into parts of `len` elements, of which the last may be shorter. Nothing is
    /// copied, and the parts are contiguous in memory, starting at the first part's
    /// [`address`](Self::address).
    ///
    /// Work on a part waits for the buffer's earlier uses, but not for work on the other parts. The
    /// memory counts as in use until all parts are dropped. A part takes up to 400 bytes of the
    /// host's memory.
    ///
    /// ```
    /// # use gpu_futures::{Buffer, Device, Result, Stream};
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// let mut pages = Buffer::<u8>::zeros(5)?.into_chunks(2)?;
    /// for (page, value) in pages.iter_mut().zip(1..) {
    ///     // These streams do not wait for each other.
    ///     Stream::new(&Device::best()?)?.in_scope(|| page.fill(value))?;
    /// }
    /// assert_eq!(pages[2].to_vec().await?, [3]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if `len` is 0, if there would be more than 2²² parts, or if a graph
    /// refers to the buffer. [`Error::OutOfMemory`] if the host has no room for the parts. The
    /// buffer is handed back with the error, and `?` drops it.
    pub fn into_chunks(self, len: usize) -> Result<Vec<Self>, (Error, Self)> {
        if let Err(error) = self.check_chunks(len) {
            return Err((error, self));
        }
        let part = |start: usize| {
            let len = len.min(self.len() - start);
            let part = self.allocation.part(start * size_of::<T>(), len * size_of::<T>());
            Self::from_allocation(part, len)
        };
        Ok((0..self.len()).step_by(len).map(part).collect())
    }

    fn check_chunks(&self, len: usize) -> Result<()> {
        if len == 0 {
            return Err(Error::invalid("length of a part", "it must be at least 1"));
        }
        let count = self.len().div_ceil(len);
        if count > MAX_PARTS {
            let reason = format!("it makes {count} parts, and the limit is {MAX_PARTS}");
            return Err(Error::invalid("length of a part", reason));
        }
        self.check_unshared()?;
        let each = PART_BYTES + USE_BYTES * self.allocation.uses.lock().heap_entries();
        check_host_has(count.saturating_mul(each))
    }

    /// Refuses a buffer that a graph may still use.
    pub(crate) fn check_unshared(&self) -> Result<()> {
        match Arc::strong_count(&self.allocation) {
            1 => Ok(()),
            _ => Err(Error::invalid("buffer", "a graph refers to it; drop the graph first")),
        }
    }

    /// Reinterprets the bytes as elements of `U`. [`View::cast`](crate::View::cast) does the same
    /// for a borrowed range.
    ///
    /// # Errors
    ///
    /// As [`View::cast`](crate::View::cast). The buffer is handed back with the error, and `?`
    /// drops it.
    pub fn cast<U: Element + Pod>(self) -> Result<Buffer<U>, (Error, Self)> {
        match self.as_view().cast::<U>().map(|view| view.len()) {
            Ok(len) => Ok(Buffer::from_allocation(self.allocation, len)),
            Err(error) => Err((error, self)),
        }
    }

    /// Borrows `len` elements at `address`, such as another framework's tensor. Uses of the buffer
    /// wait for the work queued on `stream` so far, and reading the buffer fails if that work
    /// fails. The memory does not count against the device's memory limit.
    ///
    /// `owner` is dropped on a helper thread, once the buffer is dropped and its work has ended.
    /// If `len` is 0 that happens at once.
    ///
    /// # Safety
    ///
    /// - The range is the memory of `stream`'s device, and stays allocated while `owner` lives. On
    ///   a CPU device and the emulator that is ordinary memory, which must be initialized.
    /// - Earlier work on the range has ended, or is ordered before the end of `stream`.
    /// - Until `owner` is dropped, other uses of the range are ordered against those of the buffer,
    ///   unless both only read.
    ///
    /// # Errors
    ///
    /// [`Error::Misaligned`], [`Error::SizeOverflow`], [`Error::Invalid`] for a null address, or
    /// [`Error::Capture`] if `stream` is being captured. `owner` is dropped then.
    pub unsafe fn from_raw_parts(
        stream: &Stream,
        address: u64,
        len: usize,
        owner: impl Send + 'static,
    ) -> Result<Self> {
        let owner = DropOnHelper(Mutex::new(Some(owner)));
        if len == 0 {
            // Frameworks give an empty tensor no address.
            return Self::uninitialized(stream, 0);
        }
        let bytes = byte_len::<T>(len)?;
        if address == 0 {
            return Err(Error::invalid("address", "it is null"));
        }
        if address.checked_add(bytes as u64).is_none() {
            return Err(Error::SizeOverflow { len, element_size: size_of::<T>() });
        }
        element::check_aligned::<T>(address)?;
        if capture::has(stream.state()) {
            return Err(Error::Capture { what: "borrow memory on a captured stream" });
        }
        let written = submit::end(stream.state())?;
        let memory = Memory::new(address, owner);
        let allocation = Allocation::unpooled(stream.device(), memory, bytes, Some(written));
        Ok(Self::from_allocation(allocation, len))
    }
}

/// Checks that the host can allocate `bytes`. Each part makes small allocations, which abort the
/// process if they fail. So this function first requests the total in one fallible allocation, and
/// touches none of that memory.
fn check_host_has(bytes: usize) -> Result<()> {
    let with_arenas = bytes.saturating_add(2 * bytes.min(ARENA_BYTES));
    let mut probe = Vec::<u8>::new();
    let reserved = probe.try_reserve_exact(with_arenas);
    // Without `black_box`, the optimiser may remove the unused allocation, and the check could not
    // fail.
    std::hint::black_box(&probe);
    let reason = "the host has no room to keep track of so many parts";
    reserved.map_err(|_| Error::OutOfMemory { requested: bytes, reason: reason.to_owned() })
}

impl<T> From<(Error, Buffer<T>)> for Error {
    fn from((error, _): (Error, Buffer<T>)) -> Self {
        error
    }
}

/// Drops a user's value on a helper thread, because its destructor may block. The mutex is only
/// there to make the wrapper `Sync`.
struct DropOnHelper<T: Send + 'static>(Mutex<Option<T>>);

impl<T: Send> Drop for DropOnHelper<T> {
    fn drop(&mut self) {
        let value = self.0.get_mut().take();
        offload::DESTRUCTORS.spawn(|| drop(value));
    }
}
