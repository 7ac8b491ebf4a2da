//! One task's wait for one place.

use std::cell::Cell;
use std::sync::{Arc, LazyLock};
use std::task::Waker;
use std::time::{Duration, Instant};

use super::place::Place;
use super::policy::{Step, WaitMode};
use super::sync::{now, spin_loop};
use super::timeline::{Key, Reporting, Task, reactor};
use super::watchdog::Watchdog;
use crate::error::Result;
use crate::fork;

/// The longest that one poll spins.
const SLICE: Duration = Duration::from_micros(40);
/// After a wait spins for a whole `SLICE`, no other wait spins on that thread for this long.
const CLAIM: Duration = Duration::from_micros(100);

/// Whether another core could be doing the work while this one spins.
static HAS_CORES: LazyLock<bool> =
    LazyLock::new(|| std::thread::available_parallelism().is_ok_and(|cores| cores.get() > 1));

/// Identifies a wait by its timeline's address and its start time.
type Spinner = (usize, Option<Instant>);

thread_local! {
    /// The one wait that may spin on this thread, and when that claim expires.
    static CLAIMED: Cell<Option<(Spinner, Instant)>> = const { Cell::new(None) };
}

pub(crate) enum Status {
    Ready(Result<()>),
    /// The waker will be called.
    Asleep,
    /// The waker will be called, but the work should end soon: yield and poll again.
    Spinning,
}

pub(crate) struct Wait {
    pub(crate) place: Place,
    pub(crate) mode: WaitMode,
    key: Option<Key>,
    /// When the work was first found pending.
    since: Option<Instant>,
    alarm: Option<Duration>,
    /// Whether this wait has been the timeline's earliest. Only those update the forecast.
    was_first: bool,
    watchdog: Option<Box<Watchdog>>,
}

impl Wait {
    pub(crate) fn new(place: Place, mode: WaitMode) -> Self {
        Self { place, mode, key: None, since: None, alarm: None, was_first: false, watchdog: None }
    }

    pub(crate) fn poll(&mut self, waker: &Waker) -> Status {
        if fork::is_child() {
            return Status::Ready(fork::check());
        }
        self.time_alarm();
        let status = match self.place.try_query() {
            Some(outcome) => Status::Ready(outcome),
            None => self.spin_or_sleep(waker),
        };
        if let Status::Ready(outcome) = &status {
            if let Some((watchdog, error)) = self.watchdog.take().zip(outcome.as_ref().err()) {
                watchdog.failed(error);
            }
            self.finish();
        }
        status
    }

    fn time_alarm(&mut self) {
        if let Some((alarm, since)) = self.alarm.take().zip(self.since)
            && let Some(late) = (now() - since).checked_sub(alarm)
        {
            self.place.timeline.forecast.lock().woke(alarm, late);
        }
    }

    fn spin_or_sleep(&mut self, waker: &Waker) -> Status {
        let now = now();
        let since = *self.since.get_or_insert_with(|| {
            self.watchdog = Watchdog::start(&self.place, now);
            now
        });
        let is_first = self.place.timeline.is_first(self.place.number, self.key);
        self.was_first |= is_first;
        let spinning = is_first && self.should_spin(now - since);
        if spinning && let Some(outcome) = self.spin(now) {
            return Status::Ready(outcome);
        }

        let overdue = self.watchdog.as_mut().and_then(|watchdog| match is_first {
            true => watchdog.check(&self.place, since, now),
            false => watchdog.overdue,
        });
        // Register even while spinning, in case the executor ignores the yield.
        let task = Task { waker: waker.clone(), since, mode: self.mode, spinning, overdue };
        let registered = self.place.timeline.register(self.place.number, &mut self.key, task);
        // A callback that ran just before the registration found no waiter, so query again.
        if (!registered || self.mode == WaitMode::Callback)
            && let Some(outcome) = self.place.try_query()
        {
            return Status::Ready(outcome);
        }
        if spinning { Status::Spinning } else { Status::Asleep }
    }

    fn should_spin(&mut self, elapsed: Duration) -> bool {
        let timeline = &self.place.timeline;
        let mut forecast = timeline.forecast.lock();
        forecast.learn();
        if timeline.reporting() == Reporting::Pushed && self.mode == WaitMode::Adaptive {
            // A pushed device wakes its waiters itself, and may need this core for its work.
            return *HAS_CORES && forecast.is_brief(elapsed);
        }
        match forecast.step(self.mode, elapsed, !reactor().is_crowded()) {
            Step::Spin => true,
            Step::Sleep { alarm, .. } => {
                self.alarm = alarm;
                false
            }
        }
    }

    fn spin(&self, start: Instant) -> Option<Result<()>> {
        if CLAIMED.get().is_some_and(|(who, until)| who != self.spinner() && start < until) {
            return None;
        }
        // Drop the waker, or the last query would wake this running task, costing microseconds.
        self.key.inspect(|&key| self.place.timeline.take_waker(key));
        loop {
            if let Some(outcome) = self.place.try_query() {
                return Some(outcome);
            }
            let now = now();
            if now - start >= SLICE {
                CLAIMED.set(Some((self.spinner(), now + CLAIM)));
                return None;
            }
            spin_loop();
        }
    }

    fn spinner(&self) -> Spinner {
        (Arc::as_ptr(&self.place.timeline).addr(), self.since)
    }

    fn finish(&mut self) {
        let spinner = self.spinner();
        let Some(since) = self.since.take() else { return };
        self.place.timeline.waited(since);
        let woken = self.key.take().and_then(|key| self.place.timeline.deregister(key));
        if CLAIMED.get().is_some_and(|(who, _)| who == spinner) {
            CLAIMED.set(None);
        }
        if self.was_first && self.mode == WaitMode::Adaptive {
            let ended = woken.unwrap_or_else(now);
            self.place.timeline.forecast.lock().ended(ended.saturating_duration_since(since));
        }
    }
}

impl Clone for Wait {
    fn clone(&self) -> Self {
        Self::new(self.place.clone(), self.mode)
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        if let Some(key) = self.key.filter(|_| !fork::is_child()) {
            self.place.timeline.deregister(key);
        }
    }
}
