//! A stream's progress as one increasing number, and the tasks and actions that wait for it.
//!
//! Work finishes in order, so only a timeline's earliest waiter decides when the device is queried.
//! The cost of polling grows with the number of busy streams, not with the number of waiters.

use std::any::Any;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::backlog::Backlog;
use super::cost::Costs;
use super::demand::Demand;
use super::faults::{Claim, Fault, Faults};
use super::policy::{Allowed, MAX_POLL_INTERVAL, Step};
use super::reactor::{Polled, Reactor, Watch};
use super::source::{Reporting, Source, Subject};
use super::spin;
use super::stats::WorkStats;
use super::sync::{AtomicU64, Mutex, MutexGuard, lazy_static, now, run, wake};
use super::wait_mode::WaitMode;
use super::waiters::{Action, Key, State, Task};
use crate::error::{Error, Result, catch_panic};

/// The most tasks, and the most actions, that are removed under one lock. The reactor releases one
/// such batch before it moves on to the next timeline.
const BATCH: usize = 256;
/// How often the reactor checks a [`Reporting::Pushed`] timeline. The reactor watches such a
/// timeline only to wake a task whose slow-wait warning is due.
const OVERDUE_CHECK: Duration = Duration::from_millis(100);

pub(crate) fn reactor() -> &'static Reactor<Timeline> {
    lazy_static! {
        static ref REACTOR: Reactor<Timeline> = Reactor::new();
    }
    &REACTOR
}

/// Counts the calls of [`Timeline::fail_pending`] in the process.
static ABORTS: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);

/// Returns how many times `fail_pending` has been called in the process. Pass the count to
/// [`Timeline::aborted_since`] to find out about later calls.
pub(crate) fn abort_count() -> u64 {
    ABORTS.load(Acquire)
}

pub(crate) struct Timeline {
    /// The device is finished with the memory of all places up to this one, failed or not.
    passed: AtomicU64,
    /// An upper bound on the failed places. It is stored before `passed` advances over a failed
    /// place.
    last_failed: AtomicU64,
    /// The last place before the latest [`clear`](Self::clear).
    cleared: AtomicU64,
    /// Whether `clear` was ever called. `cleared` cannot show that, since a clear may be at place
    /// 0. Before the first clear, no place needs a claim.
    was_cleared: std::sync::atomic::AtomicBool,
    /// `waits` and `spun_nanos` are only statistics, so loom does not model them.
    pub(super) waits: std::sync::atomic::AtomicU64,
    pub(super) spun_nanos: std::sync::atomic::AtomicU64,
    pub(crate) demand: Demand,
    /// The value of `ABORTS` before the latest call of `fail_pending`, and that call's error.
    last_abort: parking_lot::Mutex<Option<(u64, Error)>>,
    /// This is set after construction, because it depends on the stream's queue, which is created
    /// after the timeline.
    reporting: OnceLock<Reporting>,
    source: OnceLock<Box<dyn Source>>,
    /// When both locks are held, `state` must be locked first. The backlog affects only timing, so
    /// loom does not model it.
    pub(crate) backlog: parking_lot::Mutex<Backlog>,
    /// This lock is never held while waking a task, dropping a waker, running an action or querying
    /// the source.
    state: Mutex<State>,
}

impl Timeline {
    pub(crate) fn new(reporting: Reporting, costs: Arc<parking_lot::Mutex<Costs>>) -> Arc<Self> {
        let timeline = Self::without_reporting(costs);
        timeline.set_reporting(reporting);
        timeline
    }

    /// Creates a timeline that reports `Reporting::Pushed` until
    /// [`set_reporting`](Self::set_reporting) is called.
    pub(crate) fn without_reporting(costs: Arc<parking_lot::Mutex<Costs>>) -> Arc<Self> {
        Arc::new(Self {
            passed: AtomicU64::new(0),
            last_failed: AtomicU64::new(0),
            cleared: AtomicU64::new(0),
            was_cleared: false.into(),
            waits: 0.into(),
            spun_nanos: 0.into(),
            demand: Demand::default(),
            last_abort: None.into(),
            reporting: OnceLock::new(),
            source: OnceLock::new(),
            backlog: Backlog::new(costs).into(),
            state: Mutex::new(State::default()),
        })
    }

