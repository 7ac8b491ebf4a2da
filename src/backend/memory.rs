//! Memory as back ends see it.

use std::any::Any;
use std::sync::LazyLock;

use crate::element::{ElementType, Item};
use crate::error::{Error, Result};

/// An allocation, which is freed when this is dropped.
#[derive(Debug)]
pub struct Memory {
    address: u64,
    owner: Box<dyn Any + Send + Sync>,
}

impl Memory {
    /// Memory at `address` that dropping `owner` frees. The crate drops it once no work uses it.
    pub fn new(address: u64, owner: impl Any + Send + Sync) -> Self {
        Self { address, owner: Box::new(owner) }
    }

    /// Zeroed ordinary memory, aligned to 256 bytes as CUDA's is.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`] if the system refuses.
    pub fn host(bytes: usize) -> Result<Self> {
        const ALIGN: usize = 256;
        // Aligned by hand: an allocator asked for more than 16 would write every page to zero it.
        let padded = bytemuck::try_zeroed_vec::<u8>(bytes.saturating_add(ALIGN));
        let mut padded = padded.map_err(|()| Error::OutOfMemory {
            requested: bytes,
            reason: "the system refused".to_owned(),
        })?;
        let address = padded.as_mut_ptr().expose_provenance().next_multiple_of(ALIGN);
        Ok(Self::new(address as u64, padded))
    }

    /// Zeroed ordinary memory that takes no room until it is touched.
    pub(crate) fn mapped(bytes: usize) -> Result<Self> {
        let mut map = memmap2::MmapMut::map_anon(bytes)
            .map_err(|error| Error::OutOfMemory { requested: bytes, reason: error.to_string() })?;
        Ok(Self::new(map.as_mut_ptr().expose_provenance() as u64, map))
    }

    /// The address of the first byte.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The owner that this was made with.
    pub fn into_owner(self) -> Box<dyn Any + Send + Sync> {
        self.owner
    }

    /// The machine's physical memory in bytes, or its container's if that is less.
    pub(crate) fn physical() -> usize {
        static BYTES: LazyLock<u64> = LazyLock::new(|| {
            let mut system = sysinfo::System::new();
            system.refresh_memory();
            let limit = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory);
            system.total_memory().min(limit)
        });
        usize::try_from(*BYTES).ok().filter(|&bytes| bytes > 0).unwrap_or(usize::MAX)
    }
}

/// Consecutive elements within one [`Memory`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Region {
    /// The address of the first element.
    pub address: u64,
    /// The number of elements, which may be zero.
    pub len: usize,
    /// Their type.
    pub element: ElementType,
    /// Whether this is host memory rather than the device's own.
    pub on_host: bool,
    /// Whether it lies in a part of a larger allocation, which kernels may index as a whole.
    pub(crate) is_part: bool,
    /// The size of the structures that the bytes make up, or 0.
    pub(crate) structure: u32,
}

impl Region {
    /// Device memory.
    #[inline]
    pub(crate) fn new(address: u64, len: usize, element: ElementType) -> Self {
        Self { address, len, element, on_host: false, is_part: false, structure: 0 }
    }

    /// `len` of the elements, from the one at index `start`.
    pub(crate) fn narrow(self, start: usize, len: usize) -> Self {
        assert!(start <= self.len && len <= self.len - start);
        Self { address: self.address + (start * self.element.size()) as u64, len, ..self }
    }

    pub(crate) fn contains(&self, part: &Self) -> bool {
        let end = |region: &Self| region.address + region.byte_len() as u64;
        self.on_host == part.on_host && self.address <= part.address && end(part) <= end(self)
    }

    /// This part of `from`, as the same part of `to`.
    pub(crate) fn moved(self, from: &Self, to: &Self) -> Self {
        Self { address: to.address + (self.address - from.address), is_part: to.is_part, ..self }
    }

    #[inline]
    pub(crate) fn item(&self) -> Item {
        Item { element: self.element, structure: self.structure }
    }

    /// The size in bytes.
    pub fn byte_len(&self) -> usize {
        self.len * self.element.size()
    }

    pub(crate) fn pointer<T>(&self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.address as usize)
    }

    /// The region as a slice of `T`.
    ///
    /// # Safety
    ///
    /// It is host memory, aligned for `T`, that stays allocated and unwritten for `'a`.
    pub(crate) unsafe fn slice<'a, T: bytemuck::Pod>(&self) -> &'a [T] {
        // SAFETY: the caller's promise; host memory is initialized, and any bits are a `T`.
        unsafe { std::slice::from_raw_parts(self.pointer(), self.byte_len() / size_of::<T>()) }
    }

    /// The region as a mutable slice of `T`.
    ///
    /// # Safety
    ///
    /// It is host memory, aligned for `T`, that stays allocated and otherwise unused for `'a`.
    pub(crate) unsafe fn slice_mut<'a, T: bytemuck::Pod>(&self) -> &'a mut [T] {
        // SAFETY: as in `slice`.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(), self.byte_len() / size_of::<T>()) }
    }
}
