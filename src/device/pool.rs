//! Memory that has been dropped, kept with the work that may still use it.
//!
//! Dropping a buffer only returns its block to the pool, and the block's next owner waits for that
//! work. So a drop makes no driver call, delays no stream, and is safe during a capture.

use std::cmp::Reverse;
use std::collections::btree_map::{BTreeMap, Range};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::stream_state::StreamState;
use crate::backend::Memory;
use crate::completion::Place;
use crate::error::{Error, Result};

/// Once this many of a stream's blocks are busy on other streams, the stream waits for one of them
/// instead of allocating more memory.
const RUN_AHEAD: usize = 3;
/// How many blocks of a suitable size are searched from each end. The newest may have been used by
/// the requesting stream only, and the oldest are the most likely to be idle.
const CANDIDATES: usize = 1024;
/// Spare memory up to this size, or up to the peak in use, is evicted only if memory runs out.
const SLACK: usize = 64 << 20;

/// How much memory of one kind a device has handed out, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// The sizes of all live buffers.
    pub in_use: usize,
    /// The most that has been in use at once.
    pub peak: usize,
    /// The sizes of live buffers, rounded up, and of dropped ones that are kept for reuse.
    pub reserved: usize,
    /// The most that may be reserved.
    pub limit: usize,
}

pub(crate) struct Block {
    pub(crate) memory: Memory,
    pub(crate) size: usize,
    /// The id of the stream that last took the block.
    pub(crate) home: u64,
    /// Work of earlier owners that may not have passed.
    pub(crate) uses: SmallVec<[Place; 2]>,
}

impl Block {
    fn is_idle(&self) -> bool {
        self.uses.iter().all(Place::has_passed)
    }

    /// Whether `stream` can use the block without waiting for another stream.
    fn suits(&self, stream: &StreamState) -> bool {
        self.uses.iter().all(|place| place.has_passed() || place.is_on(&stream.timeline))
    }

    /// Frees the block once its uses have passed.
    pub(crate) fn release(mut self) {
        let uses = std::mem::take(&mut self.uses).into_vec();
        Place::after_all(uses, || crate::offload::spawn(|| drop(self)));
    }
}

/// What accesses a newly allocated block first.
#[derive(Clone, Copy)]
pub(crate) enum FirstUse<'a> {
    Host,
    Stream(&'a StreamState),
}

/// Bytes counted as reserved for a new block. Dropping this undoes that, unless `fill` was called.
pub(crate) struct Reservation<'a> {
    pool: &'a Pool,
    pub(crate) size: usize,
    /// Blocks no longer counted as reserved. The caller frees them in stream order, then allocates.
    pub(crate) evicted: Vec<Block>,
}

impl Reservation<'_> {
    pub(crate) fn fill(mut self, memory: Memory, home: u64) -> Block {
        Block { memory, size: std::mem::take(&mut self.size), home, uses: SmallVec::new() }
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.pool.state.lock().stats.reserved -= self.size;
        self.evicted.drain(..).for_each(Block::release);
    }
}

/// By size, and the most recently dropped first.
type Key = (usize, Reverse<u64>);

pub(crate) struct Pool {
    /// Never held while querying a device, since a query may run actions that drop buffers.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The largest step between size classes.
    coarsest: usize,
    spare: BTreeMap<Key, Block>,
    spare_bytes: usize,
    drops: u64,
    stats: MemoryStats,
}

impl Pool {
    pub(crate) fn device(limit: usize) -> Self {
        Self::new(limit, 2 << 20)
    }

    /// Pinned blocks are rarely freed, so this pool has few size classes.
    pub(crate) fn pinned() -> Self {
        Self::new(Memory::physical(), usize::MAX)
    }

    fn new(limit: usize, coarsest: usize) -> Self {
        let stats = MemoryStats { limit, ..MemoryStats::default() };
        Self { state: Mutex::new(State { coarsest, stats, ..State::default() }) }
    }

    pub(crate) fn stats(&self) -> MemoryStats {
        self.state.lock().stats
    }

    pub(crate) fn set_limit(&self, limit: usize) {
        self.state.lock().stats.limit = limit;
    }

    /// Counts `bytes` as in use, unless the bytes in use would then exceed the limit.
    pub(crate) fn admit(&self, bytes: usize) -> Result<()> {
        let stats = &mut self.state.lock().stats;
        if stats.in_use.saturating_add(bytes) > stats.limit {
            return Err(over_limit(bytes, stats.in_use, stats.limit));
        }
        stats.in_use += bytes;
        stats.peak = stats.peak.max(stats.in_use);
        Ok(())
    }

    /// Adjusts the reserved bytes for a block that is adopted from, or given to, another library.
    pub(crate) fn transfer(&self, gained: usize, lost: usize) {
        let stats = &mut self.state.lock().stats;
        stats.reserved = stats.reserved + gained - lost;
    }

    /// Subtracts `bytes` from the bytes in use, and keeps `block` for reuse.
    pub(crate) fn put(&self, bytes: usize, block: Option<Block>) {
        let mut state = self.state.lock();
        state.stats.in_use -= bytes;
        if let Some(block) = block {
            state.drops += 1;
            state.spare_bytes += block.size;
            let key = (block.size, Reverse(state.drops));
            state.spare.insert(key, block);
        }
    }

