//! Another library's memory, in a launch or a copy of this crate's.
//!
//! That library orders and frees the memory on a stream of its own. So the work waits for that
//! stream, and that stream then waits for the work, all within the call that queues it.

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
    /// Its uses follow the work that the owner's stream had at the start of the loan.
    pub(crate) allocation: Arc<Allocation>,
    pub(crate) access: Access,
    pub(crate) owner: Stream,
    /// Tells the library's other streams of the work, which the owner's queue has waited for.
    pub(crate) notify: Option<Notify>,
}

impl Loan {
    pub(crate) fn as_use(&self) -> Use<'_> {
        Use { allocation: &self.allocation, access: self.access }
    }

    /// Calls `queue`, which may queue work on the memory of `loans`.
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

    /// A graph could not keep the memory allocated.
    pub(crate) fn refuse_capture() -> Result<()> {
        capture::refuse("use another library's slice during a capture")
    }

    fn give_back(&self) {
        let (pending, sources) = {
            let uses = self.allocation.uses.lock();
            (uses.pending(), Vec::from_iter(uses.sources().cloned()))
        };
        let join = || {
            let mut submission = Submission::begin(self.owner.state())?;
            // The slice has no record of faults, so its stream inherits those of the work that wrote it.
            if self.access.writes() {
                sources.iter().try_for_each(|place| submission.wait(place, Reason::Wait))?;
            }
            pending.iter().try_for_each(|place| submission.wait(place, Reason::Order))?;
            self.notify.iter().try_for_each(|notify| submission.queue(notify))
        };
        if join().is_err() {
            // The owner may free the memory as soon as this returns, so nothing is left but to block.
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
