//! Creates and updates the nodes of the driver's graphs. The context must be entered for all
//! methods.

use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::driver::sys::CUmemorytype::{CU_MEMORYTYPE_DEVICE, CU_MEMORYTYPE_HOST};
use cudarc::driver::sys::{CUDA_MEMCPY3D, CUfunction, CUgraphNode};

use super::capture;
use super::handles::{Graph, Instance};
use crate::backend::gpu::blas::Workspace;
use crate::backend::gpu::work::Call;
use crate::backend::gpu::{Gpu, launch, work};
use crate::backend::nvidia::api::{EdgeData, KernelNode, LaunchAttribute};
use crate::backend::nvidia::driver::{INVALID_CLUSTER_SIZE, Raw, cu};
use crate::backend::{LaunchConfig, Region, Work};
use crate::error::Result;

/// An edge of type `CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC` that starts at the port
/// `CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC`.
const PROGRAMMATIC: EdgeData = EdgeData { from_port: 1, to_port: 0, kind: 1, reserved: [0; 5] };

/// A node that has been added to a graph. The node is live for as long as the graph is.
#[derive(Clone, Copy)]
pub(super) struct Added {
    raw: Raw<CUgraphNode>,
    kind: NodeType,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum NodeType {
    Kernel,
    Copy,
    Child,
}

impl Graph {
    /// Adds a node for `work` that depends on the nodes in `after`. Those nodes must belong to this
    /// graph, and be listed in the order in which they were added.
    pub(super) fn add(
        &self,
        gpu: &Gpu,
        workspace: &Workspace,
        work: &Work<'_>,
        after: &[Added],
    ) -> Result<Added> {
        let add_captured = || self.add_child(&capture::graph(gpu, workspace, work)?, after);
        work::lower(gpu, work, |call| match call {
            Call::Kernel { function, config, args } => {
                let kernel = kernel_node(function, &config, args);
                self.add_kernel(&kernel, &config, after)?.map_or_else(add_captured, Ok)
            }
            Call::Copy { to, from } => {
                let copy = copy_node(to, from);
                let context = self.context.raw();
                self.add_node(NodeType::Copy, after, |node, after, count| {
                    // SAFETY: all handles are live, and so is the memory while it is recorded.
                    unsafe {
                        cu!(cuGraphAddMemcpyNode(node, self.raw.0, after, count, &copy, context))
                    }
                })
            }
            Call::MatMul { .. } => add_captured(),
            Call::Foreign(foreign) => self.add_child(&foreign.graph.lock(), after),
        })
    }

    /// Adds a kernel node. Returns `None`, and adds nothing, if the launch has to be captured
    /// instead.
    fn add_kernel(
        &self,
        kernel: &KernelNode,
        config: &LaunchConfig,
        after: &[Added],
    ) -> Result<Option<Added>> {
        // Only an edge between two kernels can be programmatic. The new kernel overlaps only the
        // predecessor that was added last.
        let overlapped = after
            .last()
            .filter(|last| launch::starts_early(config) && last.kind == NodeType::Kernel);
        let graph = self.raw.0;
        let after = &after[..after.len() - usize::from(overlapped.is_some())];
        // SAFETY: all handles are live, and the driver copies the arguments.
        let added = self.add_node(NodeType::Kernel, after, |node, after, count| unsafe {
            cu!(cuGraphAddKernelNode_v2(node, graph, after, count, kernel))
        });
        // A node's cluster size can be set only after the node is added, so the driver may refuse
        // to add a kernel that requires a cluster.
        if added.as_ref().is_err_and(|error| error.code() == Some(INVALID_CLUSTER_SIZE)) {
            return Ok(None);
        }
        let added = added?;
        for LaunchAttribute { id, value } in launch::node_attributes(config) {
            // SAFETY: the node is live, and the driver copies the value.
            unsafe { cu!(cuGraphKernelNodeSetAttribute(added.raw.0, id, &value)) }?;
        }
        if let Some(Added { raw: Raw(from), .. }) = overlapped {
            // SAFETY: both nodes are in the graph, and each pointer is to one element.
            unsafe { cu!(cuGraphAddDependencies_v2(graph, from, &added.raw.0, &PROGRAMMATIC, 1)) }?;
        }
        Ok(Some(added))
    }

