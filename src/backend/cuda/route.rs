//! Which of the driver's streams a queue's work goes to, and capturing other code's work there.
//!
//! A capture takes all that is queued on a stream, from any thread. So while other code's work on a
//! queue's stream is captured, the queue's own work goes to a substitute.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Arc, OnceLock};
use std::thread::{self, ThreadId};

use cudarc::driver::sys::{CUstream, CUstream_st};
use parking_lot::Mutex;

use super::Gpu;
use super::driver::{Raw, cu};
use super::event::OwnedEvent;
use super::graph::{CAPTURE_INVALIDATED, Foreign, Graph};
use super::streams::{NON_BLOCKING, refuse_capturing};
use crate::backend::{Opaque, Priority, SharedQueue};
use crate::error::{Error, Result};
use crate::offload::stalling;

/// The handle that means a different stream on each thread.
pub(crate) const PER_THREAD: CUstream = std::ptr::without_provenance_mut(2);

const CAPTURE_UNJOINED: u32 = 904;
const ON_DEFAULT_STREAM: Error = Error::Capture {
    what: "capture another library's work on the default stream, as CUDA captures only created ones",
};

pub(super) struct Route {
    gpu: &'static Gpu,
    /// The stream that other code knows.
    pub(super) raw: Raw<CUstream>,
    priority: Priority,
    /// Whether `raw` stands in for each thread's per-thread stream.
    is_per_thread: bool,
    pub(super) is_lent: AtomicBool,
    /// `raw` or the substitute. It changes only between submissions.
    target: AtomicPtr<CUstream_st>,
    substitute: OnceLock<Raw<CUstream>>,
    /// The null stream cannot be captured. But any use of it ruins the capture of a blocking stream,
    /// so this one is captured in its place, and such work is refused instead of being left out.
    blocking: OnceLock<Raw<CUstream>>,
    /// The thread that has diverted the work.
    capturer: Mutex<Option<ThreadId>>,
    /// Whether the driver may still be in a capture that this began.
    is_capturing: AtomicBool,
}

impl Route {
    /// `raw` is live for as long as the result.
    pub(super) fn new(
        gpu: &'static Gpu,
        raw: Raw<CUstream>,
        priority: Priority,
        is_per_thread: bool,
    ) -> Self {
        Self {
            gpu,
            raw,
            priority,
            is_per_thread,
            is_lent: AtomicBool::new(false),
            target: AtomicPtr::new(raw.0),
            substitute: OnceLock::new(),
            blocking: OnceLock::new(),
            capturer: Mutex::new(None),
            is_capturing: AtomicBool::new(false),
        }
    }

    /// The live stream that the queue's own work goes to.
    #[inline]
    pub(super) fn target(&self) -> CUstream {
        self.target.load(Relaxed)
    }

    /// Whether the queue's work is ordered with this thread's per-thread stream.
    #[inline]
    pub(super) fn follows_per_thread(&self) -> bool {
        self.is_per_thread && *self.capturer.lock() != Some(thread::current().id())
    }

    /// Goes back to `raw` if a capture has ended. No submission may begin until that has worked,
    /// since other code's work would not be in order with it. Needs the context entered.
    #[inline]
    pub(super) fn check_restored(&self) -> Result<()> {
        let substitute = self.target();
        if substitute == self.raw.0 || self.capturer.lock().is_some() {
            return Ok(());
        }
        if self.is_capturing.load(Relaxed) {
            // The capture has failed already, when it could not be ended.
            let _ = self.end_capture();
        }
        // SAFETY: the stream is live.
        unsafe { refuse_capturing(self.raw.0) }?;
        // SAFETY: as above.
        let wait = |_| unsafe { cu!(cuStreamSynchronize(substitute)) };
        self.order(substitute, self.raw.0).or_else(wait)?;
        self.target.store(self.raw.0, Relaxed);
        Ok(())
    }

