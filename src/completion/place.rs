//! A place on a timeline.

use std::sync::Arc;

use super::actions;
use super::faults::{Claim, Fault};
use super::timeline::Timeline;
use crate::error::Result;
use crate::util::{fork, offload};

/// The index of one submission on a stream. Places pass in order.
pub(crate) struct Place {
    pub(crate) timeline: Arc<Timeline>,
    /// Change the number only through [`move_to`](Self::move_to), which also updates the claim.
    pub(crate) number: u64,
    claim: Option<Claim>,
}

impl Place {
    #[inline]
    pub(crate) fn new(timeline: Arc<Timeline>, number: u64) -> Self {
        timeline.demand.request(number);
        Self::of_submission(timeline, number)
    }

    /// Returns the place that a submission gives to its caller. Unlike [`new`](Self::new), this
    /// does not count as a request for the place.
    #[inline]
    pub(crate) fn of_submission(timeline: Arc<Timeline>, number: u64) -> Self {
        Self { claim: timeline.claim(number), timeline, number }
    }

    /// Makes this place equal to `other`, which must be on the same timeline. Unlike a clone, this
    /// does not change the timeline's reference count, and is not a request for the place.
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
        self.timeline.demand.request(self.number);
        let asked = self.timeline.refresh(self.number, self.number);
        self.outcome().or(asked.err().map(Err))
    }

    /// Calls [`query`](Self::query) if that cannot block, and otherwise `outcome`.
    pub(crate) fn try_query(&self) -> Option<Result<()>> {
        if query_may_block() && !fork::is_child() { self.outcome() } else { self.query() }
    }

    /// Queries the device's progress up to this place, unless the query could block.
    pub(crate) fn try_refresh(&self) {
        if !query_may_block() {
            // An error is ignored here, because the next waiter repeats the query and reports it.
            let _ = self.timeline.refresh(0, self.number);
        }
    }

    /// See [`Timeline::after`].
    pub(crate) fn after(&self, action: impl FnOnce() + Send + 'static) {
        if fork::is_child() {
            std::mem::forget(action)
        } else {
            self.timeline.demand.request(self.number);
            self.timeline.after(self.number, action)
        }
    }

    /// Like [`after`](Self::after), but runs `action` once all of `places` have passed.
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

impl Clone for Place {
    fn clone(&self) -> Self {
        self.timeline.demand.request(self.number);
        let Self { timeline, number, claim } = self;
        Self { timeline: Arc::clone(timeline), number: *number, claim: claim.clone() }
    }
}

/// Whether this thread must avoid a query, because the query could block. An action always avoids
/// queries: the driver may wait for a hold that only the next action releases.
fn query_may_block() -> bool {
    offload::is_stalling() || actions::is_running()
}
