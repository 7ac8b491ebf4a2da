//! Lowers each piece of work to one driver call, and queues that call on a stream.

use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::driver::sys::{CUfunction, CUstream};
use smallvec::SmallVec;

use super::blas::Workspace;
use super::cuda_graph::Foreign;
use super::module::Entry;
use super::vendor::call;
use super::{Gpu, launch, printf};
use crate::backend::{Arg, Gemm, LaunchConfig, Region, Work};
use crate::error::{Error, Result};

pub(super) enum Call<'a> {
    Kernel {
        function: CUfunction,
        config: LaunchConfig,
        args: &'a mut [*mut c_void],
    },
    /// A copy that is not empty, and has at most one side in host memory.
    Copy {
        to: &'a Region,
        from: &'a Region,
    },
    /// A matrix product in which no dimension is zero.
    MatMul {
        operands: [&'a Region; 3],
        gemm: Gemm,
    },
    Foreign(&'a Foreign),
}

/// # Safety
///
/// The contract of [`Queue::submit`](crate::backend::Queue::submit) holds, `stream` is live, and
/// its context is entered. `workspace` belongs to this stream alone, and outlives the work.
#[inline]
pub(super) unsafe fn submit(
    gpu: &Gpu,
    stream: CUstream,
    workspace: &Workspace,
    work: &Work<'_>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { submit_unflushed(gpu, stream, workspace, work) }?;
    if printf::needs_flush(work) {
        // SAFETY: as above.
        unsafe { printf::flush(gpu.context.vendor(), stream) };
    }
    Ok(())
}

/// Like [`submit`], but does not flush `printf` output. Graphs use this function, because a graph
/// launch flushes once for all of its kernels.
///
/// # Safety
///
/// The contract of [`submit`] holds.
#[inline]
pub(super) unsafe fn submit_unflushed(
    gpu: &Gpu,
    stream: CUstream,
    workspace: &Workspace,
    work: &Work<'_>,
) -> Result<()> {
    let vendor = gpu.context.vendor();
    lower(gpu, work, |lowered| match lowered {
        // SAFETY: the caller's promise.
        Call::Kernel { function, config, args } if config.has_attributes() => unsafe {
            launch::with_attributes(function, &config, stream, args)
        },
        Call::Kernel { function: f, config, args } => {
            let LaunchConfig { grid: [gx, gy, gz], block: [bx, by, bz], shared_bytes, .. } = config;
            let args = args.as_mut_ptr();
            // SAFETY: the caller's promise. The driver copies the arguments before it returns.
            unsafe {
                call!(
                    vendor,
                    cuLaunchKernel(
                        f,
                        gx,
                        gy,
                        gz,
                        bx,
                        by,
                        bz,
                        shared_bytes,
                        stream,
                        args,
                        null_mut()
                    )
                )
            }
        }
        // SAFETY: the caller's promise. The host side is pinned, so the call does not block.
        Call::Copy { to, from } if from.on_host => unsafe {
            call!(vendor, cuMemcpyHtoDAsync_v2(to.address, from.pointer(), to.byte_len(), stream))
        },
        // SAFETY: as above.
        Call::Copy { to, from } if to.on_host => unsafe {
            call!(vendor, cuMemcpyDtoHAsync_v2(to.pointer(), from.address, to.byte_len(), stream))
        },
        // SAFETY: the caller's promise.
        Call::Copy { to, from } => unsafe {
            call!(vendor, cuMemcpyDtoDAsync_v2(to.address, from.address, to.byte_len(), stream))
        },
        // SAFETY: the caller's promise, and no dimension is zero.
        Call::MatMul { operands, gemm } => unsafe {
            gpu.blas.multiply(stream, workspace, operands, &gemm)
        },
        // SAFETY: the caller's promise.
        Call::Foreign(foreign) => unsafe { foreign.launch(stream) },
    })
}

/// Calls `make` with the driver call that performs `work`.
#[inline]
pub(super) fn lower<R>(
    gpu: &Gpu,
    work: &Work<'_>,
    make: impl Fn(Call<'_>) -> Result<R>,
) -> Result<R> {
    let launch = |entry: &Entry, config, args: &[Arg]| {
        // This is a plain loop for speed, because it runs on every launch.
        let mut pointers = SmallVec::<[_; 16]>::new();
        for arg in args.iter().filter(|arg| arg.is_parameter()) {
            pointers.push(arg.bytes().as_ptr().cast_mut().cast());
        }
        make(Call::Kernel { function: entry.raw(), config, args: &mut pointers })
    };
    if let Work::Launch { function, config, args } = work {
        return launch(Entry::of(function)?, *config, args);
    }
    match (gpu.builtins.lower(work)?, work) {
        (Some(builtin), _) => launch(builtin.kernel, builtin.config, &builtin.args),
        (None, Work::Copy { to, from }) => make(Call::Copy { to, from }),
        (None, Work::Gemm { to, left, right, gemm }) => {
            make(Call::MatMul { operands: [to, left, right], gemm: *gemm })
        }
        (None, Work::Foreign { captured, .. }) => make(Call::Foreign(Foreign::of(captured))),
        (None, _) => Err(Error::unsupported(work.name())),
    }
}
