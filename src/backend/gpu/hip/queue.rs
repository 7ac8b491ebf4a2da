//! A HIP stream whose held work stays on the host.
//!
//! HIP's streams share four hardware queues, so a wait for a value on the device would stop other streams
//! too, perhaps the one that is to end the wait. So whatever follows a hold goes into a backlog, and a helper
//! thread gives it to the driver after the release. The device then waits only for work that it already has.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use cudarc::driver::sys::CUevent;
use parking_lot::{Mutex, MutexGuard};

use crate::backend::gpu::device::Gpu;
use crate::backend::gpu::event::OwnedEvent;
use crate::backend::gpu::queue::GpuQueue;
use crate::backend::gpu::vendor::{Vendor, call};
use crate::backend::gpu::work::{self, Call};
use crate::backend::{
    DeviceWaits, Hold, LaunchConfig, Memory, OrderedFree, Polling, Priority, Progress, Queue,
    Timestamp, Timing, Work,
};
use crate::error::{Error, Result};
use crate::util::offload;

pub(crate) struct HipQueue(Arc<Shared>);

struct Shared {
    gpu: &'static Gpu,
    stream: GpuQueue,
    progress: Progress,
    /// The last place that the driver has been given.
    marked: AtomicU64,
    /// This lock is never held during a driver call, since releasing a hold must not block.
    backlog: Mutex<Backlog>,
}

#[derive(Default)]
struct Backlog {
    steps: VecDeque<Step>,
    /// Whether a helper thread is giving the steps to the driver.
    is_draining: bool,
}

enum Step {
    Work(Box<Work<'static>>),
    Timestamp(Arc<OwnedEvent>),
    Mark {
        place: u64,
        ring: bool,
    },
    /// The flag is set at the release, while the backlog is locked.
    Hold(Arc<AtomicBool>),
}

impl Backlog {
    fn is_empty(&self) -> bool {
        self.steps.is_empty() && !self.is_draining
    }

    /// Removes the released holds from the front, and returns whether the next step can be taken.
    fn is_ready(&mut self) -> bool {
        while let Some(Step::Hold(is_released)) = self.steps.front() {
            if !is_released.load(Relaxed) {
                return false;
            }
            self.steps.pop_front();
        }
        !self.steps.is_empty()
    }
}

impl Shared {
    /// Adds a step to the backlog, unless the backlog is empty. In that case the caller must take the step.
    fn defer(&self, step: impl FnOnce() -> Step) -> bool {
        let mut backlog = self.backlog.lock();
        let is_deferred = !backlog.is_empty();
        backlog.steps.extend(is_deferred.then(step));
        is_deferred
    }

    fn drain(&self) {
        let mut backlog = self.backlog.lock();
        while backlog.is_ready()
            && let Some(step) = backlog.steps.pop_front()
        {
            MutexGuard::unlocked(&mut backlog, || self.take(step));
        }
        backlog.is_draining = false;
    }

    /// Gives a deferred step to the driver. An error can no longer be returned, so it fails the step's place.
    fn take(&self, step: Step) {
        let place = self.marked.load(Relaxed) + 1;
        let taken = match step {
            Step::Work(_) if self.progress.has_failed(place) => Ok(()),
            // SAFETY: the promise of the caller of `submit`, which holds until the place has passed.
            Step::Work(work) => unsafe { self.stream.submit(&work) },
            Step::Timestamp(event) => self.record(&event),
            Step::Mark { place, ring } => return self.mark(place, ring),
            Step::Hold(_) => unreachable!("the backlog removes released holds"),
        };
        match taken {
            Ok(()) => {}
            Err(error @ Error::DeviceLost { .. }) => self.progress.lose(error),
            Err(error) => {
                let message = format!("the driver refused work that had been held: {error}");
                self.progress.fail_until_cleared(place, Error::Fault { message });
            }
        }
    }

    fn record(&self, event: &OwnedEvent) -> Result<()> {
        let _entered = self.gpu.context.enter()?;
        // SAFETY: the stream is live.
        unsafe { event.record(self.stream.raw()) }
    }

