//! The buffers that are made during a capture, and which of them are dropped during it.
//!
//! Each gets ordinary memory, since it may outlive the closure. One that does not is a temporary:
//! its memory goes back to the device at once, and its nodes get other addresses at the end.
//!
//! Another library's nodes cannot be changed. So a buffer is given its final address when a foreign
//! call first declares it, in the memory of an earlier such buffer if there is room.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::fence;
use std::sync::{Arc, Weak};

use super::layout::{self, Slot};
use super::memory::{Frontier, MemoryUse, MemoryUses};
use crate::backend::Region;
use crate::device::allocation::Allocation;

pub(super) struct Temporaries {
    /// Memory whose addresses are in other libraries' nodes.
    pub(super) blocks: Vec<Arc<Allocation>>,
    live: Vec<Live>,
    /// The buffers that need a slot.
    pub(super) ended: Vec<Temporary>,
}

struct Live {
    allocation: Weak<Allocation>,
    exposed: Option<Exposure>,
    foreign_uses: Vec<ForeignUse>,
}

/// Where foreign calls have been told that a buffer is.
enum Exposure {
    InPlace,
    Moved(Slot),
}

/// A foreign call's use of a moved buffer.
pub(super) struct ForeignUse {
    pub(super) node: usize,
    /// In the buffer's own memory.
    pub(super) region: Region,
    pub(super) writes: bool,
}

pub(super) struct Temporary {
    /// Its own memory, by which the nodes of its life know it.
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
        Self { blocks, live: Vec::new(), ended: Vec::new() }
    }

    pub(super) fn add(&mut self, allocation: &Arc<Allocation>) {
        // A submission clears `is_temporary` where it locks a graph's memory.
        allocation.is_in_graph.store(true, Relaxed);
        allocation.is_temporary.store(true, Relaxed);
        let (exposed, foreign_uses) = Default::default();
        self.live.push(Live { allocation: Arc::downgrade(allocation), exposed, foreign_uses });
    }

    /// Takes the temporaries that have been dropped out of `memory`.
    pub(super) fn collect(&mut self, memory: &mut MemoryUses) -> Vec<MemoryUse> {
        let is_dropped = |Live { allocation, .. }: &mut Live| {
            allocation.strong_count() == usize::from(memory.contains_key(&allocation.as_ptr()))
        };
        let dropped: Vec<_> = self.live.extract_if(.., is_dropped).collect();
        // Another thread may have used a buffer before it dropped it.
        fence(Acquire);
        dropped.into_iter().filter_map(|live| self.end(live, memory, true)).collect()
    }

    /// Ends the capture, which the remaining buffers outlive.
    pub(super) fn finish(&mut self, memory: &mut MemoryUses) {
        self.collect(memory);
        for live in std::mem::take(&mut self.live) {
            self.end(live, memory, false);
        }
    }

    fn end(&mut self, live: Live, memory: &mut MemoryUses, is_dropped: bool) -> Option<MemoryUse> {
        let used = memory.get(&live.allocation.as_ptr())?;
        let is_temporary = used.allocation.is_temporary.swap(false, Relaxed) && is_dropped;
        let slot = match live.exposed {
            Some(Exposure::Moved(slot)) => Some(slot),
            Some(Exposure::InPlace) if is_temporary => {
                self.blocks.push(Arc::clone(&used.allocation));
                Some(Slot { block: self.blocks.len() - 1, bytes: 0..used.allocation.bytes })
            }
            _ => None,
        };
        let (recorded, life, ends) =
            (used.allocation.whole(), used.life.clone(), used.hazards(true));
        let copied_for = if is_temporary { Vec::new() } else { live.foreign_uses };
        if is_temporary || !copied_for.is_empty() {
            self.ended.push(Temporary { recorded, life, ends, slot, copied_for });
        }
        is_temporary.then(|| memory.remove(&live.allocation.as_ptr()))?
    }

    /// The memory that a foreign call is to use in place of `allocation`, if it is not its own.
    /// `start` is the first node that uses it.
    pub(super) fn expose(&mut self, allocation: &Arc<Allocation>, start: usize) -> Option<Region> {
        let at = self.position(allocation).filter(|_| allocation.is_temporary.load(Relaxed))?;
        if self.live[at].exposed.is_none() {
            let ended = self.ended.iter().filter(|ended| ended.life.end > start);
            let taken = ended.filter_map(|ended| ended.slot.as_ref());
            let taken = taken.chain(self.live.iter().filter_map(Live::slot));
            let sizes = self.blocks.iter().map(|block| block.bytes);
            let slot = layout::fit(sizes, taken, allocation.bytes);
            self.live[at].exposed = Some(slot.map_or(Exposure::InPlace, Exposure::Moved));
        }
        self.live[at].slot().map(|slot| region_of(slot, &self.blocks))
    }

    pub(super) fn note_foreign_use(&mut self, allocation: &Arc<Allocation>, used: ForeignUse) {
        let at = self.position(allocation).expect("a moved buffer is live while it is borrowed");
        self.live[at].foreign_uses.push(used);
    }

    fn position(&self, allocation: &Arc<Allocation>) -> Option<usize> {
        self.live.iter().rposition(|live| live.allocation.as_ptr() == Arc::as_ptr(allocation))
    }
}

impl Live {
    fn slot(&self) -> Option<&Slot> {
        if let Some(Exposure::Moved(slot)) = &self.exposed { Some(slot) } else { None }
    }
}

pub(super) fn region_of(slot: &Slot, blocks: &[Arc<Allocation>]) -> Region {
    blocks[slot.block].whole().narrow(slot.bytes.start, slot.bytes.len())
}
