//! A pool of the memory of dropped buffers. Each block lists the work that may still use it.
//!
//! Dropping a buffer only returns its block to the pool, and the block's next owner waits for that
//! work. So a drop makes no driver call, delays no stream, and is safe during a capture.

mod block;
mod pinned;
mod reclaim;
mod spare;
mod state;

use std::sync::{Arc, Weak};
use std::time::Duration;

pub(crate) use block::Block;
use parking_lot::{Condvar, Mutex};
pub(crate) use pinned::Outlook;
use smallvec::SmallVec;
use spare::first_pending;
use state::{Shared, State};
use tokio::sync::Notify;

use super::MemoryStats;
use super::stream_state::StreamState;
use crate::backend::{Backend, Memory, Reclaim};
use crate::completion::Place;
use crate::error::{Error, Result};

/// Once this many of a stream's spare blocks are busy on other streams, the stream reuses one of
/// them, and waits for its work, instead of allocating more memory.
const RUN_AHEAD: usize = 3;
/// How many spare blocks of a suitable size are searched from each end of the list. The newest
/// blocks may have been used only by the requesting stream, and the oldest blocks are the most
/// likely to be idle.
const CANDIDATES: usize = 1024;
/// How many spare blocks are searched from each end of the list for a block to evict.
const VICTIMS: usize = 64;
/// Allocating a new block leaves this much spare memory alone, or the peak in use if that is more.
/// It evicts more only if memory runs out or the spare limit is lower.
const SLACK: usize = 64 << 20;
const SPARE_TIMEOUT: Duration = Duration::from_secs(10);

/// What accesses a newly allocated block first.
#[derive(Clone, Copy)]
pub(crate) enum FirstUse<'a> {
    Host,
    Stream(&'a StreamState),
}

/// What a block is taken for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Buffer,
    PinnedBuffer,
    /// The block is pinned, and a copy gives it back once the device has done that copy.
    Staging,
    /// The block is for staging, but comes back only once the user's writer has taken its bytes.
    Writer,
}

impl Purpose {
    pub(crate) fn is_pinned(self) -> bool {
        self != Self::Buffer
    }

    fn is_staging(self) -> bool {
        matches!(self, Self::Staging | Self::Writer)
    }
}

/// The bytes of a request, which count against the limit while a block is being found for it.
pub(crate) struct Admission<'a> {
    pool: &'a Pool,
    bytes: usize,
    purpose: Purpose,
}

impl Admission<'_> {
    /// Counts the bytes as in use. The peak is updated only here, so a failed request does not
    /// raise it.
    pub(crate) fn commit(self) {
        let mut state = self.pool.0.state.lock();
        state.admitted -= self.bytes;
        state.stats.in_use += self.bytes;
        state.stats.peak = state.stats.peak.max(state.stats.in_use);
        if state.is_pinned && state.stats.in_use + state.spare.bytes > state.stats.peak {
            state.stats.peak = state.stats.peak.max(state.stats.in_use + state.busy_bytes());
        }
        drop(state);
        std::mem::forget(self);
    }
}

impl Drop for Admission<'_> {
    fn drop(&mut self) {
        let mut state = self.pool.0.state.lock();
        state.admitted -= self.bytes;
        self.pool.note_returned(state, self.bytes, self.purpose);
    }
}

/// Bytes that are counted as reserved for a new block. Dropping the reservation without calling
/// `fill` subtracts them again.
pub(crate) struct Reservation<'a> {
    pool: &'a Pool,
    pub(crate) size: usize,
    /// The blocks that were evicted to make room, and are not counted as reserved. The caller frees
    /// them in stream order before it allocates.
    pub(crate) evicted: Vec<Block>,
}

impl Reservation<'_> {
    pub(crate) fn fill(mut self, memory: Memory, last_stream: u64) -> Block {
        Block { memory, size: std::mem::take(&mut self.size), last_stream, uses: SmallVec::new() }
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.pool.0.state.lock().stats.reserved -= self.size;
        self.evicted.drain(..).for_each(Block::release);
    }
}