    /// The callback that `ring` asks for may come before the store, so the doorbell is rung after it too.
    fn mark(&self, place: u64, ring: bool) {
        self.stream.mark(place, ring);
        self.marked.store(place, Release);
        if ring {
            self.progress.doorbell()();
        }
    }
}

struct Held {
    shared: Arc<Shared>,
    is_released: Arc<AtomicBool>,
}

impl Drop for Held {
    fn drop(&mut self) {
        let mut backlog = self.shared.backlog.lock();
        self.is_released.store(true, Relaxed);
        if !backlog.is_draining && backlog.is_ready() {
            backlog.is_draining = true;
            drop(backlog);
            let shared = Arc::clone(&self.shared);
            offload::spawn(move || shared.drain());
        }
    }
}

impl HipQueue {
    pub(super) fn new(gpu: &'static Gpu, priority: Priority, progress: Progress) -> Result<Self> {
        let stream = GpuQueue::pooled(gpu, priority, &progress)?;
        let (marked, backlog) = Default::default();
        Ok(Self(Arc::new(Shared { gpu, stream, progress, marked, backlog })))
    }

    /// Makes later work wait for the latest record of another library's event.
    ///
    /// # Safety
    ///
    /// `event` is a live event of this device, and the queue has never been held.
    pub(crate) unsafe fn wait_for_event(&self, event: CUevent) -> Result<()> {
        let _entered = self.0.gpu.context.enter()?;
        // SAFETY: the caller's promise, and the stream is live.
        unsafe { call!(Vendor::Amd, cuStreamWaitEvent(self.0.stream.raw(), event, 0)) }
    }
}

/// Refuses what the driver would refuse, so that the caller gets the error even if the work is deferred.
fn check(call: Call<'_>) -> Result<()> {
    match call {
        Call::Kernel { config: LaunchConfig { grid, block, .. }, .. }
            if grid
                .into_iter()
                .zip(block)
                .any(|(blocks, threads)| blocks.checked_mul(threads).is_none()) =>
        {
            let reason = format!(
                "on HIP an axis has under 2³² threads, but {grid:?} blocks of {block:?} have more"
            );
            Err(Error::invalid("launch", reason))
        }
        Call::Kernel { .. } | Call::Copy { .. } => Ok(()),
        Call::MatMul { .. } | Call::Foreign(_) => Err(Error::unsupported("matrix products on HIP")),
    }
}

// SAFETY: a step goes straight to the driver only while the backlog is empty, and one thread at a time drains
// the backlog in order. A place cannot pass before the driver has its mark.
unsafe impl Queue for HipQueue {
    /// The memory comes from `hipMalloc`, and so is not ordered with the stream.
    fn alloc(&self, bytes: usize) -> Result<Memory> {
        self.0.stream.alloc(bytes)
    }

    unsafe fn submit(&self, work: &Work<'_>) -> Result<()> {
        work::lower(self.0.gpu, work, check)?;
        if self.0.defer(|| Step::Work(Box::new(work.to_static()))) {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.0.stream.submit(work) }
    }

    fn hold(&self) -> Result<Hold> {
        let is_released = Arc::new(AtomicBool::new(false));
        self.0.backlog.lock().steps.push_back(Step::Hold(Arc::clone(&is_released)));
        Ok(Box::new(Held { shared: Arc::clone(&self.0), is_released }))
    }

    fn mark(&self, place: u64, ring: bool) {
        if !self.0.defer(|| Step::Mark { place, ring }) {
            self.0.mark(place, ring);
        }
    }

    fn polling(&self) -> Option<&dyn Polling> {
        Some(self)
    }

    fn device_waits(&self) -> Option<&dyn DeviceWaits> {
        Some(self)
    }

    fn timing(&self) -> Option<&dyn Timing> {
        Some(self)
    }

    fn ordered_free(&self) -> Option<&dyn OrderedFree> {
        self.0.stream.ordered_free()
    }
}

impl Polling for HipQueue {
    /// A query blocks while another thread synchronizes with the same event. These events are never shared,
    /// and the crate never synchronizes with one.
    fn has_passed(&self, place: u64) -> Result<bool> {
        Ok(place <= self.0.marked.load(Acquire) && self.0.stream.has_passed(place)?)
    }
}

impl DeviceWaits for HipQueue {
    fn wait(&self, other: &dyn Queue, place: u64) -> Result<()> {
        let other =
            (other as &dyn Any).downcast_ref::<Self>().expect("the queue belongs to this device");
        if place > other.0.marked.load(Acquire) || !self.0.backlog.lock().is_empty() {
            return Err(Error::unsupported(
                "a wait on the device, with work that is still on the host",
            ));
        }
        self.0.stream.wait(&other.0.stream, place)
    }
}

impl Timing for HipQueue {
    fn timestamp(&self) -> Result<Arc<dyn Timestamp>> {
        let context = self.0.gpu.context;
        let _entered = context.enter()?;
        let event = Arc::new(OwnedEvent::new(context, OwnedEvent::TIMED)?);
        if !self.0.defer(|| Step::Timestamp(Arc::clone(&event))) {
            self.0.record(&event)?;
        }
        Ok(event)
    }
}
