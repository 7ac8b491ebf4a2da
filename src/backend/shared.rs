//! Capturing what other libraries queue on a stream.

use super::Opaque;
use crate::error::Result;

/// A queue that other code can reach by its driver's handle. The crate calls `divert`, then
/// `begin_capture` and `end_capture` in turn on one thread, and then `restore`.
pub trait SharedQueue {
    /// Whether other code has been given the handle.
    fn is_lent(&self) -> bool;

    /// An error if other code's work here could only be refused.
    fn check_capturable(&self) -> Result<()>;

    /// Whether the device's default stream must be diverted too.
    fn blocks_default_stream(&self) -> Result<bool>;

    /// Sends the crate's own work another way, in order with what is queued so far. No submission
    /// overlaps this call or [`restore`](Self::restore).
    fn divert(&self) -> Result<()>;

    /// Undoes [`divert`](Self::divert).
    fn restore(&self);

    /// Has the driver record other code's work instead of running it.
    fn begin_capture(&self) -> Result<()>;

    /// Ends that, even after an error. Returns what [`Work::Foreign`](super::Work::Foreign) takes,
    /// unless nothing was queued.
    fn end_capture(&self) -> Result<Option<Opaque>>;
}
