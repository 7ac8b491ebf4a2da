//! Awaiting other code's events and streams. Nothing here opens a `Device`, so nothing here
//! stalls to open one.

use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};

use cudarc::driver::sys::{CUevent, CUstream};
use cudarc::driver::{CudaContext, CudaEvent, CudaStream};

use super::{adopted, gpu};
use crate::backend::gpu::context::Context;
use crate::backend::gpu::event;
use crate::backend::gpu::event::OwnedEvent;
use crate::backend::gpu::streams::{for_all_threads, refuse_capturing};
use crate::backend::nvidia::driver;
use crate::backend::nvidia::driver::Raw;
use crate::completion::{Completion, Place, Reporting, Timeline, WaitMode};
use crate::device::Device;
use crate::error::Result;
use crate::util::offload;
use crate::util::suspension::Suspension;

/// Adds `completed` to cudarc's streams and events.
pub trait CompletedExt: sealed::Sealed {
    /// The future.
    type Completed<'a>: Future<Output = Result<()>> + Send + Unpin
    where
        Self: 'a;

    /// For a stream, waits for the work queued before this call. For the per-thread stream that
    /// includes the work of all threads. For an event, waits for the record that is the latest at
    /// the time of each query, because the driver keeps no earlier record.
    ///
    /// # Cancel safety
    ///
    /// Dropping or leaking the future ends the wait, not the work. The crate does not know which
    /// memory that work uses, so keep it alive yourself.
    fn completed(&self) -> Self::Completed<'_>;
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for super::CudaStream {}
    impl Sealed for super::CudaEvent {}
}

/// # Safety
///
/// `owner` outlives every copy of the result.
unsafe fn context_of(owner: &CudaContext) -> Result<Context> {
    driver::start()?;
    // SAFETY: the caller's promise.
    Ok(unsafe { Context::new(owner.cu_ctx()) })
}

impl CompletedExt for CudaStream {
    type Completed<'a> = Completion;

    fn completed(&self) -> Completion {
        // SAFETY: `owner` keeps the context alive.
        let context = unsafe { context_of(self.context()) };
        let owner = DropArcOnHelper(Some(Arc::clone(self.context())));
        // SAFETY: the stream is borrowed, and belongs to that context.
        unsafe { stream_completed(context, self.cu_stream(), Some(self), owner) }
    }
}

/// Waits for the work that is queued so far on any library's stream, such as a `CUstream` or a
/// `cudaStream_t`. This opens no [`Device`], and names no type of cudarc's.
///
/// The null, legacy and per-thread handles mean the streams of the calling thread's current context,
/// and the wait fails if there is none. To await one of this crate's streams, use its own
/// [`completed`](crate::Stream::completed), which also reports the faults that the driver knows nothing of.
///
/// ```no_run
/// # async fn f(stream: *mut std::ffi::c_void) -> gpu_futures::Result<()> {
/// // SAFETY: the stream is live, and belongs to a device's primary context.
/// unsafe { gpu_futures::cuda::raw_stream_completed(stream) }.await
/// # }
/// ```
///
/// # Safety
///
/// `stream` is live during the call. It may be destroyed afterwards.
///
/// Libraries usually use a device's primary context, which this function retains for the rest of the
/// process. A context from `cuCtxCreate` cannot be retained, so the caller must never destroy it.
pub unsafe fn raw_stream_completed(stream: *mut c_void) -> Completion {
    // SAFETY: the caller's promise.
    let context = unsafe { Context::of_stream(stream.cast()) };
    // SAFETY: the stream is live, and its context is never destroyed.
    unsafe { stream_completed(context, stream.cast(), None, ()) }
}

/// # Safety
///
/// `raw` is a live stream of `context`, and `owner` keeps that context alive.
unsafe fn stream_completed(
    context: Result<Context>,
    raw: CUstream,
    wrapper: Option<&CudaStream>,
    owner: impl Send + Sync + 'static,
) -> Completion {
    let context = match context {
        Ok(context) => context,
        Err(error) => return Completion::ready(Err(error)),
    };
    let key = adopted::key(context.raw(), raw, wrapper);
    let mark = || {
        let _entered = context.enter()?;
        let stream = for_all_threads(raw);
        // SAFETY: the stream is the caller's, or is the null stream.
        unsafe { refuse_capturing(context.vendor(), stream) }?;
        let event = OwnedEvent::new(context, OwnedEvent::UNTIMED)?;
        // SAFETY: as above.
        unsafe { event.record(stream) }?;
        // SAFETY: the pair keeps the event and the context alive, and drops the event first.
        Ok(unsafe {
            watch(context, event.raw(), raw.addr(), (event, owner), adopted::abort_check(key))
        })
    };
    let end = mark().unwrap_or_else(|error| Completion::ready(Err(error)));
    match adopted::own_work(key) {
        Some(own) => Completion::all([own, end].into_iter()),
        None => end,
    }
}

