//! The state of one stream: its queue, its timeline, and what submissions share.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::{Mutex, RwLock};
use smallvec::SmallVec;

use super::state::DeviceState;
use super::trace_log::{self, Entry, Track};
use crate::backend::{Priority, Progress, Queue};
use crate::completion::{
    self, Completion, Place, Reporting, Source, Subject, Timeline, WaitMode, WorkStats,
};
use crate::error::{Error, Result};
use crate::fork;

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
    pub(crate) forks: Mutex<Vec<Weak<StreamState>>>,
    /// Host-side waits that have no callback yet: this stream's place, and the awaited place.
    unwatched: Mutex<VecDeque<(u64, Place)>>,
    /// Whether the warning about a full queue has been logged.
    pub(super) has_blocked: AtomicBool,
    /// The key of `timeline` among the device's timelines.
    slot: usize,
    /// The latest marked place. Increases only under `submit_lock`.
    pub(crate) submitted: AtomicU64,
    /// The latest place that waits on the host. The device cannot see such a wait fail, so until
    /// that place passes, other streams must wait for this stream on the host too.
    pub(crate) last_host_wait: AtomicU64,
    /// Held for a whole submission, which may block on a full queue.
    pub(crate) submit_lock: Mutex<RecentWaits>,
    /// Read while the crate has another library queue work here, and written while a capture would
    /// take that work. It is taken before any other lock.
    pub(crate) foreign_lock: Arc<RwLock<()>>,
}

/// Weak, so that a completion or a buffer does not keep a dropped stream out of the pool.
struct StreamSource(Weak<StreamState>);

impl Source for StreamSource {
    fn has_passed(&self, place: u64) -> Result<bool> {
        let Some(stream) = self.0.upgrade() else { return Ok(false) };
        stream.device.note(stream.queue.has_passed(place))
    }

    fn subject(&self) -> Option<Subject> {
        let stream = self.0.upgrade()?;
        let (device, stream) = (stream.device.name.clone(), stream.title.to_string());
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
        queue: impl FnOnce(Progress) -> Result<Box<dyn Queue>>,
    ) -> Result<Arc<Self>> {
        static IDS: AtomicU64 = AtomicU64::new(0);

        device.check()?;
        let reporting =
            if device.backend.is_polled() { Reporting::Polled } else { Reporting::Pushed };
        let timeline = Timeline::new(reporting, Arc::clone(&device.costs));
        let queue = device.note(queue(completion::progress(&timeline)))?;
        let id = IDS.fetch_add(1, Relaxed);
        let name = settings.name.clone().unwrap_or_else(|| id.to_string());
        let mut timelines = device.timelines.lock();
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
            slot: timelines.vacant_key(),
            submitted: AtomicU64::new(0),
            last_host_wait: AtomicU64::new(0),
            submit_lock: Mutex::default(),
            foreign_lock: Arc::default(),
        });
        stream.timeline.set_source(StreamSource(Arc::downgrade(&stream)));
        timelines.insert(Arc::clone(&stream.timeline));
        drop(timelines);
        // Checked again now that the device knows the timeline, so that no loss is missed.
        device.check().map(|()| stream)
    }

    /// The stream that `timeline` belongs to, unless the stream has been dropped.
    pub(crate) fn of(timeline: &Timeline) -> Option<Arc<Self>> {
        timeline.source::<StreamSource>()?.0.upgrade()
    }

    /// The device's streams, including dropped ones whose work has not passed.
    pub(crate) fn all(device: &DeviceState) -> Vec<Arc<Self>> {
        device.timelines().iter().filter_map(|timeline| Self::of(timeline)).collect()
    }

    pub(super) fn track(&self) -> Track {
        Track { id: self.id, title: Arc::clone(&self.title), device: Arc::clone(&self.device) }
    }

    pub(crate) fn place(&self, number: u64) -> Place {
        Place { timeline: Arc::clone(&self.timeline), number }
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
        let (last, stream) = (self.last(), Arc::clone(self));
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

    /// Call this before holding the queue at place `number` until `dependency` has passed.
    ///
    /// A query of a polled device may block on that hold. So callbacks report the dependency and
    /// all that it waits for on the host. Other devices only record the dependency, in `unwatched`.
    pub(crate) fn watch_dependency(&self, number: u64, dependency: &Place) {
        if !self.device.backend.is_polled() {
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
            stream.queue.watch(place.number);
            let mut unwatched = stream.unwatched.lock();
            let count = unwatched.partition_point(|(at, _)| *at <= place.number);
            // Pop the earliest place first, so that one callback stream can report all of them.
            places.extend(unwatched.drain(..count).rev().map(|(_, awaited)| awaited));
        }
    }
}

impl Drop for StreamState {
    fn drop(&mut self) {
        if !fork::is_child() {
            let stats = WorkStats { in_flight: 0, oldest: None, ..self.timeline.stats() };
            let (mut timelines, mut retired) =
                (self.device.timelines.lock(), self.device.retired.lock());
            timelines.remove(self.slot);
            *retired = retired.plus(stats);
        }
    }
}
