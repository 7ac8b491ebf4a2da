//! On systems other than Linux, a new thread keeps the settings that the system gives it.

pub(crate) fn on_all_cores<T>(f: impl FnOnce() -> T) -> T {
    f()
}

pub(super) fn restore_priority() {}

pub(super) fn main_stack() -> Option<usize> {
    None
}
