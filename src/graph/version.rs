//! The state of a graph between two updates, and moving the graph's work to other memory.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;

use super::Replay;
use crate::backend::{Region, Work};
use crate::capture::RetainedAllocation;
use crate::device::Device;
use crate::device::allocation::Allocation;
use crate::error::Result;

/// A graph's work and memory between two updates. An update changes the version in place, or
/// changes a copy if a launch is reading the version at that moment.
#[derive(Clone)]
pub(super) struct Version {
    pub(super) replay: Replay,
    /// Every allocation that the work uses, except for the arena.
    pub(super) memory: Vec<RetainedAllocation>,
    /// The address range at which the nodes expect the pool's arena. The pool may have replaced the
    /// arena since.
    pub(super) arena: Option<Region>,
    /// The index is built on first use, because only a graph whose memory is moved needs it.
    index: Option<Index>,
}

/// Lookup tables that keep the cost of a move proportional to the number of nodes that it changes.
#[derive(Clone)]
struct Index {
    /// Each allocation's position in `memory`, by the host address of its `Allocation` value.
    positions: FxHashMap<usize, usize>,
    /// The address of each region that the work uses, with the index of its node.
    regions: BTreeSet<(u64, usize)>,
}

fn key(allocation: &Arc<Allocation>) -> usize {
    Arc::as_ptr(allocation).addr()
}

fn addresses(work: &Work<'static>, node: usize) -> Vec<(u64, usize)> {
    let mut all = Vec::new();
    work.clone().for_regions(|region| all.push((region.address, node)));
    all
}

impl Version {
    pub(super) fn new(
        replay: Replay,
        memory: Vec<RetainedAllocation>,
        arena: Option<Region>,
    ) -> Self {
        Self { replay, memory, arena, index: None }
    }

    fn index(&mut self) -> &mut Index {
        self.index.get_or_insert_with(|| {
            let works = self.replay.works().enumerate();
            Index {
                positions: self.memory.iter().map(|held| key(&held.allocation)).zip(0..).collect(),
                regions: works.flat_map(|(node, work)| addresses(&work, node)).collect(),
            }
        })
    }

    /// How the graph uses `allocation`, if it does.
    pub(super) fn find(&mut self, allocation: &Arc<Allocation>) -> Option<&RetainedAllocation> {
        let position = *self.index().positions.get(&key(allocation))?;
        Some(&self.memory[position])
    }

    /// The nodes that may use some of `memory`, each with its work.
    pub(super) fn works_in(&mut self, memory: &Region) -> Vec<(usize, Work<'static>)> {
        let within = (memory.address, 0)..=(memory.address + memory.byte_len() as u64, usize::MAX);
        let nodes = BTreeSet::from_iter(self.index().regions.range(within).map(|(_, node)| *node));
        let Replay { nodes: all, changes, .. } = &self.replay;
        nodes.into_iter().map(|node| (node, changes.base(all, node).clone())).collect()
    }

    /// Rewrites each address within `from` to the same offset within `to`. After an error the
    /// version is unchanged.
    pub(super) fn relocate(&mut self, device: &Device, from: &Region, to: &Region) -> Result<()> {
        let mut before = Vec::new();
        let mut after = Vec::new();
        let mut changed = Vec::new();
        for (node, mut work) in self.works_in(from) {
            let had = addresses(&work, node);
            let mut is_changed = false;
            work.for_regions(|region| {
                if from.covers(region) {
                    (*region, is_changed) = (region.moved(from, to), true);
                }
            });
            if is_changed {
                before.extend(had);
                after.extend(addresses(&work, node));
                changed.push((node, work));
            }
        }
        self.replay =
            self.replay.with(device, self.replay.changes.with_works(changed.into_iter()))?;
        let regions = &mut self.index().regions;
        before.iter().for_each(|entry| _ = regions.remove(entry));
        regions.extend(after);
        Ok(())
    }

    /// Makes the graph use `new` in place of `old`, and keep `new` alive. The graph must be using
    /// `old`. No one else may be using `new` in a way that would race with the graph's use of it.
    pub(super) fn replace(&mut self, old: &Arc<Allocation>, new: &Arc<Allocation>) -> Result<()> {
        self.relocate(&new.device, &old.whole(), &new.whole())?;
        new.is_in_graph.store(true, Relaxed);
        new.is_temporary.store(false, Relaxed);
        let positions = &mut self.index().positions;
        let position = positions.remove(&key(old)).expect("the graph uses it");
        positions.insert(key(new), position);
        self.memory[position].allocation = Arc::clone(new);
        Ok(())
    }
}
