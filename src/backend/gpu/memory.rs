//! Device memory and pinned memory.

use std::ptr::null_mut;
use std::time::Duration;

use cudarc::driver::sys::{self, CUdevice, CUdeviceptr, CUstream};
use parking_lot::{Condvar, Mutex};

use super::context::Context;
use super::vendor::{Vendor, call};
use crate::backend::Memory;
use crate::backend::nvidia::driver::{OUT_OF_MEMORY, Raw};
use crate::error::{Error, Result};
use crate::util::offload::stalling;

/// How long a failed allocation waits for pending frees, on a GPU without memory pools.
const FREE_TIMEOUT: Duration = Duration::from_secs(5);

/// Allocates and frees a device's memory. The context must be entered for its methods.
pub(super) struct Allocator {
    context: Context,
    /// The stream for `cuMemFreeAsync`, which unlike `cuMemFree` does not stall other threads. The
    /// stream is never destroyed. This is `None` on a GPU without memory pools.
    free_stream: Option<Raw<CUstream>>,
    /// How many frees are under way.
    pending_frees: Mutex<usize>,
    freed: Condvar,
}

impl Allocator {
    pub(super) fn new(context: Context, free_stream: Option<Raw<CUstream>>) -> Self {
        Self { context, free_stream, pending_frees: Mutex::new(0), freed: Condvar::new() }
    }

    /// # Safety
    ///
    /// `address` is an allocation of this context that nothing else frees.
    pub(super) unsafe fn own(&self, address: u64) -> Memory {
        Memory::new(
            address,
            DeviceMemory { address, context: self.context, free_stream: self.free_stream },
        )
    }

    /// # Safety
    ///
    /// `stream` is live.
    pub(super) unsafe fn alloc(&self, stream: CUstream, bytes: usize) -> Result<Memory> {
        if self.free_stream.is_none() {
            return self.alloc_now(bytes).or_else(|_| {
                self.freed.wait_while_for(
                    &mut self.pending_frees.lock(),
                    |count| *count > 0,
                    FREE_TIMEOUT,
                );
                self.alloc_now(bytes)
            });
        }
        let mut address = 0;
        // SAFETY: the stream is live, and the pointer is to a local.
        unsafe { call!(self.context.vendor(), cuMemAllocAsync(&mut address, bytes, stream)) }
            .map_err(refusal(bytes))?;
        // SAFETY: `address` was just allocated.
        Ok(unsafe { self.own(address) })
    }

    /// Allocates memory that any stream can use immediately.
    pub(super) fn alloc_now(&self, bytes: usize) -> Result<Memory> {
        let mut address = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.context.vendor(), cuMemAlloc_v2(&mut address, bytes)) }
            .map_err(refusal(bytes))?;
        // SAFETY: `address` was just allocated.
        Ok(unsafe { self.own(address) })
    }

    /// # Safety
    ///
    /// The contract of [`OrderedFree::free`](crate::backend::OrderedFree::free) holds, and `stream`
    /// is live.
    pub(super) unsafe fn free(&'static self, stream: CUstream, memory: Memory) -> Option<Memory> {
        if self.free_stream.is_none() {
            return Some(Memory::new(memory.address(), (memory, self.begin_free())));
        }
        // SAFETY: the memory belongs to this device, and its uses are ordered before this call.
        if unsafe { call!(self.context.vendor(), cuMemFreeAsync(memory.address(), stream)) }
            .is_err()
        {
            return Some(memory);
        }
        disown(memory);
        None
    }

    /// Returns a guard that counts as a pending free. On a GPU without memory pools, an allocation
    /// that fails waits up to [`FREE_TIMEOUT`] for all such guards to be dropped, and then tries again.
    pub(super) fn begin_free(&'static self) -> PendingFree {
        *self.pending_frees.lock() += 1;
        PendingFree(self)
    }

    pub(super) fn has_pool(&self) -> bool {
        self.free_stream.is_some()
    }

    /// Waits for the pending frees, because the driver's pool takes account of a free only after a
    /// synchronization. The pool then keeps no more than its release threshold, which is 0 unless
    /// the application has raised it. This blocks the calling thread.
    pub(super) fn flush_frees(&self) -> Result<()> {
        // SAFETY: the stream is live.
        self.free_stream.map_or(Ok(()), |stream| unsafe {
            call!(self.context.vendor(), cuStreamSynchronize(stream.0))
        })
    }

    /// Gives the unused part of the driver's pool back to the system. This blocks the calling
    /// thread.
    pub(super) fn trim(&self, device: CUdevice) -> Result<()> {
        if !self.has_pool() {
            return Ok(());
        }
        self.flush_frees()?;
        let mut pool = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.context.vendor(), cuDeviceGetMemPool(&mut pool, device)) }?;
        // SAFETY: the pool is live, and only its unused memory is released.
        unsafe { call!(self.context.vendor(), cuMemPoolTrimTo(pool, 0)) }
    }
}

