//! Runs actions without recursion, since each may trigger the next in a long chain.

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
    /// `Some` while an action runs. This variable has no destructor, so that the destructors of
    /// other thread-locals can use it.
    static DEFERRED: RefCell<ManuallyDrop<Option<Deferred>>> =
        const { RefCell::new(ManuallyDrop::new(None)) };
}

fn deferred<T>(change: impl FnOnce(&mut Deferred) -> T) -> Option<T> {
    DEFERRED.with_borrow_mut(|deferred| deferred.as_mut().map(change))
}

pub(super) fn is_running() -> bool {
    deferred(|_| ()).is_some()
}

/// Runs `action` now, or queues it if this thread is already running one, so that the stack does
/// not grow. A panic ends only the action that panicked.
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

/// Wakes a task after this thread's queued actions have run, so that the task sees their effects.
pub(crate) fn wake(waker: Waker) {
    if is_running() {
        deferred(|deferred| deferred.wakers.push(waker));
        return;
    }
    // A waker runs foreign code, whose panic must not keep other waiters from being woken.
    let _ = catch_panic(|| waker.wake());
}
