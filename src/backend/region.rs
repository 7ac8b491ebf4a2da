//! The elements that a piece of work uses.

use crate::element::ElementType;

/// Consecutive elements within one [`Memory`](super::Memory).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Region {
    /// The address of the first element.
    pub address: u64,
    /// The number of elements, which may be zero.
    pub len: usize,
    /// The type of the elements.
    pub element: ElementType,
    /// Whether this is host memory rather than the device's own.
    pub on_host: bool,
    /// Whether the region belongs to a buffer that is one part of a larger allocation. Kernels may
    /// index that allocation as a whole.
    pub is_part: bool,
}

impl Region {
    /// A region of device memory.
    #[inline]
    pub fn new(address: u64, len: usize, element: ElementType) -> Self {
        Self { address, len, element, on_host: false, is_part: false }
    }

    /// Returns the `len` elements that begin at index `start`.
    ///
    /// # Panics
    ///
    /// Panics if those elements do not all lie within this region.
    pub fn narrow(self, start: usize, len: usize) -> Self {
        assert!(start <= self.len && len <= self.len - start);
        Self { address: self.address + (start * self.element.size()) as u64, len, ..self }
    }

    pub(crate) fn covers(&self, part: &Self) -> bool {
        let end = |region: &Self| region.address + region.byte_len() as u64;
        self.on_host == part.on_host && self.address <= part.address && end(part) <= end(self)
    }

    /// Given that `self` lies within `from`, returns the region at the same offset within `to`.
    pub(crate) fn moved(self, from: &Self, to: &Self) -> Self {
        Self { address: to.address + (self.address - from.address), is_part: to.is_part, ..self }
    }

    /// The same memory as elements of `u8`.
    pub fn as_bytes(self) -> Self {
        Self { len: self.byte_len(), element: ElementType::U8, ..self }
    }

    /// The size in bytes.
    pub fn byte_len(&self) -> usize {
        self.len * self.element.size()
    }

    /// The address as a pointer, which is valid only if the host can reach the memory.
    pub fn pointer<T>(&self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.address as usize)
    }

    /// The region as a slice of `T`.
    ///
    /// # Safety
    ///
    /// The region is host memory that is aligned for `T`. For `'a`, it stays allocated and nothing
    /// writes it.
    pub unsafe fn slice<'a, T: bytemuck::Pod>(&self) -> &'a [T] {
        // SAFETY: the caller's promise. Host memory is initialized, and any bits are a valid `T`.
        unsafe { std::slice::from_raw_parts(self.pointer(), self.byte_len() / size_of::<T>()) }
    }

    /// The region as a mutable slice of `T`.
    ///
    /// # Safety
    ///
    /// The region is host memory that is aligned for `T`. For `'a`, it stays allocated and nothing
    /// else reads or writes it.
    pub unsafe fn slice_mut<'a, T: bytemuck::Pod>(&self) -> &'a mut [T] {
        // SAFETY: as in `slice`.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(), self.byte_len() / size_of::<T>()) }
    }
}
