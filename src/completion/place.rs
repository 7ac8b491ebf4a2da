//! A place on a timeline.

use std::sync::Arc;

use super::timeline::Timeline;
use crate::error::Result;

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

    /// Whether the work is known to have ended well.
    pub(crate) fn succeeded(&self) -> bool {
        self.has_passed() && self.timeline.failed_from().is_none_or(|from| self.number < from)
    }

    pub(crate) fn outcome(&self) -> Option<Result<()>> {
        self.timeline.outcome(self.number)
    }

    /// Like [`outcome`](Self::outcome), but asks the device.
    pub(crate) fn query(&self) -> Option<Result<()>> {
        let asked = self.timeline.refresh(self.number, self.number);
        self.outcome().or(asked.err().map(Err))
    }

    /// See [`Timeline::after`].
    pub(crate) fn after(&self, action: impl FnOnce() + Send + 'static) {
        self.timeline.after(self.number, action);
    }

    /// Like [`after`](Self::after), for an action that wants to know how the work ended.
    pub(crate) fn then(&self, action: impl FnOnce(Result<()>) + Send + 'static) {
        let place = self.clone();
        self.after(move || action(place.outcome().unwrap_or(Ok(()))));
    }

    /// Blocks until the place has passed, even if it has failed before that.
    pub(crate) fn block_until_passed(&self) {
        let (sender, receiver) = std::sync::mpsc::channel::<()>();
        self.after(|| drop(sender));
        let _ = receiver.recv();
    }
}
