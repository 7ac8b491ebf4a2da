//! Turning what a capture has recorded into a graph's nodes, and giving the temporaries their final
//! addresses.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use super::layout::{self, Request, Slot};
use super::memory::{MemoryUse, MemoryUses, RetainedAllocation};
use super::order;
use super::random_fill::RandomFill;
use super::temporaries::{Temporaries, Temporary, region_of};
use crate::backend::{Node, ParameterUse, Region, Work};
use crate::device::allocation::Allocation;
use crate::error::Result;

/// The work of a capture. The nodes still refer to temporaries by their addresses during capture,
/// although that memory may have been freed.
pub(crate) struct Recording {
    pub(super) nodes: Vec<Node>,
    /// The id of each node's stream.
    pub(super) streams: Vec<u64>,
    pub(super) memory: MemoryUses,
    pub(super) parameters: Vec<ParameterUse>,
    pub(super) random_fills: Vec<RandomFill>,
    pub(super) temporaries: Temporaries,
}

/// The work of a graph. `memory` lists every allocation that the work uses, except for the arena,
/// in the order of first use.
pub(crate) struct Recorded {
    pub(crate) nodes: Vec<Node>,
    pub(crate) memory: Vec<RetainedAllocation>,
    pub(crate) parameters: Vec<ParameterUse>,
    pub(crate) random_fills: Vec<RandomFill>,
}

impl Recording {
    pub(super) fn new(blocks: Vec<Arc<Allocation>>) -> Self {
        Self {
            nodes: Vec::new(),
            streams: Vec::new(),
            memory: MemoryUses::new(),
            parameters: Vec::new(),
            random_fills: Vec::new(),
            temporaries: Temporaries::new(blocks),
        }
    }

    /// Returns the blocks that the capture began with, followed by the blocks that foreign calls
    /// added.
    pub(crate) fn blocks(&self) -> &[Arc<Allocation>] {
        &self.temporaries.blocks
    }

    /// Whether recorded work uses `allocation` other than for this capture's temporaries.
    pub(crate) fn uses(&self, allocation: &Arc<Allocation>) -> bool {
        self.memory.contains_key(&Arc::as_ptr(allocation))
    }

    /// Assigns memory to the temporaries, and returns the finished nodes. If the temporaries do not
    /// fit into the blocks, calls `arena` with a size in bytes, and `arena` must return an
    /// allocation of at least that size.
    pub(crate) fn finish(
        self,
        arena: impl FnOnce(usize) -> Result<Arc<Allocation>>,
    ) -> Result<Recorded> {
        let Self { mut nodes, streams, memory, mut parameters, mut random_fills, temporaries } =
            self;
        let Temporaries { mut blocks, mut ended, .. } = temporaries;
        ended.sort_by_key(|temporary| temporary.life.start);
        let request = |Temporary { recorded, life, slot, .. }: &Temporary| Request {
            bytes: recorded.len,
            life: life.clone(),
            slot: slot.clone(),
        };
        let sizes: Vec<_> = blocks.iter().map(|block| block.bytes).collect();
        let slots = layout::plan(&sizes, ended.iter().map(request).collect());
        let beyond = slots.iter().filter(|slot| slot.block == sizes.len());
        blocks.extend(beyond.map(|slot| slot.bytes.end).max().map(arena).transpose()?);

        let regions: Vec<_> = slots.iter().map(|slot| region_of(slot, &blocks)).collect();
        relocate(&mut nodes, &ended, &regions);
        order_reuse(&mut nodes, &ended, &slots);
        order::reduce(&mut nodes, &streams);
        let (nodes, new_index) = add_copies(nodes, &ended, &regions);
        parameters.iter_mut().for_each(|used| used.node = new_index[used.node]);
        random_fills
            .iter_mut()
            .for_each(|random_fill| random_fill.node = new_index[random_fill.node]);

        let used = BTreeSet::from_iter(slots.iter().map(|slot| slot.block));
        let blocks = used.range(..sizes.len()).map(|&index| Arc::clone(&blocks[index]));
        let mut memory = Vec::from_iter(memory.into_values());
        memory.sort_unstable_by_key(|used| (used.life.start, used.index));
        let memory = memory.into_iter().map(MemoryUse::into_retained);
        Ok(Recorded {
            nodes,
            memory: memory.chain(blocks.map(RetainedAllocation::temporaries)).collect(),
            parameters,
            random_fills,
        })
    }
}

