//! The state of one stream: its queue, its timeline, and what submissions share.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::dependents::{Dependent, Dependents};
use super::refusing::RefusingQueue;
use super::state::DeviceState;
use super::trace_log::{self, Entry, Track};
use crate::backend::{Priority, Progress, Queue};
use crate::completion::{
    self, Completion, Place, Reporting, Source, Subject, Timeline, WaitMode, WorkStats,
};
use crate::error::{Error, Result};
use crate::util::fork;

/// The depth of a queue that never blocks. Async operations still wait for room in such a queue, so that
/// it does not grow without bound.
const DEFAULT_DEPTH: usize = 1024;

/// The places whose faults a stream most recently inherited, as stream ids and place numbers,
/// newest first. The stream does not wait for these places again.
pub(crate) type RecentWaits = SmallVec<[(u64, u64); 8]>;

#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    pub(crate) name: Option<String>,
    pub(crate) priority: Priority,
    pub(crate) mode: WaitMode,
}

pub(crate) struct StreamState {
    /// Unique in the process.
    pub(crate) id: u64,
    /// The stream's `Display` text.
    pub(crate) title: Arc<str>,
    pub(crate) settings: Settings,
    pub(crate) timeline: Arc<Timeline>,
    pub(crate) queue: Box<dyn Queue>,
    pub(crate) device: Arc<DeviceState>,
    /// The places and sizes of copies through staging blocks that may not have passed.
    pub(crate) staged: Mutex<Vec<(u64, usize)>>,
    /// The streams that run parts of this stream's work. Clearing its faults clears them too.
    pub(crate) forks: Mutex<Vec<Arc<StreamState>>>,
    /// Host-side waits that have no callback yet: this stream's place, and the awaited place.
    unwatched: Mutex<VecDeque<(u64, Place)>>,
    /// Whether the warning about a full queue has been logged.
    pub(super) has_blocked: AtomicBool,
    /// The key of `timeline` among the device's timelines. A stream that the device does not list has
    /// the error with which it refuses every submission.
    slot: Result<usize, Box<Error>>,
    /// The latest marked place. Increases only under `submit_lock`.
    pub(crate) submitted: AtomicU64,
    /// The latest place that waits on the host. The device cannot see such a wait fail, so until
    /// that place passes, other streams must wait for this stream on the host too.
    pub(crate) last_host_wait: AtomicU64,
    /// Held for a whole submission, which may block on a full queue.
    pub(crate) submit_lock: Mutex<RecentWaits>,
    /// How many captures watch the queue for other code's work. Changes only under `submit_lock`.
    pub(crate) watching_captures: AtomicUsize,
    /// The other streams' waits on the device for this stream's work.
    dependents: Mutex<Dependents>,
}

/// Weak, so that a completion or a buffer does not keep a dropped stream out of the pool.
struct StreamSource(Weak<StreamState>);

impl Source for StreamSource {
    fn has_passed(&self, place: u64) -> Result<bool> {
        let Some(stream) = self.0.upgrade() else { return Ok(false) };
        let polling = stream.queue.polling().expect("a queue does not stop being polled");
        stream.device.note(polling.has_passed(place))
    }

    fn subject(&self) -> Option<Subject> {
        let stream = self.0.upgrade()?;
        let device = stream.device.name.clone();
        let stream = stream.title.to_string();
        Some(Subject { device, stream, work: None })
    }

    fn waited(&self, start: Instant) {
        if trace_log::is_on()
            && let Some(stream) = self.0.upgrade()
        {
            trace_log::add(Entry::HostWait { track: stream.track(), start, end: Instant::now() });
        }
    }

    fn on_device_lost(&self, error: &Error) {
        self.0.upgrade().inspect(|stream| stream.device.set_lost(error));
    }
}

