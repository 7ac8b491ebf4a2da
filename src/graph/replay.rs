//! Work in the form that its device launches fastest.

use std::borrow::Cow;
use std::sync::Arc;

use crate::backend::{Changes, Node, Opaque, ParameterUse, Work};
use crate::completion::{Completion, CostKey, Label};
use crate::device::Device;
use crate::device::allocation::Use;
use crate::error::Result;
use crate::stream::Stream;
use crate::submit::{Submission, submit_all};

/// It owns no buffers, and never changes: an update makes another.
#[derive(Clone)]
pub(crate) struct Replay {
    pub(super) nodes: Arc<[Node]>,
    pub(super) changes: Arc<Changes>,
    native: Option<Native>,
}

#[derive(Clone)]
struct Native {
    /// What the back end made of the nodes.
    original: Opaque,
    /// The same with the changes.
    current: Opaque,
}

impl Replay {
    pub(crate) fn new(
        device: &Device,
        nodes: Vec<Node>,
        parameters: Vec<ParameterUse>,
    ) -> Result<Self> {
        let nodes = Arc::<[_]>::from(nodes);
        let made =
            if nodes.is_empty() { None } else { device.call(|backend| backend.graph(&nodes))? };
        let native = made.map(|current| Native { original: Arc::clone(&current), current });
        Ok(Self { nodes, changes: Arc::new(Changes::new(parameters)), native })
    }

    pub(super) fn works(&self) -> impl ExactSizeIterator<Item = Cow<'_, Work<'static>>> {
        self.changes.works(&self.nodes)
    }

    /// The same with `changes`, which were made from its own.
    pub(super) fn with(&self, device: &Device, changes: Changes) -> Result<Self> {
        let mut this =
            Self { nodes: Arc::clone(&self.nodes), changes: Arc::new(changes), native: None };
        let Some(Native { original, .. }) = &self.native else { return Ok(this) };
        let Some(current) = device.call(|backend| backend.update_graph(original, &this.changes))?
        else {
            let node = |(node, work): (&Node, Cow<'_, Work<'static>>)| Node {
                work: work.into_owned(),
                after: node.after.clone(),
            };
            let nodes = this.nodes.iter().zip(this.works()).map(node).collect();
            return Self::new(device, nodes, this.changes.parameters().to_vec());
        };
        this.native = Some(Native { original: Arc::clone(original), current });
        Ok(this)
    }

    /// # Safety
    ///
    /// That of [`Stream::submit`] for each node. `stream` is on the device that this was made for,
    /// and this thread is not capturing.
    pub(crate) unsafe fn launch(&self, stream: &Stream, uses: &[Use<'_>]) -> Result<Completion> {
        let (state, label) =
            (stream.state(), Label::new("graph", CostKey::of(self.nodes.as_ptr())));
        let place = match self.native.as_ref() {
            Some(native) => Submission::run(state, label, uses, |submission| {
                // SAFETY: the caller's promise; `run` keeps other streams off the memory.
                submission.queue_with_room(|queue| unsafe { queue.replay(&native.current) })
            }),
            // SAFETY: the caller's promise.
            None => unsafe { submit_all(state, label, self.works(), uses) },
        }?;
        Ok(state.completion(place))
    }
}
