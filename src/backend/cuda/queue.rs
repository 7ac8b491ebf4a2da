//! A CUDA stream, with an event behind each submission.

use std::any::Any;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use cudarc::driver::CudaStream;
use cudarc::driver::sys::{CUevent, CUstream};

use super::blas::Workspace;
use super::driver::{Raw, cu};
use super::event::{self, OwnedEvent};
use super::graph::Version;
use super::markers::{Found, Marker, Markers, call_back};
use super::route::{PER_THREAD, Route};
use super::streams::{self, refuse_capturing};
use super::{Gpu, context, hold, work};
use crate::backend::{Hold, Memory, Opaque, Priority, Progress, Queue, SharedQueue, Work};
use crate::error::Result;
use crate::offload;

enum Origin {
    Pooled(Priority),
    /// Another library's stream. `wrapper`, if set, keeps it alive.
    Foreign,
    /// A pooled stream that stands in for the per-thread stream, whose own markers would not
    /// finish in order. Each submission forks from the calling thread's stream, and joins it again.
    PerThread(Arc<OwnedEvent>),
}

pub(crate) struct CudaQueue {
    gpu: &'static Gpu,
    route: Route,
    origin: Origin,
    wrapper: OnceLock<Arc<CudaStream>>,
    markers: Arc<Markers>,
    /// The driver failed to record the last marker. Used only during a submission.
    is_unmarked: AtomicBool,
    workspace: Workspace,
}

/// Rings a doorbell when it is dropped.
struct Ring(fn());

impl Drop for Ring {
    fn drop(&mut self) {
        (self.0)();
    }
}

impl CudaQueue {
    fn new(gpu: &'static Gpu, raw: Raw<CUstream>, origin: Origin, progress: &Progress) -> Self {
        let (wrapper, is_unmarked) = Default::default();
        let (markers, workspace) = (Markers::new(gpu, progress.clone()), gpu.workspace());
        let priority =
            if let Origin::Pooled(priority) = origin { priority } else { Priority::Normal };
        let route = Route::new(gpu, raw, priority, matches!(origin, Origin::PerThread(_)));
        // The null stream is everybody's, but is lent only once other code is known to use it.
        route.is_lent.store(!matches!(origin, Origin::Pooled(_)) && !raw.0.is_null(), Relaxed);
        Self { gpu, route, origin, wrapper, markers, is_unmarked, workspace }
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
            let origin =
                Origin::PerThread(OwnedEvent::new(gpu.context, OwnedEvent::UNTIMED)?.into());
            return Ok(Self::new(gpu, gpu.streams.take(Priority::Normal)?, origin, progress));
        }
        let queue = Self::new(gpu, Raw(raw), Origin::Foreign, progress);
        owner.map(|owner| queue.wrapper.set(owner));
        Ok(queue)
    }

    /// The driver's handle during a submission. Work queued on it is covered by the next mark.
    #[inline]
    pub(crate) fn raw(&self) -> CUstream {
        self.route.target()
    }

    /// Says that other code uses the stream.
    pub(crate) fn lend(&self) {
        self.route.is_lent.store(true, Relaxed);
    }

    pub(crate) fn has_wrapper(&self) -> bool {
        self.wrapper.get().is_some()
    }

    /// The stream as cudarc's type. Other code can queue work on the stream from now on.
    pub(crate) fn share(&self) -> Result<&Arc<CudaStream>> {
        let context = self.gpu.cudarc()?;
        self.lend();
        // SAFETY: pooled streams are never destroyed, and a foreign one without a wrapper is kept
        // alive by whoever adopted it.
        Ok(self.wrapper.get_or_init(|| unsafe { context.wrap_borrowed_stream(self.route.raw.0) }))
    }

    /// Records another library's event behind both its last record and the work queued here.
    ///
    /// # Safety
    ///
    /// `event` is a live event of this device.
    pub(crate) unsafe fn extend_event(&self, event: Raw<CUevent>) -> Result<()> {
        let _entered = self.gpu.context.enter()?;
        // SAFETY: the caller's promise, and the stream is live.
        unsafe { cu!(cuStreamWaitEvent(self.raw(), event.0, 0)) }?;
        // SAFETY: as above.
        unsafe { cu!(cuEventRecord(event.0, self.raw())) }
    }

    /// Needs the context entered.
    fn record(&self) -> Result<Marker> {
        let event = self.markers.event()?;
        // SAFETY: the stream is live.
        unsafe { event.record(self.raw()) }?;
        if self.route.follows_per_thread() {
            // SAFETY: the per-thread stream is always live.
            unsafe { event.make_wait(PER_THREAD) }?;
        }
        Ok(Marker { event, release: None })
    }

    /// Records a marker for the places that lack one, before more work is queued. Such places pass
    /// only when the stream is idle, so a later hold that waits for them would deadlock.
    fn record_missing_markers(&self) -> Result<()> {
        if self.is_unmarked.load(Relaxed) {
            let _entered = self.gpu.context.enter()?;
            self.markers.fill_in(&self.record()?);
            self.is_unmarked.store(false, Relaxed);
        }
        Ok(())
    }
}

