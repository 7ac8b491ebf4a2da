//! A place on a timeline.

use std::sync::Arc;

use super::actions;
use super::faults::{Claim, Fault};
use super::timeline::Timeline;
use crate::error::Result;
use crate::util::{fork, offload};

/// The index of one submission on a stream. Places pass in order.
#[derive(Clone)]
pub(crate) struct Place {
    pub(crate) timeline: Arc<Timeline>,
    /// Change it only through [`move_to`](Self::move_to), which keeps the claim right.
    pub(crate) number: u64,
    claim: Option<Claim>,
}

impl Place {
    #[inline]
    pub(crate) fn new(timeline: Arc<Timeline>, number: u64) -> Self {
        Self { claim: timeline.claim(number), timeline, number }
    }

    /// Becomes `other`, which is on the same timeline. This spares a clone's reference count.
    #[inline]
    pub(crate) fn move_to(&mut self, other: &Self) {
        self.number = other.number;
        self.claim.clone_from(&other.claim);
    }

    pub(crate) fn is_on(&self, timeline: &Arc<Timeline>) -> bool {
        Arc::ptr_eq(&self.timeline, timeline)
    }

    /// Whether the device is known to be finished with this work's memory.
    pub(crate) fn has_passed(&self) -> bool {
        self.number <= self.timeline.passed()
    }

    /// Whether the work is known to have failed.
    pub(crate) fn has_failed(&self) -> bool {
        self.timeline.has_failed(self.number)
    }

    /// Whether the work is known to have succeeded.
    pub(crate) fn succeeded(&self) -> bool {
        self.has_passed() && !self.has_failed()
    }

    /// Whether the stream's faults were cleared after this place, so that later places can succeed
    /// even if this one fails.
    pub(crate) fn is_cleared(&self) -> bool {
        self.number <= self.timeline.cleared()
    }

    pub(crate) fn fault(&self) -> Option<Fault> {
        self.timeline.fault(self.number)
    }

    pub(crate) fn outcome(&self) -> Option<Result<()>> {
        self.timeline.outcome(self.number)
    }

    /// Like [`outcome`](Self::outcome), but queries the device.
    pub(crate) fn query(&self) -> Option<Result<()>> {
        if fork::is_child() {
            return Some(fork::check());
        }
        let asked = self.timeline.refresh(self.number, self.number);
        self.outcome().or(asked.err().map(Err))
    }

    /// Calls [`query`](Self::query) if that cannot block, and otherwise `outcome`.
    pub(crate) fn try_query(&self) -> Option<Result<()>> {
        if query_may_block() && !fork::is_child() { self.outcome() } else { self.query() }
    }

    /// Finds how far the device has got towards this place, if that cannot block.
    pub(crate) fn try_refresh(&self) {
        if !query_may_block() {
            // An error is the next waiter's to report.
            let _ = self.timeline.refresh(0, self.number);
        }
    }

    /// See [`Timeline::after`].
    pub(crate) fn after(&self, action: impl FnOnce() + Send + 'static) {
        if fork::is_child() {
            std::mem::forget(action)
        } else {
            self.timeline.after(self.number, action)
        }
    }

    /// Like [`after`](Self::after), once all of `places` have passed.
    pub(crate) fn after_all(mut places: Vec<Self>, action: impl FnOnce() + Send + 'static) {
        match places.pop() {
            Some(place) => place.after(|| Self::after_all(places, action)),
            None => action(),
        }
    }

    /// Like [`after`](Self::after), and passes the work's result to `action`.
    pub(crate) fn then(&self, action: impl FnOnce(Result<()>) + Send + 'static) {
        let place = self.clone();
        self.after(move || action(place.outcome().unwrap_or(Ok(()))));
    }
}

/// An action must not block in the driver, since the next action may release a hold.
fn query_may_block() -> bool {
    offload::is_stalling() || actions::is_running()
}
