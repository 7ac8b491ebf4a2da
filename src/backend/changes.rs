//! How an updated graph differs from its nodes.

use std::borrow::Cow;
use std::cmp;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Arg, Node, Work};

/// Where a [`Parameter`](crate::Parameter)'s value is.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ParameterUse {
    pub(crate) id: u64,
    pub(crate) node: usize,
    /// For a launch.
    pub(crate) argument: usize,
}

/// Values stay apart from the work, so that setting one costs the same however many nodes have it.
#[derive(Clone, Debug, Default)]
pub struct Changes {
    /// In the order of their nodes.
    parameters: Arc<[ParameterUse]>,
    /// The parameters that have been set.
    values: BTreeMap<u64, Arc<Arg>>,
    /// The nodes whose work has been replaced.
    works: Arc<BTreeMap<usize, Arc<Work<'static>>>>,
}

impl Changes {
    /// None yet.
    pub(crate) fn new(mut parameters: Vec<ParameterUse>) -> Self {
        parameters.sort_by_key(|used| used.node);
        Self { parameters: parameters.into(), ..Self::default() }
    }

    pub(crate) fn parameters(&self) -> &[ParameterUse] {
        &self.parameters
    }

    pub(crate) fn with_value(&self, id: u64, value: Arg) -> Self {
        let mut next = self.clone();
        next.values.insert(id, Arc::new(value));
        next
    }

    pub(crate) fn with_works(&self, works: impl Iterator<Item = (usize, Work<'static>)>) -> Self {
        let mut next = self.clone();
        Arc::make_mut(&mut next.works).extend(works.map(|(node, work)| (node, Arc::new(work))));
        next
    }

    /// The nodes whose work has been replaced, each with its index.
    pub(crate) fn replaced_works(&self) -> impl Iterator<Item = (usize, &Work<'static>)> {
        self.works.iter().map(|(&node, work)| (node, &**work))
    }

    /// A node's work, before the parameters' values are put in.
    fn base<'a>(&'a self, nodes: &'a [Node], node: usize) -> &'a Work<'static> {
        self.works.get(&node).map_or(&nodes[node].work, Arc::as_ref)
    }

    /// The values that have been set in a node, each with the index of its argument.
    fn values_in(&self, node: usize) -> impl Iterator<Item = (usize, &Arg)> {
        let rest = &self.parameters[self.parameters.partition_point(|used| used.node < node)..];
        let uses = rest.iter().take_while(move |used| used.node == node);
        uses.filter_map(|used| Some((used.argument, &**self.values.get(&used.id)?)))
    }

    /// What the node with this index now does.
    pub(crate) fn work<'a>(&'a self, nodes: &'a [Node], node: usize) -> Cow<'a, Work<'static>> {
        let mut work = Cow::Borrowed(self.base(nodes, node));
        for (argument, value) in self.values_in(node) {
            match (work.to_mut(), value) {
                (Work::Launch { args, .. }, value) => args.to_mut()[argument] = value.clone(),
                (
                    Work::Fill { value: old, .. } | Work::Scale { factor: old, .. },
                    Arg::Scalar(new),
                ) => *old = *new,
                _ => unreachable!("no other work takes a parameter"),
            }
        }
        work
    }

    pub(crate) fn works<'a>(
        &'a self,
        nodes: &'a [Node],
    ) -> impl ExactSizeIterator<Item = Cow<'a, Work<'static>>> {
        (0..nodes.len()).map(|node| self.work(nodes, node))
    }

    /// Like iterating over [`works`](Self::works), but all launches share one allocation.
    pub(crate) fn try_for_each<E>(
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
                    let (function, args) = (Cow::Borrowed(&**function), Cow::from(&changed));
                    run(&Work::Launch { function, config: *config, args })
                }
                _ => run(&self.work(nodes, node)),
            }
        })
    }

    /// The nodes, with repeats, whose work may differ under `other`, which is of the same graph.
    pub(crate) fn differences<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = usize> {
        let has_other_value = |used: &&ParameterUse| {
            self.values.get(&used.id).map(Arc::as_ptr)
                != other.values.get(&used.id).map(Arc::as_ptr)
        };
        let has_other_work = |node: &usize| {
            self.works.get(node).map(Arc::as_ptr) != other.works.get(node).map(Arc::as_ptr)
        };
        let replaced = self.works.keys().chain(other.works.keys()).copied().filter(has_other_work);
        // The default stands for no changes to any graph, and so lacks the parameters.
        let parameters = cmp::max_by_key(&self.parameters, &other.parameters, |all| all.len());
        replaced.chain(parameters.iter().filter(has_other_value).map(|used| used.node))
    }
}
