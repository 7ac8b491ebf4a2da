//! Removing the edges of a graph that its other edges imply.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use crate::backend::Node;

/// The most streams for which a node tracks its latest predecessor. In a wider graph some implied
/// edges stay, which is harmless. Tracking all streams would take time and memory for each pair of
/// streams.
const CLOCK_STREAMS: usize = 64;

/// Removes the edges of `nodes` that other edges imply, because the driver launches a plain chain
/// fastest, and a chain is the easiest to read when printed. `streams` gives the stream of each
/// node. A node must be ordered after the earlier nodes of its stream.
pub(super) fn reduce(nodes: &mut [Node], streams: &[u64]) {
    // A vector clock for each node: for each stream, the latest node that is this node or one of
    // its direct or indirect predecessors.
    let mut clocks = Vec::<Box<[(u64, usize)]>>::with_capacity(nodes.len());
    for (index, Node { after, .. }) in nodes.iter_mut().enumerate() {
        let mut clock = FxHashMap::<u64, usize>::default();
        after.sort_unstable_by(|a, b| b.cmp(a));
        after.retain(|&earlier| {
            let is_needed = clock.get(&streams[earlier]).is_none_or(|&latest| latest < earlier);
            for &(stream, node) in clocks[earlier].iter().filter(|_| is_needed) {
                clock.entry(stream).and_modify(|known| *known = node.max(*known)).or_insert(node);
            }
            is_needed
        });
        after.reverse();
        clock.insert(streams[index], index);
        let mut latest = Vec::from_iter(clock);
        latest.sort_unstable_by_key(|&(_, node)| Reverse(node));
        latest.truncate(CLOCK_STREAMS);
        clocks.push(latest.into());
    }
}