impl CompletedExt for CudaEvent {
    type Completed<'a> = BorrowedEvent<'a>;

    fn completed(&self) -> BorrowedEvent<'_> {
        // SAFETY: the future borrows the event, which keeps its context alive.
        BorrowedEvent::new(unsafe { context_of(self.context()) }, self.cu_event())
    }
}

/// A future that waits for a borrowed event. See [`CompletedExt::completed`].
///
/// A future can be leaked, so the reactor cannot safely query a borrowed event. Instead the reactor
/// wakes the task, which makes each query itself. [`event_completed`] is cheaper.
#[must_use = "futures do nothing unless awaited"]
pub struct BorrowedEvent<'a> {
    context: Result<Context>,
    /// The event is live whenever the future is polled.
    event: Raw<CUevent>,
    /// Polling this makes the reactor wake the task for the next query. It is never ready unless
    /// the reactor cannot run.
    ticks: Completion,
    suspension: Suspension,
    borrow: PhantomData<&'a CudaEvent>,
}

impl BorrowedEvent<'_> {
    fn new(context: Result<Context>, event: CUevent) -> Self {
        let timeline = Timeline::new(Reporting::ByWaiter, Arc::default());
        let ticks = Completion::new(Place::new(timeline, 1), WaitMode::Poll);
        Self {
            context,
            event: Raw(event),
            ticks,
            suspension: Suspension::default(),
            borrow: PhantomData,
        }
    }

    fn query(&self) -> Result<bool> {
        // SAFETY: the event is live.
        unsafe { event::query(self.context.clone()?, self.event.0) }
    }
}

impl Future for BorrowedEvent<'_> {
    type Output = Result<()>;

    #[track_caller]
    fn poll(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Result<()>> {
        let has_completed = if offload::is_stalling() { Ok(false) } else { self.query() };
        let Self { ticks, suspension, .. } = &mut *self;
        suspension.watch(|| {
            if !has_completed? {
                return Pin::new(ticks).poll(cx);
            }
            task::ready!(tokio::task::coop::poll_proceed(cx)).made_progress();
            Poll::Ready(Ok(()))
        })
    }
}

impl fmt::Debug for BorrowedEvent<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BorrowedEvent").field(&self.event.0).finish()
    }
}

/// Waits for a `CudaEvent`, or an `Arc` of one, and keeps the event alive for the wait.
pub fn event_completed(event: impl Into<Arc<CudaEvent>>) -> Completion {
    let event = event.into();
    // SAFETY: the event keeps its context alive, and `watch` keeps the event alive.
    match unsafe { context_of(event.context()) } {
        // SAFETY: as above.
        Ok(context) => unsafe {
            watch(context, event.cu_event(), 0, DropArcOnHelper(Some(event)), || Ok(()))
        },
        Err(error) => Completion::ready(Err(error)),
    }
}

/// Waits for a raw event, such as a `CUevent`, a `cudaEvent_t` or a `*mut c_void`.
///
/// # Safety
///
/// `event` belongs to `device`'s context, and is live whenever the result is polled.
pub unsafe fn raw_event_completed<T>(device: &Device, event: *mut T) -> BorrowedEvent<'static> {
    BorrowedEvent::new(gpu(device).map(|gpu| gpu.context), event.cast())
}

/// Wraps an `Arc`. If it is the last handle, the value is dropped on a helper thread, since
/// dropping the value may destroy a CUDA context.
struct DropArcOnHelper<T: Send + Sync + 'static>(Option<Arc<T>>);

impl<T: Send + Sync> Drop for DropArcOnHelper<T> {
    fn drop(&mut self) {
        offload::drop_if_last(self.0.take());
    }
}

/// Returns a completion for `event`. Waits with the same `kind` are expected to take about the same
/// time. `check` is called after each query, and an error from it fails the wait.
///
/// # Safety
///
/// `owner` keeps the event and its context alive.
pub(super) unsafe fn watch(
    context: Context,
    event: CUevent,
    kind: usize,
    owner: impl Send + Sync + 'static,
    check: impl Fn() -> Result<()> + Send + Sync + 'static,
) -> Completion {
    let event = Raw(event);
    Completion::polling("cuda", kind, move || {
        // Naming `owner` moves it into the closure, which then keeps it alive. Naming all of `event`
        // captures the wrapper, which is `Send`, and not only its pointer.
        let (event, _owner) = (&event, &owner);
        // SAFETY: the owner keeps the event alive.
        let has_passed = unsafe { event::query(context, event.0) }?;
        check().map(|()| has_passed)
    })
}
