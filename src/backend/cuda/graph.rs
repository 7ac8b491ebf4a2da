//! CUDA graphs, made by capturing recorded work on streams that nothing else can see.

use std::ptr::null_mut;

use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
use cudarc::driver::sys::{CUgraphExec, CUstream};

use super::driver::{Context, Raw, cu};
use super::event::OwnedEvent;
use super::queue::refuse_capturing;
use super::{Gpu, work};
use crate::backend::{Node, Priority, strands};
use crate::error::Result;

/// The most branches that run side by side: the number of hardware queues.
const WIDTH: usize = 8;

pub(super) struct Executable {
    raw: Raw<CUgraphExec>,
    context: Context,
}

/// Streams out of the pool for the length of one capture.
struct Borrowed<'a> {
    gpu: &'a Gpu,
    streams: Vec<Raw<CUstream>>,
}

impl Drop for Borrowed<'_> {
    fn drop(&mut self) {
        self.streams.drain(..).for_each(|raw| self.gpu.streams.put(raw, Priority::Normal, None));
    }
}

impl Executable {
    /// `nodes` is not empty.
    pub(super) fn new(gpu: &Gpu, nodes: &[Node]) -> Result<Self> {
        let _entered = gpu.context.enter()?;
        let strands = strands(nodes.iter().map(|node| &node.after[..]), WIDTH);
        let mut borrowed = Borrowed { gpu, streams: Vec::new() };
        for _ in 0..=strands.iter().copied().max().unwrap_or(0) {
            borrowed.streams.push(gpu.streams.take(Priority::Normal)?);
        }

        let (origin, mut graph, mut raw) = (borrowed.streams[0].0, null_mut(), null_mut());
        // SAFETY: the stream is live, and ours alone. In this mode no other call is restricted.
        unsafe { cu!(cuStreamBeginCapture_v2(origin, CU_STREAM_CAPTURE_MODE_RELAXED)) }?;
        // SAFETY: the first stream is capturing.
        let captured = unsafe { borrowed.capture(nodes, &strands) };
        // SAFETY: the pointer is to a local. This ends a capture that has failed, too.
        let ended = unsafe { cu!(cuStreamEndCapture(origin, &mut graph)) };
        if ended.is_err() {
            // A stream that is still capturing would swallow its next owner's work.
            // SAFETY: pooled streams are never destroyed.
            borrowed.streams.retain(|raw| unsafe { refuse_capturing(raw.0) }.is_ok());
        }
        let made = captured.and(ended).and_then(|()| {
            // SAFETY: the graph is live, and the pointer is to a local.
            unsafe { cu!(cuGraphInstantiateWithFlags(&mut raw, graph, 0)) }
        });
        if !graph.is_null() {
            // SAFETY: the graph is ours, and what was made from it does not need it.
            gpu.context.clean_up(|| unsafe { cu!(cuGraphDestroy(graph)) });
        }
        made.map(|()| Self { raw: Raw(raw), context: gpu.context })
    }

    /// # Safety
    ///
    /// That of [`Queue::replay`](crate::backend::Queue::replay), with `stream` live and its
    /// context entered.
    pub(super) unsafe fn launch(&self, stream: CUstream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { cu!(cuGraphLaunch(self.raw.0, stream)) }
    }
}

impl Borrowed<'_> {
    /// # Safety
    ///
    /// The first stream is capturing, so that none of the work runs, and the context is entered.
    unsafe fn capture(&self, nodes: &[Node], strands: &[usize]) -> Result<()> {
        let record = |strand: usize| {
            let event = OwnedEvent::new(self.gpu.context, OwnedEvent::UNTIMED)?;
            // SAFETY: pooled streams are never destroyed.
            unsafe { event.record(self.streams[strand].0) }.map(|()| event)
        };
        // SAFETY: as above.
        let wait = |strand: usize, on: &OwnedEvent| unsafe { on.hold_back(self.streams[strand].0) };
        let crossings = |node: usize| {
            nodes[node].after.iter().filter(move |&&earlier| strands[earlier] != strands[node])
        };
        let mut is_awaited = vec![false; nodes.len()];
        (0..nodes.len()).flat_map(crossings).for_each(|&node| is_awaited[node] = true);

        let (start, mut forks) = (record(0)?, 1..self.streams.len());
        forks.clone().try_for_each(|fork| wait(fork, &start))?;
        let mut ends = Vec::<Option<OwnedEvent>>::with_capacity(nodes.len());
        for (index, (node, &strand)) in nodes.iter().zip(strands).enumerate() {
            crossings(index).flat_map(|&node| &ends[node]).try_for_each(|end| wait(strand, end))?;
            // SAFETY: the stream has joined the capture, so the work is only recorded.
            unsafe { work::submit(self.gpu, self.streams[strand].0, &node.work) }?;
            ends.push(is_awaited[index].then(|| record(strand)).transpose()?);
        }
        forks.try_for_each(|fork| wait(0, &record(fork)?))
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        // SAFETY: it is ours. The driver lets launches in flight finish, and does not wait.
        self.context.clean_up(|| unsafe { cu!(cuGraphExecDestroy(self.raw.0)) });
    }
}