impl StreamState {
    pub(crate) fn new(
        device: &Arc<DeviceState>,
        settings: Settings,
        mut queue: impl FnMut(Progress) -> Result<Box<dyn Queue>>,
    ) -> Result<Arc<Self>> {
        device.check()?;
        let timeline = Timeline::without_reporting(Arc::clone(&device.costs));
        let progress = completion::progress(&timeline);
        let queue = device.note(device.with_room(|| queue(progress.clone())))?;
        if queue.polling().is_some() {
            timeline.set_reporting(Reporting::Polled);
        } else if !progress.has_clones() {
            let reason = "its queue neither keeps its `Progress` nor offers `Polling`, so no wait \
                          for it could end";
            return Err(Error::invalid("back end", reason));
        }
        let slot = device.timelines.lock().insert(Arc::clone(&timeline));
        let stream = Self::from_parts(device, settings, timeline, queue, Ok(slot));
        // Checked again now that the device knows the timeline, so that no loss is missed.
        device.check().map(|()| stream)
    }

    /// Returns a stream that fails every submission with `error`. The device does not list it.
    pub(crate) fn refusing(device: &Arc<DeviceState>, error: Error) -> Arc<Self> {
        let settings = Settings { name: Some("ambiguous".to_owned()), ..Settings::default() };
        let timeline = Timeline::new(Reporting::Pushed, Arc::default());
        Self::from_parts(
            device,
            settings,
            timeline,
            Box::new(RefusingQueue(error.clone())),
            Err(error),
        )
    }

    fn from_parts(
        device: &Arc<DeviceState>,
        settings: Settings,
        timeline: Arc<Timeline>,
        queue: Box<dyn Queue>,
        slot: Result<usize>,
    ) -> Arc<Self> {
        static IDS: AtomicU64 = AtomicU64::new(0);

        let id = IDS.fetch_add(1, Relaxed);
        let name = settings.name.clone().unwrap_or_else(|| id.to_string());
        let stream = Arc::new(Self {
            id,
            title: format!("{}/{name}", device.name).into(),
            settings,
            timeline,
            queue,
            device: Arc::clone(device),
            staged: Mutex::default(),
            forks: Mutex::default(),
            unwatched: Mutex::default(),
            has_blocked: AtomicBool::new(false),
            slot: slot.map_err(Box::new),
            submitted: AtomicU64::new(0),
            last_host_wait: AtomicU64::new(0),
            submit_lock: Mutex::default(),
            watching_captures: AtomicUsize::new(0),
            dependents: Mutex::default(),
        });
        stream.timeline.set_source(StreamSource(Arc::downgrade(&stream)));
        stream
    }

    /// The stream that `timeline` belongs to, unless the stream has been dropped.
    pub(crate) fn of(timeline: &Timeline) -> Option<Arc<Self>> {
        timeline.source::<StreamSource>()?.0.upgrade()
    }

    /// The device's streams, including dropped ones whose work has not passed.
    pub(crate) fn all(device: &DeviceState) -> Vec<Arc<Self>> {
        device.timelines().iter().filter_map(|timeline| Self::of(timeline)).collect()
    }

    /// Starts a submission, or refuses it. The submit lock must be held.
    #[inline]
    pub(crate) fn begin(&self) -> Result<()> {
        if let Err(refusal) = &self.slot {
            return Err(Error::clone(refusal));
        }
        self.queue.driver_calls().map_or(Ok(()), |calls| self.device.note(calls.begin()))
    }

    /// Whether the latest mark is known to be the end of the queue. If not, a wait needs a new
    /// submission, which is also how a wait for a refusing stream gets its error.
    pub(crate) fn ends_at_last_mark(&self) -> bool {
        self.slot.is_ok() && self.queue.shared().is_none()
    }

    /// How many pending entries the queue has room for.
    pub(crate) fn depth(&self) -> usize {
        self.queue.driver_calls().map_or(DEFAULT_DEPTH, |calls| calls.depth().max(1))
    }

    /// The number of pending submissions from which [`Stream::ready`](crate::Stream::ready) waits. A
    /// submission usually takes up to two entries, so half of the queue is still free then.
    pub(crate) fn backlog_limit(&self) -> u64 {
        self.depth().div_ceil(4) as u64
    }

    pub(super) fn track(&self) -> Track {
        Track { id: self.id, title: Arc::clone(&self.title), device: Arc::clone(&self.device) }
    }

