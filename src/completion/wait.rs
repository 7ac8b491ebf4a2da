//! One task's wait for one place.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::place::Place;
use super::policy::{BRIEF, MAX_POLL_INTERVAL, Step};
use super::source::Reporting;
use super::spin::{self, SLICE, Spinner};
use super::sync::{now, sleep, spin_loop};
use super::wait_mode::WaitMode;
use super::waiters::{Key, Task};
use super::watchdog::Watchdog;
use crate::error::Result;
use crate::util::{fork, threads};

pub(crate) enum Status {
    Ready(Result<()>),
    /// The waker will be called.
    Suspended,
    /// The waker will be called, but the work may end soon: yield and poll again.
    Yielded,
}

pub(crate) struct Wait {
    pub(crate) place: Place,
    pub(crate) mode: WaitMode,
    key: Option<Key>,
    /// When the work was first found pending.
    since: Option<Instant>,
    /// When the previous poll yielded, if it did.
    yielded: Option<Instant>,
    /// This becomes false once the thread is found to have other work, which sleeps would delay.
    may_sleep: bool,
    watchdog: Watchdog,
}

impl Wait {
    #[inline]
    pub(crate) fn new(place: Place, mode: WaitMode) -> Self {
        Self {
            place,
            mode,
            key: None,
            since: None,
            yielded: None,
            may_sleep: threads::HAS_PRECISE_TIMERS,
            watchdog: Watchdog::default(),
        }
    }

    pub(crate) fn poll(&mut self, waker: &Waker) -> Status {
        if fork::is_child() {
            return Status::Ready(fork::check());
        }
        let is_thread_idle = self.yielded.take().map(|yielded| spin::was_idle(yielded, now()));
        self.may_sleep &= is_thread_idle != Some(false);
        // Drop the registered waker first. Otherwise the query could wake this task while it is
        // running, and cause a needless extra poll.
        self.key.inspect(|&key| self.place.timeline.take_waker(key));
        let status = match self.place.try_query() {
            Some(outcome) => Status::Ready(outcome),
            None => self.poll_pending(waker, is_thread_idle == Some(true)),
        };
        if let Status::Ready(outcome) = &status {
            self.finish(outcome);
        }
        status
    }

    fn poll_pending(&mut self, waker: &Waker, is_thread_idle: bool) -> Status {
        let start = now();
        let since = *self.since.get_or_insert_with(|| {
            self.place.timeline.waits.fetch_add(1, Relaxed);
            self.watchdog = Watchdog::start(&self.place, start);
            start
        });
        let is_first = self.place.timeline.is_first(self.place.number, self.key);
        let mut step = is_first.then(|| self.own_step(since, start)).flatten();
        if step.is_some() && spin::is_allowed(self.spinner(), start) {
            match self.keep_thread(step, is_thread_idle, since) {
                Break(outcome) => return Status::Ready(outcome),
                Continue(next) => step = next,
            }
        }

        let overdue = if is_first {
            self.watchdog.check(&self.place, since, start)
        } else {
            self.watchdog.overdue
        };
        // Register even before a yield, in case the executor ignores the yield.
        let task = Task {
            waker: waker.clone(),
            since,
            mode: self.mode,
            may_sleep: self.may_sleep,
            queries_until: step.map(|_| start + MAX_POLL_INTERVAL),
            overdue,
        };
        let registered = self.place.timeline.register(self.place.number, &mut self.key, task);
        // A callback that ran just before the registration found no waiter, so query again.
        if (!registered || self.mode == WaitMode::Callback)
            && let Some(outcome) = self.place.try_query()
        {
            return Status::Ready(outcome);
        }
        let end = now();
        spin::note_pending(self.spinner(), step == Some(Step::Spin), end);
        self.yielded = step.map(|_| end);
        if step.is_some() { Status::Yielded } else { Status::Suspended }
    }

    /// Returns the step that the task takes itself, or `None` if the task should be suspended.
    fn own_step(&self, since: Instant, now: Instant) -> Option<Step> {
        let Place { timeline, number, .. } = &self.place;
        if timeline.reporting() == Reporting::Pushed && self.mode == WaitMode::Adaptive {
            // A device that pushes its progress wakes its waiters itself, and may need this core
            // for its work. So spin only for brief work.
            let is_brief =
                || timeline.backlog.lock().forecast(*number, since).ends_within(BRIEF, since, now);
            return (threads::cores() > 1 && is_brief()).then_some(Step::Spin);
        }
        let step = timeline.step(*number, self.mode, self.may_sleep, since, now);
        (!matches!(step, Step::Suspend { .. })).then_some(step)
    }

    /// Takes `step` and those that follow it, up to a few sleeps and one spin. Breaks with the
    /// outcome if the work ends, and otherwise continues with the next step.
    fn keep_thread(
        &self,
        mut step: Option<Step>,
        is_thread_idle: bool,
        since: Instant,
    ) -> ControlFlow<Result<()>, Option<Step>> {
        // The thread is known to be idle only after a yield, so a first poll never sleeps.
        if is_thread_idle && matches!(step, Some(Step::Sleep(_))) {
            let _precise = threads::precise_timers();
            let mut time = now();
            let last_start = time + spin::time_for_sleeps();
            while let Some(Step::Sleep(length)) = step
                && time <= last_start
            {
                let due = time + length;
                sleep(length);
                time = now();
                spin::note_sleep(time.saturating_duration_since(due));
                self.place.try_query().map_or(Continue(()), Break)?;
                step = self.own_step(since, time);
            }
        }
        if step == Some(Step::Spin) {
            self.spin().map_or(Continue(()), Break)?;
        }
        Continue(step)
    }

    /// Queries in a loop for at most `SLICE`.
    fn spin(&self) -> Option<Result<()>> {
        let start = now();
        let mut spun = Duration::ZERO;
        loop {
            let outcome = self.place.try_query();
            if outcome.is_some() || spun >= SLICE {
                spin::charge(spun);
                self.place.timeline.spun_nanos.fetch_add(spun.as_nanos() as u64, Relaxed);
                return outcome;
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
        self.place.timeline.demand.note_dropped(self.place.number);
        if let Some(key) = self.key.filter(|_| !fork::is_child()) {
            self.place.timeline.deregister(key);
        }
    }
}
