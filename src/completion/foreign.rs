//! Completions for the work of other libraries, which has no place on a stream of the crate.

use std::sync::{Arc, LazyLock};
use std::time::Instant;

use parking_lot::Mutex;

use super::{
    Completion, CostKey, Costs, Label, Place, Reporting, Source, Subject, Timeline, WaitMode,
};
use crate::error::Result;

struct Foreign<F> {
    device_type: &'static str,
    has_passed: F,
}

impl<F: Fn() -> Result<bool> + Send + Sync + 'static> Source for Foreign<F> {
    fn has_passed(&self, _: u64) -> Result<bool> {
        (self.has_passed)()
    }

    fn subject(&self) -> Option<Subject> {
        let device = self.device_type.into();
        Some(Subject { device, stream: "another library's".into(), work: None })
    }
}

impl Completion {
    /// Returns a completion that ends when `has_passed` gives `true` or an error. That function must
    /// not block. Waits with the same `kind` are expected to take about the same time.
    pub(crate) fn polling(
        device_type: &'static str,
        kind: usize,
        has_passed: impl Fn() -> Result<bool> + Send + Sync + 'static,
    ) -> Self {
        static COSTS: LazyLock<Arc<Mutex<Costs>>> = LazyLock::new(Arc::default);

        let timeline = Timeline::new(Reporting::Polled, Arc::clone(&COSTS));
        timeline.set_source(Foreign { device_type, has_passed });
        timeline.backlog.lock().push(1, Label::new("", CostKey::of(kind)), Instant::now(), 0);
        Self::through(Place::new(timeline, 1), WaitMode::Adaptive)
    }
}
