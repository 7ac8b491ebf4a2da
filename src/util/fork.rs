//! A forked child has the crate's state but none of its threads, and may not use CUDA. So it gets
//! an error before it takes any lock, which a thread of the parent may have held.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::error::{Error, Result};

static IS_CHILD: AtomicBool = AtomicBool::new(false);

/// Makes [`check`] fail in children that are forked from now on. Call it before making anything
/// that a child could inherit.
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