    /// Makes `later` wait for `earlier`. Both are live, and the context is entered.
    fn order(&self, earlier: CUstream, later: CUstream) -> Result<()> {
        let event = OwnedEvent::new(self.gpu.context, OwnedEvent::UNTIMED)?;
        // SAFETY: the stream is live.
        unsafe { event.record(earlier) }?;
        // SAFETY: as above.
        unsafe { event.make_wait(later) }
    }

    /// The stream that the driver captures. Needs the context entered.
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

    /// The driver only says that a capture has been ruined, so this lists the ways to do that.
    fn explain(&self, error: Error) -> Error {
        let what = match error.code() {
            Some(CAPTURE_INVALIDATED) if self.raw.0.is_null() => return ON_DEFAULT_STREAM,
            Some(CAPTURE_INVALIDATED) => {
                "capture another library's stream while something synchronizes it or the context, \
                 or makes it wait for an event from outside that run of calls, as cudarc does \
                 without `disable_event_tracking`"
            }
            Some(CAPTURE_UNJOINED) => {
                "capture another library's fork that is not joined before this crate's next work"
            }
            _ => return error,
        };
        Error::Capture { what }
    }
}

impl SharedQueue for Route {
    fn is_lent(&self) -> bool {
        self.is_lent.load(Relaxed)
    }

    fn check_capturable(&self) -> Result<()> {
        if self.raw.0.is_null() { Err(ON_DEFAULT_STREAM) } else { Ok(()) }
    }

    fn blocks_default_stream(&self) -> Result<bool> {
        if self.raw.0.is_null() || self.is_per_thread {
            return Ok(true);
        }
        let (_entered, mut flags) = (self.gpu.context.enter()?, 0);
        // SAFETY: the stream is live, and the pointer is to a local.
        unsafe { cu!(cuStreamGetFlags(self.raw.0, &mut flags)) }?;
        Ok(flags & NON_BLOCKING == 0)
    }

    fn divert(&self) -> Result<()> {
        let _entered = self.gpu.context.enter()?;
        // SAFETY: the stream is live.
        unsafe { refuse_capturing(self.raw.0) }?;
        let taken = self.substitute.get().copied();
        let taken = taken.map_or_else(|| self.gpu.streams.take(self.priority), Ok)?;
        let substitute = self.substitute.get_or_init(|| taken).0;
        self.order(self.raw.0, substitute)?;
        self.target.store(substitute, Relaxed);
        *self.capturer.lock() = Some(thread::current().id());
        Ok(())
    }

    fn restore(&self) {
        *self.capturer.lock() = None;
        self.gpu.context.clean_up(|| self.check_restored());
    }

    fn begin_capture(&self) -> Result<()> {
        let _entered = self.gpu.context.enter()?;
        let stream = self.captured()?;
        // SAFETY: the stream is live, and the crate has diverted its own work.
        unsafe { Graph::begin_capture(stream) }?;
        self.is_capturing.store(true, Relaxed);
        let forked = if self.is_per_thread { self.order(stream, PER_THREAD) } else { Ok(()) };
        forked.inspect_err(|_| _ = self.end_capture())
    }

    fn end_capture(&self) -> Result<Option<Opaque>> {
        let _entered = self.gpu.context.enter()?;
        let stream = self.captured()?;
        if self.is_per_thread {
            // If this fails, so does the end of the capture.
            let _ = self.order(PER_THREAD, stream);
        }
        // SAFETY: the stream is live.
        let graph = unsafe { Graph::end_capture(self.gpu.context, stream) };
        // SAFETY: as above.
        let is_open = graph.is_err() && unsafe { refuse_capturing(stream) }.is_err();
        self.is_capturing.store(is_open, Relaxed);
        let foreign = Foreign::new(graph.map_err(|error| self.explain(error))?)?;
        Ok(foreign.map(|foreign| Arc::new(foreign) as Opaque))
    }
}

impl Drop for Route {
    fn drop(&mut self) {
        self.substitute.take().inspect(|&raw| self.gpu.streams.put_busy(raw, self.priority));
    }
}
