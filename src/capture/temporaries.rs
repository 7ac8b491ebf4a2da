//! The buffers that are made during a capture, and which of them are dropped during it.
//!
//! Each gets ordinary memory, since it may outlive the closure. One that does not is a temporary:
//! its memory goes back to the device during the capture, and its nodes get other addresses at the end.
//!
//! Another library's nodes cannot be changed. So a buffer is given its final address when a foreign
//! call first declares it, in the memory of an earlier such buffer if there is room.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::fence;
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;

use super::layout::{self, Slot};
use super::memory::{Frontier, MemoryUse, MemoryUses};
use crate::backend::Region;
use crate::device::allocation::Allocation;

/// Each allocation looks for dropped buffers among this many of the newest ones.
const NEWEST: usize = 32;

#[derive(Default)]
pub(super) struct Temporaries {
    /// Memory whose addresses are in other libraries' nodes.
    pub(super) blocks: Vec<Arc<Allocation>>,
    /// The buffers that were alive when they were last looked at, by their serial numbers.
    live: BTreeMap<u64, Live>,
    serials: FxHashMap<*const Allocation, u64>,
    next_serial: u64,
    live_bytes: usize,
    /// The most bytes that were needed at once, as far as a look at all buffers has shown.
    peak_bytes: usize,
    /// The slots of the live buffers that have been moved, by their serial numbers.
    moved: BTreeMap<u64, Slot>,
    /// The buffers that need a slot.
    pub(super) ended: Vec<Temporary>,
    /// The end of the life and the index of each of those that has its slot already.
    ended_in_slots: BTreeSet<(usize, usize)>,
}

struct Live {
    allocation: Weak<Allocation>,
    bytes: usize,
    /// Whether a foreign call has been told where the buffer is.
    is_exposed: bool,
    foreign_uses: Vec<ForeignUse>,
}

/// A foreign call's use of a moved buffer.
pub(super) struct ForeignUse {
    pub(super) node: usize,
    /// In the buffer's own memory.
    pub(super) region: Region,
    pub(super) writes: bool,
}

pub(super) struct Temporary {
    /// The buffer's address during capture.
    pub(super) recorded: Region,
    pub(super) life: Range<usize>,
    /// The nodes that the next owner of its slot must follow.
    pub(super) ends: Frontier,
    pub(super) slot: Option<Slot>,
    /// Not empty if the buffer was moved, but has to keep its own memory after all. Each of these
    /// calls then works on a copy in the slot.
    pub(super) copied_for: Vec<ForeignUse>,
}

impl Temporaries {
    pub(super) fn new(blocks: Vec<Arc<Allocation>>) -> Self {
        Self { blocks, ..Self::default() }
    }

    pub(super) fn add(&mut self, allocation: &Arc<Allocation>) {
        // A submission clears `is_temporary` where it locks a graph's memory.
        allocation.is_in_graph.store(true, Relaxed);
        allocation.is_temporary.store(true, Relaxed);
        let bytes = allocation.bytes;
        let allocation = Arc::downgrade(allocation);
        self.serials.insert(allocation.as_ptr(), self.next_serial);
        let live = Live { allocation, bytes, is_exposed: false, foreign_uses: Vec::new() };
        self.live.insert(self.next_serial, live);
        self.next_serial += 1;
        self.live_bytes += bytes;
    }

    /// Takes dropped temporaries out of `memory`, before `bytes` more are allocated.
    ///
    /// Nothing reports a drop, and looking at every buffer each time would take quadratic time. So the
    /// older ones are looked at only if the memory would otherwise exceed its peak by an eighth.
    pub(super) fn make_room(&mut self, memory: &mut MemoryUses, bytes: usize) -> Vec<MemoryUse> {
        let mut dropped = self.collect(memory, NEWEST);
        if self.live_bytes.saturating_add(bytes)
            > self.peak_bytes.saturating_add(self.peak_bytes / 8)
        {
            dropped.extend(self.collect(memory, usize::MAX));
            self.peak_bytes = self.peak_bytes.max(self.live_bytes.saturating_add(bytes));
        }
        dropped
    }

