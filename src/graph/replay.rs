//! A graph's work, prepared so that its device can launch it as fast as possible.

use std::borrow::Cow;
use std::sync::Arc;

use crate::backend::{Changes, GraphExec, Node, ParameterUse, Work};
use crate::completion::{Completion, CostKey, Label};
use crate::device::Device;
use crate::device::allocation::Use;
use crate::error::{Error, Result};
use crate::stream::Stream;
use crate::submit::{Submission, submit_all};

/// A graph's nodes, with the back end's executable graph if there is one. A `Replay` owns no
/// buffers, and is immutable: an update makes a new `Replay`.
#[derive(Clone)]
pub(super) struct Replay {
    pub(super) nodes: Arc<[Node]>,
    pub(super) changes: Arc<Changes>,
    /// `None` if the nodes are submitted one by one.
    native: Option<Arc<dyn GraphExec>>,
}

/// Turns [`Error::Unsupported`] into `Ok(None)`.
fn if_supported<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::Unsupported { .. }) => Ok(None),
        result => result.map(Some),
    }
}

impl Replay {
    pub(super) fn new(
        device: &Device,
        nodes: Vec<Node>,
        parameters: Vec<ParameterUse>,
    ) -> Result<Self> {
        let nodes = Arc::<[_]>::from(nodes);
        let native = match device.inner().state.backend.graphs() {
            Some(graphs) if !nodes.is_empty() => {
                if_supported(device.call(|_| graphs.instantiate(&nodes)))?
            }
            _ => None,
        };
        Ok(Self { nodes, changes: Arc::new(Changes::of_parameters(parameters)), native })
    }

    pub(super) fn works(&self) -> impl ExactSizeIterator<Item = Cow<'_, Work<'static>>> {
        self.changes.works(&self.nodes)
    }

    /// Returns a `Replay` of the same nodes with `changes`, which must be derived from
    /// `self.changes`. If the back end cannot update its graph, the changed nodes are instantiated
    /// again.
    pub(super) fn with(&self, device: &Device, changes: Changes) -> Result<Self> {
        let mut this =
            Self { nodes: Arc::clone(&self.nodes), changes: Arc::new(changes), native: None };
        let Some(native) = &self.native else { return Ok(this) };
        let Some(updated) = if_supported(device.call(|_| native.update(&this.changes)))? else {
            let node = |(node, work): (&Node, Cow<'_, Work<'static>>)| Node {
                work: work.into_owned(),
                after: node.after.clone(),
            };
            let nodes = this.nodes.iter().zip(this.works()).map(node).collect();
            return Self::new(device, nodes, this.changes.parameter_uses().to_vec());
        };
        this.native = Some(updated);
        Ok(this)
    }

    /// # Safety
    ///
    /// The contract of [`Stream::submit`] must hold for each node. `stream` must be on the device
    /// that this `Replay` was made for, and this thread must not be capturing.
    pub(super) unsafe fn launch(&self, stream: &Stream, uses: &[Use<'_>]) -> Result<Completion> {
        let state = stream.state();
        let label = Label::new("graph", CostKey::of(self.nodes.as_ptr()));
        let place = match self.native.as_ref() {
            Some(native) => Submission::run(state, label, uses, |submission| {
                // SAFETY: the caller's promise; `run` keeps other streams off the memory.
                submission
                    .queue_retrying_on_oom(|queue| unsafe { Arc::clone(native).launch(queue) })
            }),
            // SAFETY: the caller's promise.
            None => unsafe { submit_all(state, label, self.works(), uses) },
        }?;
        Ok(state.completion(place))
    }
}
