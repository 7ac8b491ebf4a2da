//! Device memory and pinned memory.

use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUdeviceptr, CUstream};

use super::driver::{Context, OUT_OF_MEMORY, Raw, cu};
use crate::backend::Memory;
use crate::error::{Error, Result};

/// Owns memory from the device's pool.
pub(super) struct DeviceMemory {
    address: CUdeviceptr,
    context: Context,
    /// A stream that is never destroyed. Freeing on it cannot stall, as `cuMemFree` does.
    janitor: Raw<CUstream>,
}

impl DeviceMemory {
    /// # Safety
    ///
    /// `address` is an allocation of `context` that nothing else frees.
    pub(super) unsafe fn own(address: u64, context: Context, janitor: Raw<CUstream>) -> Memory {
        Memory::new(address, Self { address, context, janitor })
    }

    /// Gives up `memory` without freeing it, if it is of this kind.
    pub(super) fn disown(memory: Memory) {
        if let Ok(owner) = memory.into_owner().downcast::<Self>() {
            std::mem::forget(*owner);
        }
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and is dropped only once no work uses it.
        self.context.clean_up(|| unsafe { cu!(cuMemFreeAsync(self.address, self.janitor.0)) });
    }
}

/// Owns pinned memory. Dropping it stalls every thread's launches, so only `trim` does.
struct PinnedMemory {
    pointer: Raw<*mut u8>,
    context: Context,
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and is dropped only once no work uses it.
        self.context.clean_up(|| unsafe { cu!(cuMemFreeHost(self.pointer.0.cast())) });
    }
}

pub(super) fn alloc_pinned(context: Context, bytes: usize) -> Result<Memory> {
    let _entered = context.enter()?;
    let pointer = Raw(alloc_host(bytes)?);
    Ok(Memory::new(pointer.0.expose_provenance() as u64, PinnedMemory { pointer, context }))
}

/// Zeroed pinned memory that every device sees at its host address. It is not write-combined,
/// which would make reading it very slow.
pub(super) fn alloc_host(bytes: usize) -> Result<*mut u8> {
    let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
    let mut pointer = null_mut();
    // SAFETY: the pointer is to a local.
    unsafe { cu!(cuMemHostAlloc(&mut pointer, bytes, flags)) }.map_err(refusal(bytes))?;
    // SAFETY: the allocation is that large.
    unsafe { pointer.cast::<u8>().write_bytes(0, bytes) };
    Ok(pointer.cast())
}

/// Gives the driver's "out of memory" the same type as any other.
pub(super) fn refusal(requested: usize) -> impl Fn(Error) -> Error {
    move |error| match error.code() {
        Some(OUT_OF_MEMORY) => Error::OutOfMemory { requested, reason: error.to_string() },
        _ => error,
    }
}
