//! Pausing a stream.

use std::fmt;

use parking_lot::Mutex;

use crate::backend::Hold;
use crate::completion::{CostKey, Label};
use crate::error::Result;
use crate::stream::Stream;
use crate::submit::Submission;

/// Holds back a stream's later work, on any device, until the gate is opened or dropped.
///
/// ```
/// # use gpu_futures::{Device, Result, Stream, testing::Gate};
/// # #[tokio::main] async fn main() -> Result<()> {
/// let stream = Stream::new(&Device::best()?)?;
/// let gate = Gate::hold(&stream)?;
/// assert!(!stream.query()?);
/// gate.open();
/// stream.await
/// # }
/// ```
///
/// On CUDA a held stream occupies one of 8 hardware queues, so hold at most four at once. A stream
/// that waits for another device or for a gated stream also counts as held, and may count twice.
/// Loading a kernel and calling `trim` both wait for held streams, so do them before you hold a
/// stream.
#[must_use = "the gate opens when it is dropped"]
pub struct Gate(Mutex<Option<Hold>>);

impl Gate {
    /// Holds `stream` at the end of the work queued so far.
    pub fn hold(stream: &Stream) -> Result<Self> {
        let mut submission = Submission::begin(stream.state())?;
        submission.label(Label::new("gate", CostKey::of("gate")));
        Ok(Self(Mutex::new(Some(submission.finish_held()?))))
    }

    /// Lets the stream continue. Opening the gate again does nothing.
    pub fn open(&self) {
        let hold = self.0.lock().take();
        drop(hold);
    }
}

impl fmt::Debug for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gate").field("open", &self.0.lock().is_none()).finish()
    }
}
