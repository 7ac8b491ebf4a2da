//! Borrows another library's memory for one of this crate's launches or copies.
//!
//! That library orders and frees the memory on its own stream. So the crate's work waits for that
//! stream, and that stream then waits for the crate's work. Both waits are queued during the call
//! that queues the work.

use std::fmt;
use std::sync::Arc;

use crate::backend::Queue;
use crate::capture;
use crate::completion::{Place, WaitMode};
use crate::device::allocation::{Allocation, Use};
use crate::device::uses::Access;
use crate::error::Result;
use crate::stream::Stream;
use crate::submit::{Reason, Submission};

type Notify = Box<dyn Fn(&dyn Queue) -> Result<()> + Send + Sync>;

pub struct Loan {
    /// Uses of this allocation are ordered after the work that was queued on the `owner` stream
    /// when the loan began.
    pub(crate) allocation: Arc<Allocation>,
    pub(crate) access: Access,
    pub(crate) owner: Stream,
    /// Makes the library's other streams wait for the crate's work too. It is called with the queue
    /// of `owner`, after that queue has been ordered behind the work.
    pub(crate) notify: Option<Notify>,
}

impl Loan {
    pub(crate) fn as_use(&self) -> Use<'_> {
        Use { allocation: &self.allocation, access: self.access }
    }

    /// Calls `queue`, which may queue work on the memory of `loans`. Afterwards, even if `queue`
    /// fails or panics, orders each owner's stream after that work.
    pub(crate) fn during<R>(loans: &[Arc<Self>], queue: impl FnOnce() -> Result<R>) -> Result<R> {
        struct GiveBack<'a>(&'a [Arc<Loan>]);

        impl Drop for GiveBack<'_> {
            fn drop(&mut self) {
                self.0.iter().for_each(|loan| loan.give_back());
            }
        }

        Self::refuse_capture()?;
        let _give_back = GiveBack(loans);
        queue()
    }

    /// Returns an error during a capture, because a graph could not keep the memory allocated.
    pub(crate) fn refuse_capture() -> Result<()> {
        capture::refuse("use another library's slice during a capture")
    }

    /// Ends the loan by ordering the owner's stream after the crate's work on the memory.
    fn give_back(&self) {
        let (pending, sources) = {
            let uses = self.allocation.uses.lock();
            (uses.pending(), Vec::from_iter(uses.sources().cloned()))
        };
        let join = || {
            let mut submission = Submission::begin(self.owner.state())?;
            // The slice has no record of faults, so its stream inherits the faults of the work that
            // wrote the slice.
            if self.access.writes() {
                sources.iter().try_for_each(|place| submission.wait(place, Reason::Wait))?;
            }
            pending.iter().try_for_each(|place| submission.wait(place, Reason::Order))?;
            self.notify.iter().try_for_each(|notify| submission.queue(notify))
        };
        if join().is_err() {
            // The waits could not be queued, and the owner may free the memory as soon as this
            // function returns. So block until the work has passed.
            pending.iter().for_each(|place| _ = place.settle(WaitMode::Poll));
            if let Some(fault) =
                sources.iter().find_map(Place::fault).filter(|_| self.access.writes())
            {
                self.owner.state().timeline.fail(0, fault);
            }
        }
    }
}

impl fmt::Debug for Loan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loan").field("owner", &self.owner).finish_non_exhaustive()
    }
}
