//! A queue joined to its timeline: the one path by which work reaches a device.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};
use slab::Slab;
use smallvec::SmallVec;

use super::capture;
use super::observe::{self, Notes, Observed};
use crate::backend::{Backend, Hold, Priority, Progress, Queue};
use crate::completion::{self, Completion, Place, Reporting, Source, Subject, Timeline, WaitMode};
use crate::error::{Error, Result};

/// A submitter asks how far the device has got once in this many submissions, so that markers are
/// reused even if nobody ever waits.
const REAP_EVERY: u64 = 128;
/// How many of its latest waits a stream remembers, so as not to repeat them.
const REMEMBERED_WAITS: usize = 8;

/// Lanes' ids and places on them, the latest first.
type Waits = SmallVec<[(u64, u64); REMEMBERED_WAITS]>;

/// The streams of one device.
pub(crate) struct Roster {
    pub(crate) device: String,
    pub(crate) backend: Arc<dyn Backend>,
    lanes: Mutex<Slab<Weak<Lane>>>,
    lost: OnceLock<Error>,
}

impl Roster {
    pub(crate) fn new(device: String, backend: Arc<dyn Backend>) -> Arc<Self> {
        Arc::new(Self { device, backend, lanes: Mutex::default(), lost: OnceLock::new() })
    }

    pub(crate) fn lanes(&self) -> Vec<Arc<Lane>> {
        self.lanes.lock().iter().filter_map(|(_, lane)| lane.upgrade()).collect()
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.lost.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Passes on a back end's result. If it says that the device is lost, every waiter is told.
    pub(crate) fn note<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| {
            if matches!(error, Error::DeviceLost { .. }) && self.lost.set(error.clone()).is_ok() {
                tracing::error!(device = self.device, %error, "fault");
                self.lanes().iter().for_each(|lane| lane.timeline.lose(error.clone()));
            }
        })
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    pub(crate) name: Option<String>,
    pub(crate) priority: Priority,
    pub(crate) mode: WaitMode,
}

pub(crate) struct Lane {
    /// Unique in the process.
    pub(crate) id: u64,
    /// The stream's text form.
    pub(crate) title: Arc<str>,
    pub(crate) settings: Settings,
    pub(crate) timeline: Arc<Timeline>,
    pub(crate) queue: Box<dyn Queue>,
    pub(crate) roster: Arc<Roster>,
    /// The places and sizes of copies through staging blocks that may not have passed.
    pub(crate) staged: Mutex<Vec<(u64, usize)>>,
    pub(super) notes: Notes,
    slot: usize,
    /// The latest place. It rises under `turn`, once that place is marked.
    submitted: AtomicU64,
    /// The latest place that waits through the host. The device knows nothing of what it waits
    /// for, or of its failure, so until it passes others must wait for this stream through the host.
    bridged: AtomicU64,
    /// Held for a whole submission, which may block on a full queue.
    turn: Mutex<Waits>,
}

/// Weak, so that a completion or a buffer does not keep a dropped stream out of the pool.
struct LaneSource(Weak<Lane>);

impl Source for LaneSource {
    fn has_passed(&self, place: u64) -> Result<bool> {
        let Some(lane) = self.0.upgrade() else { return Ok(false) };
        lane.roster.note(lane.queue.has_passed(place))
    }

    fn subject(&self) -> Option<Subject> {
        self.0.upgrade().map(|lane| observe::subject(&lane))
    }

    fn waited(&self, since: Instant) {
        observe::host_waited(|| self.0.upgrade(), since);
    }
}

