//! Getting a kernel's `printf` output written by the time that its launch has finished.
//!
//! The driver flushes its buffer at a launch, at a blocking call and before a host function, but not
//! at the queries by which the crate waits. So a host function follows each launch that may print.

use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::driver::sys::CUstream;

use super::module::Entry;
use crate::backend::Work;
use crate::backend::nvidia::driver::cu;

/// Whether `work` is a launch that [`flush`] must follow.
#[inline]
pub(super) fn needs_flush(work: &Work<'_>) -> bool {
    let Work::Launch { function, config, .. } = work else { return false };
    config.flush_printf.unwrap_or_else(|| function.handle::<Entry>().is_some_and(Entry::prints))
}

/// Has the output of the work now queued on `stream` written before later work runs.
///
/// # Safety
///
/// `stream` is live, and its context is entered.
#[cold]
pub(super) unsafe fn flush(stream: CUstream) {
    // The launch is queued, so its submission cannot fail now. The output then comes later.
    // SAFETY: the caller's promise, and the function makes no driver call.
    let _ = unsafe { cu!(cuLaunchHostFunc(stream, flush_stdout, null_mut())) };
}

/// The driver prints through C's `stdout`, which has a buffer of its own if it is a pipe or a file.
extern "C" fn flush_stdout(_: *mut c_void) {
    // SAFETY: the stream is open or null, and C's streams are thread-safe.
    unsafe { libc::fflush(c_stdout()) };
}

#[cfg(target_os = "linux")]
fn c_stdout() -> *mut libc::FILE {
    unsafe extern "C" {
        static mut stdout: *mut libc::FILE;
    }
    // SAFETY: the C library has set it before `main`.
    unsafe { stdout }
}

/// Null flushes every stream. On Linux that would wait for a thread that is reading one.
#[cfg(not(target_os = "linux"))]
fn c_stdout() -> *mut libc::FILE {
    null_mut()
}
