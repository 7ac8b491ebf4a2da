//! Running actions, one of which may set off the next through a whole backlog.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::task::Waker;

use crate::error::catch_panic;

#[derive(Default)]
struct Deferred {
    actions: VecDeque<Box<dyn FnOnce()>>,
    wakers: Vec<Waker>,
}

thread_local! {
    /// `Some` while an action runs. It has no destructor, so those of other thread-locals can use it.
    static DEFERRED: RefCell<ManuallyDrop<Option<Deferred>>> =
        const { RefCell::new(ManuallyDrop::new(None)) };
}

fn deferred<T>(change: impl FnOnce(&mut Deferred) -> T) -> Option<T> {
    DEFERRED.with_borrow_mut(|deferred| deferred.as_mut().map(change))
}

pub(super) fn is_running() -> bool {
    deferred(|_| ()).is_some()
}

/// Runs `action` now or, from within another, right after that one. So the stack stays flat. A
/// panic ends only the action.
pub(crate) fn run(action: impl FnOnce() + 'static) {
    if is_running() {
        deferred(|deferred| deferred.actions.push_back(Box::new(action)));
        return;
    }
    DEFERRED.set(ManuallyDrop::new(Some(Deferred::default())));
    let _ = catch_panic(action);
    while let Some(next) = deferred(|deferred| deferred.actions.pop_front()).flatten() {
        let _ = catch_panic(next);
    }
    let done = DEFERRED.with_borrow_mut(|deferred| deferred.take());
    done.into_iter().flat_map(|done| done.wakers).for_each(wake);
}

/// Wakes a task once this thread's actions have run, so that it finds those of its place done.
pub(crate) fn wake(waker: Waker) {
    if is_running() {
        deferred(|deferred| deferred.wakers.push(waker));
        return;
    }
    // A waker is someone else's code, and its panic must not strand the other waiters.
    let _ = catch_panic(|| waker.wake());
}
