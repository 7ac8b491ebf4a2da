//! Groups the nodes that can be fused into one loop.

use std::cmp::Reverse;

use rustc_hash::FxHashSet;

use super::ir::{Argument, Ir, NodeSource};
use crate::backend::fused::Operation;

/// The limits on one fused loop. They keep compiles short, and arguments within CUDA's 4 KiB.
const MAX_NODES: usize = 256;
const MAX_SOURCES: usize = 32;

impl Ir {
    /// The nodes that `node` depends on directly.
    pub(super) fn needs(&self, node: usize) -> impl Iterator<Item = usize> {
        let (operands, args) = match &self.nodes[node].source {
            NodeSource::Operation(operation) => (operation.operands(), &[][..]),
            NodeSource::Written(call) => (std::slice::from_ref(call), &[][..]),
            NodeSource::Call(call) => (&[][..], &self.calls[*call].args[..]),
            _ => (&[][..], &[][..]),
        };
        let read =
            |arg: &Argument<usize>| if let Argument::Read(node) = arg { Some(*node) } else { None };
        operands.iter().copied().chain(args.iter().filter_map(read))
    }

    /// The number of elements that the loop for `node` iterates over.
    pub(super) fn span(&self, node: usize) -> usize {
        match self.nodes[node].source {
            NodeSource::Operation(Operation::Sum(operand)) => self.nodes[operand].len,
            _ => self.nodes[node].len,
        }
    }

    /// Whether `user` can consume each element of `operand` in the loop that computes it, so that
    /// the two nodes can be fused.
    fn can_fuse(&self, operand: usize, user: usize) -> bool {
        use Operation::Sum;
        matches!(self.nodes[operand].source, NodeSource::Operation(op) if !matches!(op, Sum(_)))
            && matches!(self.nodes[user].source, NodeSource::Operation(_))
            && self.nodes[operand].len == self.span(user)
    }
}

/// Sorts the operations and calls that the outputs need into groups, and returns the groups in an
/// order in which they can run. Each call is a group of its own.
pub(super) fn groups(ir: &Ir) -> Vec<Vec<usize>> {
    // A node's depth is the number of launches that must follow it. Computing each node as late as
    // possible fuses the most nodes.
    let mut depths: Vec<_> = ir.nodes.iter().map(|node| node.output.map(|_| 0usize)).collect();
    for user in (0..depths.len()).rev() {
        let Some(depth) = depths[user] else { continue };
        for operand in ir.needs(user) {
            let least = depth + usize::from(!ir.can_fuse(operand, user));
            depths[operand] = depths[operand].max(Some(least));
        }
    }
    let runs = |node: usize| {
        matches!(ir.nodes[node].source, NodeSource::Operation(_) | NodeSource::Call(_))
    };
    let live = (0..depths.len()).filter(|&node| depths[node].is_some() && runs(node));
    let mut live: Vec<_> = live.collect();

    // Only connected nodes are fused, so that independent branches can run side by side.
    let mut parents: Vec<_> = (0..depths.len()).collect();
    for &user in &live {
        for operand in ir.needs(user).filter(|&operand| depths[operand] == depths[user]) {
            let roots = [root(&mut parents, operand), root(&mut parents, user)];
            parents[roots[0].max(roots[1])] = roots[0].min(roots[1]);
        }
    }
    let roots: Vec<_> = (0..depths.len()).map(|node| root(&mut parents, node)).collect();
    live.sort_by_key(|&node| (Reverse(depths[node]), roots[node]));
    live.chunk_by(|&a, &b| roots[a] == roots[b]).flat_map(|nodes| split(ir, nodes)).collect()
}

/// Returns the root of the set that contains `node`, in the union-find forest `parents`.
fn root(parents: &mut [usize], mut node: usize) -> usize {
    while parents[node] != node {
        parents[node] = parents[parents[node]];
        node = parents[node];
    }
    node
}

/// Splits connected `nodes`, which must be in ascending order, into groups that are within the
/// limits on one fused loop.
fn split(ir: &Ir, nodes: &[usize]) -> Vec<Vec<usize>> {
    let mut groups = Vec::new();
    let mut sources = FxHashSet::default();
    let mut group = Vec::new();
    for &node in nodes {
        if group.len() == MAX_NODES || sources.len() >= MAX_SOURCES {
            groups.push(std::mem::take(&mut group));
            sources.clear();
        }
        sources.extend(ir.needs(node).filter(|operand| {
            !matches!(ir.nodes[*operand].source, NodeSource::Constant(_))
                && group.binary_search(operand).is_err()
        }));
        group.push(node);
    }
    groups.push(group);
    groups
}
