//! Waiting for raw handles.
//!
//! On HIP a query blocks while another thread synchronizes with the same stream or event. So both functions
//! record an event of their own, and query only that.

use std::any::Any;
use std::ffi::c_void;

use crate::backend::amd::runtime;
use crate::backend::gpu::event::OwnedEvent;
use crate::backend::gpu::hip::queue::HipQueue;
use crate::backend::gpu::hip::{HipGpu, context_of};
use crate::backend::gpu::streams::{for_all_threads, refuse_capturing};
use crate::completion::Completion;
use crate::cuda::watch;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::stream::Stream;
use crate::submit::Submission;

/// Waits for the work that is queued so far on a `hipStream_t`. This opens no [`Device`]. The null and
/// per-thread handles mean the streams of the calling thread's current device.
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
        let event = OwnedEvent::new(context, OwnedEvent::UNTIMED)?;
        // SAFETY: as above.
        unsafe { event.record(stream) }?;
        // SAFETY: the event is its own owner, and a device's context never ends.
        Ok(unsafe { watch(context, event.raw(), stream.addr(), event, || Ok(())) })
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