impl Lane {
    pub(crate) fn new(
        roster: &Arc<Roster>,
        settings: Settings,
        queue: impl FnOnce(Progress) -> Result<Box<dyn Queue>>,
    ) -> Result<Arc<Self>> {
        static IDS: AtomicU64 = AtomicU64::new(0);

        let reporting =
            if roster.backend.is_polled() { Reporting::Polled } else { Reporting::Pushed };
        let timeline = Timeline::new(reporting, Arc::default());
        let queue = roster.note(queue(completion::progress(&timeline)))?;
        let id = IDS.fetch_add(1, Relaxed);
        let name = settings.name.clone().unwrap_or_else(|| id.to_string());
        let mut lanes = roster.lanes.lock();
        let lane = Arc::new(Self {
            id,
            title: format!("{}/{name}", roster.device).into(),
            settings,
            timeline,
            queue,
            roster: Arc::clone(roster),
            staged: Mutex::default(),
            notes: Notes::default(),
            slot: lanes.vacant_key(),
            submitted: AtomicU64::new(0),
            bridged: AtomicU64::new(0),
            turn: Mutex::default(),
        });
        lane.timeline.set_source(LaneSource(Arc::downgrade(&lane)));
        lanes.insert(Arc::downgrade(&lane));
        drop(lanes);
        // Checked after joining the roster, so that a loss cannot slip in between.
        roster.check().map(|()| lane)
    }

    /// The lane that `place` is on, unless it has been dropped.
    pub(crate) fn of(place: &Place) -> Option<Arc<Self>> {
        place.timeline.source::<LaneSource>()?.0.upgrade()
    }

    pub(crate) fn place(&self, number: u64) -> Place {
        Place { timeline: Arc::clone(&self.timeline), number }
    }

    /// The latest of our own submissions.
    pub(crate) fn last(&self) -> Place {
        self.place(self.submitted.load(Acquire))
    }

    /// The end of all the work queued so far, other code's included.
    pub(crate) fn end(&self) -> Result<Place> {
        self.roster.check()?;
        if let Some(captured) = capture::end(self) {
            return Ok(captured);
        }
        if self.queue.is_shared() { Ok(self.begin()?.finish()) } else { Ok(self.last()) }
    }

    pub(crate) fn completion(&self, place: Place) -> Completion {
        Completion::new(place, self.settings.mode)
    }

    pub(crate) fn completed(&self) -> Completion {
        self.end().map_or_else(|error| Completion::ready(Err(error)), |end| self.completion(end))
    }

    /// Keeps the lane, and `owner`, until its work has passed.
    pub(crate) fn drain(self: &Arc<Self>, owner: impl Send + 'static) {
        let (last, lane) = (self.last(), Arc::clone(self));
        last.query();
        last.after(move || drop((lane, owner)));
    }

    pub(crate) fn begin(&self) -> Result<Submission<'_>> {
        self.roster.check()?;
        capture::refuse(self, "capture a host function, a gate, a timed event or foreign work")?;
        let waits = self.turn.lock();
        self.roster.note(self.queue.begin())?;
        let number = self.submitted.load(Relaxed) + 1;
        let ring = self.settings.mode == WaitMode::Callback;
        Ok(Submission {
            lane: self,
            waits: Some(waits),
            number,
            ring,
            queued: false,
            observed: None,
        })
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.roster.lanes.lock().remove(self.slot);
    }
}

/// Whether a wait for failed work fails the waiting stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Faults {
    Inherit,
    /// Only the order matters, as when memory is reused.
    Ignore,
}

/// A lane's turn to queue things, all of which end at one place.
pub(crate) struct Submission<'a> {
    lane: &'a Lane,
    /// `None` only during the drop.
    waits: Option<MutexGuard<'a, Waits>>,
    number: u64,
    ring: bool,
    /// Something is in the queue, so the place must be marked even if a later call fails.
    queued: bool,
    observed: Option<Observed>,
}

