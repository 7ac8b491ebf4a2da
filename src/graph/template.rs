//! A graph that owns no memory, and is given its buffers at each launch.

use std::collections::BTreeSet;

use smallvec::SmallVec;

use super::Graph;
use super::replay::Replay;
use crate::backend::{Arg, Region};
use crate::completion::Completion;
use crate::device::allocation::{Allocation, Use};
use crate::error::Result;
use crate::stream::Stream;

/// A [`Graph`] in which every buffer and every variable scalar is a parameter. Each launch
/// allocates the memory for its temporaries from the device's pool. The pool usually gives a stream
/// the same block again, so the temporaries seldom move.
pub(crate) struct Template {
    replay: Replay,
    /// The value that the nodes currently hold for each parameter. The index is the parameter's id.
    values: Vec<Arg>,
    /// The memory in which the nodes currently address their temporaries, if there are any. The
    /// template does not own this memory.
    arena: Option<Region>,
}

impl Template {
    /// Copies the work of `graph`, but keeps none of its memory alive. `values` must be the values
    /// that the graph's parameters were captured with.
    pub(crate) fn new(graph: &Graph, values: Vec<Arg>) -> Self {
        let version = graph.version();
        Self { replay: version.replay.clone(), values, arena: version.arena }
    }

    pub(crate) fn uses_parameter(&self, id: usize) -> bool {
        self.replay.changes.nodes_with(id as u64).next().is_some()
    }

    /// Launches the work, with `values` as its parameters.
    ///
    /// # Safety
    ///
    /// The work must be sound with `values`, and must touch only the memory of `values` and its own
    /// temporaries. `uses` must cover the memory of `values`. `stream` must be on the graph's
    /// device, and this thread must not be capturing.
    pub(crate) unsafe fn launch(
        &mut self,
        stream: &Stream,
        values: &[Arg],
        uses: &[Use<'_>],
    ) -> Result<Completion> {
        let arena = self.arena.map(|old| Allocation::on_device(stream, old.len)).transpose()?;
        let region = arena.as_ref().map(|arena| arena.whole());
        if self.values != values || self.arena != region {
            self.update(stream, values, region)?;
        }
        let arena_use = arena.as_ref().map(Use::overwrite);
        let uses: SmallVec<[_; 8]> = uses.iter().copied().chain(arena_use).collect();
        // SAFETY: the caller's promise. The nodes address their temporaries in `arena`, which
        // `uses` includes.
        unsafe { self.replay.launch(stream, &uses) }
    }

    /// Rewrites the nodes that are affected by the new `values` or the new `arena`. After an error
    /// the template is unchanged.
    fn update(&mut self, stream: &Stream, values: &[Arg], arena: Option<Region>) -> Result<()> {
        let Replay { nodes, changes, .. } = &self.replay;
        let arena_move = self.arena.zip(arena).filter(|(from, to)| from != to);
        let changed_nodes: BTreeSet<usize> = if arena_move.is_some() {
            (0..nodes.len()).collect()
        } else {
            let changed_ids = (0..values.len()).filter(|&id| values[id] != self.values[id]);
            changed_ids.flat_map(|id| changes.nodes_with(id as u64)).collect()
        };
        let works = changed_nodes.into_iter().map(|node| {
            let mut work = changes.base(nodes, node).clone();
            // The temporaries are moved before the parameters are set. A new buffer may lie where
            // the old arena was, and would otherwise be mistaken for a temporary.
            if let Some((from, to)) = &arena_move {
                work.for_regions(|region| {
                    if from.covers(region) {
                        *region = region.moved(from, to);
                    }
                });
            }
            for used in changes.uses_in(node) {
                work.set_argument(used.argument, &values[used.id as usize]);
            }
            (node, work)
        });
        self.replay = self.replay.with(stream.device(), changes.with_works(works))?;
        values.clone_into(&mut self.values);
        self.arena = arena;
        Ok(())
    }
}
