//! Stream capture, the calls that it forbids, and the graph that it gives.

use std::cell::Cell;
use std::collections::BTreeSet;

use super::{Graph, Node, NodeKind};
use crate::code::*;
use crate::export::store;
use crate::module::launch::Launch;
use crate::report::unsupported;
use crate::stream::op::Op;
use crate::world::{Handle, World, this_thread};

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

thread_local!(static MODE: Cell<u32> = const { Cell::new(GLOBAL) });

pub struct Capture {
    pub context: Handle,
    /// Whether the capture has a stream that is ordered with the null stream.
    pub is_blocking: bool,
    origin: Handle,
    mode: u32,
    thread: usize,
    is_ruined: bool,
    graph: Graph,
}

/// The nodes that a capturing stream's next work would follow.
#[derive(Clone)]
pub struct Tips {
    pub capture: Handle,
    nodes: BTreeSet<usize>,
}

impl World {
    /// Ruins the captures that `affected` picks, and fails with `code` if there are any.
    pub fn ruin(&mut self, code: Code, affected: impl Fn(&Capture) -> bool) -> Result {
        let mut outcome = Ok(());
        for capture in self.captures.0.values_mut().filter(|capture| affected(capture)) {
            (capture.is_ruined, outcome) = (true, Err(code));
        }
        outcome
    }

    pub fn ruin_one(&mut self, capture: Handle, code: Code) -> Code {
        self.captures.0.entry(capture).and_modify(|capture| capture.is_ruined = true);
        code
    }

    /// Fails, and ruins the captures that forbid it, in a call that `cuda.h` calls "potentially unsafe".
    pub fn check_capture_mode(&mut self) -> Result {
        self.ruin(STREAM_CAPTURE_UNSUPPORTED, |capture| {
            if capture.thread == this_thread() {
                MODE.get() != RELAXED && capture.mode != RELAXED
            } else {
                MODE.get() == GLOBAL && capture.mode == GLOBAL
            }
        })
    }

    pub fn refuse_capturing(&mut self, stream: Handle) -> Result {
        let Some(tips) = self.tips(stream)? else { return Ok(()) };
        Err(self.ruin_one(tips.capture, STREAM_CAPTURE_UNSUPPORTED))
    }

    /// Returns `None` unless the stream is capturing.
    pub fn tips(&mut self, stream: Handle) -> Result<Option<Tips>> {
        let Some(tips) = self.streams.get(stream)?.capturing.clone() else { return Ok(None) };
        require(!self.captures.get(tips.capture)?.is_ruined, STREAM_CAPTURE_INVALIDATED)?;
        Ok(Some(tips))
    }

    /// Adds a node for `op` to a stream's capture. `None` adds a node that allocates or frees.
    pub fn capture(&mut self, stream: Handle, op: Option<Op>) -> Result {
        let Tips { capture, nodes: after } = self.tips(stream)?.ok_or(ILLEGAL_STATE)?;
        let nodes = &mut self.captures.get(capture)?.graph.nodes;
        self.streams.get(stream)?.capturing = Some(Tips { capture, nodes: [nodes.len()].into() });
        let kind = match &op {
            None => NodeKind::Memory,
            Some(Op::Run(call, _)) if call.starts_with("cuMemcpy") => NodeKind::Copy,
            Some(Op::Run(call, _)) if call.starts_with("cuMemset") => NodeKind::Fill,
            Some(Op::Run(call, _)) if call.starts_with("cuLaunchHostFunc") => NodeKind::Host,
            Some(_) => NodeKind::Kernel,
        };
        nodes.push(Node { kind, ops: Vec::from_iter(op), after, launch: None });
        Ok(())
    }

    /// Keeps the launch of the kernel that `stream` has just captured, if the stream is capturing.
    pub fn note_captured(&mut self, stream: Handle, launch: Launch) -> Result {
        if let Some(tips) = self.tips(stream)?
            && let Some(node) = self.captures.get(tips.capture)?.graph.nodes.last_mut()
        {
            node.launch = Some(launch);
        }
        Ok(())
    }

    /// Ends the capture that began on a stream which is being destroyed.
    pub fn abandon_capture(&mut self, origin: Handle) {
        self.captures.0.retain(|_, capture| capture.origin != origin);
        self.leave_ended_captures();
    }

    fn leave_ended_captures(&mut self) {
        for stream in self.streams.0.values_mut() {
            stream.capturing.take_if(|tips| !self.captures.0.contains_key(&tips.capture));
        }
    }