pub(crate) struct Pool(Arc<Shared>);

impl Pool {
    pub(crate) fn device(backend: &Arc<dyn Backend>) -> Self {
        let pool = Self::new(backend.capacity(), Some(Arc::downgrade(backend)));
        let stalls_to_free = backend.reclaim().is_some_and(Reclaim::stalls_to_free);
        pool.0.state.lock().spare_timeout = (!stalls_to_free).then_some(SPARE_TIMEOUT);
        pool
    }

    pub(crate) fn pinned() -> Self {
        Self::new(Memory::physical(), None)
    }

    fn new(capacity: usize, backend: Option<Weak<dyn Backend>>) -> Self {
        let state = Mutex::new(State {
            is_pinned: backend.is_none(),
            capacity,
            stats: MemoryStats { limit: capacity, ..MemoryStats::default() },
            spare_limit: usize::MAX,
            ..State::default()
        });
        Self(Arc::new(Shared { state, changed: Condvar::new(), returned: Notify::new(), backend }))
    }

    pub(crate) fn stats(&self) -> MemoryStats {
        self.0.state.lock().stats
    }

    pub(crate) fn has_spare(&self) -> bool {
        self.0.state.lock().spare.bytes > 0
    }

    pub(crate) fn set_limit(&self, limit: usize) {
        self.configure(|state| state.stats.limit = limit);
    }

    pub(crate) fn set_spare_limit(&self, limit: usize) {
        self.configure(|state| state.spare_limit = limit);
    }

    pub(crate) fn set_spare_timeout(&self, timeout: Option<Duration>) {
        self.configure(|state| state.spare_timeout = timeout);
    }

    fn configure(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.0.state.lock();
        change(&mut state);
        if !crate::util::fork::is_child() {
            self.0.reclaim(state, true);
        }
    }

