//! CUDA graphs.
//!
//! Graphs are built node by node, because another thread's `cuCtxSynchronize` invalidates a stream
//! capture, even on private streams, and then fails itself. Only a graph that calls cuBLAS is
//! captured.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::CUmemorytype::{CU_MEMORYTYPE_DEVICE, CU_MEMORYTYPE_HOST};
use cudarc::driver::sys::{CUDA_MEMCPY3D, CUgraphExec, CUgraphNode, CUstream};
use parking_lot::Mutex;

use super::Gpu;
use super::api::KernelNode;
use super::capture::{self, Graph};
use super::context::Context;
use super::driver::{Raw, cu, is_unsupported};
use super::work::{self, Call};
use crate::backend::{LaunchConfig, Node, Opaque, Region, Work};
use crate::error::{Error, Result};

pub(super) struct Executable {
    /// Locked for each launch, since the driver does not synchronize the uses of a graph.
    raw: Mutex<Raw<CUgraphExec>>,
    context: Context,
    /// The cuBLAS workspaces, which must stay alive until each launch has passed.
    pub(super) workspaces: Option<Opaque>,
}

impl Executable {
    /// `nodes` must not be empty. Returns `None` if the nodes must be launched one by one instead.
    pub(super) fn new(gpu: &'static Gpu, nodes: &[Node]) -> Result<Option<Self>> {
        let _entered = gpu.context.enter()?;
        let instantiate = |graph: Graph, workspaces| {
            let mut raw = null_mut();
            // SAFETY: the graph is live, and the pointer is to a local.
            unsafe { cu!(cuGraphInstantiateWithFlags(&mut raw, graph.raw, 0)) }?;
            Ok(Self { raw: Mutex::new(Raw(raw)), context: gpu.context, workspaces })
        };
        let calls_cublas = nodes.iter().any(|node| matches!(node.work, Work::MatMul { .. }));
        let built = (!calls_cublas).then(|| Graph::build(gpu, nodes));
        let made = match built.filter(|built| !built.as_ref().is_err_and(is_unsupported)) {
            Some(built) => built.and_then(|graph| instantiate(graph, None)).map(Some),
            None => capture::graph(gpu, nodes).and_then(|captured| {
                let make = |(graph, spaces)| instantiate(graph, Some(Arc::new(spaces) as Opaque));
                captured.map(make).transpose()
            }),
        };
        made.or_else(|error| if is_unsupported(&error) { Ok(None) } else { Err(error) })
    }

    /// # Safety
    ///
    /// That of [`Queue::replay`](crate::backend::Queue::replay), with `stream` live and its
    /// context entered.
    pub(super) unsafe fn launch(&self, stream: CUstream) -> Result<()> {
        let raw = self.raw.lock();
        // SAFETY: the caller's promise.
        unsafe { cu!(cuGraphLaunch(raw.0, stream)) }
    }
}

impl Graph {
    /// Needs the context entered.
    fn build(gpu: &Gpu, nodes: &[Node]) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { cu!(cuGraphCreate(&mut raw, 0)) }?;
        let (graph, mut added) = (Self { raw, context: gpu.context }, Vec::new());
        for node in nodes {
            let after: Vec<_> = node.after.iter().map(|&earlier| added[earlier]).collect();
            added.push(work::lower(gpu, &node.work, |call| graph.add(call, &after))?);
        }
        Ok(graph)
    }

    fn add(&self, call: Call<'_>, after: &[CUgraphNode]) -> Result<CUgraphNode> {
        let (mut node, graph, count, after) = (null_mut(), self.raw, after.len(), after.as_ptr());
        match call {
            Call::Kernel { function, config: LaunchConfig { grid, block, shared_bytes }, args } => {
                let (args, unused) = (args.as_mut_ptr(), [0; 3]);
                let kernel = KernelNode { function, grid, block, shared_bytes, args, unused };
                // SAFETY: all handles are live, and the driver copies the arguments.
                unsafe { cu!(cuGraphAddKernelNode_v2(&mut node, graph, after, count, &kernel)) }
            }
            Call::Copy { to, from } => {
                let (copy, context) = (copy_node(to, from), self.context.raw());
                // SAFETY: all handles are live, and so is the memory while it is recorded.
                unsafe { cu!(cuGraphAddMemcpyNode(&mut node, graph, after, count, &copy, context)) }
            }
            Call::MatMul { .. } => Err(Error::unsupported("a node that calls cuBLAS")),
        }
        .map(|()| node)
    }
}

/// A copy of one row. The driver uses each side's host or device address, by its memory type.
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

impl Drop for Executable {
    fn drop(&mut self) {
        let raw = *self.raw.get_mut();
        // SAFETY: `self` owns the graph. Launches in flight still finish, and this does not wait.
        self.context.clean_up(|| unsafe { cu!(cuGraphExecDestroy(raw.0)) });
    }
}
