//! Tracking the buffers that are created during a capture, to find those that are also dropped
//! during it.
//!
//! Each such buffer gets ordinary memory, since it may outlive the capture's closure. A buffer that
//! is dropped inside the closure is a temporary. Its memory returns to the device's pool during the
//! capture, and its nodes are given other addresses when the capture ends.
//!
//! The addresses in another library's nodes cannot be changed. So a buffer is given its final
//! address when a foreign call first declares it. If there is room, the buffer is *moved* to a slot
//! in the memory of an earlier temporary that a foreign call used.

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

/// Before each allocation, this many of the newest buffers are checked for having been dropped.
const NEWEST: usize = 32;

#[derive(Default)]
pub(super) struct Temporaries {
    /// Memory whose addresses are in other libraries' nodes.
    pub(super) blocks: Vec<Arc<Allocation>>,
    /// The buffers that were alive when they were last checked, by their serial numbers.
    live: BTreeMap<u64, Live>,
    serials: FxHashMap<*const Allocation, u64>,
    next_serial: u64,
    live_bytes: usize,
    /// The most bytes that were needed at once, as measured whenever all buffers were checked.
    peak_bytes: usize,
    /// The slots of the live buffers that have been moved, by their serial numbers.
    moved: BTreeMap<u64, Slot>,
    /// The buffers whose lives have ended and that need a slot in the graph's memory.
    pub(super) ended: Vec<Temporary>,
    /// The entries of `ended` that already have a slot, each as the end of its life and its index.
    ended_in_slots: BTreeSet<(usize, usize)>,
}

struct Live {
    allocation: Weak<Allocation>,
    bytes: usize,
    /// Whether a foreign call has been told where the buffer is.
    is_declared: bool,
    foreign_uses: Vec<ForeignUse>,
}

/// A foreign call's use of a moved buffer.
pub(super) struct ForeignUse {
    pub(super) node: usize,
    /// The region that the call uses, at its address in the buffer's own memory rather than in the
    /// slot.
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
    /// The foreign calls that use a copy of the buffer in the slot. This is empty unless the buffer
    /// was moved and then turned out not to be a temporary, so that it must keep its own memory.
    pub(super) copied_for: Vec<ForeignUse>,
}

impl Temporaries {
    pub(super) fn new(blocks: Vec<Arc<Allocation>>) -> Self {
        Self { blocks, ..Self::default() }
    }

    pub(super) fn add(&mut self, allocation: &Arc<Allocation>) {
        // A real submission that uses the buffer must clear `is_temporary`, and it does so only for
        // allocations that have `is_in_graph` set.
        allocation.is_in_graph.store(true, Relaxed);
        allocation.is_temporary.store(true, Relaxed);
        let bytes = allocation.bytes;
        let allocation = Arc::downgrade(allocation);
        self.serials.insert(allocation.as_ptr(), self.next_serial);
        let live = Live { allocation, bytes, is_declared: false, foreign_uses: Vec::new() };
        self.live.insert(self.next_serial, live);
        self.next_serial += 1;
        self.live_bytes += bytes;
    }

    /// Removes dropped temporaries from `memory` and returns them, before `bytes` more are
    /// allocated.
    ///
    /// The capture is not notified of drops, and checking every buffer each time would take
    /// quadratic time. So the older buffers are checked only if the live bytes would otherwise
    /// exceed their peak by more than an eighth.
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

    /// Checks the newest `count` buffers. Removes the dropped temporaries among them from `memory`,
    /// and returns them.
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

    /// Stops tracking all buffers at the end of the capture. Buffers that are still alive are not
    /// temporaries.
    pub(super) fn finish(&mut self, memory: &mut MemoryUses) {
        self.collect(memory, usize::MAX);
        while let Some(&serial) = self.live.keys().next() {
            self.end(serial, memory, false);
        }
    }

    /// Stops tracking a buffer. If the buffer is a temporary, removes its entry from `memory` and
    /// returns the entry.
    fn end(&mut self, serial: u64, memory: &mut MemoryUses, is_dropped: bool) -> Option<MemoryUse> {
        let live = self.live.remove(&serial)?;
        let mut slot = self.moved.remove(&serial);
        self.serials.remove(&live.allocation.as_ptr());
        self.live_bytes -= live.bytes;
        let used = memory.get(&live.allocation.as_ptr())?;
        let is_temporary = used.allocation.is_temporary.swap(false, Relaxed) && is_dropped;
        if is_temporary && live.is_declared && slot.is_none() {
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

    /// Returns the memory that a foreign call must use in place of `allocation`, or `None` if the
    /// call uses the allocation itself. `start` is the first node that uses the allocation.
    pub(super) fn declare(&mut self, allocation: &Arc<Allocation>, start: usize) -> Option<Region> {
        let serial = *self.serials.get(&Arc::as_ptr(allocation))?;
        let live = self.live.get_mut(&serial).filter(|_| allocation.is_temporary.load(Relaxed))?;
        if !std::mem::replace(&mut live.is_declared, true) {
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
