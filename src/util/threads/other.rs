//! On systems other than Linux, a new thread keeps the settings that the system gives it.

pub(crate) fn on_all_cores<T>(f: impl FnOnce() -> T) -> T {
    f()
}

/// A short sleep may take a millisecond or more.
pub(crate) const HAS_PRECISE_TIMERS: bool = false;

pub(crate) fn precise_timers() -> impl Sized {}

pub(super) fn restore_priority() {}

pub(super) fn main_stack() -> Option<usize> {
    None
}