    fn add_child(&self, child: &Graph, after: &[Added]) -> Result<Added> {
        // SAFETY: all handles are live, and the driver clones the child.
        self.add_node(NodeType::Child, after, |node, after, count| unsafe {
            cu!(cuGraphAddChildGraphNode(node, self.raw.0, after, count, child.raw.0))
        })
    }

    fn add_node(
        &self,
        kind: NodeType,
        after: &[Added],
        add: impl FnOnce(&mut CUgraphNode, *const CUgraphNode, usize) -> Result<()>,
    ) -> Result<Added> {
        let mut node = null_mut();
        let after = Vec::from_iter(after.iter().map(|it| it.raw.0));
        add(&mut node, after.as_ptr(), after.len()).map(|()| Added { raw: Raw(node), kind })
    }
}

impl Instance {
    /// Makes `node` do `work` in later launches. `work` may differ from the node's original work
    /// only in scalars and addresses.
    ///
    /// # Safety
    ///
    /// `node` belongs to the graph from which this instance was made, and that graph is live.
    pub(super) unsafe fn update(
        &mut self,
        gpu: &Gpu,
        workspace: &Workspace,
        node: Added,
        work: &Work<'_>,
    ) -> Result<()> {
        let instance = self.raw.0;
        let Added { raw: Raw(node), kind } = node;
        work::lower(gpu, work, |call| match (call, kind) {
            (Call::Kernel { function, config, args }, NodeType::Kernel) => {
                let kernel = kernel_node(function, &config, args);
                // SAFETY: all handles are live, and the driver copies the arguments.
                unsafe { cu!(cuGraphExecKernelNodeSetParams_v2(instance, node, &kernel)) }
            }
            (Call::Copy { to, from }, _) => {
                let copy = copy_node(to, from);
                let context = gpu.context.raw();
                // SAFETY: all handles are live, and so is the memory while it is recorded.
                unsafe { cu!(cuGraphExecMemcpyNodeSetParams(instance, node, &copy, context)) }
            }
            (Call::Foreign(_), _) => unreachable!("foreign work is never changed"),
            (Call::Kernel { .. } | Call::MatMul { .. }, _) => {
                let child = capture::graph(gpu, workspace, work)?;
                // SAFETY: all handles are live, and the driver copies the child's parameters.
                unsafe { cu!(cuGraphExecChildGraphNodeSetParams(instance, node, child.raw.0)) }
            }
        })
    }
}

/// Returns the parameters of a kernel node. The result points to `args`, so it must not outlive
/// them.
fn kernel_node(
    function: CUfunction,
    config: &LaunchConfig,
    args: &mut [*mut c_void],
) -> KernelNode {
    let &LaunchConfig { grid, block, shared_bytes, .. } = config;
    KernelNode { function, grid, block, shared_bytes, args: args.as_mut_ptr(), unused: [0; 3] }
}

/// Describes a linear copy as a 3D copy of one row. Each side's memory type tells the driver
/// whether to use its host address or its device address.
fn copy_node(to: &Region, from: &Region) -> CUDA_MEMCPY3D {
    let kind = |end: &Region| if end.on_host { CU_MEMORYTYPE_HOST } else { CU_MEMORYTYPE_DEVICE };
    CUDA_MEMCPY3D {
        srcXInBytes: 0,
        srcY: 0,
        srcZ: 0,
        srcLOD: 0,
        srcMemoryType: kind(from),
        srcHost: from.pointer(),
        srcDevice: from.address,
        srcArray: null_mut(),
        reserved0: null_mut(),
        srcPitch: 0,
        srcHeight: 0,
        dstXInBytes: 0,
        dstY: 0,
        dstZ: 0,
        dstLOD: 0,
        dstMemoryType: kind(to),
        dstHost: to.pointer(),
        dstDevice: to.address,
        dstArray: null_mut(),
        reserved1: null_mut(),
        dstPitch: 0,
        dstHeight: 0,
        WidthInBytes: to.byte_len(),
        Height: 1,
        Depth: 1,
    }
}