    pub(crate) fn reporting(&self) -> Reporting {
        self.reporting.get().copied().unwrap_or(Reporting::Pushed)
    }

    pub(crate) fn set_reporting(&self, reporting: Reporting) {
        self.reporting.get_or_init(|| reporting);
    }

    pub(crate) fn set_source(&self, source: impl Source) {
        self.source.get_or_init(|| Box::new(source));
    }

    pub(crate) fn source<S: Source>(&self) -> Option<&S> {
        (&**self.source.get()? as &dyn Any).downcast_ref()
    }

    pub(crate) fn subject(&self) -> Subject {
        let subject = self.source.get().and_then(|source| source.subject()).unwrap_or_default();
        Subject { work: self.backlog.lock().name_after(self.passed()).map(Into::into), ..subject }
    }

    /// Returns the counters without querying the device, so finished work may count as in flight.
    pub(crate) fn stats(&self) -> WorkStats {
        let faults = self.state.lock().faults.count;
        let waits = self.waits.load(Relaxed);
        let spun = Duration::from_nanos(self.spun_nanos.load(Relaxed));
        WorkStats {
            waits,
            spun,
            faults,
            ..self.backlog.lock().submitted.stats(self.passed(), now())
        }
    }

    pub(crate) fn waited(&self, since: Instant) {
        self.source.get().inspect(|source| source.waited(since));
    }

    pub(crate) fn on_device_lost(&self, error: &Error) {
        self.source.get().inspect(|source| source.on_device_lost(error));
    }

    pub(crate) fn passed(&self) -> u64 {
        self.passed.load(Acquire)
    }

    pub(crate) fn cleared(&self) -> u64 {
        self.cleared.load(Acquire)
    }

    /// Returns the claim that keeps a fault at `place` from being forgotten, if the place needs
    /// one.
    #[inline]
    pub(super) fn claim(&self, place: u64) -> Option<Claim> {
        self.was_cleared.load(Acquire).then(|| self.state.lock().faults.claim(place))?
    }

    pub(crate) fn has_failed(&self, place: u64) -> bool {
        self.may_have_failed(place) && self.state.lock().faults.covers(place)
    }

    /// Whether a place that is submitted now would fail.
    pub(crate) fn is_faulted(&self) -> bool {
        self.last_failed.load(Acquire) == u64::MAX
    }

    pub(crate) fn fault(&self, place: u64) -> Option<Fault> {
        self.may_have_failed(place).then(|| self.state.lock().faults.at(place))?
    }

    /// The fault with which a place that is submitted now would fail.
    pub(crate) fn current_fault(&self) -> Option<Fault> {
        self.fault(u64::MAX)
    }

    fn may_have_failed(&self, place: u64) -> bool {
        (1..=self.last_failed.load(Acquire)).contains(&place)
    }

    /// The result of `place`, if known without querying the device.
    pub(crate) fn outcome(&self, place: u64) -> Option<Result<()>> {
        // Load `passed` first: a fault is stored before its place passes, so none is missed.
        let passed = self.passed();
        match self.fault(place) {
            Some(fault) => Some(Err(fault.into_error())),
            None => (place <= passed).then_some(Ok(())),
        }
    }

    /// Notes that all places up to `place` have passed.
    pub(crate) fn advance(self: &Arc<Self>, place: u64) {
        self.raise(place);
        while self.release_batch() {}
    }

    /// Fails `from` and the later places up to the next [`clear`](Self::clear). Failed places still
    /// pass only when the device has finished with their memory.
    pub(crate) fn fail(self: &Arc<Self>, from: u64, fault: impl Into<Fault>) {
        self.change_faults(|faults, next| faults.record(from.max(next), fault.into()));
    }

    /// Fails every place that has not passed, and later places until the next clear.
    pub(crate) fn fail_pending(self: &Arc<Self>, error: Error) {
        *self.last_abort.lock() = Some((ABORTS.fetch_add(1, Release), error.clone()));
        self.change_faults(|faults, next| faults.record_all_from(next, &error.into()));
    }

