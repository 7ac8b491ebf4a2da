//! A queue that fails every submission with a stored error. A function that returns a stream and
//! not a `Result` uses this queue to report its error later.

use crate::backend::{Hold, Memory, Queue, Work};
use crate::error::{Error, Result};

pub(super) struct RefusingQueue(pub(super) Error);

// SAFETY: nothing is ever queued, and no place is ever marked.
unsafe impl Queue for RefusingQueue {
    fn alloc(&self, _: usize) -> Result<Memory> {
        Err(self.0.clone())
    }

    unsafe fn submit(&self, _: &Work<'_>) -> Result<()> {
        Err(self.0.clone())
    }

    fn hold(&self) -> Result<Hold> {
        Err(self.0.clone())
    }

    fn mark(&self, _: u64, _: bool) {
        unreachable!("no submission can begin");
    }
}
