//! Noticing that a thread which has waited for a helper is ending, or is calling `exit`.

use std::sync::OnceLock;

/// Each watched thread calls this as it ends. With glibc, a thread that calls `exit` does so before any
/// exit handler runs.
pub(crate) static ON_END: OnceLock<fn()> = OnceLock::new();

struct Watched;

impl Drop for Watched {
    fn drop(&mut self) {
        ON_END.get().inspect(|on_end| on_end());
    }
}

/// Has this thread call [`ON_END`].
pub(crate) fn watch_this_thread() {
    thread_local!(static WATCHED: Watched = const { Watched });
    // The first use of `WATCHED` registers its destructor. The error is ignored because it means that
    // the destructor has run already.
    let _ = WATCHED.try_with(|_| ());
}
