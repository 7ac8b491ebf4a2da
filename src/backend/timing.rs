//! Measuring the device's time.

use std::any::Any;
use std::sync::Arc;

use crate::error::Result;

/// A queue that can record the device's time, for timed events and traces.
pub trait Timing {
    /// Queues an entry that records the time at which the device reaches it.
    fn timestamp(&self) -> Result<Arc<dyn Timestamp>>;
}

/// A moment on a device's clock.
pub trait Timestamp: Any + Send + Sync {
    /// Returns the milliseconds from this timestamp to `end`, which are negative if `end` is
    /// earlier. Both timestamps come from queues of the same device, and both have passed.
    fn elapsed_ms(&self, end: &dyn Timestamp) -> Result<f32>;
}
