//! Recording or detecting what other libraries queue on a captured stream.

use std::sync::{Arc, OnceLock};

use super::Opaque;
use crate::error::{Error, Result};

/// Receives the reason why a capture must fail.
pub type CaptureFailure = Arc<OnceLock<Error>>;

/// A queue that other code can reach by its driver's handle. No submission overlaps a call of
/// these methods.
pub trait SharedQueue {
    /// Keeps other code's work from running until [`unwatch`](Self::unwatch), and reports such work
    /// to `failure`. The queue pauses this for the crate's own work, in
    /// [`DriverCalls::begin`](super::DriverCalls::begin).
    fn watch(&self, failure: &CaptureFailure) -> Result<()>;

    /// Ends the pause after a submission.
    fn resume_watching(&self);

    /// Undoes [`watch`](Self::watch). `failure` is final when this returns.
    fn unwatch(&self, failure: &CaptureFailure);

    /// Records what `call` queues on the watched queue. Returns what
    /// [`Work::Foreign`](super::Work::Foreign) takes, unless nothing was queued.
    fn record(&self, call: &mut dyn FnMut() -> Result<()>) -> Result<Option<Opaque>>;
}
