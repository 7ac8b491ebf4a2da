//! Launching recorded work with one call.

use std::sync::Arc;

use super::{Changes, Node, Queue};
use crate::error::Result;

/// A device that can launch recorded work with one call.
pub trait Graphs {
    /// Prepares one or more nodes for launching, and runs none of them. After
    /// [`Error::Unsupported`](crate::Error::Unsupported) the crate submits them one by one instead.
    fn instantiate(&self, nodes: &Arc<[Node]>) -> Result<Arc<dyn GraphExec>>;
}

/// A graph that is ready to launch. The crate may drop it while launches of it are queued, and
/// dropping it must not block.
pub trait GraphExec: Send + Sync {
    /// Returns a graph of the same nodes with `changes`, which replace any earlier changes. This graph
    /// must go on launching as it did. After [`Error::Unsupported`](crate::Error::Unsupported) the
    /// crate instantiates the changed nodes instead.
    fn update(&self, changes: &Arc<Changes>) -> Result<Arc<dyn GraphExec>>;

    /// Queues all of the work on `queue`, which belongs to the same device. This is called during a
    /// submission to that queue.
    ///
    /// # Safety
    ///
    /// That of [`Queue::submit`], for each node.
    unsafe fn launch(self: Arc<Self>, queue: &dyn Queue) -> Result<()>;
}
