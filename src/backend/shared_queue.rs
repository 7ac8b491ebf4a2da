//! Recording or detecting what other libraries queue on a captured stream.

use std::sync::{Arc, OnceLock};

use super::Opaque;
use crate::error::{Error, Result};

/// Receives the reason why a capture must fail.
pub type CaptureFailure = Arc<OnceLock<Error>>;

/// A queue that code outside the crate can use through the driver's handle. No submission overlaps
/// a call of these methods.
pub trait SharedQueue {
    /// Starts watching for work that other code queues. Until [`stop_intercepting`](Self::stop_intercepting), such work
    /// does not run, and the queue reports it to `failure`. For the crate's own work, the queue
    /// pauses the watch in [`DriverCalls::begin`](super::DriverCalls::begin).
    fn intercept(&self, failure: &CaptureFailure) -> Result<()>;

    /// Resumes the watch after a submission has paused it.
    fn resume_intercepting(&self);

    /// Ends the watch that [`intercept`](Self::intercept) started. `failure` does not change after this
    /// returns.
    fn stop_intercepting(&self, failure: &CaptureFailure);

    /// Records what `call` queues on the watched queue. Returns the `captured` value of a
    /// [`Work::Foreign`](super::Work::Foreign), or `None` if nothing was queued.
    fn record(&self, call: &mut dyn FnMut() -> Result<()>) -> Result<Option<Opaque>>;
}
