//! Work in the form that its device launches fastest.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::backend::{Change, Node, Opaque, Work, changed_works};
use crate::capture;
use crate::completion::{Completion, Kind, Label};
use crate::device::Device;
use crate::device::allocation::Use;
use crate::error::Result;
use crate::stream::Stream;
use crate::submit::{Submission, submit_all};

/// It owns no buffers, and never changes: an update makes another.
pub(crate) struct Replay {
    pub(super) nodes: Arc<[Node]>,
    changes: Arc<[Change]>,
    native: Option<Native>,
}

struct Native {
    /// What the back end made of the nodes.
    original: Opaque,
    /// The same with the changes.
    current: Opaque,
}

impl Replay {
    pub(crate) fn new(device: &Device, nodes: Vec<Node>) -> Result<Self> {
        let nodes = Arc::<[_]>::from(nodes);
        let made = match nodes.is_empty() {
            true => None,
            false => device.call(|backend| backend.graph(&nodes))?,
        };
        let native = made.map(|current| Native { original: Arc::clone(&current), current });
        Ok(Self { nodes, changes: Arc::default(), native })
    }

    pub(super) fn works(&self) -> impl ExactSizeIterator<Item = &Work<'static>> {
        changed_works(&self.nodes, &self.changes)
    }

    pub(super) fn work(&self, node: usize) -> &Work<'static> {
        let changed = self.changes.binary_search_by_key(&node, |(index, _)| *index);
        changed.map_or(&self.nodes[node].work, |at| &self.changes[at].1)
    }

    /// The same with other work in some nodes.
    pub(super) fn with(
        &self,
        device: &Device,
        works: BTreeMap<usize, Work<'static>>,
    ) -> Result<Self> {
        let is_kept = |(index, _): &&Change| !works.contains_key(index);
        let mut changes: Vec<_> = self.changes.iter().filter(is_kept).cloned().collect();
        changes.extend(works.into_iter().map(|(index, work)| (index, Arc::new(work))));
        changes.sort_by_key(|(index, _)| *index);
        let mut this =
            Self { nodes: Arc::clone(&self.nodes), changes: changes.into(), native: None };
        let Some(Native { original, .. }) = &self.native else { return Ok(this) };
        let Some(current) = device.call(|backend| backend.update_graph(original, &this.changes))?
        else {
            let node = |(node, work): (&Node, &Work<'_>)| Node {
                work: work.to_static(),
                after: node.after.clone(),
            };
            return Self::new(device, this.nodes.iter().zip(this.works()).map(node).collect());
        };
        this.native = Some(Native { original: Arc::clone(original), current });
        Ok(this)
    }

    /// # Safety
    ///
    /// That of [`Stream::submit`] for each node. `stream` is on the device that this was made for.
    pub(crate) unsafe fn launch(&self, stream: &Stream, uses: &[Use<'_>]) -> Result<Completion> {
        let (state, label) = (stream.state(), Label::new("graph", Kind::of(self.nodes.as_ptr())));
        let place = match self.native.as_ref().filter(|_| !capture::claims(Some(state), uses)) {
            Some(native) => Submission::run(state, label, uses, |submission| {
                // SAFETY: the caller's promise; `run` keeps other streams off the memory.
                submission.queue(|queue| unsafe { queue.replay(&native.current) })
            }),
            // SAFETY: the caller's promise.
            None => unsafe { submit_all(state, label, self.works(), uses) },
        }?;
        Ok(state.completion(place))
    }
}
