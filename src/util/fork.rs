//! Detects that the process is a forked child. A child inherits the crate's state but none of its
//! threads, and is not allowed to use CUDA. So calls in a child return an error before they take
//! any lock, since a thread of the parent may have held that lock during the fork.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::error::{Error, Result};

static IS_CHILD: AtomicBool = AtomicBool::new(false);

/// Makes [`check`] fail in any child that is forked after this call. Call this before creating
/// anything that a child could inherit.
pub(crate) fn watch() {
    #[cfg(unix)]
    {
        extern "C" fn in_child() {
            IS_CHILD.store(true, Relaxed);
        }
        static ONCE: std::sync::Once = std::sync::Once::new();
        // SAFETY: the handler only stores to an atomic, which a forked child may do.
        ONCE.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    }
}

#[inline]
pub(crate) fn is_child() -> bool {
    IS_CHILD.load(Relaxed)
}

#[inline]
pub(crate) fn check() -> Result<()> {
    if is_child() { Err(error()) } else { Ok(()) }
}

#[cold]
fn error() -> Error {
    let message = "this process was forked from one that had used gpu-futures; \
                   fork before the first use, or start a new program";
    Error::DeviceLost { code: None, message: message.to_owned() }
}
