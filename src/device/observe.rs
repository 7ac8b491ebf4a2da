//! Reports submissions to `tracing` and the trace log. Usually this costs a few atomic loads.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use smol_str::SmolStr;
use tracing::Level;

use super::stream_state::StreamState;
use super::trace_log::{self, Entry, WorkEntry};
use crate::backend::Timestamp;
use crate::completion::may_log;

/// A submission that takes this long while many are pending is assumed to have blocked on a full
/// queue.
const BLOCKED: Duration = Duration::from_millis(1);

/// The tracing state of a submission. It is created only if the submission may be logged or
/// recorded.
pub(crate) struct Observed {
    name: SmolStr,
    began: Instant,
    /// How many submissions were pending, including this one.
    depth: u64,
    start: Option<Arc<dyn Timestamp>>,
    end: Option<Arc<dyn Timestamp>>,
}

impl Observed {
    /// Whether anything would be reported of the submission at `place`.
    #[inline]
    pub(crate) fn is_wanted(stream: &StreamState, place: u64) -> bool {
        let may_warn =
            || may_be_full(stream, depth(stream, place)) && !stream.has_blocked.load(Relaxed);
        trace_log::is_on() || may_log(Level::TRACE) || (may_log(Level::WARN) && may_warn())
    }

    /// Starts observing a submission. Call this with the submit lock held, just before the work is
    /// queued.
    pub(crate) fn start(stream: &StreamState, name: &SmolStr, place: u64) -> Self {
        let began = Instant::now();
        let start = trace_log::is_on().then(|| timestamp(stream)).flatten();
        Self { name: name.clone(), began, depth: depth(stream, place), start, end: None }
    }

    /// Whether [`start`](Self::start) queued a timestamp.
    pub(crate) fn is_timed(&self) -> bool {
        self.start.is_some()
    }

    /// Queues the end timestamp, if there is a start timestamp. Call this with the submit lock
    /// held, just before the place is marked.
    pub(crate) fn end(&mut self, stream: &StreamState) {
        self.end = self.start.as_ref().and_then(|_| timestamp(stream));
    }

    /// Reports the submission to `tracing` and the trace log. Call this with the submit lock
    /// released, since a `tracing` subscriber may run arbitrary code.
    pub(crate) fn report(self, state: &StreamState, place: u64) {
        let Self { name, began, depth, start, end } = self;
        let device = &*state.device.name;
        let stream = &*state.title;
        let work = &*name;
        tracing::trace!(device, stream, work, place, "submitted");
        if may_be_full(state, depth)
            && began.elapsed() >= BLOCKED
            && !state.has_blocked.swap(true, Relaxed)
        {
            let blocked = began.elapsed();
            let cure = "await `Stream::ready` between batches";
            tracing::warn!(
                device,
                stream,
                work,
                ?blocked,
                cure,
                "a submission blocked on a full queue"
            );
        }
        if let Some((start, end)) = start.zip(end) {
            let track = state.track();
            let place = state.place(place);
            trace_log::add(Entry::Work(WorkEntry {
                track,
                name,
                place,
                submitted: began,
                start,
                end,
            }));
        }
    }
}

#[inline]
fn depth(stream: &StreamState, place: u64) -> u64 {
    place.saturating_sub(stream.timeline.passed())
}

#[inline]
fn may_be_full(stream: &StreamState, pending: u64) -> bool {
    pending >= stream.backlog_limit() && stream.queue.driver_calls().is_some()
}

fn timestamp(stream: &StreamState) -> Option<Arc<dyn Timestamp>> {
    stream.queue.timing()?.timestamp().ok()
}

pub(crate) fn stream_waited(from: (u64, u64), to: (u64, u64)) {
    if trace_log::is_on() {
        trace_log::add(Entry::StreamWait { from, to });
    }
}
