//! Measuring the device's time.

use std::any::Any;
use std::sync::Arc;

use crate::error::Result;

/// A queue that can note the device's time, for timed events and traces.
pub trait Timing {
    /// Queues an entry that notes the time at which the device reaches it.
    fn timestamp(&self) -> Result<Arc<dyn Timestamp>>;
}

/// A moment on a device's clock.
pub trait Timestamp: Any + Send + Sync {
    /// The signed milliseconds from this moment to `end`. Both come from queues of one device, and
    /// both have passed.
    fn elapsed_ms(&self, end: &dyn Timestamp) -> Result<f32>;
}
