//! The differences between an updated graph and its original nodes.

use std::borrow::Cow;
use std::cmp;
use std::sync::Arc;

use super::{Arg, Node, Work};
use crate::util::trie::Trie;

/// One position in a graph where the value of a [`Parameter`](crate::Parameter) is used.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ParameterUse {
    pub id: u64,
    pub node: usize,
    /// The index of the argument. It is used only if the node is a launch.
    pub argument: usize,
}

/// The scalars and addresses in which an updated graph differs from its [`Node`]s. The default
/// value has no changes. Each method that takes `nodes` must be given the nodes that the graph was
/// instantiated from.
///
/// The values of parameters are stored separately from the work, so that setting a parameter costs
/// the same however many nodes use it.
#[derive(Clone, Debug, Default)]
pub struct Changes {
    /// Every use of a parameter, sorted by node.
    parameters: Arc<[ParameterUse]>,
    /// The parameter id and the node of each entry of `parameters`, sorted by id and then by node.
    nodes_by_id: Arc<[(u64, usize)]>,
    /// The values of the parameters that have been set, by id.
    values: Trie<Arg>,
    /// The work that has been replaced, by node.
    works: Trie<Work<'static>>,
}

impl Changes {
    /// Returns an empty set of changes for a graph that has these uses of parameters.
    pub(crate) fn of_parameters(mut parameters: Vec<ParameterUse>) -> Self {
        parameters.sort_by_key(|used| used.node);
        let mut by_id = Vec::from_iter(parameters.iter().map(|used| (used.id, used.node)));
        by_id.sort_unstable();
        Self { parameters: parameters.into(), nodes_by_id: by_id.into(), ..Self::default() }
    }

    pub(crate) fn parameter_uses(&self) -> &[ParameterUse] {
        &self.parameters
    }

    /// Returns the nodes that use the parameter `id`.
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

    /// Returns a node's work, including any replacement, but without the values of its parameters.
    pub(crate) fn base<'a>(&'a self, nodes: &'a [Node], node: usize) -> &'a Work<'static> {
        self.works.get(node as u64).unwrap_or(&nodes[node].work)
    }

    /// Returns the value of each of a node's parameters that has been set, with the index of its
    /// argument.
    fn values_in(&self, node: usize) -> impl Iterator<Item = (usize, &Arg)> {
        self.uses_in(node).filter_map(|used| Some((used.argument, self.values.get(used.id)?)))
    }

    /// Returns the uses of parameters in a node.
    pub(crate) fn uses_in(&self, node: usize) -> impl Iterator<Item = &ParameterUse> {
        let rest = &self.parameters[self.parameters.partition_point(|used| used.node < node)..];
        rest.iter().take_while(move |used| used.node == node)
    }

    /// Returns the work of the node at index `node`, with the changes applied.
    pub fn work<'a>(&'a self, nodes: &'a [Node], node: usize) -> Cow<'a, Work<'static>> {
        let mut work = Cow::Borrowed(self.base(nodes, node));
        for (argument, value) in self.values_in(node) {
            work.to_mut().set_argument(argument, value);
        }
        work
    }

    /// Returns the work of each node in order, with the changes applied.
    pub fn works<'a>(
        &'a self,
        nodes: &'a [Node],
    ) -> impl ExactSizeIterator<Item = Cow<'a, Work<'static>>> {
        (0..nodes.len()).map(|node| self.work(nodes, node))
    }

    /// Calls `run` with each item of [`works`](Self::works), and stops at the first error. This is
    /// cheaper than iterating, since all changed launches reuse one argument vector.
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

    /// Returns the nodes whose work may differ between `self` and `other`, which must belong to the
    /// same graph. A node may appear more than once.
    pub fn differences<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = usize> {
        // Either side may be `Changes::default()`, which is valid for any graph and so lists no
        // parameters. Use the side that lists them.
        let full = cmp::max_by_key(self, other, |changes| changes.parameters.len());
        let ids = self.values.differences(&other.values).into_iter();
        let replaced = self.works.differences(&other.works).into_iter().map(|node| node as usize);
        replaced.chain(ids.flat_map(|id| full.nodes_with(id)))
    }
}
