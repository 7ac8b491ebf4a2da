//! Removing the edges of a graph that its other edges imply.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use crate::backend::Node;

/// How many streams a node remembers having followed. In a wider graph some implied edges stay, which is
/// harmless, whereas remembering all streams would take time and memory for each pair of them.
const CLOCK_STREAMS: usize = 64;

/// A chain with no other edges is what the driver launches fastest, and what reads best when
/// printed. `streams` has the stream of each node, which follows that stream's earlier nodes.
pub(super) fn reduce(nodes: &mut [Node], streams: &[u64]) {
    // For each node, the latest node of each stream that it is, or follows.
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
