//! A queue that is a stream of the driver. An event is recorded after each submission that anyone may wait
//! for.

use std::any::Any;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use cudarc::driver::CudaStream;
use cudarc::driver::sys::{CUevent, CUstream};
use parking_lot::Mutex;

use super::blas::Workspace;
use super::event::{self, OwnedEvent};
use super::markers::{Found, Marker, Markers, call_back};
use super::shared::SharedStream;
use super::streams::{self, for_all_threads, refuse_capturing};
use super::{Gpu, context, hold, work};
use crate::backend::nvidia::driver::{Raw, cu};
use crate::backend::{
    DeferredMarks, DeviceWaits, DriverCalls, Hold, Memory, Opaque, OrderedFree, Polling, Priority,
    Progress, Queue, SharedQueue, Timestamp, Timing, Work,
};
use crate::error::{Error, Result};
use crate::util::{nvtx, offload, threads};

/// An H200 accepts this many pending launches on a stream, and blocks the next launch.
const DEPTH: usize = 1021;

enum Origin {
    Pooled(Priority),
    /// The null stream, or another library's stream. If the queue's `wrapper` is set, the wrapper
    /// keeps the stream alive.
    Foreign,
}

pub(crate) struct GpuQueue {
    gpu: &'static Gpu,
    /// The stream that the crate's own work goes to.
    raw: Raw<CUstream>,
    shared: SharedStream,
    origin: Origin,
    wrapper: OnceLock<Arc<CudaStream>>,
    markers: Arc<Markers>,
    workspace: Workspace,
}

/// Rings a doorbell when it is dropped.
struct Ring(fn());

impl Drop for Ring {
    fn drop(&mut self) {
        (self.0)();
    }
}

impl GpuQueue {
    fn new(gpu: &'static Gpu, raw: Raw<CUstream>, origin: Origin, progress: &Progress) -> Self {
        let markers = Markers::new(gpu, progress.clone());
        let workspace = gpu.workspace();
        let is_lent = matches!(origin, Origin::Foreign);
        let shared = SharedStream::new(gpu.context, raw, is_lent);
        let raw = Raw(for_all_threads(raw.0));
        Self { gpu, raw, shared, origin, wrapper: OnceLock::new(), markers, workspace }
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
    /// `raw` is a stream of this device, and stays alive for as long as the queue. `owner` keeps it
    /// alive if there is an owner, and otherwise the caller does.
    pub(crate) unsafe fn adopt(
        gpu: &'static Gpu,
        raw: CUstream,
        owner: Option<Arc<CudaStream>>,
        progress: &Progress,
    ) -> Self {
        let queue = Self::new(gpu, Raw(raw), Origin::Foreign, progress);
        owner.map(|owner| queue.wrapper.set(owner));
        queue
    }

    /// Returns the driver's handle, for use during a submission. The next mark covers any work that
    /// is queued on the handle.
    #[inline]
    pub(crate) fn raw(&self) -> CUstream {
        self.raw.0
    }

    /// Keeps `value` alive until the current submission has passed. The destructor of `value` must
    /// not call the driver.
    pub(super) fn keep(&self, value: Opaque) {
        self.markers.keep(value);
    }

    pub(crate) fn has_wrapper(&self) -> bool {
        self.wrapper.get().is_some()
    }

    /// Returns the stream as cudarc's type. After this call, other code can queue work on the
    /// stream.
    pub(crate) fn share(&self) -> Result<&Arc<CudaStream>> {
        let context = self.gpu.cudarc()?;
        if !self.shared.is_reachable() {
            // Deferred places get their marker before any thread can queue other code's work behind
            // them. The second flush is for a submission that was deferred in between.
            self.flush()?;
            self.shared.is_lent.store(true, Relaxed);
            self.flush()?;
        }
        // SAFETY: pooled streams are never destroyed, and a foreign stream without a wrapper is
        // kept alive by the code that adopted it.
        Ok(self.wrapper.get_or_init(|| unsafe { context.wrap_borrowed_stream(self.shared.raw.0) }))
    }

    /// Records another library's event again, so that it completes after both its previous
    /// recording and the work queued on this stream.
    ///
    /// # Safety
    ///
    /// `event` is a live event of this device.
    pub(crate) unsafe fn extend_event(&self, event: Raw<CUevent>) -> Result<()> {
        // If two streams both waited before either recorded, the event would cover only one of them.
        // There are many locks, since a full queue can block the holder of one.
        static TURNS: [Mutex<()>; 61] = [const { Mutex::new(()) }; 61];
        let _turn = TURNS[event.0.addr() % TURNS.len()].lock();
        let _entered = self.gpu.context.enter()?;
        // SAFETY: the caller's promise, and the stream is live.
        unsafe { cu!(cuStreamWaitEvent(self.raw(), event.0, 0)) }?;
        // SAFETY: as above.
        unsafe { cu!(cuEventRecord(event.0, self.raw())) }
    }

    /// Records an event after the work queued so far. The context must be entered.
    fn record(&self) -> Result<Marker> {
        let event = self.markers.event()?;
        // SAFETY: the stream is live.
        unsafe { event.record(self.raw()) }?;
        Ok(Marker { event, release: None })
    }

    /// Records a marker for the deferred places, on behalf of a thread that needs one of them. If
    /// that fails, the places pass once the stream is idle.
    fn flush_for_waiter(&self) {
        // A shared stream defers nothing, and other code may be capturing it.
        if !self.shared.is_reachable() {
            let _ = self.flush();
        }
    }

    /// Returns the marker of `place`, and records the marker first if it was deferred.
    fn marker(&self, place: u64) -> Found {
        match self.markers.find(place) {
            Found::Missing => {
                self.flush_for_waiter();
                self.markers.find(place)
            }
            found => found,
        }
    }
}

// SAFETY: a CUDA stream runs in order, and an event completes after all that came before it.
unsafe impl Queue for GpuQueue {
    fn alloc(&self, bytes: usize) -> Result<Memory> {
        let _entered = self.gpu.context.enter()?;
        // SAFETY: the stream is live.
        unsafe { self.gpu.allocator.alloc(self.raw(), bytes) }
    }

