//! One task's wait for one place.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::place::Place;
use super::policy::Step;
use super::source::Reporting;
use super::spin::{self, SLICE, Spinner};
use super::sync::{now, spin_loop};
use super::wait_mode::WaitMode;
use super::waiters::{Key, Task};
use super::watchdog::Watchdog;
use crate::error::Result;
use crate::util::{fork, threads};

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
    /// When the reactor should wake the task to spin.
    alarm: Option<Instant>,
    watchdog: Watchdog,
}

impl Wait {
    #[inline]
    pub(crate) fn new(place: Place, mode: WaitMode) -> Self {
        Self { place, mode, key: None, since: None, alarm: None, watchdog: Watchdog::default() }
    }

    pub(crate) fn poll(&mut self, waker: &Waker) -> Status {
        if fork::is_child() {
            return Status::Ready(fork::check());
        }
        self.time_alarm();
        // Drop the registered waker first. Otherwise the query could wake this task while it is
        // running, and cause a needless extra poll.
        self.key.inspect(|&key| self.place.timeline.take_waker(key));
        let status = match self.place.try_query() {
            Some(outcome) => Status::Ready(outcome),
            None => self.spin_or_sleep(waker),
        };
        if let Status::Ready(outcome) = &status {
            self.finish(outcome);
        }
        status
    }

    /// If the alarm is due, records how late this poll is, so that later alarms can allow for that.
    fn time_alarm(&mut self) {
        if let Some((alarm, since)) = self.alarm.take().zip(self.since)
            && let Some(late) = now().checked_duration_since(alarm)
        {
            self.place.timeline.backlog.lock().woke(alarm - since, late);
        }
    }

    fn spin_or_sleep(&mut self, waker: &Waker) -> Status {
        let now = now();
        let since = *self.since.get_or_insert_with(|| {
            self.place.timeline.waits.fetch_add(1, Relaxed);
            self.watchdog = Watchdog::start(&self.place, now);
            now
        });
        let is_first = self.place.timeline.is_first(self.place.number, self.key);
        let spinning = is_first && self.should_spin(since, now);
        let (outcome, time) = if spinning { self.spin(now) } else { (None, Duration::ZERO) };
        if let Some(outcome) = outcome {
            return Status::Ready(outcome);
        }

        let overdue = if is_first {
            self.watchdog.check(&self.place, since, now)
        } else {
            self.watchdog.overdue
        };
        // Register even while spinning, in case the executor ignores the yield.
        let task = Task { waker: waker.clone(), since, mode: self.mode, spinning, overdue };
        let registered = self.place.timeline.register(self.place.number, &mut self.key, task);
        // A callback that ran just before the registration found no waiter, so query again.
        if (!registered || self.mode == WaitMode::Callback)
            && let Some(outcome) = self.place.try_query()
        {
            return Status::Ready(outcome);
        }
        if spinning {
            spin::note_yield(self.spinner(), now + time);
            return Status::Spinning;
        }
        spin::note_end(self.spinner());
        Status::Asleep
    }

    fn should_spin(&mut self, since: Instant, now: Instant) -> bool {
        let Place { timeline, number, .. } = &self.place;
        if timeline.reporting() == Reporting::Pushed && self.mode == WaitMode::Adaptive {
            // A device that pushes its progress wakes its waiters itself, and may need this core
            // for its work. So spin only for brief work.
            return threads::cores() > 1
                && timeline.backlog.lock().forecast(*number, since).is_brief(since, now);
        }
        match timeline.step(*number, self.mode, since, now) {
            Step::Spin => true,
            Step::Sleep { alarm, .. } => {
                self.alarm = alarm;
                false
            }
        }
    }

    /// Queries in a loop for at most `SLICE`, if this thread's waits may spin. Returns the outcome,
    /// if there is one, and the time spent spinning.
    fn spin(&self, start: Instant) -> (Option<Result<()>>, Duration) {
        let mut spun = Duration::ZERO;
        if !spin::is_allowed(self.spinner(), start) {
            return (None, spun);
        }
        loop {
            let outcome = self.place.try_query();
            if outcome.is_some() || spun >= SLICE {
                spin::charge(spun);
                self.place.timeline.spun_nanos.fetch_add(spun.as_nanos() as u64, Relaxed);
                return (outcome, spun);
            }
            spin_loop();
            spun = now() - start;
        }
    }

    fn spinner(&self) -> Spinner {
        (Arc::as_ptr(&self.place.timeline).addr(), self.since)
    }

    fn finish(&mut self, outcome: &Result<()>) {
        spin::note_end(self.spinner());
        let Some(since) = self.since.take() else { return };
        let Place { timeline, number, .. } = &self.place;
        std::mem::take(&mut self.watchdog).finish(outcome);
        timeline.waited(since);
        let woken = self.key.take().and_then(|key| timeline.deregister(key));
        // Record when the work ended. On a polled device, the queries have recorded that already.
        if timeline.reporting() == Reporting::Pushed && self.mode == WaitMode::Adaptive {
            let ended = woken.unwrap_or_else(now);
            timeline.backlog.lock().ended(*number, ended, ended);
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
