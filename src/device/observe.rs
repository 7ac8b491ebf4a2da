//! What submissions and waits tell `tracing` and the log. With neither listening, it costs
//! two loads.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use smol_str::SmolStr;
use tracing::Level;

use super::stream_state::StreamState;
use super::trace_log::{self, Entry, Track, WorkEntry};
use crate::backend::Opaque;
use crate::completion::Subject;

/// A submission that takes this long behind this many others has met a full queue.
const BLOCKED: (Duration, u64) = (Duration::from_millis(1), 256);
/// How many pending submissions of a stream keep their names.
const NAMED: usize = 1024;

/// What a stream keeps so as to explain itself.
#[derive(Default)]
pub(super) struct Notes {
    /// Places that may not have passed, with their work's name.
    pending: Mutex<VecDeque<(u64, SmolStr)>>,
    has_blocked: AtomicBool,
}

/// A submission that somebody is interested in.
pub(super) struct Observed {
    name: SmolStr,
    began: Instant,
    /// How many submissions were ahead of it.
    depth: u64,
    start: Option<Opaque>,
    end: Option<Opaque>,
}

impl Observed {
    /// Call it with the stream's turn held, just before the work is queued.
    #[inline]
    pub(super) fn start(stream: &StreamState, name: &str, place: u64) -> Option<Self> {
        let is_recorded = trace_log::is_on();
        (is_recorded || tracing::enabled!(Level::WARN)).then(|| Self {
            name: name.into(),
            began: Instant::now(),
            depth: place.saturating_sub(stream.timeline.passed()),
            start: is_recorded.then(|| stream.queue.timestamp().ok()).flatten(),
            end: None,
        })
    }

    /// Whether [`start`](Self::start) queued something.
    pub(super) fn is_timed(&self) -> bool {
        self.start.is_some()
    }

    /// Call it with the stream's turn held, just before the mark.
    pub(super) fn end(&mut self, stream: &StreamState, place: u64) {
        self.end = self.start.as_ref().and_then(|_| stream.queue.timestamp().ok());
        let (mut pending, passed) = (stream.notes.pending.lock(), stream.timeline.passed());
        while pending.front().is_some_and(|&(place, _)| place <= passed) {
            pending.pop_front();
        }
        if pending.len() < NAMED {
            pending.push_back((place, self.name.clone()));
        }
    }

    /// Call it with the turn released, since a subscriber may do anything.
    pub(super) fn report(self, state: &StreamState, place: u64) {
        let Self { name, began, depth, start, end } = self;
        let (device, stream, work) = (&*state.device.name, &*state.title, &*name);
        tracing::trace!(device, stream, work, place, "submitted");
        if depth >= BLOCKED.1
            && state.device.backend.is_polled()
            && began.elapsed() >= BLOCKED.0
            && !state.notes.has_blocked.swap(true, Relaxed)
        {
            let (blocked, cure) = (began.elapsed(), "await `Stream::ready` between batches");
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
            let (track, place) = (Track::of(state), state.place(place));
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

/// Names a stream, and the work that it is at.
pub(super) fn subject(stream: &StreamState) -> Subject {
    let passed = stream.timeline.passed();
    let pending = stream.notes.pending.lock();
    let work = pending.iter().find(|&&(place, _)| place > passed).map(|(_, name)| name.to_string());
    Subject { device: stream.device.name.clone(), stream: stream.title.to_string(), work }
}

pub(super) fn host_waited(
    stream: impl FnOnce() -> Option<std::sync::Arc<StreamState>>,
    start: Instant,
) {
    if trace_log::is_on()
        && let Some(stream) = stream()
    {
        trace_log::add(Entry::HostWait { track: Track::of(&stream), start, end: Instant::now() });
    }
}

pub(super) fn stream_waited(from: (u64, u64), to: (u64, u64)) {
    if trace_log::is_on() {
        trace_log::add(Entry::StreamWait { from, to });
    }
}