    unsafe fn submit(&self, work: &Work<'_>) -> Result<()> {
        let _entered = self.gpu.context.enter()?;
        // SAFETY: the caller's promise, and the stream is live.
        unsafe { work::submit(self.gpu, self.raw(), &self.workspace, work) }
    }

    fn hold(&self) -> Result<Hold> {
        // A call of `watch` on another device's queue may come before a hold, and may have changed
        // the current context.
        context::end_scope();
        // A place without a marker passes only when the stream is idle, so the hold could deadlock
        // by waiting for such a place.
        self.flush()?;
        // SAFETY: the stream is live, and is never the per-thread one.
        Ok(Box::new(unsafe { hold::hold(self.gpu.context, Raw(self.raw())) }?))
    }

    fn mark(&self, place: u64, ring: bool) {
        let entered = self.gpu.context.enter();
        let marker = entered.as_ref().ok().and_then(|_| self.record().ok());
        self.markers.push(place, marker);
        if ring && entered.is_ok() {
            // SAFETY: the stream is live, and `place` is its last submission.
            unsafe { self.markers.report_behind(self.raw(), place) };
        }
    }

    fn set_name(&self, name: &str) {
        // Another library's stream keeps whatever name that library gave it.
        if matches!(self.origin, Origin::Pooled(_)) {
            nvtx::name_stream(self.raw().cast(), name);
        }
    }

    fn polling(&self) -> Option<&dyn Polling> {
        Some(self)
    }

    fn driver_calls(&self) -> Option<&dyn DriverCalls> {
        Some(self)
    }

    fn deferred_marks(&self) -> Option<&dyn DeferredMarks> {
        Some(self)
    }

    fn shared(&self) -> Option<&dyn SharedQueue> {
        self.shared.is_reachable().then_some(&self.shared)
    }

    fn device_waits(&self) -> Option<&dyn DeviceWaits> {
        Some(self)
    }

    fn timing(&self) -> Option<&dyn Timing> {
        Some(self)
    }

    fn ordered_free(&self) -> Option<&dyn OrderedFree> {
        Some(self)
    }
}

impl Polling for GpuQueue {
    fn has_passed(&self, place: u64) -> Result<bool> {
        let passed = match self.markers.find(place) {
            Found::Passed => return Ok(true),
            Found::Marker(Marker { event, release }) => {
                let is_released = release.is_none_or(hold::Release::is_done);
                // While a gate is closed the place cannot pass, so a query could only find a fault.
                // Only the crate's own threads, such as the reactor, make that query.
                let is_asked = is_released || threads::may_block();
                // SAFETY: the event is live.
                let answer =
                    is_asked.then(|| unsafe { event::query(self.gpu.context, event.raw()) });
                // This thread may be the reactor, whose only driver calls are queries, so the event
                // must not be destroyed here.
                offload::drop_if_last(Some(event));
                answer.transpose()? == Some(true) && is_released
            }
            // A stall blocks the query of a stream, and the reactor must stay free for other devices.
            Found::Missing if offload::is_stalling() => false,
            // The work was queued without a marker, and has finished once the stream is idle.
            Found::Missing => {
                let _entered = self.gpu.context.enter()?;
                // SAFETY: the stream is live.
                let is_idle = unsafe { streams::is_idle(self.gpu.context.vendor(), self.raw()) }?;
                // Later queries should be of an event, which a stall does not block while the work
                // is pending. The crate's own threads leave the recording to others, since the reactor
                // may only query.
                if !is_idle && !threads::may_block() {
                    self.flush_for_waiter();
                }
                is_idle
            }
        };
        if passed {
            self.markers.pass(place);
        }
        Ok(passed)
    }
}

impl DriverCalls for GpuQueue {
    fn depth(&self) -> usize {
        DEPTH
    }

