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

/// A [`Graph`] in which every buffer and changing scalar is a parameter. Each launch takes the memory
/// for its temporaries from the device's pool, which usually gives a stream the same block again.
pub(crate) struct Template {
    replay: Replay,
    /// The value that the work now has for each parameter. The index is the parameter's id.
    values: Vec<Arg>,
    /// Where the work now expects its temporaries, if it has any.
    arena: Option<Region>,
}

impl Template {
    /// Takes the work of `graph`, which was captured with `values` as its parameters.
    pub(crate) fn new(graph: &Graph, values: Vec<Arg>) -> Self {
        let version = graph.version();
        Self { replay: version.replay.clone(), values, arena: version.arena }
    }

    /// Launches the work with `values`.
    ///
    /// # Safety
    ///
    /// The work is sound with `values`, and touches no memory but theirs and its temporaries. `uses`
    /// cover the memory of `values`. `stream` is on the graph's device, and this thread is not capturing.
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
        // SAFETY: the caller's promise, and the temporaries are now in `arena`.
        unsafe { self.replay.launch(stream, &uses) }
    }

    /// Rewrites the nodes that `values` or `arena` change. After an error nothing has changed.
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
            // The temporaries move first, since a new buffer may lie where the old arena was.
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
