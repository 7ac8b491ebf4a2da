//! The locks, clock and threads that this module uses. `tests/loom` replaces this file with loom's
//! models, and compiles the module's other files unchanged.

pub(crate) use std::hint::spin_loop;
use std::sync::Arc;
pub(crate) use std::sync::atomic::AtomicU64;
pub(crate) use std::thread::sleep;
use std::time::{Duration, Instant};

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

/// Waits until `condvar` is notified or `due` has come, or for a shorter time.
///
/// On Windows a timed wait ends only at a tick of the system's clock, which is 16 ms long by default. The
/// standard library's `sleep` uses the high-resolution timer instead, but cannot be interrupted. So the last
/// two ticks are spent in short sleeps.
pub(crate) fn wait_until<T>(condvar: &Condvar, guard: &mut MutexGuard<'_, T>, due: Instant) {
    const TWO_TICKS: Duration = Duration::from_millis(32);
    const SHORT: Duration = Duration::from_micros(500);
    if !cfg!(windows) {
        condvar.wait_until(guard, due);
        return;
    }
    match due.saturating_duration_since(now()) {
        left if left > TWO_TICKS => _ = condvar.wait_for(guard, left - TWO_TICKS),
        left => MutexGuard::unlocked(guard, || sleep(left.min(SHORT))),
    }
}

/// Drops `handles`. The destructors of those that are the last handles run in one job on a helper
/// thread.
pub(crate) fn drop_on_helper<T: Send + 'static>(handles: impl Iterator<Item = Arc<T>>) {
    let values = Vec::from_iter(handles.filter_map(Arc::into_inner));
    if !values.is_empty() {
        offload::spawn(|| drop(values));
    }
}

/// Starts the thread that calls `turn` for ever.
pub(crate) fn start_reactor(mut turn: impl FnMut() + Send + 'static) -> Result<()> {
    let run = move || {
        let _precise = threads::precise_timers();
        loop {
            turn();
        }
    };
    threads::start("gpu-reactor", Stack::Ordinary, run).map_err(threads::refused)
}