// SAFETY: a CUDA stream runs in order, and an event completes after all that came before it.
unsafe impl Queue for CudaQueue {
    fn enter(&self, submission: &mut dyn FnMut()) {
        self.gpu.context.scope(submission);
    }

    fn begin(&self) -> Result<()> {
        if !self.is_shared() {
            return self.record_missing_markers();
        }
        let _entered = self.gpu.context.enter()?;
        self.route.check_restored()?;
        let (Origin::PerThread(fork), true) = (&self.origin, self.route.follows_per_thread())
        else {
            // SAFETY: the stream is live.
            return unsafe { refuse_capturing(self.raw()) }
                .and_then(|()| self.record_missing_markers());
        };
        // SAFETY: the per-thread stream is always live.
        unsafe { refuse_capturing(PER_THREAD) }?;
        self.record_missing_markers()?;
        // SAFETY: the per-thread stream is always live.
        unsafe { fork.record(PER_THREAD) }?;
        // SAFETY: the stream is live.
        unsafe { fork.make_wait(self.raw()) }
    }

    fn is_shared(&self) -> bool {
        !matches!(self.origin, Origin::Pooled(_)) || self.has_wrapper()
    }

    fn as_shared(&self) -> Option<&dyn SharedQueue> {
        Some(&self.route)
    }

    fn alloc(&self, bytes: usize) -> Result<Memory> {
        let _entered = self.gpu.context.enter()?;
        // SAFETY: the stream is live.
        unsafe { self.gpu.allocator.alloc(self.raw(), bytes) }
    }

    unsafe fn free(&self, memory: Memory) -> Option<Memory> {
        let Ok(_entered) = self.gpu.context.enter() else { return Some(memory) };
        // SAFETY: the caller's promise, and the stream is live.
        unsafe { self.gpu.allocator.free(self.raw(), memory) }
    }

    unsafe fn submit(&self, work: &Work<'_>) -> Result<()> {
        let _entered = self.gpu.context.enter()?;
        // SAFETY: the caller's promise, and the stream is live.
        unsafe { work::submit(self.gpu, self.raw(), &self.workspace, work) }
    }

    unsafe fn replay(&self, graph: &Opaque) -> Result<()> {
        let _entered = self.gpu.context.enter()?;
        // SAFETY: the caller's promise, and the stream is live.
        let kept = unsafe { Version::of(graph).launch(self.raw()) }?;
        kept.into_iter().for_each(|kept| self.markers.keep(kept));
        Ok(())
    }

    fn hold(&self) -> Result<Hold> {
        // Another device's `watch` comes before a hold, and may have changed the context.
        context::end_scope();
        // A submission may have been split since it began.
        self.record_missing_markers()?;
        // SAFETY: the stream is live, and is never the per-thread one.
        Ok(Box::new(unsafe { hold::hold(self.gpu.context, Raw(self.raw())) }?))
    }

