//! Records or detects the work that other code queues on a stream during one of the crate's
//! captures.
//!
//! Only the driver sees that work, so the driver captures the stream too. What the driver captures
//! during a `ForeignCall` becomes a node. Anything else is discarded and fails the crate's capture,
//! since a graph could not keep the memory of undeclared work alive.

use std::ptr::null_mut;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::thread::{self, ThreadId};

use cudarc::driver::sys::CUstream;
use parking_lot::Mutex;

use super::context::Context;
use super::cuda_graph::{CAPTURE_INVALIDATED, Foreign, Graph};
use super::streams::{PER_THREAD, refuse_capturing};
use crate::backend::gpu::vendor::Vendor;
use crate::backend::nvidia::driver::{Raw, cu};
use crate::backend::{CaptureFailure, Opaque, SharedQueue};
use crate::error::{Error, Result};
use crate::util::offload::stalling;

const CAPTURE_UNJOINED: u32 = 904;
const UNDECLARED: Error = Error::Capture {
    what: "capture a stream while other code synchronizes it or its context, or queues work on it \
           without a `ForeignCall`",
};

pub(super) struct SharedStream {
    context: Context,
    /// The handle that other code knows. It is live for as long as this value.
    pub(super) raw: Raw<CUstream>,
    /// Whether the crate has given the handle to other code, or did not create the stream.
    pub(super) is_lent: AtomicBool,
    /// CUDA cannot capture the null stream. But any use of the null stream invalidates the capture
    /// of a blocking stream, so this private blocking stream is captured in its place.
    blocking: OnceLock<Raw<CUstream>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// One entry for each of the crate's captures that includes the stream.
    watchers: Vec<CaptureFailure>,
    /// The thread that began the driver's capture, while that capture is open.
    capturer: Option<ThreadId>,
}

impl State {
    fn fail_captures(&self, error: &Error) {
        self.watchers.iter().for_each(|failure| _ = failure.set(error.clone()));
    }
}

impl SharedStream {
    pub(super) fn new(context: Context, raw: Raw<CUstream>, is_lent: bool) -> Self {
        let blocking = OnceLock::new();
        let state = Mutex::default();
        Self { context, raw, is_lent: is_lent.into(), blocking, state }
    }

    /// Whether other code may know the handle.
    #[inline]
    pub(super) fn is_reachable(&self) -> bool {
        self.is_lent.load(Relaxed)
    }

    /// Ends the driver's capture, so that the crate can queue real work on the stream.
    #[inline]
    pub(super) fn pause(&self) {
        self.stop_watching(&mut self.state.lock());
    }

    fn stop_watching(&self, state: &mut State) {
        let Some(capturer) = state.capturer else { return };
        // Only the capturing thread can refer to its own per-thread stream, so only that thread can
        // end the capture.
        if self.raw.0 == PER_THREAD && capturer != thread::current().id() {
            return;
        }
        match self.end_capture(state).and_then(|graph| graph.is_empty()) {
            Ok(true) => {}
            Ok(false) => state.fail_captures(&UNDECLARED),
            Err(error) => match error.code() {
                Some(CAPTURE_INVALIDATED | CAPTURE_UNJOINED) => state.fail_captures(&UNDECLARED),
                _ => state.fail_captures(&error),
            },
        }
    }

    fn start_watching(&self, state: &mut State) {
        if state.watchers.is_empty() || state.capturer.is_some() {
            return;
        }
        if let Err(error) = self.begin_capture(state) {
            state.fail_captures(&error);
        }
    }

    /// Returns the stream that the driver captures. The context must be entered.
    fn captured(&self) -> Result<CUstream> {
        let known = if self.raw.0.is_null() { self.blocking.get() } else { Some(&self.raw) };
        if let Some(stream) = known {
            return Ok(stream.0);
        }
        let mut raw = null_mut();
        // SAFETY: the pointer is to a local. Like the null stream, the result is never destroyed.
        stalling(|| unsafe { cu!(cuStreamCreateWithPriority(&mut raw, 0, 0)) })?;
        Ok(self.blocking.get_or_init(|| Raw(raw)).0)
    }

    fn begin_capture(&self, state: &mut State) -> Result<()> {
        let _entered = self.context.enter()?;
        let stream = self.captured()?;
        // SAFETY: the stream is live.
        unsafe { refuse_capturing(Vendor::Nvidia, stream) }?;
        // SAFETY: the stream is live, and each submission pauses the capture or is refused.
        unsafe { Graph::begin_capture(stream) }?;
        state.capturer = Some(thread::current().id());
        Ok(())
    }

    fn end_capture(&self, state: &mut State) -> Result<Graph> {
        let _entered = self.context.enter()?;
        let stream = self.captured()?;
        // SAFETY: the stream is live.
        let graph = unsafe { Graph::end_capture(self.context, stream) };
        // If the driver has left the capture open, the next submission tries to end it again.
        // SAFETY: the stream is live.
        if graph.is_ok() || unsafe { refuse_capturing(Vendor::Nvidia, stream) }.is_ok() {
            state.capturer = None;
        }
        graph
    }

    fn record_call(&self, call: &mut dyn FnMut() -> Result<()>) -> Result<Option<Opaque>> {
        self.pause();
        self.begin_capture(&mut self.state.lock())?;
        let called = call();
        let graph = self.end_capture(&mut self.state.lock()).map_err(explain);
        let _entered = self.context.enter()?;
        let foreign = Foreign::new(called.and(graph)?)?;
        Ok(foreign.map(|foreign| Arc::new(foreign) as Opaque))
    }
}

/// Adds the possible causes to a capture error, since the driver says only that the capture was
/// invalidated.
fn explain(error: Error) -> Error {
    let what = match error.code() {
        Some(CAPTURE_INVALIDATED) => {
            "capture a foreign call while something synchronizes its stream or the context, or \
             makes the stream wait for an event from outside the call, as cudarc's slices do \
             without `disable_event_tracking`"
        }
        Some(CAPTURE_UNJOINED) => "capture a foreign call that forks a stream and does not join it",
        _ => return error,
    };
    Error::Capture { what }
}

impl SharedQueue for SharedStream {
    fn intercept(&self, failure: &CaptureFailure) -> Result<()> {
        let mut state = self.state.lock();
        self.stop_watching(&mut state);
        if state.capturer.is_some() {
            return Err(Error::Capture {
                what: "capture a stream that another thread is capturing",
            });
        }
        self.begin_capture(&mut state).inspect_err(|error| state.fail_captures(error))?;
        state.watchers.push(Arc::clone(failure));
        Ok(())
    }

    fn resume_intercepting(&self) {
        self.start_watching(&mut self.state.lock());
    }

    fn stop_intercepting(&self, failure: &CaptureFailure) {
        let mut state = self.state.lock();
        self.stop_watching(&mut state);
        state.watchers.retain(|watcher| !Arc::ptr_eq(watcher, failure));
        self.start_watching(&mut state);
    }

    fn record(&self, call: &mut dyn FnMut() -> Result<()>) -> Result<Option<Opaque>> {
        if self.raw.0.is_null() {
            let what = "capture a foreign call on the default stream, which CUDA cannot capture";
            return Err(Error::Capture { what });
        }
        let recorded = self.record_call(call);
        self.resume_intercepting();
        recorded
    }
}