    /// Checks that `bytes` more are within the limit, and counts them against it. Only live buffers
    /// and other requests in progress count, because spare blocks can be evicted, and staging blocks
    /// come back.
    pub(crate) fn admit(&self, bytes: usize, purpose: Purpose) -> Result<Admission<'_>> {
        let mut state = self.0.state.lock();
        let held = state.kept();
        if held.saturating_add(bytes) > state.stats.limit {
            return Err(over_limit(bytes, held, state.stats.limit));
        }
        if state.writers_have_their_share(bytes, purpose) {
            return Err(Error::NotReady);
        }
        state.admitted += bytes;
        state.staging += if purpose.is_staging() { bytes } else { 0 };
        state.for_writers += if purpose == Purpose::Writer { bytes } else { 0 };
        Ok(Admission { pool: self, bytes, purpose })
    }

    /// Adjusts the reserved bytes for a block that is adopted from, or given to, another library.
    pub(crate) fn transfer(&self, gained: usize, lost: usize) {
        let stats = &mut self.0.state.lock().stats;
        stats.reserved = stats.reserved + gained - lost;
    }

    /// Subtracts `bytes` from the bytes in use, and keeps `block` for reuse.
    pub(crate) fn put(&self, bytes: usize, purpose: Purpose, block: Option<Block>) {
        let mut state = self.0.state.lock();
        state.stats.in_use -= bytes;
        block.into_iter().for_each(|block| state.spare.insert(block));
        if state.is_pinned {
            self.note_returned(state, bytes, purpose);
        } else {
            self.0.reclaim(state, false);
        }
    }

    /// Takes a spare block of at least `bytes`. For `FirstUse::Host`, the block must be idle.
    pub(crate) fn take(
        &self,
        bytes: usize,
        first_use: FirstUse<'_>,
        purpose: Purpose,
    ) -> Option<Block> {
        let suits = |block: &Block| match first_use {
            FirstUse::Host => block.is_idle(),
            FirstUse::Stream(stream) => block.suits(stream),
        };
        let mut state = self.0.state.lock();
        let sizes = state.sizes_to_take(bytes, purpose);
        let find = |state: &State| {
            let mut ends = ends(state.spare.sized(sizes.clone()), CANDIDATES);
            ends.find(|(_, block)| suits(block)).map(|(key, _)| key)
        };
        if let Some(key) = find(&state) {
            return state.spare.remove(key);
        }
        // Work may have finished since the last query.
        let places = first_pending(state.spare.sized(sizes.clone()).rev().take(CANDIDATES));
        drop(state);
        places.into_iter().for_each(|place| _ = place.try_query());

        let mut state = self.0.state.lock();
        let key = find(&state).or_else(|| {
            let FirstUse::Stream(stream) = first_use else { return None };
            let newest = state.spare.sized(sizes.clone()).take(CANDIDATES);
            let mut own = newest.filter(|(_, block)| block.last_stream == stream.id);
            own.nth(RUN_AHEAD - 1).map(|(key, _)| key)
        })?;
        state.spare.remove(key)
    }

    /// Reserves room for a new block of device memory, for `bytes` that have been admitted. Evicts
    /// spare blocks to make room, or all of them if `evict_all` is set.
    pub(crate) fn reserve(
        &self,
        bytes: usize,
        stream: &StreamState,
        evict_all: bool,
    ) -> Reservation<'_> {
        let mut state = self.0.state.lock();
        let MemoryStats { limit, peak, .. } = state.stats;
        let size = if evict_all { bytes.max(1) } else { state.new_size(bytes) };
        let most_spare = peak.max(SLACK).min(state.spare_limit);
        let mut evicted = Vec::new();
        loop {
            let needs_room = evict_all || state.stats.reserved.saturating_add(size) > limit;
            if !needs_room && state.spare.bytes <= most_spare {
                break;
            }
            // Evicting a block that another stream uses makes this stream wait, so do that only if
            // there is no room otherwise.
            let victim = ends(state.spare.oldest_first(), VICTIMS)
                .find(|(_, block)| block.suits(stream))
                .or_else(|| state.spare.oldest_first().next().filter(|_| needs_room));
            let Some((key, _)) = victim else { break };
            evicted.extend(state.evict(key));
        }
        state.stats.reserved += size;
        Reservation { pool: self, size, evicted }
    }

    /// Removes and returns the idle spare blocks.
    pub(crate) fn drain_idle(&self) -> Vec<Block> {
        let mut state = self.0.state.lock();
        let idle = state.spare.oldest_first().filter(|(_, block)| block.is_idle());
        let keys: Vec<_> = idle.map(|(key, _)| key).collect();
        let blocks = keys.into_iter().filter_map(|key| state.evict(key)).collect();
        drop(state);
        self.0.returned.notify_waiters();
        blocks
    }

    /// Returns the pending work that still uses spare blocks.
    pub(crate) fn pending_uses(&self) -> Vec<Place> {
        let state = self.0.state.lock();
        let uses = state.spare.oldest_first().flat_map(|(_, block)| &block.uses);
        uses.filter(|place| !place.has_passed()).cloned().collect()
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if crate::util::fork::is_child() {
            return std::mem::forget(Arc::clone(&self.0));
        }
        let mut state = self.0.state.lock();
        state.is_closed = true;
        let spare = std::mem::take(&mut state.spare);
        drop(state);
        self.0.changed.notify_one();
        spare.into_blocks().for_each(Block::release);
    }
}

/// Yields up to `count` items from the front of `all`, and then up to `count` from the back.
fn ends<I: DoubleEndedIterator + Clone>(all: I, count: usize) -> impl Iterator<Item = I::Item> {
    all.clone().take(count).chain(all.rev().take(count))
}

fn over_limit(requested: usize, held: usize, limit: usize) -> Error {
    Error::OutOfMemory {
        requested,
        reason: format!("{held} bytes are held, and the limit is {limit}"),
    }
}
