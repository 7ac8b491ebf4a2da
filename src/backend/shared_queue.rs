//! Recording or detecting what other libraries queue on a captured stream.

use std::sync::{Arc, OnceLock};

use super::Opaque;
use crate::error::{Error, Result};

/// Receives the reason why a capture must fail.
pub type CaptureFailure = Arc<OnceLock<Error>>;

/// A queue that code outside the crate can use through the driver's handle. No submission overlaps
/// a call of these methods.
pub trait SharedQueue {
    /// Starts watching for work that other code queues. Until [`unwatch`](Self::unwatch), such work
    /// does not run, and the queue reports it to `failure`. For the crate's own work, the queue
    /// pauses the watch in [`DriverCalls::begin`](super::DriverCalls::begin).
    fn watch(&self, failure: &CaptureFailure) -> Result<()>;

    /// Resumes the watch after a submission has paused it.
    fn resume_watching(&self);

    /// Ends the watch that [`watch`](Self::watch) started. `failure` does not change after this
    /// returns.
    fn unwatch(&self, failure: &CaptureFailure);

    /// Records what `call` queues on the watched queue. Returns the `captured` value of a
    /// [`Work::Foreign`](super::Work::Foreign), or `None` if nothing was queued.
    fn record(&self, call: &mut dyn FnMut() -> Result<()>) -> Result<Option<Opaque>>;
}
