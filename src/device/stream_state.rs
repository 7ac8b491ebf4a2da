//! A queue joined to its timeline: the one path by which work reaches a device.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;

use super::capture;
use super::observe::{self, Notes};
use super::state::DeviceState;
use super::submission::{Submission, Waits};
use crate::backend::{Priority, Progress, Queue};
use crate::completion::{self, Completion, Place, Reporting, Source, Subject, Timeline, WaitMode};
use crate::error::{Error, Result};
use crate::fork;

#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    pub(crate) name: Option<String>,
    pub(crate) priority: Priority,
    pub(crate) mode: WaitMode,
}

pub(crate) struct StreamState {
    /// Unique in the process.
    pub(crate) id: u64,
    /// The stream's text form.
    pub(crate) title: Arc<str>,
    pub(crate) settings: Settings,
    pub(crate) timeline: Arc<Timeline>,
    pub(crate) queue: Box<dyn Queue>,
    pub(crate) device: Arc<DeviceState>,
    /// The places and sizes of copies through staging blocks that may not have passed.
    pub(crate) staged: Mutex<Vec<(u64, usize)>>,
    /// The streams that run parts of this one's work, and whose faults are cleared with its own.
    pub(crate) forks: Mutex<Vec<Weak<StreamState>>>,
    /// This stream's waits through the host that no polled stream depends on yet: our place, and theirs.
    pub(super) unwatched: Mutex<VecDeque<(u64, Place)>>,
    pub(super) notes: Notes,
    slot: usize,
    /// The latest place. It rises under `turn`, once that place is marked.
    pub(super) submitted: AtomicU64,
    /// The latest place that waits through the host. The device knows nothing of what it waits
    /// for, or of its failure, so until it passes others must wait for this stream through the host.
    pub(super) last_host_wait: AtomicU64,
    /// Held for a whole submission, which may block on a full queue.
    pub(super) turn: Mutex<Waits>,
}

/// Weak, so that a completion or a buffer does not keep a dropped stream out of the pool.
struct StreamSource(Weak<StreamState>);

impl Source for StreamSource {
    fn has_passed(&self, place: u64) -> Result<bool> {
        let Some(stream) = self.0.upgrade() else { return Ok(false) };
        stream.device.note(stream.queue.has_passed(place))
    }

    fn subject(&self) -> Option<Subject> {
        self.0.upgrade().map(|stream| observe::subject(&stream))
    }

    fn waited(&self, since: Instant) {
        observe::host_waited(|| self.0.upgrade(), since);
    }

    fn losing(&self, error: &Error) {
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
        let timeline = Timeline::new(reporting, Arc::default());
        let queue = device.note(queue(completion::progress(&timeline)))?;
        let id = IDS.fetch_add(1, Relaxed);
        let name = settings.name.clone().unwrap_or_else(|| id.to_string());
        let mut streams = device.streams.lock();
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
            notes: Notes::default(),
            slot: streams.vacant_key(),
            submitted: AtomicU64::new(0),
            last_host_wait: AtomicU64::new(0),
            turn: Mutex::default(),
        });
        stream.timeline.set_source(StreamSource(Arc::downgrade(&stream)));
        streams.insert(Arc::downgrade(&stream));
        drop(streams);
        // Checked after joining the device, so that a loss cannot slip in between.
        device.check().map(|()| stream)
    }

    /// The stream that `place` is on, unless it has been dropped.
    pub(crate) fn of(place: &Place) -> Option<Arc<Self>> {
        place.timeline.source::<StreamSource>()?.0.upgrade()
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
        self.device.check()?;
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

    /// Keeps the stream, and `owner`, until its work has passed.
    pub(crate) fn drain(self: &Arc<Self>, owner: impl Send + 'static) {
        let (last, stream) = (self.last(), Arc::clone(self));
        last.try_query();
        last.after(move || drop((stream, owner)));
    }

    /// Waits for the room that a place takes up. Only a fault that later work would share ends the
    /// wait early.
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

    pub(crate) fn begin(&self) -> Result<Submission<'_>> {
        Submission::begin(self)
    }

    pub(crate) fn clear_fault(&self) -> Result<()> {
        // Finds out about a loss that nobody has seen yet.
        self.last().query();
        self.begin()?.clear_fault()?;
        let forks = self.forks.lock().clone();
        forks.iter().filter_map(Weak::upgrade).try_for_each(|fork| fork.begin()?.clear_fault())
    }
}

impl Drop for StreamState {
    fn drop(&mut self) {
        if !fork::is_child() {
            self.device.streams.lock().remove(self.slot);
        }
    }
}
