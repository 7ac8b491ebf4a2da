//! Whether anyone may still wait for a timeline's latest places.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Tracks what has become of the `Place`s of the latest submissions.
///
/// A submission makes one `Place`, which it returns, and to which it moves the places that its
/// buffers had recorded for the stream. Making any other `Place` with that number *requests* it. A
/// request that is made during the next submission may go unnoticed by that submission. The
/// requester's wait then covers that one concurrent submission too.
#[derive(Default)]
pub(crate) struct Demand {
    /// The latest place that was cloned, made from its number, queried or given an action.
    last_requested: AtomicU64,
    /// The place of the wait that was dropped last. Whoever reads it also sees the requests that
    /// came before that drop.
    last_dropped: AtomicU64,
}

impl Demand {
    #[inline]
    pub(super) fn request(&self, place: u64) {
        // Most requests are repeated, and a load is cheaper than an update.
        if place > self.last_requested.load(Relaxed) {
            self.last_requested.fetch_max(place, Relaxed);
        }
    }

    #[inline]
    pub(super) fn note_dropped(&self, place: u64) {
        self.last_dropped.store(place, Release);
    }

    /// Whether a wait for `last` was dropped, and no place from `first` on was requested.
    #[inline]
    pub(crate) fn is_ignored(&self, first: u64, last: u64) -> bool {
        self.last_dropped.load(Acquire) == last && self.last_requested.load(Relaxed) < first
    }
}
