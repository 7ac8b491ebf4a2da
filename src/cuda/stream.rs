//! Converting between cudarc's streams and this crate's.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;

use cudarc::driver::sys::CUstream;
use cudarc::driver::{CudaContext, CudaStream};
use parking_lot::Mutex;

use super::adopted::{self, Handle};
use super::gpu;
use crate::backend::Queue;
use crate::backend::gpu::Gpu;
use crate::backend::gpu::queue::GpuQueue;
use crate::backend::gpu::streams::{LEGACY, PER_THREAD};
use crate::capture;
use crate::device::stream_state::{Settings, StreamState};
use crate::device::{Device, open};
use crate::error::{Error, Result};
use crate::stream::Stream;

pub(super) fn device_of(context: &Arc<CudaContext>) -> Result<Device> {
    static OTHERS: Mutex<BTreeMap<usize, Device>> = Mutex::new(BTreeMap::new());

    let name = format!("cuda:{}", context.ordinal());
    if context.is_primary() {
        return Device::open(&name);
    }
    let mut others = OTHERS.lock();
    let key = context.cu_ctx().addr();
    if let Some(device) = others.get(&key) {
        return Ok(device.clone());
    }
    let name = format!("{name} (context {})", others.len() + 1);
    let device = Device::leaked(name, Arc::new(Gpu::adopt(context)?))?;
    open::note_opened(&device, false);
    others.insert(key, device.clone());
    Ok(device)
}

/// A [`Stream`] that queues its work on cudarc's `stream` and keeps that stream alive. Other code
/// may still use `stream`. Adopting the same stream again gives an equal handle.
///
/// The default, per-thread and created streams all work. Work on an adopted per-thread stream is
/// ordered with the per-thread streams of all threads, since a task can move between threads. A
/// context other than the primary context becomes a separate device, and stays alive for the rest
/// of the process.
///
/// The first adoption opens the device, which blocks. See [`Device::open`].
pub fn adopt_stream(stream: &Arc<CudaStream>) -> Result<Stream> {
    // SAFETY: the stream belongs to that context, and its wrapper keeps it alive.
    unsafe { adopt(&device_of(stream.context())?, stream.cu_stream(), Some(stream)) }
}

/// Like [`adopt_stream`], for a raw handle, such as a `CUstream`, a `cudaStream_t` or a
/// `*mut c_void`.
///
/// # Safety
///
/// `stream` belongs to `device`'s context. It is not destroyed until every clone of the result is
/// dropped and the work queued through them has ended.
pub unsafe fn adopt_raw_stream<T>(device: &Device, stream: *mut T) -> Result<Stream> {
    // SAFETY: the caller's promise.
    unsafe { adopt(device, stream.cast(), None) }
}

/// # Safety
///
/// That of [`GpuQueue::adopt`].
unsafe fn adopt(device: &Device, raw: CUstream, owner: Option<&Arc<CudaStream>>) -> Result<Stream> {
    let gpu = gpu(device)?;
    let handle = Handle { context: gpu.context.raw(), raw, wrapper: owner };
    if raw.is_null() || raw == LEGACY {
        let stream = device.default_stream();
        adopted::get_or_create(handle, || Ok(Arc::clone(stream.state())))?;
        return capture::lend(stream.state()).map(|()| stream);
    }
    let create = || {
        let state = StreamState::new(&device.inner().state, Settings::default(), |progress| {
            // SAFETY: the caller's promise.
            let queue = unsafe { GpuQueue::adopt(gpu, raw, owner.cloned(), &progress) };
            Ok(Box::new(queue) as Box<dyn Queue>)
        })?;
        if raw == PER_THREAD {
            // Leak the state, so that the per-thread stream and its faults last as long as the
            // device, as the default stream does.
            std::mem::forget(Arc::clone(&state));
        }
        Ok(state)
    };
    Ok(Stream::from_state(device, adopted::get_or_create(handle, create)?))
}

fn queue_of(stream: &Stream) -> Result<&GpuQueue> {
    let queue = (&*stream.state().queue as &dyn Any).downcast_ref();
    queue.ok_or_else(|| Error::unsupported(format!("CUDA interop: {stream} is not a CUDA stream")))
}

/// Returns cudarc's wrapper for `stream`, and records that other code can queue work on the stream.
pub(super) fn share(stream: &Stream) -> Result<&Arc<CudaStream>> {
    let queue = queue_of(stream)?;
    let state = stream.state();
    let is_new = !queue.has_wrapper();
    let wrapper = queue.share()?;
    if is_new {
        let context = gpu(stream.device())?.context.raw();
        let handle = Handle { context, raw: wrapper.cu_stream(), wrapper: Some(wrapper) };
        adopted::get_or_create(handle, || Ok(Arc::clone(state)))?;
    }
    capture::lend(state).map(|()| wrapper)
}

/// Returns `stream` as cudarc's type, for functions such as `CudaBlas::new`. After this call,
/// [`Stream::completed`] also covers work that other code queues on the stream.
///
/// # Safety
///
/// cudarc does not know of this stream, and so does not order it against other streams. If a
/// `CudaSlice` is used on both this stream and another, the caller must order those uses.
///
/// # Errors
///
/// [`Error::Unsupported`] if the stream is not on a CUDA device.
pub unsafe fn cudarc_stream(stream: &Stream) -> Result<Arc<CudaStream>> {
    share(stream).cloned()
}

/// Returns the driver's handle for `stream`, which is valid while `stream` lives. After this call,
/// [`Stream::completed`] also covers work that other code queues on the stream.
///
/// # Errors
///
/// As [`cudarc_stream`].
pub fn raw_stream(stream: &Stream) -> Result<CUstream> {
    Ok(share(stream)?.cu_stream())
}