    pub(crate) fn place(&self, number: u64) -> Place {
        Place::new(Arc::clone(&self.timeline), number)
    }

    /// Whether a place that waits on the host has yet to pass.
    pub(crate) fn is_held(&self) -> bool {
        self.timeline.passed() < self.last_host_wait.load(Acquire)
    }

    /// The latest of the crate's own submissions.
    pub(crate) fn last(&self) -> Place {
        self.place(self.submitted.load(Acquire))
    }

    pub(crate) fn completion(&self, place: Place) -> Completion {
        Completion::new(place, self.settings.mode)
    }

    /// Keeps the stream, and `owner`, until its work has passed.
    pub(crate) fn drain(self: &Arc<Self>, owner: impl Send + 'static) {
        if fork::is_child() {
            return std::mem::forget((Arc::clone(self), owner));
        }
        let last = self.last();
        let stream = Arc::clone(self);
        last.try_query();
        last.after(move || drop((stream, owner)));
    }

    /// Waits until a place has left the queue. An uncleared fault ends the wait early.
    pub(crate) async fn wait_for_room(&self, number: u64) -> Result<()> {
        let place = self.place(number);
        match Completion::new(place.clone(), WaitMode::Poll).await {
            Err(_) if place.is_cleared() => {
                let _ = place.settled(WaitMode::Poll).await;
                self.device.check()
            }
            outcome => outcome,
        }
    }

    /// Notes that another stream waits on the device for this stream's work.
    pub(crate) fn add_dependent(self: &Arc<Self>, dependent: Dependent) {
        let source = dependent.source.clone();
        self.dependents.lock().add(dependent);
        // The work may have been failed after the waiting stream last checked it.
        if source.has_failed() {
            self.spread_faults();
        }
    }

    /// Fails the work that waits on the device for this stream's failed work, at any distance.
    pub(crate) fn spread_faults(self: &Arc<Self>) {
        let mut faulted = vec![Arc::clone(self)];
        while let Some(stream) = faulted.pop() {
            let failed = stream.dependents.lock().take_failed();
            for Dependent { source, waiter, cause } in failed {
                if let Some((next, fault)) = Self::of(&waiter.timeline).zip(source.fault()) {
                    waiter
                        .timeline
                        .fail(waiter.number, fault.reaching(cause.describe(&next.title)));
                    faulted.push(next);
                }
            }
        }
    }

    /// Call this before holding the queue at place `number` until `dependency` has passed.
    ///
    /// A call of a driver may block on that hold. So callbacks report the dependency and
    /// all that it waits for on the host. Other devices only record the dependency, in `unwatched`.
    pub(crate) fn watch_dependency(&self, number: u64, dependency: &Place) {
        if self.queue.driver_calls().is_none() {
            let mut unwatched = self.unwatched.lock();
            let passed = unwatched.partition_point(|(at, _)| *at <= self.timeline.passed());
            unwatched.drain(..passed);
            return unwatched.push_back((number, dependency.clone()));
        }
        let mut places = vec![dependency.clone()];
        while let Some(place) = places.pop() {
            let Some(stream) = Self::of(&place.timeline).filter(|_| !place.has_passed()) else {
                continue;
            };
            if let Some(calls) = stream.queue.driver_calls() {
                calls.watch(place.number);
            }
            let mut unwatched = stream.unwatched.lock();
            let count = unwatched.partition_point(|(at, _)| *at <= place.number);
            // Pop the earliest place first, so that one callback stream can report all of them.
            places.extend(unwatched.drain(..count).rev().map(|(_, awaited)| awaited));
        }
    }
}

impl Drop for StreamState {
    fn drop(&mut self) {
        self.forks.get_mut().iter().for_each(|fork| fork.drain(()));
        if let Ok(slot) = self.slot
            && !fork::is_child()
        {
            let stats = WorkStats { in_flight: 0, oldest: None, ..self.timeline.stats() };
            let mut timelines = self.device.timelines.lock();
            let mut retired = self.device.retired.lock();
            timelines.remove(slot);
            *retired = retired.plus(stats);
        }
    }
}
