//! Recording a stream's work as a graph.

use super::Stream;
use crate::capture;
use crate::error::Result;
use crate::graph::{Graph, GraphPool};

impl Stream {
    /// Calls `f` with this stream current, and records the work that it queues instead of running
    /// it. Nothing runs until [`Graph::launch`].
    ///
    /// Everything that `f` queues through this crate is recorded, on any stream of the device. Each
    /// stream is a branch of the graph, and all branches are joined at the end. Work that other
    /// threads queue through this crate runs as usual.
    ///
    /// Arguments are recorded by value, and buffers by address; see [`Graph::set`] and
    /// [`Graph::rebind`]. A buffer that is made and dropped inside `f` is a temporary, and later
    /// temporaries reuse its memory. A buffer that outlives `f` has its own memory, and holds the
    /// value that it was made with until the first launch.
    ///
    /// Other libraries' work is recorded if a [`ForeignCall`](crate::cuda::ForeignCall) queues it.
    ///
    /// # Errors
    ///
    /// Returns the error of `f`. An error or a panic ends the capture, and leaves all streams as
    /// they were.
    ///
    /// Inside `f`, any operation that cannot be recorded fails with
    /// [`Error::Capture`](crate::Error::Capture): a wait on the host for captured work, a captured
    /// stream's wait for pending work outside the capture, host functions, gates, timed events,
    /// `keep_alive`, `clear_fault`, copies of ordinary memory or between devices, work on another
    /// device, and a second capture. The whole capture fails with that error if other code uses a
    /// captured stream without a `ForeignCall`, or if CUDA cannot record a `ForeignCall`.
    pub fn capture(&self, f: impl FnOnce() -> Result<()>) -> Result<Graph> {
        GraphPool::new(self.device()).capture(self, f)
    }

    /// Whether work that this thread queues on this stream now is recorded in a graph.
    ///
    /// A graph replays a launch on whatever its buffers hold at the time of the replay. So a safe
    /// function that checks a buffer's contents before an `unsafe` launch must refuse to be
    /// captured:
    ///
    /// ```
    /// # use gpu_futures::{Device, Error, Result, Stream, current_stream};
    /// fn checked_gather() -> Result<()> {
    ///     if current_stream()?.is_capturing() {
    ///         return Err(Error::Capture { what: "capture a gather, whose indices are checked once" });
    ///     }
    ///     // The launch follows here.
    ///     Ok(())
    /// }
    /// assert!(Stream::new(&Device::best()?)?.capture(checked_gather).is_err());
    /// # Ok::<(), Error>(())
    /// ```
    pub fn is_capturing(&self) -> bool {
        capture::is_on(self.device())
    }
}
