//! Memory as back ends see it.

use std::any::Any;
use std::sync::LazyLock;

use super::{Backend, Opaque};
use crate::error::{Error, Result};

/// An allocation, which is freed when this value is dropped.
#[derive(Debug)]
pub struct Memory {
    address: u64,
    owner: Box<dyn Any + Send + Sync>,
}

impl Memory {
    /// Wraps the memory at `address`, which is freed when `owner` is dropped. The crate drops the
    /// result once no work uses the memory.
    pub fn new(address: u64, owner: impl Any + Send + Sync) -> Self {
        Self { address, owner: Box::new(owner) }
    }

    /// Allocates zeroed ordinary host memory, aligned to 256 bytes like CUDA's allocations.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`] if the system refuses.
    pub fn host(bytes: usize) -> Result<Self> {
        const ALIGN: usize = 256;
        // The address is aligned manually, because an allocator that is asked for an alignment
        // above 16 zeroes the memory by writing to every page.
        let padded = bytemuck::try_zeroed_vec::<u8>(bytes.saturating_add(ALIGN));
        let mut padded = padded.map_err(|()| Error::OutOfMemory {
            requested: bytes,
            reason: "the system refused".to_owned(),
        })?;
        let address = padded.as_mut_ptr().expose_provenance().next_multiple_of(ALIGN);
        Ok(Self::new(address as u64, padded))
    }

    /// Maps zeroed ordinary host memory, which uses no physical memory until it is touched.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`] if the system refuses.
    pub fn mapped(bytes: usize) -> Result<Self> {
        let mut map = memmap2::MmapMut::map_anon(bytes)
            .map_err(|error| Error::OutOfMemory { requested: bytes, reason: error.to_string() })?;
        Ok(Self::new(map.as_mut_ptr().expose_provenance() as u64, map))
    }

    /// The address of the first byte.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Returns the value that owns the memory.
    pub fn into_owner(self) -> Box<dyn Any + Send + Sync> {
        self.owner
    }

    /// The machine's physical memory in bytes, or the container's memory limit if that is less.
    pub fn physical() -> usize {
        static BYTES: LazyLock<u64> = LazyLock::new(|| {
            let mut system = sysinfo::System::new();
            system.refresh_memory();
            let limit = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory);
            system.total_memory().min(limit)
        });
        usize::try_from(*BYTES).ok().filter(|&bytes| bytes > 0).unwrap_or(usize::MAX)
    }
}

/// A device that allocates special host memory, because copies with that memory are faster or are
/// the only asynchronous ones.
pub trait PinnedMemory {
    /// Allocates initialized host memory that is aligned to 16 bytes, that nothing else uses, and
    /// that the queues can copy to and from. This may block briefly.
    fn alloc(&self, bytes: usize) -> Result<Memory>;
}

/// A device whose resources are not fully returned to the system just by dropping them.
pub trait Reclaim {
    /// Frees device memory that no work uses, so that other libraries can allocate it. The crate
    /// calls this on a thread that may block, or before it retries a call that ran out of memory.
    fn free_spare(&self, memory: Vec<Memory>);

    /// Whether freeing device memory stalls other threads' work. If so, the crate does not free
    /// spare memory after a timeout, unless the user sets a timeout.
    fn stalls_to_free(&self) -> bool;

    /// Returns the modules that have been dropped but are still loaded. The crate drops the result
    /// on a thread that may block, once the work queued so far has passed. That drop happens at a
    /// later load, in `trim`, or when memory runs out.
    fn take_dropped_modules(&self) -> Option<Opaque>;

    /// Gives cached resources back to the system, for [`Device::trim`](crate::Device::trim). This
    /// is called on a thread that may block, after the work queued before that call has passed.
    fn trim(&self) -> Result<()>;
}

/// A device that can read another device's memory.
pub trait PeerAccess {
    /// Returns whether this device's queues can [copy](super::Work::Copy) straight from the memory
    /// of `peer`. The crate asks before each such copy, and the first call may block.
    fn enable(&self, peer: &dyn Backend) -> bool;
}
