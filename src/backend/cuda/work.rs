//! Queueing one piece of work on a CUDA stream.

use cudarc::driver::sys::CUstream;

use super::Gpu;
use super::driver::cu;
use super::module::Entry;
use crate::backend::{Arg, Region, Work};
use crate::error::{Error, Result};

/// # Safety
///
/// That of [`Queue::submit`](crate::backend::Queue::submit), with `stream` live and its context
/// entered.
pub(super) unsafe fn submit(gpu: &Gpu, stream: CUstream, work: &Work<'_>) -> Result<()> {
    match work {
        Work::Fill { to, value } => {
            let pattern = std::array::from_fn(|index| value.bytes()[index % value.bytes().len()]);
            let args = [to.address, to.byte_len() as u64, u64::from_le_bytes(pattern)];
            // SAFETY: the caller's promise, and these are the kernel's parameters.
            unsafe { gpu.builtins.launch(stream, "fill", to.byte_len(), &args) }
        }
        // SAFETY: the caller's promise.
        Work::Copy { to, from } => unsafe { copy(gpu, stream, to, from) },
        Work::Launch { function, config, args } => {
            let entry = function.handle::<Entry>();
            let entry = entry.ok_or_else(|| Error::unsupported("another device's kernel"))?;
            // SAFETY: the caller's promise.
            unsafe { entry.launch(stream, *config, args.iter().map(Arg::bytes)) }
        }
        _ => Err(Error::unsupported(work.name())),
    }
}

/// # Safety
///
/// That of [`submit`].
unsafe fn copy(gpu: &Gpu, stream: CUstream, to: &Region, from: &Region) -> Result<()> {
    let (bytes, target, source) = (to.byte_len(), to.address, from.address);
    match (from.on_host, to.on_host) {
        _ if bytes == 0 => Ok(()),
        // SAFETY: the caller's promise.
        (false, false) => unsafe { cu!(cuMemcpyDtoDAsync_v2(target, source, bytes, stream)) },
        // SAFETY: the caller's promise. The host side is pinned, so the call does not block.
        (true, false) => unsafe {
            cu!(cuMemcpyHtoDAsync_v2(target, from.pointer(), bytes, stream))
        },
        // SAFETY: as above.
        (false, true) => unsafe { cu!(cuMemcpyDtoHAsync_v2(to.pointer(), source, bytes, stream)) },
        // The driver would copy this at once, on our thread, after waiting for the stream.
        // SAFETY: the caller's promise, and these are the kernel's parameters.
        (true, true) => unsafe {
            gpu.builtins.launch(stream, "copy", bytes, &[target, source, bytes as u64])
        },
    }
}
