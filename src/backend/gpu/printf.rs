//! Makes sure that a kernel's `printf` output is written by the time its launch has finished.
//!
//! The driver flushes its `printf` buffer at a launch, at a blocking call and before a host
//! function. It does not flush at an event query, which is how the crate waits. So the crate queues
//! a host function after each launch that may print.

use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::driver::sys::CUstream;

use super::module::Entry;
use super::vendor::{Vendor, call};
use crate::backend::Work;

/// Whether `work` is a launch that [`flush`] must follow.
#[inline]
pub(super) fn needs_flush(work: &Work<'_>) -> bool {
    let Work::Launch { function, config, .. } = work else { return false };
    config.flush_printf.unwrap_or_else(|| function.handle::<Entry>().is_some_and(Entry::prints))
}

/// Queues a host function that writes the output of the work already on `stream`, before later work
/// runs.
///
/// # Safety
///
/// `stream` is live, and its context is entered.
#[cold]
pub(super) unsafe fn flush(vendor: Vendor, stream: CUstream) {
    // An error is ignored, because a submission must not fail once its launch is queued. The output
    // is then written at a later flush.
    // SAFETY: the caller's promise, and the function makes no driver call.
    let _ = unsafe { call!(vendor, cuLaunchHostFunc(stream, flush_stdout, null_mut())) };
}

/// Flushes C's `stdout`. The driver prints through that stream, which has its own buffer if it is a
/// pipe or a file.
extern "C" fn flush_stdout(_: *mut c_void) {
    // SAFETY: the stream is open or null, and C's streams are thread-safe.
    unsafe { libc::fflush(c_stdout()) };
}

#[cfg(target_os = "linux")]
fn c_stdout() -> *mut libc::FILE {
    unsafe extern "C" {
        static mut stdout: *mut libc::FILE;
    }
    // SAFETY: the C library sets `stdout` before `main` runs.
    unsafe { stdout }
}

/// Returns null, which makes `fflush` flush every C stream. Null is not used on Linux, where
/// `fflush` would then wait for any thread that is reading from a stream.
#[cfg(not(target_os = "linux"))]
fn c_stdout() -> *mut libc::FILE {
    null_mut()
}
