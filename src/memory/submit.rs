//! Queueing work behind exactly the earlier uses of its memory that it could race with.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::MutexGuard;
use smallvec::SmallVec;

use super::allocation::Allocation;
use super::uses::Hazard;
use super::{Access, recording};
use crate::backend::Work;
use crate::completion::{Completion, Place};
use crate::device::submission::{Reason, Submission};
use crate::error::{Error, Result};
use crate::stream::Stream;

/// One allocation that a submission touches.
#[derive(Clone, Copy)]
pub struct Use<'a> {
    pub(crate) allocation: &'a Arc<Allocation>,
    pub(crate) access: Access,
}

impl<'a> Use<'a> {
    pub(crate) fn read(allocation: &'a Arc<Allocation>) -> Self {
        Self { allocation, access: Access::Read }
    }

    pub(crate) fn update(allocation: &'a Arc<Allocation>) -> Self {
        Self { allocation, access: Access::Update }
    }

    /// A write of every byte.
    pub(crate) fn overwrite(allocation: &'a Arc<Allocation>) -> Self {
        Self { allocation, access: Access::Overwrite { start: 0, end: allocation.bytes } }
    }

    pub(crate) fn writes(&self) -> bool {
        self.access.writes()
    }
}

impl std::fmt::Debug for Use<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Use").field("access", &self.access).finish_non_exhaustive()
    }
}

fn is_replayed(used: &Use<'_>) -> bool {
    used.allocation.is_replayed.load(Relaxed)
}

/// Stands in for the borrow checker on memory that a graph can use at any time: shuts out other
/// submissions, and refuses a race with the host.
fn take_turns<'a>(uses: &[Use<'a>]) -> Result<SmallVec<[MutexGuard<'a, ()>; 4]>> {
    let mut shared: SmallVec<[_; 4]> = uses.iter().copied().filter(is_replayed).collect();
    // By address, so that two submissions cannot deadlock. Of equals, a write is the one kept.
    shared.sort_unstable_by_key(|used| (Arc::as_ptr(used.allocation), !used.writes()));
    shared.dedup_by_key(|used| Arc::as_ptr(used.allocation));
    let take = |Use { allocation, access }: Use<'a>| {
        let turn = allocation.turn.lock();
        if allocation.is_pinned && allocation.uses.lock().host.conflicts(access.writes()) {
            let reason =
                "the host is using a pinned buffer of it; drop what `read` or `write` gave";
            return Err(Error::invalid("launch of a graph", reason));
        }
        Ok(turn)
    };
    shared.into_iter().map(take).collect()
}

impl Stream {
    /// Queues `work`, or records it if this thread's capture claims it.
    ///
    /// # Safety
    ///
    /// `uses` cover all of the work's regions, which this stream's device can reach. During the
    /// call nobody else uses an allocation that is written, except on this stream. The operands
    /// agree as [`Work`] describes, and a launch is sound.
    pub(crate) unsafe fn submit(&self, work: &Work<'_>, uses: &[Use<'_>]) -> Result<Completion> {
        // SAFETY: the caller's promise.
        unsafe { self.submit_at(work, uses) }.map(|place| self.state().completion(place))
    }

    /// Like [`submit`](Self::submit), and returns the place.
    ///
    /// # Safety
    ///
    /// That of [`submit`](Self::submit).
    pub(crate) unsafe fn submit_at(&self, work: &Work<'_>, uses: &[Use<'_>]) -> Result<Place> {
        if recording::claims(Some(self.state()), uses) {
            return recording::record(self.state(), std::iter::once(work), uses);
        }
        self.ordered(work.name(), uses, |submission| {
            // SAFETY: the caller's promise; `ordered` keeps other streams off the memory, and the
            // pool keeps it allocated.
            submission.queue(|queue| unsafe { queue.submit(work) })
        })
    }

    /// Calls `queue` in a submission that is ordered against the other uses of the same memory.
    pub(crate) fn ordered(
        &self,
        name: &str,
        uses: &[Use<'_>],
        queue: impl FnOnce(&mut Submission<'_>) -> Result<()>,
    ) -> Result<Place> {
        let state = self.state();
        state.device.check()?;
        recording::refuse(Some(state), uses, "capture another library's work")?;
        let _turns = uses.iter().any(is_replayed).then(|| take_turns(uses)).transpose()?;
        let mut submission = state.begin()?;
        // Collected first: a wait can block on a full queue, and must not hold a buffer's lock.
        let mut hazards = SmallVec::<[Hazard; 4]>::new();
        for used in uses {
            used.allocation.uses.lock().hazards(Some(state), used.access, &mut hazards);
        }
        // Sources first, and the latest first, which makes many of the other waits needless.
        hazards.sort_unstable_by_key(|hazard| Reverse((hazard.is_source, hazard.place.number)));
        for Hazard { place, is_source } in &hazards {
            submission.wait(place, if *is_source { Reason::Data(name) } else { Reason::Order })?;
        }
        submission.name(name);
        let outcome = queue(&mut submission);
        if outcome.is_err() && !submission.has_queued() {
            return outcome.map(|()| submission.finish());
        }
        let place = submission.finish_with(|place| {
            for used in uses {
                let access = if outcome.is_ok() { used.access } else { used.access.cut_short() };
                used.allocation.uses.lock().note(place, access);
            }
        });
        outcome.map(|()| place)
    }
}
