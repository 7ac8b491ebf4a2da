//! How a queue tells the crate what has happened.

use std::fmt;
use std::sync::Arc;

use crate::error::Error;

/// The receiving end of [`Progress`].
pub(crate) trait Report: Send + Sync + 'static {
    fn reach(&self, place: u64);
    fn fault(&self, from: u64, error: Error);
    fn lose(&self, error: Error);
    fn has_failed(&self, place: u64) -> bool;
}

/// The handle through which a queue reports progress and failures to the tasks that wait for it.
///
/// Its methods wake tasks and drop [`Hold`](super::Hold)s, so call them with no lock held, and not
/// from a driver's callback. In such a callback, call the function that
/// [`doorbell`](Self::doorbell) returns instead.
#[derive(Clone)]
pub struct Progress {
    report: Arc<dyn Report>,
    doorbell: fn(),
}

impl Progress {
    pub(crate) fn reporting_to(report: impl Report, doorbell: fn()) -> Self {
        Self { report: Arc::new(report), doorbell }
    }

    /// Whether a clone of this handle exists.
    pub(crate) fn has_clones(&self) -> bool {
        Arc::strong_count(&self.report) > 1
    }

    /// Reports that all places up to `place` have passed.
    pub fn reach(&self, place: u64) {
        self.report.reach(place);
    }

    /// Reports that the place `from` has failed, and so have all later places up to the next
    /// [`clear_fault`](crate::Stream::clear_fault). The waiters of those places get `error`
    /// immediately. The queue must still report each place as it passes, and must run the work of
    /// every place for which [`has_failed`](Self::has_failed) returns `false`.
    pub fn fail_until_cleared(&self, from: u64, error: Error) {
        self.report.fault(from, error);
    }

    /// Reports that the queue has failed permanently, and will never touch memory again. If `error`
    /// is [`Error::DeviceLost`], later calls on any stream of the device return that error too.
    pub fn lose(&self, error: Error) {
        self.report.lose(error);
    }

    /// Whether `place` has failed, through a fault on this queue or on a stream that this queue
    /// waited for. The queue may skip the work of a failed place.
    pub fn has_failed(&self, place: u64) -> bool {
        self.report.has_failed(place)
    }

    /// Returns a function that makes the reactor poll immediately. That function only signals a
    /// thread.
    pub fn doorbell(&self) -> fn() {
        self.doorbell
    }
}

impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Progress").finish_non_exhaustive()
    }
}