    /// Takes those of the newest `count` temporaries that have been dropped out of `memory`.
    pub(super) fn collect(&mut self, memory: &mut MemoryUses, count: usize) -> Vec<MemoryUse> {
        let is_dropped = |(_, Live { allocation, .. }): &(_, &Live)| {
            let handles = allocation.strong_count();
            handles == 0 || (handles == 1 && memory.contains_key(&allocation.as_ptr()))
        };
        let newest = self.live.iter().rev().take(count);
        let dropped = Vec::from_iter(newest.filter(is_dropped).map(|(&serial, _)| serial));
        // Another thread may have used a buffer before it dropped it.
        fence(Acquire);
        dropped.into_iter().rev().filter_map(|serial| self.end(serial, memory, true)).collect()
    }

    /// Ends the capture, which the remaining buffers outlive.
    pub(super) fn finish(&mut self, memory: &mut MemoryUses) {
        self.collect(memory, usize::MAX);
        while let Some(&serial) = self.live.keys().next() {
            self.end(serial, memory, false);
        }
    }

    fn end(&mut self, serial: u64, memory: &mut MemoryUses, is_dropped: bool) -> Option<MemoryUse> {
        let live = self.live.remove(&serial)?;
        let mut slot = self.moved.remove(&serial);
        self.serials.remove(&live.allocation.as_ptr());
        self.live_bytes -= live.bytes;
        let used = memory.get(&live.allocation.as_ptr())?;
        let is_temporary = used.allocation.is_temporary.swap(false, Relaxed) && is_dropped;
        if is_temporary && live.is_exposed && slot.is_none() {
            slot = Some(Slot { block: self.blocks.len(), bytes: 0..live.bytes });
            self.blocks.push(Arc::clone(&used.allocation));
        }
        let recorded = used.allocation.whole();
        let life = used.life.clone();
        let ends = used.hazards(true);
        let copied_for = if is_temporary { Vec::new() } else { live.foreign_uses };
        if is_temporary || !copied_for.is_empty() {
            self.ended_in_slots.extend(slot.is_some().then_some((life.end, self.ended.len())));
            self.ended.push(Temporary { recorded, life, ends, slot, copied_for });
        }
        is_temporary.then(|| memory.remove(&live.allocation.as_ptr()))?
    }

    /// The memory that a foreign call is to use in place of `allocation`, if it is not its own.
    /// `start` is the first node that uses it.
    pub(super) fn expose(&mut self, allocation: &Arc<Allocation>, start: usize) -> Option<Region> {
        let serial = *self.serials.get(&Arc::as_ptr(allocation))?;
        let live = self.live.get_mut(&serial).filter(|_| allocation.is_temporary.load(Relaxed))?;
        if !std::mem::replace(&mut live.is_exposed, true) {
            let ended = self.ended_in_slots.range((start + 1, 0)..);
            let ended = ended.filter_map(|&(_, index)| self.ended[index].slot.as_ref());
            let sizes = self.blocks.iter().map(|block| block.bytes);
            let slot = layout::fit(sizes, ended.chain(self.moved.values()), allocation.bytes);
            self.moved.extend(slot.map(|slot| (serial, slot)));
        }
        self.moved.get(&serial).map(|slot| region_of(slot, &self.blocks))
    }

    pub(super) fn note_foreign_use(&mut self, allocation: &Arc<Allocation>, used: ForeignUse) {
        let live = self.live.get_mut(&self.serials[&Arc::as_ptr(allocation)]);
        live.expect("a moved buffer is live while it is borrowed").foreign_uses.push(used);
    }
}

pub(super) fn region_of(slot: &Slot, blocks: &[Arc<Allocation>]) -> Region {
    blocks[slot.block].whole().narrow(slot.bytes.start, slot.bytes.len())
}