pub(super) struct PendingFree(&'static Allocator);

impl Drop for PendingFree {
    fn drop(&mut self) {
        *self.0.pending_frees.lock() -= 1;
        self.0.freed.notify_all();
    }
}

/// Owns device memory.
struct DeviceMemory {
    address: CUdeviceptr,
    context: Context,
    free_stream: Option<Raw<CUstream>>,
}

/// Gives up `memory` without freeing it, if it is device memory.
pub(super) fn disown(memory: Memory) {
    if let Ok(owner) = memory.into_owner().downcast::<DeviceMemory>() {
        std::mem::forget(*owner);
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        self.context.clean_up(|| match self.free_stream {
            // SAFETY: `self` owns the memory, and is dropped only once no work uses it.
            Some(free_stream) => unsafe {
                call!(self.context.vendor(), cuMemFreeAsync(self.address, free_stream.0))
            },
            None => {
                // SAFETY: as above.
                stalling(|| unsafe { call!(self.context.vendor(), cuMemFree_v2(self.address)) })
            }
        });
    }
}

/// Owns pinned memory. Dropping it stalls every thread's launches, so it is dropped only in `trim`
/// or when memory runs out.
struct PinnedMemory {
    pointer: Raw<*mut u8>,
    context: Context,
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        // SAFETY: `self` owns the memory, and is dropped only once no work uses it.
        let free = || unsafe { call!(self.context.vendor(), cuMemFreeHost(self.pointer.0.cast())) };
        self.context.clean_up(|| stalling(free));
    }
}

pub(super) fn alloc_pinned(context: Context, bytes: usize) -> Result<Memory> {
    let _entered = context.enter()?;
    let pointer = Raw(alloc_host(context.vendor(), bytes)?);
    Ok(Memory::new(pointer.0.expose_provenance() as u64, PinnedMemory { pointer, context }))
}

/// Allocates zeroed pinned memory that every device sees at its host address. The memory is not
/// write-combined, because that would make reading it very slow.
pub(super) fn alloc_host(vendor: Vendor, bytes: usize) -> Result<*mut u8> {
    let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
    let mut pointer = null_mut();
    // SAFETY: the pointer is to a local.
    stalling(|| unsafe { call!(vendor, cuMemHostAlloc(&mut pointer, bytes, flags)) })
        .map_err(refusal(bytes))?;
    // SAFETY: the allocation is that large.
    unsafe { pointer.cast::<u8>().write_bytes(0, bytes) };
    Ok(pointer.cast())
}

/// Converts `CUDA_ERROR_OUT_OF_MEMORY` to [`Error::OutOfMemory`].
fn refusal(requested: usize) -> impl Fn(Error) -> Error {
    move |error| match error.code() {
        Some(OUT_OF_MEMORY) => Error::OutOfMemory { requested, reason: error.to_string() },
        _ => error,
    }
}
