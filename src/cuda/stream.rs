//! Converting between cudarc's streams and this crate's.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use cudarc::driver::sys::CUstream;
use cudarc::driver::{CudaContext, CudaStream};
use parking_lot::Mutex;

use super::gpu;
use crate::backend::Queue;
use crate::backend::cuda::Gpu;
use crate::backend::cuda::queue::CudaQueue;
use crate::capture;
use crate::device::Device;
use crate::device::stream_state::{Settings, StreamState};
use crate::error::{Error, Result};
use crate::stream::Stream;

/// `CU_STREAM_LEGACY`, the explicit handle of the null stream.
const LEGACY: usize = 1;

/// The streams that other code knows, by their context, their handle, and the wrapper that an
/// adoption keeps alive.
type Adopted = BTreeMap<[usize; 3], Weak<StreamState>>;
static ADOPTED: Mutex<Adopted> = Mutex::new(BTreeMap::new());

fn key(gpu: &Gpu, raw: CUstream, wrapper: Option<&Arc<CudaStream>>) -> [usize; 3] {
    let wrapper = wrapper.map_or(0, |wrapper| Arc::as_ptr(wrapper).addr());
    [std::ptr::from_ref(gpu).addr(), raw.addr(), wrapper]
}

/// Has adoptions of the wrapper and of the bare handle give `state`, so that a capture of any of them
/// knows of the others' work.
fn register(
    adopted: &mut Adopted,
    gpu: &Gpu,
    raw: CUstream,
    wrapper: Option<&Arc<CudaStream>>,
    state: &Arc<StreamState>,
) {
    adopted.retain(|_, state| state.strong_count() > 0);
    for key in [key(gpu, raw, wrapper), key(gpu, raw, None)] {
        adopted.entry(key).or_insert_with(|| Arc::downgrade(state));
    }
}

fn device_of(context: &Arc<CudaContext>) -> Result<Device> {
    static OTHERS: Mutex<BTreeMap<usize, Device>> = Mutex::new(BTreeMap::new());

    let name = format!("cuda:{}", context.ordinal());
    if context.is_primary() {
        return Device::open(&name);
    }
    let (mut others, key) = (OTHERS.lock(), context.cu_ctx().addr());
    if let Some(device) = others.get(&key) {
        return Ok(device.clone());
    }
    let name = format!("{name} (context {})", others.len() + 1);
    let device = Device::lasting(name, Arc::new(Gpu::adopt(context)?))?;
    others.insert(key, device.clone());
    Ok(device)
}

/// A [`Stream`] that queues its work on cudarc's `stream` and keeps that stream alive. Other code
/// may still use `stream`. Adopting the same stream again gives an equal handle.
///
/// The default, per-thread and created streams all work. With the per-thread stream, each call is
/// ordered with the stream of the thread that makes it. A context other than the primary one
/// becomes a device of its own, and stays alive for the rest of the process.
///
/// The first adoption opens the device, which blocks. See [`Device::open`].
pub fn adopt_stream(stream: &Arc<CudaStream>) -> Result<Stream> {
    // SAFETY: the stream is of that context, and its wrapper keeps it alive.
    unsafe { adopt(&device_of(stream.context())?, stream.cu_stream(), Some(Arc::clone(stream))) }
}

/// Like [`adopt_stream`], for a raw handle.
///
/// # Safety
///
/// `stream` belongs to `device`'s context. It is not destroyed until every clone of the result is
/// dropped and the work queued through them has ended.
pub unsafe fn adopt_raw_stream(device: &Device, stream: CUstream) -> Result<Stream> {
    // SAFETY: the caller's promise.
    unsafe { adopt(device, stream, None) }
}

/// # Safety
///
/// That of [`CudaQueue::adopt`].
unsafe fn adopt(device: &Device, raw: CUstream, owner: Option<Arc<CudaStream>>) -> Result<Stream> {
    let gpu = gpu(device)?;
    if raw.addr() <= LEGACY {
        let stream = device.default_stream();
        queue_of(&stream)?.lend();
        return capture::lend(stream.state()).map(|()| stream);
    }
    let is_special = raw == crate::backend::cuda::route::PER_THREAD;
    let wrapper = owner.clone().filter(|_| !is_special);

    let mut adopted = ADOPTED.lock();
    if let Some(state) = adopted.get(&key(gpu, raw, wrapper.as_ref())).and_then(Weak::upgrade) {
        return Ok(Stream::from_state(device, state));
    }
    let state = StreamState::new(&device.inner().state, Settings::default(), |progress| {
        // SAFETY: the caller's promise.
        Ok(Box::new(unsafe { CudaQueue::adopt(gpu, raw, owner, &progress) }?) as Box<dyn Queue>)
    })?;
    register(&mut adopted, gpu, raw, wrapper.as_ref(), &state);
    Ok(Stream::from_state(device, state))
}

fn queue_of(stream: &Stream) -> Result<&CudaQueue> {
    let queue = (&*stream.state().queue as &dyn Any).downcast_ref();
    queue.ok_or_else(|| Error::unsupported(format!("CUDA interop: {stream} is not a CUDA stream")))
}

pub(super) fn share(stream: &Stream) -> Result<&Arc<CudaStream>> {
    let (queue, state) = (queue_of(stream)?, stream.state());
    let is_new = !queue.has_wrapper();
    let wrapper = queue.share()?;
    if is_new {
        register(
            &mut ADOPTED.lock(),
            gpu(stream.device())?,
            wrapper.cu_stream(),
            Some(wrapper),
            state,
        );
    }
    capture::lend(state).map(|()| wrapper)
}

/// `stream` as cudarc's type, for functions such as `CudaBlas::new`. From now on
/// [`Stream::completed`] covers work that other code queues on it.
///
/// # Safety
///
/// cudarc does not know of this stream, and so does not order it against others. The caller must
/// order any use of one `CudaSlice` on this stream and on another.
///
/// # Errors
///
/// [`Error::Unsupported`] if the stream is not on a CUDA device.
pub unsafe fn cudarc_stream(stream: &Stream) -> Result<Arc<CudaStream>> {
    share(stream).cloned()
}

/// The driver's handle for `stream`, valid while `stream` lives. From now on
/// [`Stream::completed`] covers work that other code queues on it.
///
/// # Errors
///
/// As [`cudarc_stream`].
pub fn raw_stream(stream: &Stream) -> Result<CUstream> {
    Ok(share(stream)?.cu_stream())
}
