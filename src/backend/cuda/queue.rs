//! A CUDA stream, with an event behind each submission.

use std::any::Any;
use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use cudarc::driver::CudaStream;
use cudarc::driver::sys::{CUresult, CUstream, CUstreamCaptureStatus};
use parking_lot::Mutex;

use super::driver::{Raw, cu};
use super::event::{self, OwnedEvent};
use super::graph::Executable;
use super::memory::{DeviceMemory, refusal};
use super::{Gpu, hold, streams, work};
use crate::backend::{Hold, Memory, Opaque, Priority, Progress, Queue, Work};
use crate::error::{Error, Result};
use crate::offload;

/// The handle that means a different stream on each thread.
pub(crate) const PER_THREAD: CUstream = std::ptr::without_provenance_mut(2);
const CAPTURE_IMPLICIT: u32 = 906;

enum Origin {
    Pooled(Priority),
    /// Someone else's stream, which the wrapper, if any, keeps alive.
    Foreign,
    /// A pooled stream that stands in for the per-thread stream, whose own markers would not
    /// finish in order. Each submission forks from the calling thread's stream, and joins it again.
    PerThread(OwnedEvent),
}

pub(crate) struct CudaQueue {
    gpu: &'static Gpu,
    raw: Raw<CUstream>,
    origin: Origin,
    wrapper: OnceLock<Arc<CudaStream>>,
    doorbell: fn(),
    /// Never held during a driver call, so that a blocked submitter cannot hold up the reactor.
    markers: Mutex<Markers>,
    /// The driver refused the last marker. Only the submitter whose turn it is uses this.
    is_unmarked: AtomicBool,
}

#[derive(Default)]
struct Markers {
    /// The places up to this one are known to have passed.
    passed: u64,
    /// The events of the places after `passed`. `None` stands for one that the driver refused.
    pending: VecDeque<Option<Arc<OwnedEvent>>>,
    /// One that is still in use elsewhere is not recorded again.
    spare: Vec<Arc<OwnedEvent>>,
}

enum Marker {
    Passed,
    Event(Arc<OwnedEvent>),
    Missing,
}

impl CudaQueue {
    fn new(gpu: &'static Gpu, raw: Raw<CUstream>, origin: Origin, progress: &Progress) -> Self {
        let (wrapper, markers, is_unmarked) = Default::default();
        Self { gpu, raw, origin, wrapper, doorbell: progress.doorbell(), markers, is_unmarked }
    }

    pub(super) fn pooled(
        gpu: &'static Gpu,
        priority: Priority,
        progress: &Progress,
    ) -> Result<Self> {
        let _entered = gpu.context.enter()?;
        Ok(Self::new(gpu, gpu.streams.take(priority)?, Origin::Pooled(priority), progress))
    }

    /// # Safety
    ///
    /// `raw` is a stream of this device that `owner`, or else the caller, keeps alive for as long
    /// as the queue.
    pub(crate) unsafe fn adopt(
        gpu: &'static Gpu,
        raw: CUstream,
        owner: Option<Arc<CudaStream>>,
        progress: &Progress,
    ) -> Result<Self> {
        if raw == PER_THREAD {
            let _entered = gpu.context.enter()?;
            let origin = Origin::PerThread(OwnedEvent::new(gpu.context, OwnedEvent::UNTIMED)?);
            return Ok(Self::new(gpu, gpu.streams.take(Priority::Normal)?, origin, progress));
        }
        let queue = Self::new(gpu, Raw(raw), Origin::Foreign, progress);
        owner.map(|owner| queue.wrapper.set(owner));
        Ok(queue)
    }

    /// The driver's handle. Work queued on it is covered by the next mark.
    pub(crate) fn raw(&self) -> CUstream {
        self.raw.0
    }

    /// The stream as cudarc's type. Others can queue work on it from now on.
    pub(crate) fn share(&self) -> Result<&Arc<CudaStream>> {
        let context = self.gpu.cudarc()?;
        // SAFETY: pooled streams are never destroyed, and a foreign one without a wrapper is kept
        // alive by whoever adopted it.
        Ok(self.wrapper.get_or_init(|| unsafe { context.wrap_borrowed_stream(self.raw.0) }))
    }

