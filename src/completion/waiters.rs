//! The tasks and actions that wait for a timeline. The timeline's lock protects this state.

use std::collections::{BTreeMap, VecDeque};
use std::task::Waker;
use std::time::Instant;

use super::faults::Faults;
use super::wait_mode::WaitMode;

/// A place, and a serial number that distinguishes the waiters for that place.
pub(crate) type Key = (u64, u64);

pub(crate) struct Task {
    pub(crate) waker: Waker,
    pub(crate) since: Instant,
    pub(crate) mode: WaitMode,
    /// Whether the task may take short sleeps inside its polls.
    pub(crate) may_sleep: bool,
    /// Until this instant the task is trusted to query the device itself. The task renews the
    /// instant at each poll, so the reactor takes over if an executor ignores the task's yield.
    pub(crate) queries_until: Option<Instant>,
    /// When to wake the task, once, so that it can warn of a slow wait.
    pub(crate) overdue: Option<Instant>,
}

impl Task {
    /// Returns `queries_until`, unless that instant has passed.
    pub(super) fn querying_until(&self, now: Instant) -> Option<Instant> {
        self.queries_until.filter(|until| now < *until)
    }

    pub(super) fn take_waker(&mut self) -> Waker {
        std::mem::replace(&mut self.waker, Waker::noop().clone())
    }
}

pub(super) struct Action {
    pub(super) run: Box<dyn FnOnce() + Send>,
    pub(super) since: Instant,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) faults: Faults,
    /// The tasks to wake once their place has passed or failed.
    pub(super) tasks: BTreeMap<Key, Task>,
    /// The actions to run once their place has passed.
    pub(super) actions: BTreeMap<Key, Action>,
    next_id: u64,
    /// When the reactor next checks this timeline. It is `Some` exactly while the reactor holds a
    /// handle to the timeline.
    pub(super) due: Option<Instant>,
    /// When the timeline last woke a task or ran an action because a place had passed or failed.
    pub(super) woke_at: Option<Instant>,
    /// This timeline's places that wait for unfinished work of another timeline, in order.
    pub(super) dependencies: VecDeque<u64>,
    pub(super) lost: bool,
}

impl State {
    pub(super) fn key(&mut self, place: u64) -> Key {
        self.next_id += 1;
        (place, self.next_id)
    }

    /// Returns the instant from which a waiter's age counts: the later of `since` and the latest
    /// wake-up. The poll interval grows with the age, and time spent queued behind other work does
    /// not mean that the waiter's own work is long.
    pub(super) fn since_progress(&self, since: Instant) -> Instant {
        self.woke_at.map_or(since, |woke_at| woke_at.max(since))
    }

    /// Removes a task whose place has failed.
    pub(super) fn take_failed(&mut self) -> Option<Task> {
        while let Some(places) = self.faults.unwoken.last() {
            let keys = (*places.start(), 0)..=(*places.end(), u64::MAX);
            if let Some((&key, _)) = self.tasks.range(keys).next() {
                return self.tasks.remove(&key);
            }
            self.faults.unwoken.pop();
        }
        None
    }

    /// The last place that anyone waits for.
    pub(super) fn last_wanted(&self) -> Option<u64> {
        let task = self.tasks.keys().next_back();
        let action = self.actions.keys().next_back();
        task.max(action).map(|key| key.0)
    }
}