    /// Takes a spare block of at least `bytes`. For `FirstUse::Host`, only an idle block.
    pub(crate) fn take(&self, bytes: usize, first_use: FirstUse<'_>) -> Option<Block> {
        let suits = |block: &Block| match first_use {
            FirstUse::Host => block.is_idle(),
            FirstUse::Stream(stream) => block.suits(stream),
        };
        let find = |state: &State| {
            let sized = state.sized(bytes);
            let mut ends = sized.clone().take(CANDIDATES).chain(sized.rev().take(CANDIDATES));
            ends.find(|(_, block)| suits(block)).map(|(key, _)| *key)
        };
        let mut state = self.state.lock();
        if let Some(key) = find(&state) {
            return state.remove(key);
        }
        // Work may have finished since the last query, so query each stream's oldest use.
        let mut oldest = SmallVec::<[Place; 4]>::new();
        for place in state.sized(bytes).rev().take(CANDIDATES).flat_map(|(_, block)| &block.uses) {
            if !place.has_passed() && !oldest.iter().any(|other| other.is_on(&place.timeline)) {
                oldest.push(place.clone());
            }
        }
        drop(state);
        oldest.iter().for_each(|place| _ = place.try_query());

        let mut state = self.state.lock();
        let key = find(&state).or_else(|| {
            let FirstUse::Stream(stream) = first_use else { return None };
            let own =
                state.sized(bytes).take(CANDIDATES).filter(|(_, block)| block.home == stream.id);
            own.map(|(key, _)| *key).nth(RUN_AHEAD - 1)
        })?;
        state.remove(key)
    }

    /// Reserves room for a new block of at least `bytes`. Evicts spare blocks only if `stream` is
    /// given, and then all of them if `evict_all` is set.
    pub(crate) fn reserve(
        &self,
        bytes: usize,
        stream: Option<&StreamState>,
        evict_all: bool,
    ) -> Result<Reservation<'_>> {
        let mut state = self.state.lock();
        let MemoryStats { reserved, limit, peak, .. } = state.stats;
        let kept = reserved - if stream.is_some() { state.spare_bytes } else { 0 };
        let fits = |size: &usize| kept.saturating_add(*size) <= limit;
        let sizes = [state.class(bytes), bytes.max(1)];
        let size = sizes.into_iter().find(fits).ok_or_else(|| over_limit(bytes, kept, limit))?;

        let mut evicted = Vec::new();
        let over = |state: &State| evict_all || state.stats.reserved + size > limit;
        let has_excess = |state: &State| over(state) || state.spare_bytes > peak.max(SLACK);
        if let Some(stream) = stream.filter(|_| has_excess(&state)) {
            // Evict blocks that need no wait before those that do, and the largest first.
            let mut keys: Vec<_> = state.spare.iter().map(|(k, b)| (b.suits(stream), *k)).collect();
            keys.sort_unstable();
            for (suits, key) in keys.into_iter().rev() {
                if over(&state) || (suits && has_excess(&state)) {
                    evicted.extend(state.remove(key));
                    state.stats.reserved -= key.0;
                }
            }
        }
        state.stats.reserved += size;
        Ok(Reservation { pool: self, size, evicted })
    }

    /// A pending use of the oldest busy spare block, if such blocks total more than `bytes`.
    pub(crate) fn backlog(&self, bytes: usize) -> Option<Place> {
        let state = self.state.lock();
        if state.spare_bytes <= bytes {
            return None;
        }
        let busy = state.spare.iter().filter(|(_, block)| !block.is_idle());
        let (_, oldest) = busy.clone().max_by_key(|(key, _)| key.1)?;
        let total: usize = busy.map(|(_, block)| block.size).sum();
        oldest.uses.iter().find(|place| total > bytes && !place.has_passed()).cloned()
    }

    /// Removes and returns the idle spare blocks.
    pub(crate) fn drain_idle(&self) -> Vec<Block> {
        let mut state = self.state.lock();
        let idle = state.spare.iter().filter(|(_, block)| block.is_idle()).map(|(key, _)| *key);
        let idle: Vec<_> = idle.collect();
        state.stats.reserved -= idle.iter().map(|key| key.0).sum::<usize>();
        idle.into_iter().filter_map(|key| state.remove(key)).collect()
    }

    /// The work that spare blocks are still waiting for.
    pub(crate) fn pending_uses(&self) -> Vec<Place> {
        let state = self.state.lock();
        let uses = state.spare.values().flat_map(|block| &block.uses);
        uses.filter(|place| !place.has_passed()).cloned().collect()
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        std::mem::take(&mut self.state.get_mut().spare).into_values().for_each(Block::release);
    }
}

impl State {
    /// Rounds up by at most an eighth, so that similar sizes share blocks.
    fn class(&self, bytes: usize) -> usize {
        bytes.max(1).next_multiple_of((bytes.next_power_of_two() / 16).clamp(256, self.coarsest))
    }

    /// The spare blocks that hold `bytes` without too much waste.
    fn sized(&self, bytes: usize) -> Range<'_, Key, Block> {
        let largest = self.class(bytes).saturating_add(bytes / 2);
        self.spare.range((bytes, Reverse(u64::MAX))..=(largest, Reverse(0)))
    }

    fn remove(&mut self, key: Key) -> Option<Block> {
        let mut block = self.spare.remove(&key)?;
        self.spare_bytes -= block.size;
        block.uses.retain(|place| !place.has_passed());
        Some(block)
    }
}

fn over_limit(requested: usize, held: usize, limit: usize) -> Error {
    Error::OutOfMemory { requested, reason: format!("{held} are held, and the limit is {limit}") }
}
