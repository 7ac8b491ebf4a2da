//! The interface through which a timeline queries its stream or event.

use std::any::Any;
use std::time::Instant;

use crate::error::{Error, Result};

/// The stream or event whose progress a timeline tracks.
pub(crate) trait Source: Any + Send + Sync {
    /// Whether all places up to `place` have passed. Never blocks.
    fn has_passed(&self, place: u64) -> Result<bool>;

    fn subject(&self) -> Option<Subject> {
        None
    }

    /// Called at the end of each wait that found its work pending.
    fn waited(&self, _since: Instant) {}

    /// Called when a back end reports a lost device, before the timeline fails.
    fn on_device_lost(&self, _error: &Error) {}
}

/// The names that identify a timeline in logs.
#[derive(Default)]
pub(crate) struct Subject {
    pub(crate) device: String,
    pub(crate) stream: String,
    /// The name of the earliest work that has not passed. The timeline sets this field.
    pub(crate) work: Option<String>,
}

/// How a timeline learns of progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reporting {
    /// The back end calls `Timeline::advance`.
    Pushed,
    /// Waiters and the reactor query the [`Source`].
    Polled,
    /// Only the waiting task can query, so the reactor wakes that task whenever a query is due.
    ByWaiter,
}