    fn enter(&self, submission: &mut dyn FnMut()) {
        self.gpu.context.scope(|| self.gpu.turns.take(submission));
    }

    fn begin(&self) -> Result<()> {
        if !self.shared.is_reachable() {
            return Ok(());
        }
        let _entered = self.gpu.context.enter()?;
        self.shared.pause();
        // SAFETY: the stream is live.
        unsafe { refuse_capturing(self.gpu.context.vendor(), self.raw()) }
    }

    /// Records the event before the hold, because a driver call after the hold could block until
    /// the gate opens.
    fn hold_and_mark(&self, place: u64, ring: bool) -> Result<Hold> {
        let entered = self.gpu.context.enter()?;
        let doorbell = self.markers.progress.doorbell();
        let marker = self.record()?;
        if ring {
            // Without the callback, the reactor's queries still end the wait.
            // SAFETY: the stream is live, and a doorbell only signals.
            let _ =
                unsafe { call_back(self.gpu.context.vendor(), self.raw(), move |_| doorbell()) };
        }
        drop(entered);
        // SAFETY: the stream is live, and is not the per-thread one.
        let held = unsafe { hold::hold(self.gpu.context, Raw(self.raw())) }?;
        self.markers.push(place, Some(Marker { release: Some(held.0), ..marker }));
        Ok(Box::new((held, ring.then(|| Ring(doorbell)))))
    }

    fn watch(&self, place: u64) {
        // The error is ignored: without the callback, the reactor's queries still detect that the
        // place has passed.
        let watch = |_entered| self.markers.watch(place, self.marker(place));
        let _ = self.gpu.context.enter().and_then(watch);
    }
}

impl DeferredMarks for GpuQueue {
    fn defer(&self, place: u64) {
        self.markers.push(place, None);
        // Another thread may have shared the stream during this submission. If the marker cannot be
        // recorded, the next submission tries again.
        if self.shared.is_reachable() {
            let _ = self.flush();
        }
    }

    /// Also records the markers that the driver has failed to record before.
    fn flush(&self) -> Result<()> {
        if let Some(place) = self.markers.last_unmarked() {
            let _entered = self.gpu.context.enter()?;
            self.markers.fill_in(place, self.record()?);
        }
        Ok(())
    }
}

impl DeviceWaits for GpuQueue {
    fn wait(&self, other: &dyn Queue, place: u64) -> Result<()> {
        let other = (other as &dyn Any).downcast_ref::<Self>();
        let other = other.expect("the queue belongs to this device");
        // The default stream and the adopted per-thread stream both queue on the null stream.
        if other.raw == self.raw {
            return Ok(());
        }
        let _entered = self.gpu.context.enter()?;
        // This queue's deferred places must not pass only after the awaited work.
        self.flush()?;
        match other.marker(place) {
            Found::Passed => Ok(()),
            // SAFETY: the stream is live.
            Found::Marker(marker) => unsafe { marker.make_wait(self.raw()) },
            Found::Missing => Err(Error::unsupported("a wait for a place that has no event")),
        }
    }
}

impl Timing for GpuQueue {
    fn timestamp(&self) -> Result<Arc<dyn Timestamp>> {
        let _entered = self.gpu.context.enter()?;
        let event = OwnedEvent::new(self.gpu.context, OwnedEvent::TIMED)?;
        // SAFETY: the stream is live.
        unsafe { event.record(self.raw()) }?;
        Ok(Arc::new(event))
    }
}

impl OrderedFree for GpuQueue {
    unsafe fn free(&self, memory: Memory) -> Option<Memory> {
        let Ok(_entered) = self.gpu.context.enter() else { return Some(memory) };
        // SAFETY: the caller's promise, and the stream is live.
        unsafe { self.gpu.allocator.free(self.raw(), memory) }
    }
}

impl Drop for GpuQueue {
    fn drop(&mut self) {
        // This thread may be the reactor, whose only driver calls are queries, so nothing is
        // destroyed here.
        self.markers.retire();
        let wrapper = self.wrapper.take();
        match self.origin {
            Origin::Pooled(priority) => self.gpu.streams.put(self.raw, priority, wrapper),
            Origin::Foreign => offload::drop_if_last(wrapper),
        }
    }
}
