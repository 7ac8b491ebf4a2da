//! What only the pool of pinned memory does. Freeing pinned memory stalls the device, so at its limit
//! this pool waits for blocks to come back.

use std::ops::RangeInclusive;

use futures_util::future::{select, select_all};
use parking_lot::MutexGuard;

use super::spare::first_pending;
use super::state::State;
use super::{Pool, Purpose, Reservation, over_limit};
use crate::completion::{Place, WaitMode};
use crate::device::MemoryStats;
use crate::error::Result;
use crate::util::suspension::watched;

impl State {
    /// The size of the spare blocks that work is not known to have finished with.
    pub(super) fn busy_bytes(&self) -> usize {
        self.spare.blocks().filter(|block| !block.is_idle()).map(|block| block.size).sum()
    }

    fn can_grow(&self, bytes: usize) -> bool {
        self.stats.reserved.saturating_add(bytes.max(1)) <= self.stats.limit
    }

    /// At the limit, staging takes a block however large that is, since the block soon comes back.
    pub(super) fn sizes_to_take(&self, bytes: usize, purpose: Purpose) -> RangeInclusive<usize> {
        if purpose == Purpose::Staging && !self.can_grow(bytes) {
            bytes..=usize::MAX
        } else {
            self.sizes_for(bytes)
        }
    }
}

impl Pool {
    /// Like [`reserve`](Self::reserve), for pinned memory. It evicts nothing, and rounds the size
    /// up unless `is_exact`. A request may exceed the limit by `slack` bytes.
    pub(crate) fn reserve_pinned(
        &self,
        bytes: usize,
        is_exact: bool,
        slack: usize,
    ) -> Result<Reservation<'_>> {
        let mut state = self.0.state.lock();
        let MemoryStats { reserved, limit, .. } = state.stats;
        let size = if is_exact { bytes.max(1) } else { state.new_size(bytes) };
        if reserved.saturating_add(size) > limit.saturating_add(slack) {
            return Err(over_limit(bytes, reserved, limit));
        }
        state.stats.reserved += size;
        Ok(Reservation { pool: self, size, evicted: Vec::new() })
    }

    /// Returns a pending use of the oldest busy spare block, if the busy spare blocks total more
    /// than `bytes`.
    pub(crate) fn backlog(&self, bytes: usize) -> Option<Place> {
        let state = self.0.state.lock();
        if state.spare.bytes <= bytes {
            return None;
        }
        let mut busy = state.spare.oldest_first().filter(|(_, block)| !block.is_idle());
        let (_, oldest) = busy.next()?;
        let total = oldest.size + busy.map(|(_, block)| block.size).sum::<usize>();
        oldest.uses.iter().find(|place| total > bytes && !place.has_passed()).cloned()
    }

    /// Like [`stats`](Self::stats), but dropped blocks count as in use until their work has ended.
    pub(crate) fn pinned_stats(&self) -> MemoryStats {
        let places = self.pending_uses();
        places.iter().rev().for_each(|place| _ = place.try_query());
        let state = self.0.state.lock();
        let in_use = state.stats.in_use + state.busy_bytes();
        MemoryStats { in_use, peak: state.stats.peak.max(in_use), ..state.stats }
    }

    /// Sets the limit. Unlike [`set_limit`](Self::set_limit), this frees nothing.
    pub(crate) fn set_pinned_limit(&self, limit: usize) {
        self.0.state.lock().stats.limit = limit;
        self.0.returned.notify_waiters();
    }

    pub(super) fn note_returned(
        &self,
        mut state: MutexGuard<'_, State>,
        bytes: usize,
        purpose: Purpose,
    ) {
        state.staging -= if purpose == Purpose::Staging { bytes } else { 0 };
        drop(state);
        self.0.returned.notify_waiters();
    }

    /// Whether a request has no room now, and may have room once other blocks have come back. If so,
    /// returns the work that those blocks wait for. `own` is what the request already counts as staging.
    pub(crate) fn must_wait(
        &self,
        bytes: usize,
        purpose: Purpose,
        own: usize,
    ) -> Option<Vec<Place>> {
        let state = self.0.state.lock();
        let kept = state.stats.in_use + state.admitted - state.staging;
        let has_room = || {
            let mut fitting = state.spare.sized(state.sizes_to_take(bytes, purpose));
            state.can_grow(bytes) || fitting.any(|(_, block)| block.is_idle())
        };
        if kept.saturating_add(bytes) > state.stats.limit || has_room() {
            return None;
        }
        let places = first_pending(state.spare.oldest_first());
        (state.staging > own || !places.is_empty()).then_some(places)
    }

    /// Waits until a request has room, or until nothing more is on its way back.
    pub(crate) async fn room(&self, bytes: usize, purpose: Purpose) {
        loop {
            // This future gets every notification from now on, even before its first poll.
            let returned = std::pin::pin!(watched(self.0.returned.notified()));
            let Some(places) = self.must_wait(bytes, purpose, 0) else { return };
            if places.is_empty() {
                returned.await;
            } else {
                // The stream of one block may be stuck, so this waits for whichever comes first.
                let passes = places.iter().map(|place| Box::pin(place.settled(WaitMode::Poll)));
                select(returned, select_all(passes)).await;
            }
        }
    }
}
