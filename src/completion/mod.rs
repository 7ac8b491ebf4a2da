//! Waiting for work to finish. Nothing here knows what kind of device does the work.

mod future;
mod place;
mod policy;
#[cfg(test)]
mod policy_tests;
mod reactor;
mod sync;
#[cfg(test)]
mod tests;
mod timeline;
mod wait;
mod watchdog;

use std::sync::Arc;

pub use future::Completion;
pub(crate) use place::Place;
pub(crate) use policy::Forecast;
pub use policy::WaitMode;
pub(crate) use timeline::{Reporting, Source, Subject, Timeline};
pub use watchdog::set_slow_wait_age;

use crate::backend::{Progress, Report};
use crate::error::Error;

/// The handle through which a back end reports to `timeline`.
pub(crate) fn progress(timeline: &Arc<Timeline>) -> Progress {
    Progress::new(Arc::clone(timeline), || sync::reactor().ring())
}

impl Report for Arc<Timeline> {
    fn reach(&self, place: u64) {
        self.advance(place);
    }

    fn fail(&self, from: u64, error: Error) {
        watchdog::fault(self, &error);
        Timeline::fail(self, from, error);
    }

    fn lose(&self, error: Error) {
        watchdog::fault(self, &error);
        Timeline::lose(self, error);
    }

    fn failed_from(&self) -> Option<u64> {
        Timeline::failed_from(self)
    }
}
