//! Detects when a thread that has waited for a helper thread ends or calls `exit`.

use std::sync::OnceLock;

/// The function that each watched thread calls as it ends. With glibc, a watched thread that calls
/// `exit` also calls this function, before any exit handler runs.
pub(crate) static ON_END: OnceLock<fn()> = OnceLock::new();

struct Watched;

impl Drop for Watched {
    fn drop(&mut self) {
        ON_END.get().inspect(|on_end| on_end());
    }
}

/// Makes this thread call [`ON_END`] when it ends.
pub(crate) fn watch_this_thread() {
    thread_local!(static WATCHED: Watched = const { Watched });
    // The first use of `WATCHED` registers its destructor. The error is ignored because it means
    // that the destructor has run already.
    let _ = WATCHED.try_with(|_| ());
}