    /// Returns the error of the latest `fail_pending`, if that call came after [`abort_count`]
    /// returned `count`. Waits that have no place on this timeline use this to see the failure.
    pub(crate) fn aborted_since(&self, count: u64) -> Option<Error> {
        self.last_abort
            .lock()
            .clone()
            .filter(|(before, _)| *before >= count)
            .map(|(_, error)| error)
    }

    /// Like [`fail`](Self::fail), but the fault cannot be cleared.
    pub(crate) fn fail_permanently(self: &Arc<Self>, from: u64, error: Error) {
        self.change_faults(|faults, next| faults.record_permanent(from.max(next), error.into()));
    }

    /// Stops faults at or before `last` from failing later places. `last` must be the latest place
    /// that was submitted.
    pub(crate) fn clear(self: &Arc<Self>, last: u64) -> Result<()> {
        self.change_faults(|faults, next| {
            faults.permanent().map_or(Ok(()), Err)?;
            faults.clear(last, next - 1);
            self.cleared.store(last, Release);
            self.was_cleared.store(true, Release);
            Ok(())
        })
    }

    /// Applies `change` to the faults, and then wakes the tasks whose places have failed. `change`
    /// also receives the first place that has not passed.
    fn change_faults<T>(self: &Arc<Self>, change: impl FnOnce(&mut Faults, u64) -> T) -> T {
        let mut state = self.state.lock();
        let value = change(&mut state.faults, self.passed().saturating_add(1));
        self.last_failed.store(state.faults.last(), Release);
        drop(state);
        while self.release_batch() {}
        value
    }

    /// Marks the device as lost: all pending places fail for good, and pass as soon as their
    /// dependencies allow. Call this only if the device will never access memory again.
    pub(crate) fn lose(self: &Arc<Self>, error: Error) {
        self.fail_permanently(0, error);
        let mut state = self.state.lock();
        state.lost = true;
        self.settle(state);
    }

    /// Keeps `place` from passing on device loss until `remove_dependency` is called. `place` must
    /// be the latest place.
    ///
    /// A buffer records only its latest use, which waits for the earlier uses. Those may still be
    /// running on another device, so the latest use must not pass before them.
    pub(crate) fn add_dependency(&self, place: u64) -> Result<()> {
        let mut state = self.state.lock();
        if let Some(error) = state.faults.permanent().filter(|_| state.lost) {
            return Err(error);
        }
        state.dependencies.push_back(place);
        Ok(())
    }

    pub(crate) fn remove_dependency(self: &Arc<Self>, place: u64) {
        let mut state = self.state.lock();
        if let Ok(index) = state.dependencies.binary_search(&place) {
            state.dependencies.remove(index);
        }
        self.settle(state);
    }

    /// If the device is lost, passes every place before the first one that has a dependency.
    fn settle(self: &Arc<Self>, state: MutexGuard<'_, State>) {
        if state.lost {
            // Earlier places must pass, since the awaited work may itself be waiting for them.
            let end = state.dependencies.front().map_or(u64::MAX, |first| first - 1);
            drop(state);
            self.advance(end);
        }
    }

    fn raise(&self, place: u64) {
        self.passed.fetch_max(place, Release);
    }

    /// Queries a polled device for its progress between the places `first` and `last`.
    pub(crate) fn refresh(self: &Arc<Self>, first: u64, last: u64) -> Result<()> {
        if self.search(first, last)? {
            while self.release_batch() {}
        }
        Ok(())
    }

    /// Queries the source for the last place in `first..=last` that has passed, and raises `passed`
    /// to it. Returns whether there was progress. Wakes no task and runs no action.
    ///
    /// The search bisects, since a query of finished work costs five times as much as a query of
    /// pending work.
    fn search(&self, first: u64, last: u64) -> Result<bool> {
        let (Reporting::Polled, Some(source)) = (self.reporting(), self.source.get()) else {
            return Ok(false);
        };
        let first = first.max(self.passed().saturating_add(1));
        if first > last {
            return Ok(false);
        }
        let asked = now();
        if !source.has_passed(first)? {
            self.backlog.lock().record_query(None, Some(first), asked);
            return Ok(false);
        }
        let mut passed = first;
        let mut pending = last + 1;
        let mut next = last;
        while next > passed {
            // On an error, keep the progress found so far. A later query will report the error.
            if source.has_passed(next).unwrap_or(false) {
                passed = next;
            } else {
                pending = next;
            }
            next = passed.midpoint(pending);
        }
        self.backlog.lock().record_query(Some(passed), (pending <= last).then_some(pending), asked);
        self.raise(passed);
        Ok(true)
    }

