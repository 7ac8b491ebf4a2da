//! Waiting for work to finish. Nothing here knows what kind of device does the work.

mod actions;
mod all;
mod backlog;
mod cost;
mod demand;
mod faults;
mod foreign;
mod future;
mod place;
mod policy;
#[cfg(test)]
mod policy_tests;
mod reactor;
mod source;
mod spin;
mod stats;
mod sync;
#[cfg(test)]
mod tests;
mod timeline;
mod wait;
mod wait_mode;
mod waiters;
mod watchdog;

use std::sync::Arc;

pub(crate) use backlog::Label;
pub(crate) use cost::{CostKey, Costs};
pub use future::Completion;
pub(crate) use place::Place;
pub(crate) use source::{Reporting, Source, Subject};
pub use stats::WorkStats;
pub(crate) use timeline::{Timeline, abort_count, reactor};
pub use wait_mode::WaitMode;
pub(crate) use watchdog::may_log;
pub use watchdog::set_slow_wait_age;

use crate::backend::{Progress, Report};
use crate::error::Error;

/// Returns the handle through which a back end reports to `timeline`.
pub(crate) fn progress(timeline: &Arc<Timeline>) -> Progress {
    Progress::reporting_to(Arc::clone(timeline), || reactor().ring())
}

impl Report for Arc<Timeline> {
    fn reach(&self, place: u64) {
        self.advance(place);
    }

    fn fault(&self, from: u64, error: Error) {
        self.fail(from, with_stream_name(self, error));
    }

    fn lose(&self, error: Error) {
        self.on_device_lost(&error);
        Timeline::lose(self, with_stream_name(self, error));
    }

    fn has_failed(&self, place: u64) -> bool {
        Timeline::has_failed(self, place)
    }
}

/// Logs a back end's error, unless the stream is already faulted. Returns the error, with the
/// stream's name added if it is an `Error::Fault`.
pub(crate) fn with_stream_name(timeline: &Timeline, error: Error) -> Error {
    let subject = timeline.subject();
    if !timeline.is_faulted() {
        watchdog::fault(&subject, &error);
    }
    match error {
        Error::Fault { message } => {
            Error::Fault { message: format!("on {}, {message}", subject.stream) }
        }
        other => other,
    }
}
