//! Owned handles of the driver's graphs, which are destroyed on drop. The context must be entered
//! for all methods except `is_empty`.

use std::ptr::null_mut;

use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
use cudarc::driver::sys::{CUgraph, CUgraphExec, CUstream};

use crate::backend::gpu::context::Context;
use crate::backend::nvidia::driver::{Raw, cu};
use crate::error::Result;

pub(crate) const CAPTURE_INVALIDATED: u32 = 901;
/// This flag lets a graph be launched again although it allocates memory and does not free it.
const AUTO_FREE_ON_LAUNCH: u64 = 1;

/// A graph. The driver does not synchronize calls on a graph, so the graph's owner must.
pub(crate) struct Graph {
    pub(super) raw: Raw<CUgraph>,
    pub(super) context: Context,
}

impl Graph {
    pub(super) fn new(context: Context) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { cu!(cuGraphCreate(&mut raw, 0)) }?;
        Ok(Self { raw: Raw(raw), context })
    }

    /// # Safety
    ///
    /// `stream` is live, and none of the crate's work goes to it until the capture has ended.
    pub(crate) unsafe fn begin_capture(stream: CUstream) -> Result<()> {
        // SAFETY: the caller's promise. Relaxed mode restricts no other call.
        unsafe { cu!(cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_RELAXED)) }
    }

    /// Ends the capture of `stream`, even if the capture has failed, and returns the graph.
    ///
    /// # Safety
    ///
    /// `stream` is live, and belongs to `context`.
    pub(crate) unsafe fn end_capture(context: Context, stream: CUstream) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: the caller's promise, and the pointer is to a local.
        unsafe { cu!(cuStreamEndCapture(stream, &mut raw)) }?;
        Ok(Self { raw: Raw(raw), context })
    }

    pub(super) fn node_count(&self) -> Result<usize> {
        let mut count = 0;
        // SAFETY: the graph is live, and the pointer is to a local.
        unsafe { cu!(cuGraphGetNodes(self.raw.0, null_mut(), &mut count)) }.map(|()| count)
    }

    pub(crate) fn is_empty(&self) -> Result<bool> {
        let _entered = self.context.enter()?;
        Ok(self.node_count()? == 0)
    }

    pub(super) fn instantiate(&self, allocates: bool) -> Result<Instance> {
        let mut raw = null_mut();
        let flags = if allocates { AUTO_FREE_ON_LAUNCH } else { 0 };
        // SAFETY: the graph is live, and the pointer is to a local.
        unsafe { cu!(cuGraphInstantiateWithFlags(&mut raw, self.raw.0, flags)) }?;
        Ok(Instance { raw: Raw(raw), context: self.context })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: `self` owns the graph, and its instances can be launched without it.
        self.context.clean_up(|| unsafe { cu!(cuGraphDestroy(self.raw.0)) });
    }
}

/// An executable graph.
pub(super) struct Instance {
    pub(super) raw: Raw<CUgraphExec>,
    context: Context,
}

impl Instance {
    /// # Safety
    ///
    /// The graph's work is sound on `stream`, which is live.
    pub(super) unsafe fn launch(&mut self, stream: CUstream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { cu!(cuGraphLaunch(self.raw.0, stream)) }
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        // SAFETY: `self` owns the graph. Launches in flight still finish, and the call does not
        // wait for them.
        self.context.clean_up(|| unsafe { cu!(cuGraphExecDestroy(self.raw.0)) });
    }
}