    fn mark(&self, place: u64, ring: bool) {
        let entered = self.gpu.context.enter();
        let marker = entered.as_ref().ok().and_then(|_| self.record().ok());
        if marker.is_none() {
            self.is_unmarked.store(true, Relaxed);
        }
        self.markers.push(marker);
        if ring && entered.is_ok() {
            // SAFETY: the stream is live, and `place` is its last submission.
            unsafe { self.markers.report_behind(self.raw(), place) };
        }
    }

    /// Records the event before the hold: a driver call after it could block until the gate opens.
    fn hold_and_mark(&self, place: u64, ring: bool) -> Result<Hold> {
        if self.route.follows_per_thread() {
            // The per-thread stream must wait for the hold too, so the event comes last here.
            return self.hold().inspect(|_| self.mark(place, ring));
        }
        let (entered, doorbell) = (self.gpu.context.enter()?, self.markers.progress.doorbell());
        let marker = self.record()?;
        if ring {
            // SAFETY: the stream is live, and a doorbell only signals.
            unsafe { call_back(self.raw(), move |_| doorbell()) };
        }
        drop(entered);
        // SAFETY: the stream is live, and is not the per-thread one.
        let held = unsafe { hold::hold(self.gpu.context, Raw(self.raw())) }?;
        self.markers.push(Some(Marker { release: Some(held.0), ..marker }));
        Ok(Box::new((held, ring.then(|| Ring(doorbell)))))
    }

    fn watch(&self, place: u64) {
        // Without the callback, the reactor's queries still find the place.
        let _ = self.gpu.context.enter().and_then(|_entered| self.markers.watch(place));
    }

    fn has_passed(&self, place: u64) -> Result<bool> {
        let passed = match self.markers.find(place) {
            Found::Passed => return Ok(true),
            Found::Marker(Marker { event, release }) => {
                let is_released = release.is_none_or(hold::Release::is_done);
                // Behind a closed gate a query can only find a fault. Leave that to the reactor.
                let is_asked = is_released || offload::may_block();
                // SAFETY: the event is live.
                let answer =
                    is_asked.then(|| unsafe { event::query(self.gpu.context, event.raw()) });
                // This may be the reactor, whose only driver calls are queries.
                offload::drop_if_last(Some(event));
                answer.transpose()? == Some(true) && is_released
            }
            // The work was queued without a marker, and has finished once the stream is idle.
            Found::Missing => {
                let _entered = self.gpu.context.enter()?;
                // SAFETY: the stream is live.
                unsafe { streams::is_idle(self.raw()) }?
            }
        };
        if passed {
            self.markers.pass(place);
        }
        Ok(passed)
    }

    fn wait(&self, other: &dyn Queue, place: u64) -> Result<bool> {
        let Some(other) = (other as &dyn Any).downcast_ref::<Self>() else { return Ok(false) };
        let _entered = self.gpu.context.enter()?;
        match other.markers.find(place) {
            Found::Passed => Ok(true),
            // SAFETY: the stream is live.
            Found::Marker(marker) => unsafe { marker.make_wait(self.raw()) }.map(|()| true),
            Found::Missing => Ok(false),
        }
    }

    fn timestamp(&self) -> Result<Opaque> {
        let _entered = self.gpu.context.enter()?;
        let event = OwnedEvent::new(self.gpu.context, OwnedEvent::TIMED)?;
        // SAFETY: the stream is live.
        unsafe { event.record(self.raw()) }?;
        Ok(Arc::new(event))
    }
}

impl Drop for CudaQueue {
    fn drop(&mut self) {
        // This may be the reactor, whose only driver calls are queries.
        self.markers.retire();
        let wrapper = self.wrapper.take();
        match std::mem::replace(&mut self.origin, Origin::Foreign) {
            Origin::Pooled(priority) => self.gpu.streams.put(self.route.raw, priority, wrapper),
            Origin::PerThread(fork) => {
                self.gpu.spare_events.lock().push(fork);
                self.gpu.streams.put(self.route.raw, Priority::Normal, wrapper);
            }
            Origin::Foreign => offload::drop_if_last(wrapper),
        }
    }
}