    /// Runs up to `BATCH` ready actions and wakes up to `BATCH` ready tasks. Returns `true` if
    /// either limit was reached, so that more may be ready.
    fn release_batch(self: &Arc<Self>) -> bool {
        let mut actions = SmallVec::<[_; 4]>::new();
        let mut wakers = SmallVec::<[_; 4]>::new();
        let mut state = self.state.lock();
        let passed = self.passed();
        while actions.len() < BATCH {
            let Some(entry) = state.actions.first_entry().filter(|e| e.key().0 <= passed) else {
                break;
            };
            actions.push(entry.remove().run);
        }
        while wakers.len() < BATCH {
            if let Some(entry) = state.tasks.first_entry().filter(|e| e.key().0 <= passed) {
                wakers.push(entry.remove().waker);
            } else if let Some(task) = state.take_failed() {
                wakers.push(task.waker);
            } else {
                break;
            }
        }
        if actions.is_empty() && wakers.is_empty() {
            return false;
        }
        state.woke_at = Some(now());
        self.schedule(state);

        let more = actions.len() == BATCH || wakers.len() == BATCH;
        actions.into_iter().for_each(run);
        wakers.into_iter().for_each(wake);
        more
    }

    /// Runs `action` on the thread that finds that `place` has passed. The action must be brief,
    /// and must not block, call a driver or submit work.
    pub(crate) fn after(self: &Arc<Self>, place: u64, action: impl FnOnce() + Send + 'static) {
        let mut state = self.state.lock();
        if place <= self.passed() {
            drop(state);
            return run(action);
        }
        let key = state.key(place);
        state.actions.insert(key, Action { run: Box::new(action), since: now() });
        self.schedule(state);
    }

    /// Whether the task with `key` is the earliest waiter. Without a key, whether a new task that
    /// waits for `place` would be the earliest.
    pub(crate) fn is_first(&self, place: u64, key: Option<Key>) -> bool {
        let key = key.unwrap_or((place, u64::MAX));
        self.state.lock().tasks.first_key_value().is_none_or(|(first, _)| key <= *first)
    }

    /// Adds or updates a waiter. If `place` has already passed or failed, returns `false` and
    /// changes nothing.
    pub(crate) fn register(
        self: &Arc<Self>,
        place: u64,
        key: &mut Option<Key>,
        task: Task,
    ) -> bool {
        let mut state = self.state.lock();
        if place <= self.passed() || state.faults.covers(place) {
            return false;
        }
        let key = *key.get_or_insert_with(|| state.key(place));
        let replaced = state.tasks.insert(key, task);
        self.schedule(state);
        drop(replaced);
        true
    }

    /// Drops a waiter's waker but keeps its entry. The waiter must register again before it is
    /// suspended.
    pub(crate) fn take_waker(&self, key: Key) {
        let waker = self.state.lock().tasks.get_mut(&key).map(Task::take_waker);
        drop(waker);
    }

    /// Removes a waiter. If the timeline has already removed and woken the waiter, returns the time
    /// of the timeline's latest wake-up.
    pub(crate) fn deregister(self: &Arc<Self>, key: Key) -> Option<Instant> {
        let mut state = self.state.lock();
        let Some(removed) = state.tasks.remove(&key) else { return state.woke_at };
        self.schedule(state);
        drop(removed);
        None
    }

    /// Notifies the reactor if the earliest waiter needs a check sooner than the planned one.
    fn schedule(self: &Arc<Self>, mut state: MutexGuard<'_, State>) {
        let Some(due) = self.next_poll(&state) else { return };
        if state.due.is_some_and(|planned| planned <= due) {
            return;
        }
        let is_new = state.due.replace(due).is_none();
        drop(state);
        if let Err(error) = reactor().call(is_new.then(|| Arc::clone(self)), due) {
            self.fail_permanently(0, error);
        }
    }

