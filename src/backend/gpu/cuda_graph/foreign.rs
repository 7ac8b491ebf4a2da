//! Work that the driver has captured from another library. The context must be entered for all
//! methods.

use std::ptr::null_mut;

use cudarc::driver::sys::CUstream;
use parking_lot::Mutex;

use super::handles::{Graph, Instance};
use crate::backend::Opaque;
use crate::backend::nvidia::driver::cu;
use crate::error::Result;

// Values of `CUgraphNodeType`.
const MEM_ALLOC: u32 = 10;
const MEM_FREE: u32 = 11;
const CONDITIONAL: u32 = 13;

pub(crate) struct Foreign {
    pub(super) graph: Mutex<Graph>,
    /// Whether the graph has nodes that a child graph may not contain, so that it must be launched
    /// separately. For example, cuBLAS adds allocation nodes if it has no workspace.
    pub(super) needs_own_launch: bool,
    /// The executable graph. It is shared, because a graph with allocation nodes can have only one
    /// instance at a time.
    instance: Mutex<Option<Instance>>,
}

impl Foreign {
    /// Returns `None` if the graph is empty.
    pub(crate) fn new(graph: Graph) -> Result<Option<Self>> {
        let mut count = graph.node_count()?;
        if count == 0 {
            return Ok(None);
        }
        let mut nodes = vec![null_mut(); count];
        let mut needs_own_launch = false;
        // SAFETY: the graph is live, and there is room for `count` nodes.
        unsafe { cu!(cuGraphGetNodes(graph.raw.0, nodes.as_mut_ptr(), &mut count)) }?;
        for node in nodes {
            let mut kind = 0;
            // SAFETY: the node is live, and the pointer is to a local.
            unsafe { cu!(cuGraphNodeGetType(node, &mut kind)) }?;
            needs_own_launch |= matches!(kind, MEM_ALLOC | MEM_FREE | CONDITIONAL);
        }
        let instance = needs_own_launch.then(|| graph.instantiate(true)).transpose()?;
        Ok(Some(Self { graph: graph.into(), needs_own_launch, instance: instance.into() }))
    }

    pub(crate) fn of(captured: &Opaque) -> &Self {
        captured.downcast_ref().expect("this device captured the work")
    }

    /// Launches the captured work as a separate graph.
    ///
    /// # Safety
    ///
    /// The work is sound on `stream`, which is live.
    pub(crate) unsafe fn launch(&self, stream: CUstream) -> Result<()> {
        let instance = match &mut *self.instance.lock() {
            // SAFETY: the caller's promise.
            Some(instance) => return unsafe { instance.launch(stream) },
            None => self.graph.lock().instantiate(false)?,
        };
        // SAFETY: as above.
        unsafe { self.instance.lock().get_or_insert(instance).launch(stream) }
    }
}