    fn marker(&self, place: u64) -> Marker {
        let markers = self.markers.lock();
        let Some(index) = place.checked_sub(markers.passed + 1) else { return Marker::Passed };
        match markers.pending.get(index as usize) {
            Some(Some(event)) => Marker::Event(Arc::clone(event)),
            _ => Marker::Missing,
        }
    }

    fn record(&self, ring: bool) -> Result<Arc<OwnedEvent>> {
        let _entered = self.gpu.context.enter()?;
        let spare = self.markers.lock().spare.pop();
        let spare = spare.or_else(|| self.gpu.spare_events.lock().pop());
        let event = match spare.filter(|event| Arc::strong_count(event) == 1) {
            Some(event) => event,
            None => Arc::new(OwnedEvent::new(self.gpu.context, OwnedEvent::UNTIMED)?),
        };
        // SAFETY: the stream is live.
        unsafe { event.record(self.raw.0) }?;
        if let Origin::PerThread(_) = self.origin {
            // SAFETY: every thread has that stream.
            unsafe { event.hold_back(PER_THREAD) }?;
        }
        if ring {
            // Unlike a host function, this is called after a fault too. If it is refused, the
            // reactor's check for faults ends the wait.
            let doorbell = self.doorbell as *mut c_void;
            // SAFETY: the stream is live, and the data is what `on_callback` expects.
            let _ = unsafe { cu!(cuStreamAddCallback(self.raw.0, Some(on_callback), doorbell, 0)) };
        }
        Ok(event)
    }

    /// Makes up for refused markers before anything else is queued. Until then their work ends when
    /// the stream idles, which a hold that waits for that very work would prevent for good.
    fn mend(&self) -> Result<()> {
        if self.is_unmarked.load(Relaxed) {
            let event = self.record(false)?;
            let pending = &mut self.markers.lock().pending;
            let missing = pending.iter_mut().rev().take_while(|marker| marker.is_none());
            missing.for_each(|marker| *marker = Some(Arc::clone(&event)));
            self.is_unmarked.store(false, Relaxed);
        }
        Ok(())
    }
}

/// Owns nothing and only signals: a callback may never come, and may not call CUDA even through a
/// destructor.
unsafe extern "C" fn on_callback(_: CUstream, _: CUresult, doorbell: *mut c_void) {
    // SAFETY: `record` passed an `fn()`.
    let doorbell = unsafe { std::mem::transmute::<*mut c_void, fn()>(doorbell) };
    doorbell();
}

/// Refuses a stream on which a record would become part of someone's graph, or ruin it.
///
/// # Safety
///
/// `stream` is live, and its context is entered.
pub(crate) unsafe fn refuse_capturing(stream: CUstream) -> Result<()> {
    let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: the caller's promise, and the pointer is to a local.
    match unsafe { cu!(cuStreamIsCapturing(stream, &mut status)) } {
        Ok(()) if status == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE => Ok(()),
        Err(error) if error.code() != Some(CAPTURE_IMPLICIT) => Err(error),
        _ => Err(Error::Capture { what: "use a stream that other code is capturing" }),
    }
}

// SAFETY: a CUDA stream runs in order, and an event completes after all that came before it.
unsafe impl Queue for CudaQueue {
    fn begin(&self) -> Result<()> {
        if !self.is_shared() {
            return self.mend();
        }
        let _entered = self.gpu.context.enter()?;
        let Origin::PerThread(fork) = &self.origin else {
            // SAFETY: the stream is live.
            return unsafe { refuse_capturing(self.raw.0) }.and_then(|()| self.mend());
        };
        // SAFETY: every thread has that stream.
        unsafe { refuse_capturing(PER_THREAD) }?;
        self.mend()?;
        // SAFETY: every thread has that stream.
        unsafe { fork.record(PER_THREAD) }?;
        // SAFETY: the stream is live.
        unsafe { fork.hold_back(self.raw.0) }
    }

    fn is_shared(&self) -> bool {
        !matches!(self.origin, Origin::Pooled(_)) || self.wrapper.get().is_some()
    }

