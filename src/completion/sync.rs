//! What the timeline and the reactor need from the system. `tests/loom.rs` swaps this file for
//! loom's models, and keeps the rest.

use std::sync::LazyLock;
pub(crate) use std::sync::atomic::AtomicU64;
use std::time::Instant;

pub(crate) use parking_lot::{Condvar, Mutex, MutexGuard};

use super::reactor::Reactor;
use crate::error::{Error, Result};

pub(crate) fn now() -> Instant {
    Instant::now()
}

pub(crate) fn reactor() -> &'static Reactor {
    static REACTOR: LazyLock<Reactor> = LazyLock::new(Reactor::new);
    &REACTOR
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
    match std::thread::Builder::new().name("gpu-reactor".to_owned()).spawn(run) {
        Ok(_) => Ok(()),
        Err(error) => Err(Error::Fault { message: format!("cannot start the reactor: {error}") }),
    }
}
