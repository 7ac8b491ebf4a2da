//! The thread that queries polled devices on behalf of suspended tasks.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::policy::MIN_POLL_INTERVAL;
use super::sync::{Condvar, Mutex, drop_on_helper, now, start_reactor, wait_until};
use crate::error::Result;

/// With more streams than this awaited at once, the reactor is busy: one thread then
/// queries for all of them at less cost than their tasks would.
const FEW_STREAMS: u32 = 4;
/// About the host's time for submitting work to a stream and awaiting it.
const ROUND_TRIP: Duration = Duration::from_micros(5);
/// Waits older than this do not count towards `FEW_STREAMS`, since such long waits end
/// too rarely to matter.
const YOUNG: Duration = Duration::from_millis(50);

/// A timeline, as the reactor sees it.
pub(crate) trait Watch: Send + Sync + 'static {
    /// Queries the device if a query is due or `rung` says that a doorbell has rung. Then wakes the
    /// tasks whose work has ended.
    fn poll(self: &Arc<Self>, rung: bool) -> Polled;
}

pub(crate) struct Polled {
    /// When to poll again. It is `None` once nobody waits, and the reactor then drops its handle to
    /// the timeline.
    pub(crate) due: Option<Instant>,
    /// When the earliest task began to wait, even if this poll woke that task. It is `None` if no
    /// task waits, or if the back end pushes its progress.
    pub(crate) since: Option<Instant>,
}

pub(crate) struct Reactor<T> {
    inbox: Mutex<Inbox<T>>,
    condvar: Condvar,
    /// How many streams had a young wait at the last check.
    awaited: AtomicU32,
    epoch: Instant,
}

struct Inbox<T> {
    added: Vec<Arc<T>>,
    /// When the reactor next checks its timelines. With `None`, it sleeps until notified.
    due: Option<Instant>,
    /// A doorbell has rung, so query every timeline, due or not.
    rung: bool,
    started: bool,
}

impl<T: Watch> Reactor<T> {
    pub(crate) fn new() -> Self {
        Self {
            inbox: Mutex::new(Inbox { added: Vec::new(), due: None, rung: false, started: false }),
            condvar: Condvar::new(),
            awaited: AtomicU32::new(0),
            epoch: now(),
        }
    }

    /// If the reactor is busy, returns the host's time for serving each awaited stream once. Work
    /// that is shorter than that leaves the host no idle time.
    pub(crate) fn busy_cycle(&self) -> Option<Duration> {
        let awaited = self.awaited.load(Relaxed);
        (awaited > FEW_STREAMS).then(|| ROUND_TRIP * awaited)
    }

    /// If the reactor is busy, rounds `due` up to a multiple of about `slack`, so that one wake-up
    /// serves many streams.
    pub(crate) fn align(&self, due: Instant, slack: Duration) -> Instant {
        // Rounding gains nothing for the shortest interval, since a busy reactor is awake for other
        // streams by then anyway.
        if self.busy_cycle().is_none() || slack <= MIN_POLL_INTERVAL {
            return due;
        }
        let cell = (slack.as_micros() as u64).next_power_of_two();
        let since_epoch = due.saturating_duration_since(self.epoch).as_micros() as u64;
        self.epoch + Duration::from_micros(since_epoch.next_multiple_of(cell))
    }

    /// Adds `added` to the watched timelines, and schedules a check no later than `due`.
    pub(crate) fn call(&'static self, added: Option<Arc<T>>, due: Instant) -> Result<()> {
        let mut inbox = self.inbox.lock();
        inbox.added.extend(added);
        self.schedule_by(&mut inbox, due);
        self.start_with(&mut inbox)
    }

    /// Starts the reactor thread before the first wait, so that no wait fails because the thread
    /// cannot be started.
    pub(crate) fn start(&'static self) -> Result<()> {
        self.start_with(&mut self.inbox.lock())
    }

    fn start_with(&'static self, inbox: &mut Inbox<T>) -> Result<()> {
        if !inbox.started {
            let mut watched = Vec::new();
            start_reactor(move || self.turn(&mut watched))?;
            inbox.started = true;
        }
        Ok(())
    }

    /// Schedules an immediate query of every timeline. This runs no user code and calls no driver,
    /// so a CUDA callback may call it.
    pub(crate) fn ring(&self) {
        let mut inbox = self.inbox.lock();
        inbox.rung = true;
        self.schedule_by(&mut inbox, now());
    }

    fn schedule_by(&self, inbox: &mut Inbox<T>, due: Instant) {
        if inbox.due.is_none_or(|planned| due < planned) {
            inbox.due = Some(due);
            self.condvar.notify_one();
        }
    }

    /// Sleeps until a check is due, then checks every watched timeline.
    pub(crate) fn turn(&self, watched: &mut Vec<Arc<T>>) {
        let mut inbox = self.inbox.lock();
        loop {
            match inbox.due {
                None => self.condvar.wait(&mut inbox),
                Some(due) if now() < due => wait_until(&self.condvar, &mut inbox, due),
                Some(_) => break,
            }
        }
        inbox.due = None;
        let rung = std::mem::take(&mut inbox.rung);
        watched.append(&mut inbox.added);
        drop(inbox);

        let started = now();
        let mut young = 0;
        let mut next = None::<Instant>;
        let is_over = |timeline: &mut Arc<T>| {
            let Polled { due, since } = timeline.poll(rung);
            young += u32::from(since.is_some_and(|since| started < since + YOUNG));
            next = next.into_iter().chain(due).min();
            due.is_none()
        };
        // A timeline may own a driver's handle, whose destruction can block.
        drop_on_helper(watched.extract_if(.., is_over));
        self.awaited.store(young, Relaxed);
        if let Some(due) = next {
            self.schedule_by(&mut self.inbox.lock(), due);
        }
    }
}
