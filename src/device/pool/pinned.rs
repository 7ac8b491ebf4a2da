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

/// What a request for a pinned block should do next.
pub(crate) enum Outlook {
    /// An idle block fits the request.
    Take,
    /// A block may come back once one of these places has passed, or once the pool is notified.
    Wait(Vec<Place>),
    /// The request needs a new block, for which spare blocks may have to be freed.
    Grow,
}

impl State {
    /// The bytes of live buffers, and of requests for buffers. No wait brings these back.
    pub(super) fn kept(&self) -> usize {
        self.stats.in_use + self.admitted - self.staging
    }

    /// A writer may stall for ever. So writers get only half of the room, and other copies go on.
    pub(super) fn writers_have_their_share(&self, bytes: usize, purpose: Purpose) -> bool {
        let share = self.stats.limit.saturating_sub(self.kept()) / 2;
        purpose == Purpose::Writer && self.for_writers > 0 && self.for_writers + bytes > share
    }

    /// Whether freeing the idle blocks makes room for a buffer, and no block on its way back fits that buffer.
    fn only_freeing_helps(&self, bytes: usize) -> bool {
        let idle = self.spare.bytes - self.busy_bytes();
        (self.stats.reserved - idle).saturating_add(bytes) <= self.stats.limit
            && self.spare.sized(self.sizes_for(bytes)).next().is_none()
    }

    /// The size of the spare blocks that work is not known to have finished with.
    pub(super) fn busy_bytes(&self) -> usize {
        self.spare.blocks().filter(|block| !block.is_idle()).map(|block| block.size).sum()
    }

    fn can_grow(&self, bytes: usize) -> bool {
        self.stats.reserved.saturating_add(bytes.max(1)) <= self.stats.limit
    }

    /// At the limit, staging takes a block however large that is, since the block soon comes back.
    pub(super) fn sizes_to_take(&self, bytes: usize, purpose: Purpose) -> RangeInclusive<usize> {
        if purpose.is_staging() && !self.can_grow(bytes) {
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
        let mut state = self.0.state.lock();
        let in_use = state.stats.in_use + state.busy_bytes();
        state.stats.peak = state.stats.peak.max(in_use);
        MemoryStats { in_use, ..state.stats }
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
        state.staging -= if purpose.is_staging() { bytes } else { 0 };
        state.for_writers -= if purpose == Purpose::Writer { bytes } else { 0 };
        drop(state);
        self.0.returned.notify_waiters();
    }

    /// `own` is how many bytes the request itself has admitted as staging.
    pub(crate) fn outlook(&self, bytes: usize, purpose: Purpose, own: usize) -> Outlook {
        let state = self.0.state.lock();
        if state.kept().saturating_add(bytes) > state.stats.limit {
            return Outlook::Grow;
        }
        if state.writers_have_their_share(bytes, purpose) {
            return Outlook::Wait(Vec::new());
        }
        if state.spare.sized(state.sizes_to_take(bytes, purpose)).any(|(_, block)| block.is_idle())
        {
            return Outlook::Take;
        }
        if state.can_grow(bytes) || !purpose.is_staging() && state.only_freeing_helps(bytes) {
            return Outlook::Grow;
        }
        let places = first_pending(state.spare.oldest_first());
        if state.staging > own || !places.is_empty() {
            Outlook::Wait(places)
        } else {
            Outlook::Grow
        }
    }

    /// Whether the limit leaves no room for a new block, while some block is on its way back. The request
    /// must have admitted its `bytes` as staging.
    pub(crate) fn is_crowded(&self, bytes: usize) -> bool {
        let state = self.0.state.lock();
        !state.can_grow(bytes) && (state.staging > bytes || state.busy_bytes() > 0)
    }

    /// Waits until a request has room, or until nothing more is on its way back.
    pub(crate) async fn room(&self, bytes: usize, purpose: Purpose) {
        loop {
            // This future gets every notification from now on, even before its first poll.
            let returned = std::pin::pin!(watched(self.0.returned.notified()));
            let Outlook::Wait(places) = self.outlook(bytes, purpose, 0) else { return };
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
