//! Whether anyone may still wait for a timeline's latest places.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// Tracks what has become of the `Place`s of the latest submissions.
///
/// A submission makes one `Place`, which it returns and which the records of its buffers copy
/// without a clone. Any other `Place` with the same number is *requested*. A thread that makes a
/// request during a submission may go unnoticed by that submission. Its wait then covers that one
/// concurrent submission too, so relaxed ordering is enough.
#[derive(Default)]
pub(crate) struct Demand {
    /// The latest place that was cloned, made from its number, queried or given an action.
    last_requested: AtomicU64,
    /// The place of the completion that was dropped last.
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
        self.last_dropped.store(place, Relaxed);
    }

    /// Whether the completion of `last` was dropped, and no place from `first` on was requested.
    #[inline]
    pub(crate) fn is_ignored(&self, first: u64, last: u64) -> bool {
        self.last_dropped.load(Relaxed) == last && self.last_requested.load(Relaxed) < first
    }
}
