//! Waiting for raw handles.
//!
//! The crate queries no event that belongs to another library's stream. On HIP such a query blocks while another
//! thread synchronizes, and reads the stream even after the stream has been destroyed.

use std::any::Any;
use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::backend::amd::runtime;
use crate::backend::gpu::event::{self, OwnedEvent};
use crate::backend::gpu::hip::queue::HipQueue;
use crate::backend::gpu::hip::{HipGpu, context_of};
use crate::backend::gpu::markers::call_back;
use crate::backend::gpu::streams::{for_all_threads, refuse_capturing};
use crate::completion::{Completion, reactor};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::stream::Stream;
use crate::submit::Submission;

/// Waits for the work that is queued so far on a `hipStream_t`. This opens no [`Device`]. The null and
/// per-thread handles mean the streams of the calling thread's current device.
///
/// The call adds a callback to the stream, so the stream's later work starts only once a thread of the
/// runtime has run that callback.
///
/// ```no_run
/// # async fn f(stream: *mut std::ffi::c_void) -> gpu_futures::Result<()> {
/// // SAFETY: the stream is live.
/// unsafe { gpu_futures::hip::raw_stream_completed(stream) }.await
/// # }
/// ```
///
/// # Safety
///
/// `stream` is live during the call. It may be destroyed afterwards.
pub unsafe fn raw_stream_completed(stream: *mut c_void) -> Completion {
    let stream = for_all_threads(stream.cast());
    let mark = || -> Result<_> {
        // SAFETY: the caller's promise.
        let context = context_of(unsafe { runtime::device_of(stream) }?);
        let _entered = context.enter()?;
        // SAFETY: the caller's promise.
        unsafe { refuse_capturing(context.vendor(), stream) }?;
        let unrecorded = OwnedEvent::new(context, OwnedEvent::UNTIMED)?;
        let is_reached = Arc::new(AtomicBool::new(false));
        let flag = Arc::clone(&is_reached);
        let signal = move |_| {
            flag.store(true, Release);
            reactor().ring();
        };
        // SAFETY: the caller's promise, and the callback only signals.
        unsafe { call_back(context.vendor(), stream, signal) }?;
        Ok(Completion::polling("hip", stream.addr(), move || {
            let is_reached = is_reached.load(Acquire);
            // A callback always reports success, whereas any later call reports a fault.
            // SAFETY: the closure owns the event.
            unsafe { event::query(context, unrecorded.raw()) }.map(|_| is_reached)
        }))
    };
    mark().unwrap_or_else(|error| Completion::ready(Err(error)))
}

/// Waits for the latest record of a `hipEvent_t`. The call itself blocks while another thread is in
/// `hipEventSynchronize` for the same event.
///
/// # Safety
///
/// `event` belongs to `device`, and is live during the call. It may be destroyed afterwards.
pub unsafe fn raw_event_completed<T>(device: &Device, event: *mut T) -> Completion {
    let mark = || -> Result<_> {
        let foreign = || Error::unsupported(format!("HIP interop: {device} is not a HIP device"));
        device.backend::<HipGpu>().ok_or_else(foreign)?;
        let stream = Stream::new(device)?;
        Submission::begin(stream.state())?.queue(|queue| {
            let queue = (queue as &dyn Any).downcast_ref::<HipQueue>().ok_or_else(foreign)?;
            // SAFETY: the caller's promise, and the stream is new.
            unsafe { queue.wait_for_event(event.cast()) }
        })?;
        Ok(stream.completed())
    };
    mark().unwrap_or_else(|error| Completion::ready(Err(error)))
}
