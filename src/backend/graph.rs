//! Launching recorded work with one call.

use std::sync::Arc;

use super::{Changes, Node, Queue};
use crate::error::Result;

/// A device that can launch recorded work with one call.
pub trait Graphs {
    /// Prepares one or more nodes for launching, and runs none of them. If this returns
    /// [`Error::Unsupported`](crate::Error::Unsupported), the crate submits the nodes one by one
    /// instead.
    fn instantiate(&self, nodes: &Arc<[Node]>) -> Result<Arc<dyn GraphExec>>;
}

/// A graph that is ready to launch. The crate may drop it while its launches are still queued, and
/// dropping it must not block.
pub trait GraphExec: Send + Sync {
    /// Returns a graph of the same nodes with `changes` applied, which replace any earlier changes.
    /// `self` must keep launching the same work as before. If this returns
    /// [`Error::Unsupported`](crate::Error::Unsupported), the crate instantiates the changed nodes
    /// instead.
    fn update(&self, changes: &Arc<Changes>) -> Result<Arc<dyn GraphExec>>;

    /// Queues all of the work on `queue`, which belongs to the same device. This is called during a
    /// submission to that queue.
    ///
    /// # Safety
    ///
    /// The contract of [`Queue::submit`] must hold for each node.
    unsafe fn launch(self: Arc<Self>, queue: &dyn Queue) -> Result<()>;
}