/// Rewrites each temporary's addresses in the nodes to its entry in `regions`. An address refers to
/// a temporary only during that temporary's life, since a later buffer may have the same address.
fn relocate(nodes: &mut [Node], temporaries: &[Temporary], regions: &[Region]) {
    let moved = temporaries.iter().zip(regions).filter(|(it, _)| it.copied_for.is_empty());
    let mut moved = moved.peekable();
    let mut live = BTreeMap::<u64, (&Temporary, &Region)>::new();
    // The end of each live temporary's life, and its address during capture.
    let mut ends = BTreeSet::<(usize, u64)>::new();
    for (index, node) in nodes.iter_mut().enumerate() {
        while let Some(&(end, address)) = ends.first()
            && end <= index
        {
            ends.pop_first();
            live.remove(&address);
        }
        while let Some(next @ (it, _)) = moved.next_if(|(it, _)| it.life.start <= index) {
            live.insert(it.recorded.address, next);
            ends.insert((it.life.end, it.recorded.address));
        }
        node.work.for_regions(|region| {
            let nearest = live.range(..=region.address).next_back().map(|(_, found)| found);
            if let Some((it, to)) = nearest.filter(|(it, _)| it.recorded.covers(region)) {
                *region = region.moved(&it.recorded, to);
            }
        });
    }
}

/// Adds edges so that each temporary is used only after the earlier owners of its bytes have
/// finished, on whichever stream they ran.
fn order_reuse(nodes: &mut [Node], temporaries: &[Temporary], slots: &[Slot]) {
    let mut owners = Owners::default();
    for (temporary, slot) in temporaries.iter().zip(slots) {
        let earlier = owners.take(slot, temporary);
        let copies = temporary.copied_for.iter().map(|used| used.node);
        for node in copies.chain([temporary.life.start]) {
            nodes[node].after.extend(earlier.iter().flat_map(|owner| &owner.ends));
        }
    }
}

/// The last owner of each byte, as disjoint ranges. The key is a range's block and start. The value
/// is the range's end and its owner.
#[derive(Default)]
struct Owners<'a>(BTreeMap<(usize, usize), (usize, &'a Temporary)>);

impl<'a> Owners<'a> {
    /// Gives `slot` to `owner`, and returns the previous owners of any of its bytes.
    fn take(&mut self, slot: &Slot, owner: &'a Temporary) -> Vec<&'a Temporary> {
        let block = slot.block;
        let Range { start, end } = slot.bytes.clone();
        let mut earlier = Vec::new();
        while let Some((&(_, from), &(to, theirs))) =
            self.0.range((block, 0)..(block, end)).next_back()
            && to > start
        {
            self.0.remove(&(block, from));
            self.0.extend((to > end).then_some(((block, end), (to, theirs))));
            self.0.extend((from < start).then_some(((block, from), (start, theirs))));
            earlier.push(theirs);
        }
        self.0.insert((block, start), (end, owner));
        earlier
    }
}

/// Inserts copies before and after the foreign calls in [`Temporary::copied_for`]. Returns the new
/// nodes and, for each of the old `nodes`, the index of the last new node that was made from it.
fn add_copies(
    nodes: Vec<Node>,
    temporaries: &[Temporary],
    regions: &[Region],
) -> (Vec<Node>, Vec<usize>) {
    let mut copies = BTreeMap::<usize, [Vec<Work<'static>>; 2]>::new();
    for (temporary, slot) in temporaries.iter().zip(regions) {
        for used in &temporary.copied_for {
            let own = used.region;
            let copy = used.region.moved(&temporary.recorded, slot);
            let [before, after] = copies.entry(used.node).or_default();
            before.push(Work::Copy { to: copy, from: own });
            after.extend(used.writes.then_some(Work::Copy { to: own, from: copy }));
        }
    }
    let mut all = Vec::with_capacity(nodes.len());
    let mut ends = Vec::with_capacity(nodes.len());
    for (index, node) in nodes.into_iter().enumerate() {
        let mut edges: Vec<_> = node.after.iter().map(|&earlier| ends[earlier]).collect();
        let [before, after] = copies.remove(&index).unwrap_or_default();
        for work in before.into_iter().chain([node.work]).chain(after) {
            let after = std::mem::replace(&mut edges, vec![all.len()]);
            all.push(Node { work, after });
        }
        ends.push(all.len() - 1);
    }
    (all, ends)
}