    /// Returns the next step of the earliest wait, which began at `since`.
    pub(crate) fn step(
        &self,
        place: u64,
        mode: WaitMode,
        may_sleep: bool,
        since: Instant,
        now: Instant,
    ) -> Step {
        mode.step(now.saturating_duration_since(since)).unwrap_or_else(|| {
            let allowed = match reactor().busy_cycle() {
                Some(cycle) => Allowed::SpinWithin(cycle),
                None if may_sleep => Allowed::SpinAndSleep(spin::sleep_cost()),
                None => Allowed::Spin,
            };
            self.backlog.lock().forecast(place, since).step(since, now, allowed)
        })
    }

    /// Returns when the reactor should next check this timeline, or `None` if it need not.
    fn next_poll(&self, state: &State) -> Option<Instant> {
        let task = state.tasks.first_key_value();
        if self.reporting() == Reporting::Pushed {
            return Some(task?.1.overdue?.min(now() + OVERDUE_CHECK));
        }
        let action = state.actions.first_key_value();
        // The queries for a task also cover all actions at the task's place or later.
        let action = action.filter(|(key, _)| task.is_none_or(|(first, _)| key.0 < first.0));
        if task.is_none() && action.is_none() {
            return None;
        }
        let now = now();
        let due =
            |place, mode, may_sleep, since| match self.step(place, mode, may_sleep, since, now) {
                Step::Suspend { interval, slack } => reactor().align(now + interval, slack),
                Step::Spin | Step::Sleep(_) => now,
            };
        let for_task = task.map(|(key, task)| match task.querying_until(now) {
            Some(until) => reactor().align(until, MAX_POLL_INTERVAL),
            // The task and `poll` must come to the same adaptive step, so it gets the same `since`.
            None if task.mode == WaitMode::Adaptive => {
                due(key.0, task.mode, task.may_sleep, task.since)
            }
            None => due(key.0, task.mode, false, state.since_progress(task.since)),
        });
        let for_action = action.map(|(key, action)| {
            due(key.0, WaitMode::Poll, false, state.since_progress(action.since))
        });
        for_task.into_iter().chain(for_action).min()
    }
}

impl Watch for Timeline {
    fn poll(self: &Arc<Self>, rung: bool) -> Polled {
        let state = self.state.lock();
        let first = state.tasks.values().next().filter(|_| self.reporting() != Reporting::Pushed);
        let since = first.map(|task| task.since);
        if state.due.is_some_and(|due| !rung && now() < due) {
            return Polled { due: state.due, since };
        }
        let last = state.last_wanted();
        drop(state);

        // The search includes earlier places that nobody waits for, since their progress corrects
        // the forecast.
        let answer = catch_panic(|| last.map(|last| self.search(0, last)));
        let more = self.release_batch();

        let mut state = self.state.lock();
        let now = now();
        // If the query failed or panicked, wake the task, so that the task repeats the query and
        // gets the failure itself.
        let must_ask =
            matches!(answer, Err(_) | Ok(Some(Err(_)))) || self.reporting() == Reporting::ByWaiter;
        let to_wake = state.tasks.iter_mut().next().and_then(|(key, task)| {
            let step = || self.step(key.0, task.mode, task.may_sleep, task.since, now);
            let starts = self.reporting() == Reporting::Polled
                && task.querying_until(now).is_none()
                && !matches!(step(), Step::Suspend { .. });
            if starts {
                task.queries_until = Some(now + MAX_POLL_INTERVAL);
                // If the task is never polled again, the reactor goes on to query at its own pace.
                task.may_sleep = false;
            }
            let is_overdue = task.overdue.take_if(|overdue| *overdue <= now).is_some();
            // Take the waker, since cloning it would run the executor's code under the lock. The
            // task registers a new waker when it is polled.
            (starts || must_ask || is_overdue).then(|| task.take_waker())
        });
        state.due = if more { Some(now) } else { self.next_poll(&state) };
        let polled = Polled { due: state.due, since };
        drop(state);
        to_wake.into_iter().for_each(wake);
        polled
    }
}