    /// Returns a stream's `CUstreamCaptureStatus`, and its capture if that is active, or else 0.
    fn capture_status(&mut self, handle: Handle) -> Result<(u32, Handle)> {
        let (stream, context) = self.resolve(handle)?;
        let is_null = stream == self.contexts.get(context)?.null_stream;
        let is_tied = self.captures.0.values().any(|it| it.context == context && it.is_blocking);
        require(!is_null || !is_tied, STREAM_CAPTURE_IMPLICIT)?;
        Ok(match self.tips(stream) {
            Ok(None) => (0, 0),
            Ok(Some(tips)) => (1, tips.capture),
            Err(_) => (2, 0),
        })
    }

    /// Makes a stream wait for a captured event, which draws the stream into the capture.
    pub fn join_capture(&mut self, handle: Handle, mut tips: Tips) -> Result {
        let capture = self.captures.0.get_mut(&tips.capture).ok_or(INVALID_VALUE)?;
        let stream = self.streams.get(handle)?;
        if handle == self.contexts.get(stream.context)?.null_stream {
            return Err(self.ruin_one(tips.capture, STREAM_CAPTURE_IMPLICIT));
        }
        match &stream.capturing {
            Some(own) if own.capture != tips.capture => {
                return Err(self.ruin_one(tips.capture, STREAM_CAPTURE_MERGE));
            }
            Some(own) => tips.nodes.extend(&own.nodes),
            None => capture.is_blocking |= stream.is_blocking,
        }
        stream.capturing = Some(tips);
        Ok(())
    }
}

export! {
    fn cuThreadExchangeStreamCaptureMode(_, mode: *mut u32) {
        require(*mode <= RELAXED, INVALID_VALUE)?;
        *mode = MODE.replace(*mode);
    }

    #[ptsz]
    fn cuStreamBeginCapture_v2(world, handle: Handle, mode: u32) {
        let (origin, context) = world.resolve(handle)?;
        require(origin != world.contexts.get(context)?.null_stream, STREAM_CAPTURE_UNSUPPORTED)?;
        let stream = world.streams.get(origin)?;
        require(stream.capturing.is_none(), ILLEGAL_STATE)?;
        let (is_blocking, thread) = (stream.is_blocking, this_thread());
        let graph = Graph::default();
        let capture =
            Capture { context, is_blocking, origin, mode, thread, is_ruined: false, graph };
        let capture = world.captures.add(capture);
        world.streams.get(origin)?.capturing = Some(Tips { capture, nodes: BTreeSet::new() });
    }

    #[ptsz]
    fn cuStreamIsCapturing(world, handle: Handle, status: *mut u32) {
        (*status, _) = world.capture_status(handle)?;
    }

    #[ptsz]
    fn cuStreamGetCaptureInfo(world, handle: Handle, status: *mut u32, id: *mut u64) {
        let capture;
        (*status, capture) = world.capture_status(handle)?;
        store(id.as_mut(), capture as u64);
    }

    #[ptsz]
    fn cuStreamGetCaptureInfo_v2 | cuStreamGetCaptureInfo_v3(
        world,
        handle: Handle,
        status: *mut u32,
        id: *mut u64,
        graph: *mut Handle,
        dependencies: *mut *const Handle,
    ) {
        let capture;
        (*status, capture) = world.capture_status(handle)?;
        store(id.as_mut(), capture as u64);
        if capture != 0 && !(graph.is_null() && dependencies.is_null()) {
            return Err(unsupported("the graph of a capture that is under way"));
        }
    }

    #[ptsz]
    fn cuStreamEndCapture(world, handle: Handle, out: *mut Handle) {
        *out = 0;
        let (stream, _) = world.resolve(handle)?;
        let tips = world.streams.get(stream)?.capturing.clone().ok_or(ILLEGAL_STATE)?;
        let capture = world.captures.get(tips.capture)?;
        require(capture.origin == stream, STREAM_CAPTURE_UNMATCHED)?;
        let is_allowed = capture.mode == RELAXED || capture.thread == this_thread();
        require(is_allowed, STREAM_CAPTURE_WRONG_THREAD)?;
        let capture = world.captures.remove(tips.capture)?;
        world.leave_ended_captures();
        require(!capture.is_ruined, STREAM_CAPTURE_INVALIDATED)?;
        let joined = capture.graph.schedule(tips.nodes.into_iter()).len();
        require(joined == capture.graph.nodes.len(), STREAM_CAPTURE_UNJOINED)?;
        *out = world.graphs.add(capture.graph);
    }
}
