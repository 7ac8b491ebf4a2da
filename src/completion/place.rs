//! A place on a timeline.

use std::sync::Arc;

use super::actions;
use super::faults::Fault;
use super::timeline::Timeline;
use crate::error::Result;
use crate::{fork, offload};

/// The end of one submission, and so of all before it on the same stream.
#[derive(Clone)]
pub(crate) struct Place {
    pub(crate) timeline: Arc<Timeline>,
    pub(crate) number: u64,
}

impl Place {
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

    /// Whether the work is known to have ended well.
    pub(crate) fn succeeded(&self) -> bool {
        self.has_passed() && !self.has_failed()
    }

    /// Whether its stream's faults have been cleared since, so that later places there can succeed
    /// where this one fails.
    pub(crate) fn is_cleared(&self) -> bool {
        self.number <= self.timeline.cleared()
    }

    pub(crate) fn fault(&self) -> Option<Fault> {
        self.timeline.fault(self.number)
    }

    pub(crate) fn outcome(&self) -> Option<Result<()>> {
        self.timeline.outcome(self.number)
    }

    /// Like [`outcome`](Self::outcome), but asks the device.
    pub(crate) fn query(&self) -> Option<Result<()>> {
        if fork::is_child() {
            return Some(fork::check());
        }
        let asked = self.timeline.refresh(self.number, self.number);
        self.outcome().or(asked.err().map(Err))
    }

    /// Like [`query`](Self::query) where that cannot block, and else like `outcome`.
    pub(crate) fn try_query(&self) -> Option<Result<()>> {
        // The next action may let a held stream go, so this one must not wait for a driver.
        let may_block = offload::is_stalling() || actions::is_running();
        if may_block && !fork::is_child() { self.outcome() } else { self.query() }
    }

    /// See [`Timeline::after`].
    pub(crate) fn after(&self, action: impl FnOnce() + Send + 'static) {
        match fork::is_child() {
            true => std::mem::forget(action),
            false => self.timeline.after(self.number, action),
        }
    }

    /// Like [`after`](Self::after), once all of `places` have passed.
    pub(crate) fn after_all(mut places: Vec<Self>, action: impl FnOnce() + Send + 'static) {
        match places.pop() {
            Some(place) => place.after(|| Self::after_all(places, action)),
            None => action(),
        }
    }

    /// Like [`after`](Self::after), for an action that wants to know how the work ended.
    pub(crate) fn then(&self, action: impl FnOnce(Result<()>) + Send + 'static) {
        let place = self.clone();
        self.after(move || action(place.outcome().unwrap_or(Ok(()))));
    }
}