    fn alloc(&self, bytes: usize) -> Result<Memory> {
        let _entered = self.gpu.context.enter()?;
        let mut address = 0;
        // SAFETY: the stream is live, and the pointer is to a local.
        unsafe { cu!(cuMemAllocAsync(&mut address, bytes, self.raw.0)) }.map_err(refusal(bytes))?;
        // SAFETY: it was just allocated.
        Ok(unsafe { self.gpu.own(address) })
    }

    unsafe fn free(&self, memory: Memory) -> Option<Memory> {
        let Ok(_entered) = self.gpu.context.enter() else { return Some(memory) };
        // SAFETY: the memory is this device's, and its uses are ordered before this.
        if unsafe { cu!(cuMemFreeAsync(memory.address(), self.raw.0)) }.is_err() {
            return Some(memory);
        }
        DeviceMemory::disown(memory);
        None
    }

    unsafe fn submit(&self, work: &Work<'_>) -> Result<()> {
        let _entered = self.gpu.context.enter()?;
        // SAFETY: the caller's promise, and the stream is live.
        unsafe { work::submit(self.gpu, self.raw.0, work) }
    }

    unsafe fn replay(&self, graph: &Opaque) -> Result<()> {
        let graph = graph.downcast_ref::<Executable>().expect("this device made the graph");
        let _entered = self.gpu.context.enter()?;
        // SAFETY: the caller's promise, and the stream is live.
        unsafe { graph.launch(self.raw.0) }
    }

    fn hold(&self) -> Result<Hold> {
        // A submission may have been split since it began.
        self.mend()?;
        let _entered = self.gpu.context.enter()?;
        // SAFETY: the stream is live.
        unsafe { hold::hold(self.raw.0) }
    }

    fn mark(&self, _: u64, ring: bool) {
        let event = self.record(ring).ok();
        if event.is_none() {
            self.is_unmarked.store(true, Relaxed);
        }
        self.markers.lock().pending.push_back(event);
    }

    fn has_passed(&self, place: u64) -> Result<bool> {
        let _entered = self.gpu.context.enter()?;
        let passed = match self.marker(place) {
            Marker::Passed => return Ok(true),
            // SAFETY: the event is live.
            Marker::Event(event) => unsafe { event::query(event.raw()) }?,
            // The work was queued all the same, and has ended at the latest when the stream idles.
            // SAFETY: the stream is live.
            Marker::Missing => unsafe { streams::is_idle(self.raw.0) }?,
        };
        if passed {
            let markers = &mut *self.markers.lock();
            let count = (place.saturating_sub(markers.passed) as usize).min(markers.pending.len());
            markers.spare.extend(markers.pending.drain(..count).flatten());
            markers.passed += count as u64;
        }
        Ok(passed)
    }

    fn wait(&self, other: &dyn Queue, place: u64) -> Result<bool> {
        let Some(other) = (other as &dyn Any).downcast_ref::<Self>() else { return Ok(false) };
        let _entered = self.gpu.context.enter()?;
        match other.marker(place) {
            Marker::Passed => Ok(true),
            // SAFETY: the stream is live.
            Marker::Event(event) => unsafe { event.hold_back(self.raw.0) }.map(|()| true),
            Marker::Missing => Ok(false),
        }
    }

    fn timestamp(&self) -> Result<Opaque> {
        let _entered = self.gpu.context.enter()?;
        let event = OwnedEvent::new(self.gpu.context, OwnedEvent::TIMED)?;
        // SAFETY: the stream is live.
        unsafe { event.record(self.raw.0) }?;
        Ok(Arc::new(event))
    }
}

impl Drop for CudaQueue {
    fn drop(&mut self) {
        // This may be the reactor, whose only driver calls are queries.
        let Markers { pending, spare, .. } = std::mem::take(self.markers.get_mut());
        self.gpu.spare_events.lock().extend(spare.into_iter().chain(pending.into_iter().flatten()));
        let wrapper = self.wrapper.take();
        match self.origin {
            Origin::Pooled(priority) => self.gpu.streams.put(self.raw, priority, wrapper),
            Origin::PerThread(_) => self.gpu.streams.put(self.raw, Priority::Normal, wrapper),
            // This may be the reactor, which must not run cudarc's destructor.
            Origin::Foreign => offload::drop_if_last(wrapper),
        }
    }
}
