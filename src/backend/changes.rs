//! How an updated graph differs from its nodes.

use std::borrow::Cow;
use std::cmp;
use std::sync::Arc;

use super::{Arg, Node, Work};
use crate::util::trie::Trie;

/// Where a [`Parameter`](crate::Parameter)'s value is.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ParameterUse {
    pub id: u64,
    pub node: usize,
    /// For a launch.
    pub argument: usize,
}

/// The scalars and addresses in which an updated graph differs from its [`Node`]s. The default is no
/// change. Each method that takes `nodes` must be given those that the graph was instantiated from.
///
/// Parameters' values are kept apart from the work, so that setting one costs the same however many
/// nodes use it.
#[derive(Clone, Debug, Default)]
pub struct Changes {
    /// In the order of their nodes.
    parameters: Arc<[ParameterUse]>,
    /// The id and the node of each of those, in order.
    nodes_by_id: Arc<[(u64, usize)]>,
    /// The parameters that have been set, by id.
    values: Trie<Arg>,
    /// The work that has been replaced, by node.
    works: Trie<Work<'static>>,
}

impl Changes {
    /// No changes yet, to a graph that has these parameters.
    pub(crate) fn of_parameters(mut parameters: Vec<ParameterUse>) -> Self {
        parameters.sort_by_key(|used| used.node);
        let mut by_id = Vec::from_iter(parameters.iter().map(|used| (used.id, used.node)));
        by_id.sort_unstable();
        Self { parameters: parameters.into(), nodes_by_id: by_id.into(), ..Self::default() }
    }

    pub(crate) fn parameter_uses(&self) -> &[ParameterUse] {
        &self.parameters
    }

    /// The nodes that have the parameter `id`.
    pub(crate) fn nodes_with(&self, id: u64) -> impl Iterator<Item = usize> {
        let rest = &self.nodes_by_id[self.nodes_by_id.partition_point(|(it, _)| *it < id)..];
        rest.iter().map_while(move |&(it, node)| (it == id).then_some(node))
    }

    pub(crate) fn with_value(&self, id: u64, value: Arg) -> Self {
        let mut next = self.clone();
        next.values.insert(id, value);
        next
    }

    pub(crate) fn with_works(&self, works: impl Iterator<Item = (usize, Work<'static>)>) -> Self {
        let mut next = self.clone();
        works.for_each(|(node, work)| next.works.insert(node as u64, work));
        next
    }

    /// A node's work, before the parameters' values are put in.
    pub(crate) fn base<'a>(&'a self, nodes: &'a [Node], node: usize) -> &'a Work<'static> {
        self.works.get(node as u64).unwrap_or(&nodes[node].work)
    }

    /// The values that have been set in a node, each with the index of its argument.
    fn values_in(&self, node: usize) -> impl Iterator<Item = (usize, &Arg)> {
        self.uses_in(node).filter_map(|used| Some((used.argument, self.values.get(used.id)?)))
    }

    /// The parameters that a node has.
    pub(crate) fn uses_in(&self, node: usize) -> impl Iterator<Item = &ParameterUse> {
        let rest = &self.parameters[self.parameters.partition_point(|used| used.node < node)..];
        rest.iter().take_while(move |used| used.node == node)
    }

    /// What the node with this index now does.
    pub fn work<'a>(&'a self, nodes: &'a [Node], node: usize) -> Cow<'a, Work<'static>> {
        let mut work = Cow::Borrowed(self.base(nodes, node));
        for (argument, value) in self.values_in(node) {
            work.to_mut().set_argument(argument, value);
        }
        work
    }

    /// What each node now does, in order.
    pub fn works<'a>(
        &'a self,
        nodes: &'a [Node],
    ) -> impl ExactSizeIterator<Item = Cow<'a, Work<'static>>> {
        (0..nodes.len()).map(|node| self.work(nodes, node))
    }

    /// Like iterating over [`works`](Self::works), but all launches share one allocation.
    pub fn try_for_each<E>(
        &self,
        nodes: &[Node],
        mut run: impl FnMut(&Work<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut changed = Vec::new();
        (0..nodes.len()).try_for_each(|node| {
            let mut values = self.values_in(node).peekable();
            match self.base(nodes, node) {
                work if values.peek().is_none() => run(work),
                Work::Launch { function, config, args } => {
                    args[..].clone_into(&mut changed);
                    values.for_each(|(argument, value)| changed[argument] = value.clone());
                    let function = Cow::Borrowed(&**function);
                    let args = Cow::from(&changed);
                    run(&Work::Launch { function, config: *config, args })
                }
                _ => run(&self.work(nodes, node)),
            }
        })
    }

    /// The nodes, with repeats, whose work may differ under `other`, which is of the same graph.
    pub fn differences<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = usize> {
        // The default stands for no changes to any graph, and so lacks the parameters.
        let full = cmp::max_by_key(self, other, |changes| changes.parameters.len());
        let ids = self.values.differences(&other.values).into_iter();
        let replaced = self.works.differences(&other.works).into_iter().map(|node| node as usize);
        replaced.chain(ids.flat_map(|id| full.nodes_with(id)))
    }
}
