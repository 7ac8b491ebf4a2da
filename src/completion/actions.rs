//! Running actions, one of which may set off the next through a whole backlog.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::mem::ManuallyDrop;

use crate::error::catch_panic;

type Deferred = VecDeque<Box<dyn FnOnce()>>;

thread_local! {
    /// `Some` while an action runs. It has no destructor, so those of other thread-locals can use it.
    static DEFERRED: RefCell<ManuallyDrop<Option<Deferred>>> =
        const { RefCell::new(ManuallyDrop::new(None)) };
}

pub(super) fn is_running() -> bool {
    DEFERRED.with_borrow(|deferred| deferred.is_some())
}

/// Runs `action` now or, from within another, right after that one. So the stack stays flat. A
/// panic ends only the action.
pub(crate) fn run(action: impl FnOnce() + 'static) {
    if is_running() {
        return DEFERRED.with_borrow_mut(|d| d.get_or_insert_default().push_back(Box::new(action)));
    }
    DEFERRED.set(ManuallyDrop::new(Some(Deferred::new())));
    let _ = catch_panic(action);
    while let Some(next) = DEFERRED.with_borrow_mut(|deferred| deferred.as_mut()?.pop_front()) {
        let _ = catch_panic(next);
    }
    DEFERRED.with_borrow_mut(|deferred| deferred.take());
}
