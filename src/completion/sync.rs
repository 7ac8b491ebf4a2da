//! What the timeline and the reactor need from the system. `tests/loom` swaps this file for
//! loom's models, and keeps the rest.

pub(crate) use std::sync::atomic::AtomicU64;
use std::sync::{Arc, LazyLock};
use std::time::Instant;

pub(crate) use parking_lot::{Condvar, Mutex, MutexGuard};

pub(crate) use super::actions::{run, wake};
use super::reactor::Reactor;
use super::timeline::Timeline;
use crate::error::{Error, Result};
use crate::offload;

pub(crate) fn now() -> Instant {
    Instant::now()
}

pub(crate) fn reactor() -> &'static Reactor {
    static REACTOR: LazyLock<Reactor> = LazyLock::new(Reactor::new);
    &REACTOR
}

pub(crate) fn drop_aside(timeline: Arc<Timeline>) {
    offload::drop_if_last(Some(timeline));
}

pub(crate) fn start_reactor() -> Result<()> {
    let run = || {
        // By default Linux may prolong each nap by 50 µs.
        #[cfg(target_os = "linux")]
        // SAFETY: this option takes a number, and changes only the calling thread's timers.
        unsafe {
            libc::prctl(libc::PR_SET_TIMERSLACK, 1 as libc::c_ulong);
        }
        let mut watched = Vec::new();
        loop {
            reactor().turn(&mut watched);
        }
    };
    offload::start_thread("gpu-reactor", run)
        .map_err(|error| Error::Fault { message: format!("cannot start the reactor: {error}") })
}
