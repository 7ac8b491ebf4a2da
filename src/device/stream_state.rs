//! The state of one stream: its queue, its timeline, and what submissions share.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::dependents::{Dependent, Dependents};
use super::entries::Entries;
use super::refusing::RefusingQueue;
use super::repeats::Repeats;
use super::state::DeviceState;
use super::trace_log::{self, Entry, Track};
use crate::backend::{Priority, Progress, Queue};
use crate::completion::{
    self, Completion, Place, Reporting, Source, Subject, Timeline, WaitMode, WorkStats,
};
use crate::error::{Error, Result};
use crate::util::fork;

/// The depth that is assumed for a queue that never blocks. Async operations still wait for room in
/// such a queue, so that it does not grow without bound.
const DEFAULT_DEPTH: usize = 1024;

/// What a submission leaves for the stream's later submissions.
#[derive(Default)]
pub(crate) struct Recent {
    /// The places whose faults the stream most recently inherited, as stream ids and place numbers,
    /// newest first. The stream does not wait for these places again.
    pub(crate) waits: SmallVec<[(u64, u64); 8]>,
    pub(crate) repeats: Repeats,
}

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
    /// How many pending entries the queue has room for.
    depth: usize,
    pub(crate) entries: Entries,
    /// The place and size in bytes of each copy through a staging block that may not have passed.
    pub(crate) staged: Mutex<Vec<(u64, usize)>>,
    /// The streams that run parts of this stream's work. Clearing this stream's faults also clears
    /// the faults of these streams.
    pub(crate) forks: Mutex<Vec<Arc<StreamState>>>,
    /// This stream's host-side waits for which no callback has been requested yet. Each entry has
    /// the number of the waiting place, and the place that it waits for.
    unwatched: Mutex<VecDeque<(u64, Place)>>,
    /// Whether the warning about a full queue has been logged.
    pub(super) has_blocked: AtomicBool,
    /// The key of `timeline` in the device's `timelines`. A stream made by `refusing` is not listed
    /// there, and instead stores the error that it returns for every submission.
    slot: Result<usize, Box<Error>>,
    /// The place of the latest submission. It increases only under `submit_lock`.
    pub(crate) submitted: AtomicU64,
    /// The latest place that contains a host-side wait. The device cannot see such a wait fail, so
    /// until that place passes, other streams must also use host-side waits for this stream.
    pub(crate) last_host_wait: AtomicU64,
    /// This lock is held for a whole submission, which may block on a full queue.
    pub(crate) submit_lock: Mutex<Recent>,
    /// How many captures are watching the queue for work from code outside this crate. The count
    /// changes only under `submit_lock`.
    pub(crate) watching_captures: AtomicUsize,
    /// The device-side waits of other streams for this stream's work.
    dependents: Mutex<Dependents>,
}

/// Lets a timeline query its stream. The reference is weak, so that a completion or a buffer does
/// not keep a dropped stream from returning to the stream pool.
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
        let queue = device.note(device.retry_on_oom(|| queue(progress.clone())))?;
        if queue.polling().is_some() {
            timeline.set_reporting(Reporting::Polled);
        } else if !progress.has_clones() {
            let reason = "its queue neither keeps its `Progress` nor offers `Polling`, so no wait \
                          for it could end";
            return Err(Error::invalid("back end", reason));
        }
        let slot = device.timelines.lock().insert(Arc::clone(&timeline));
        let stream = Self::from_parts(device, settings, timeline, queue, Ok(slot));
        // Check again after registering the timeline, in case the device was lost in between.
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
            depth: queue.driver_calls().map_or(DEFAULT_DEPTH, |calls| calls.depth().max(1)),
            queue,
            device: Arc::clone(device),
            entries: Entries::default(),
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
        stream.queue.set_name(&stream.title);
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

    /// Starts a submission, or returns the reason why the stream cannot accept one. The submit lock
    /// must be held.
    #[inline]
    pub(crate) fn begin(&self) -> Result<()> {
        self.begin_without_flush()?;
        self.queue.deferred_marks().map_or(Ok(()), |marks| self.device.note(marks.flush()))
    }

    /// Like [`begin`](Self::begin), but leaves the deferred places without a mark of their own.
    #[inline]
    pub(crate) fn begin_without_flush(&self) -> Result<()> {
        if let Err(refusal) = &self.slot {
            return Err(Error::clone(refusal));
        }
        self.queue.driver_calls().map_or(Ok(()), |calls| self.device.note(calls.begin()))
    }

    /// Whether the latest submission is known to be the end of the queue. If not, waiting for the
    /// stream needs a new submission. For a stream made by `refusing`, that submission is what
    /// returns the error.
    pub(crate) fn ends_at_last_mark(&self) -> bool {
        self.slot.is_ok() && self.queue.shared().is_none()
    }

    /// How many pending entries the queue has room for.
    pub(crate) fn depth(&self) -> usize {
        self.depth
    }

    /// The number of pending submissions at which [`Stream::ready`](crate::Stream::ready) starts to
    /// wait. A submission usually takes up to two entries, so half of the queue is still free at
    /// that point.
    pub(crate) fn backlog_limit(&self) -> u64 {
        self.depth().div_ceil(4) as u64
    }

    pub(super) fn track(&self) -> Track {
        Track { id: self.id, title: Arc::clone(&self.title), device: Arc::clone(&self.device) }
    }

    pub(crate) fn place(&self, number: u64) -> Place {
        Place::new(Arc::clone(&self.timeline), number)
    }

    /// Whether the stream has a host-side wait whose place has not passed.
    pub(crate) fn is_held(&self) -> bool {
        self.timeline.passed() < self.last_host_wait.load(Acquire)
    }

    /// The place of the crate's latest submission. Work that other code has queued is not counted.
    pub(crate) fn last(&self) -> Place {
        self.place(self.submitted.load(Acquire))
    }

    #[inline]
    pub(crate) fn completion(&self, place: Place) -> Completion {
        Completion::new(place, self.settings.mode)
    }

    /// Keeps the stream and `owner` alive until the work submitted so far has passed.
    pub(crate) fn drain(self: &Arc<Self>, owner: impl Send + 'static) {
        if fork::is_child() {
            return std::mem::forget((Arc::clone(self), owner));
        }
        let last = self.last();
        let stream = Arc::clone(self);
        last.try_query();
        last.after(move || drop((stream, owner)));
    }

    /// Waits until place `number` has passed, and so has left the queue. A fault that has not been
    /// cleared ends the wait early.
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

    /// Records that another stream has a device-side wait for this stream's work.
    pub(crate) fn add_dependent(self: &Arc<Self>, dependent: Dependent) {
        let source = dependent.source.clone();
        self.dependents.lock().add(dependent);
        // The host may have failed the work since the waiting stream last checked it.
        if source.has_failed() {
            self.spread_faults();
        }
    }

    /// Fails all work that depends on this stream's failed work through device-side waits, directly
    /// or transitively.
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

    /// Makes sure that `dependency` is reported without a query when it passes. Call this before
    /// putting a hold at place `number` that lasts until `dependency` has passed.
    ///
    /// A driver call, including a query, may block until that hold is released. So a stream that
    /// makes driver calls requests callbacks for `dependency`, and for every place that
    /// `dependency` waits for on the host. Any other stream only adds `dependency` to `unwatched`.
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
