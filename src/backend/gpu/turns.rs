//! Lets threads take turns at submitting, without sleeping on the driver's lock.
//!
//! The driver runs one launch at a time. A thread that finds the driver's lock taken may go to
//! sleep, and waking it costs more than the launch that it waited for.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// How long a thread spins for its turn, which is the time of a few launches.
const PATIENCE: Duration = Duration::from_micros(12);

/// A hint that a thread is submitting. It is not a lock, and protects no data.
#[derive(Default)]
pub(super) struct Turns {
    is_taken: AtomicBool,
}

impl Turns {
    /// Runs `submit`, if possible while no other thread does.
    #[inline]
    pub(super) fn take(&self, submit: impl FnOnce()) {
        if self.is_taken.load(Relaxed) {
            self.wait();
        }
        self.is_taken.store(true, Relaxed);
        submit();
        // The flag is cleared even if another thread had set it. That thread may be blocked on a
        // full queue, or may have panicked, and then delays only one submission.
        self.is_taken.store(false, Relaxed);
    }

    #[cold]
    fn wait(&self) {
        let start = Instant::now();
        let claim = || !self.is_taken.load(Relaxed) && !self.is_taken.swap(true, Relaxed);
        while !claim() && start.elapsed() < PATIENCE {
            std::hint::spin_loop();
        }
    }
}
