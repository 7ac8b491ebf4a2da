//! The tasks and actions that wait for a timeline, under its lock.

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
    /// The task is querying the device itself, so the reactor queries only as a fallback.
    pub(crate) spinning: bool,
    /// When to wake the task, once, so that it can warn of a slow wait.
    pub(crate) overdue: Option<Instant>,
}

impl Task {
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
    /// Woken once their place has passed or failed.
    pub(super) tasks: BTreeMap<Key, Task>,
    /// Run once their place has passed.
    pub(super) actions: BTreeMap<Key, Action>,
    next_id: u64,
    /// When the reactor next checks this timeline. `Some` exactly while the reactor has a handle.
    pub(super) due: Option<Instant>,
    /// When a task was last woken by progress.
    pub(super) woke_at: Option<Instant>,
    /// The places that wait for another timeline's work which has not passed, in order.
    pub(super) dependencies: VecDeque<u64>,
    pub(super) lost: bool,
}

impl State {
    pub(super) fn key(&mut self, place: u64) -> Key {
        self.next_id += 1;
        (place, self.next_id)
    }

    /// A waiter in a long queue is not waiting for long work. So its age counts from the progress
    /// that made it the earliest.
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
