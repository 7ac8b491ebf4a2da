//! The locks, clock and threads that this module uses. `tests/loom` replaces this file with loom's
//! models, and compiles the module's other files unchanged.

pub(crate) use std::hint::spin_loop;
use std::sync::Arc;
pub(crate) use std::sync::atomic::AtomicU64;
use std::time::Instant;

pub(crate) use parking_lot::{Condvar, Mutex, MutexGuard};

pub(crate) use super::actions::{run, wake};
use crate::error::Result;
use crate::util::threads::Stack;
use crate::util::{offload, threads};

/// A `LazyLock`, in the syntax of loom's macro.
macro_rules! lazy_static {
    (static ref $name:ident: $ty:ty = $value:expr;) => {
        static $name: std::sync::LazyLock<$ty> = std::sync::LazyLock::new(|| $value);
    };
}
pub(crate) use lazy_static;

pub(crate) fn now() -> Instant {
    Instant::now()
}

/// Drops `handle`. If it is the last handle, the destructor runs on a helper thread.
pub(crate) fn drop_on_helper<T: Send + 'static>(handle: Arc<T>) {
    offload::drop_if_last(Some(handle));
}

/// Starts the thread that calls `turn` for ever.
pub(crate) fn start_reactor(mut turn: impl FnMut() + Send + 'static) -> Result<()> {
    let run = move || {
        // By default Linux may prolong each sleep by 50 µs.
        #[cfg(target_os = "linux")]
        // SAFETY: this option takes a number, and changes only the calling thread's timers.
        unsafe {
            libc::prctl(libc::PR_SET_TIMERSLACK, 1 as libc::c_ulong);
        }
        loop {
            turn();
        }
    };
    threads::start("gpu-reactor", Stack::Ordinary, run).map_err(threads::refused)
}