impl Submission<'_> {
    /// Names the work that is queued from here on, for traces.
    #[inline]
    pub(crate) fn name(&mut self, name: &str) {
        self.observed = Observed::start(self.lane, name, self.number);
        self.queued |= self.observed.as_ref().is_some_and(Observed::is_timed);
    }

    /// Makes a call that queues something.
    pub(crate) fn queue<T>(&mut self, call: impl FnOnce(&dyn Queue) -> Result<T>) -> Result<T> {
        let value = self.lane.roster.note(call(&*self.lane.queue))?;
        self.queued = true;
        Ok(value)
    }

    pub(crate) fn hold(&mut self) -> Result<Hold> {
        self.queue(|queue| queue.hold())
    }

    /// The place that this submission will have. Others may not wait for it before it is finished.
    pub(crate) fn place(&self) -> Place {
        self.lane.place(self.number)
    }

    /// Has the device call back at this place.
    pub(crate) fn ring(&mut self) {
        self.ring = true;
    }

    /// Orders what is queued from here on behind `place`.
    pub(crate) fn wait(&mut self, place: &Place, faults: Faults) -> Result<()> {
        let settled =
            if faults == Faults::Inherit { place.succeeded() } else { place.has_passed() };
        if settled || place.is_on(&self.lane.timeline) {
            return Ok(());
        }
        let Some(other) = Lane::of(place) else { return self.bridge(place, faults) };
        let covers = |&(id, number): &(u64, u64)| id == other.id && number >= place.number;
        if self.waits.as_ref().is_some_and(|waits| waits.iter().any(covers)) {
            return Ok(());
        }

        // In this order: a bridge fails its timeline before it lets it pass.
        let may_fail = other.timeline.passed() < other.bridged.load(Acquire)
            || other.timeline.failed_from().is_some();
        let on_device = Arc::ptr_eq(&other.roster, &self.lane.roster)
            && !may_fail
            && self.queue(|queue| queue.wait(&*other.queue, place.number))?;
        if !on_device {
            self.bridge(place, faults)?;
        }
        observe::stream_waited((other.id, place.number), (self.lane.id, self.number));
        if let (Faults::Inherit, Some(waits)) = (faults, &mut self.waits) {
            waits.retain(|(id, _)| *id != other.id);
            waits.truncate(REMEMBERED_WAITS - 1);
            waits.insert(0, (other.id, place.number));
        }
        Ok(())
    }

    /// Waits through the host: holds the queue, and lets go when `place` has passed.
    fn bridge(&mut self, place: &Place, faults: Faults) -> Result<()> {
        let hold = self.hold()?;
        let here = self.place();
        here.timeline.borrow(here.number)?;
        self.lane.bridged.store(self.number, Release);
        place.then(move |outcome| {
            if let (Err(error), Faults::Inherit) = (outcome, faults) {
                here.timeline.fail(here.number, inherited(error));
            }
            drop(hold);
            here.timeline.repay(here.number);
        });
        Ok(())
    }

    /// Marks what is in the queue so far as a place of its own, and keeps the turn.
    pub(crate) fn split(&mut self) -> Place {
        let place = self.place();
        self.mark();
        self.number += 1;
        self.queued = false;
        place
    }

    pub(crate) fn finish(mut self) -> Place {
        self.queued = true;
        self.place()
    }

    fn mark(&self) {
        self.lane.queue.mark(self.number, self.ring);
        self.lane.submitted.store(self.number, Release);
    }
}

/// The loss of another device is only a fault of the stream that waited for it.
fn inherited(error: Error) -> Error {
    match error {
        Error::Fault { .. } => error,
        _ => Error::Fault { message: error.to_string() },
    }
}

impl Drop for Submission<'_> {
    fn drop(&mut self) {
        if !self.queued {
            return;
        }
        if let Some(observed) = &mut self.observed {
            observed.end(self.lane, self.number);
        }
        self.mark();
        self.waits = None;
        if let Some(observed) = self.observed.take() {
            observed.report(self.lane, self.number);
        }
        // A split takes two numbers, and could step over a single one.
        if self.number % REAP_EVERY < 2 && self.number > 1 {
            let _ = self.lane.timeline.refresh(0, self.number);
        }
    }
}
