//! The same work queued without the crate, for the ways of waiting that people write by hand.

use std::ffi::c_void;
use std::sync::Arc;

use gpu_futures::cuda::cudarc::driver::{
    CudaContext, CudaEvent, CudaFunction, CudaModule, CudaStream, result, sys,
};
use gpu_futures::cuda::cudarc::nvrtc;

use super::work::{Job, SPINS, UPLOADS};

pub type Callback = Box<dyn FnOnce() + Send>;

pub struct Gpu {
    pub context: Arc<CudaContext>,
    pub module: Arc<CudaModule>,
    spins: [CudaFunction; SPINS.len()],
    /// The addresses of the two ends of an upload. Neither is ever freed.
    pinned: usize,
    memory: sys::CUdeviceptr,
}

impl Gpu {
    pub fn open(cubin: Vec<u8>) -> Arc<Self> {
        let context = CudaContext::new(0).unwrap();
        let module = context.load_module(nvrtc::Ptx::from_binary(cubin)).unwrap();
        let spins = SPINS.map(|name| module.load_function(name).unwrap());
        let bytes = UPLOADS[UPLOADS.len() - 1];
        let stream = context.default_stream();
        // SAFETY: the context is current, and the host never reads this memory.
        let pinned = unsafe { result::malloc_host(bytes, 0) }.unwrap().expose_provenance();
        // SAFETY: as above.
        let memory = unsafe { result::malloc_async(stream.cu_stream(), bytes) }.unwrap();
        stream.synchronize().unwrap();
        Arc::new(Self { context, module, spins, pinned, memory })
    }

    pub fn stream(self: &Arc<Self>) -> Arc<Bare> {
        let stream = self.context.new_stream();
        let event = self.context.new_event(None);
        let flags = sys::CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32
            | sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        let mut sleeping = std::ptr::null_mut();
        // SAFETY: the context is current, and the pointer is to a local.
        unsafe { sys::cuEventCreate(&mut sleeping, flags) }.result().unwrap();
        let stream = stream.unwrap();
        let event = event.unwrap();
        let sleeping = sleeping.expose_provenance();
        Arc::new(Bare { gpu: Arc::clone(self), stream, event, sleeping })
    }

    /// # Safety
    ///
    /// `stream` is a live stream of the first GPU, whose context is current.
    pub unsafe fn queue(&self, stream: sys::CUstream, job: Job) {
        match job {
            Job::Spin { kernel, blocks, length } => {
                let function = self.spins[kernel].cu_function();
                let mut nanos = length.as_nanos() as u64;
                let grid = (blocks, 1, 1);
                let mut args = [(&raw mut nanos).cast::<c_void>()];
                // SAFETY: the caller's promise; the kernel takes one number and touches no memory.
                unsafe { result::launch_kernel(function, grid, (1, 1, 1), 0, stream, &mut args) }
            }
            Job::Upload { bytes, .. } => {
                let from = std::ptr::with_exposed_provenance(self.pinned);
                // SAFETY: the caller's promise, and both ends have room for the largest upload.
                unsafe { sys::cuMemcpyHtoDAsync_v2(self.memory, from, bytes, stream) }.result()
            }
        }
        .unwrap();
    }
}

pub struct Bare {
    gpu: Arc<Gpu>,
    pub stream: Arc<CudaStream>,
    /// Without timing.
    event: CudaEvent,
    /// An event with `BLOCKING_SYNC` and without timing, which cudarc cannot make. It is never freed.
    sleeping: usize,
}

impl Bare {
    pub fn queue(&self, job: Job) {
        self.gpu.context.bind_to_thread().unwrap();
        // SAFETY: the stream is live.
        unsafe { self.gpu.queue(self.stream.cu_stream(), job) };
    }

    /// Call it after `queue`, which makes the context current.
    pub fn record(&self) {
        // SAFETY: the event and the stream are live.
        unsafe { result::event::record(self.event.cu_event(), self.stream.cu_stream()) }.unwrap();
    }

    pub fn has_passed(&self) -> bool {
        // SAFETY: the event is live.
        unsafe { sys::cuEventQuery(self.event.cu_event()) == sys::CUresult::CUDA_SUCCESS }
    }

    pub fn is_idle(&self) -> bool {
        self.gpu.context.bind_to_thread().unwrap();
        // SAFETY: the stream is live.
        unsafe { sys::cuStreamQuery(self.stream.cu_stream()) == sys::CUresult::CUDA_SUCCESS }
    }

    pub fn block(&self) {
        self.stream.synchronize().unwrap();
    }

    /// Call it after `queue`, which makes the context current.
    pub fn sleep_on_event(&self) {
        let event = std::ptr::with_exposed_provenance_mut(self.sleeping);
        // SAFETY: the event and the stream are live.
        unsafe { result::event::record(event, self.stream.cu_stream()) }.unwrap();
        // SAFETY: the event is live.
        unsafe { result::event::synchronize(event) }.unwrap();
    }

    pub fn call_back(&self, callback: Callback) {
        unsafe extern "C" fn call(data: *mut c_void) {
            // SAFETY: it is the box from below, and the driver calls once.
            (unsafe { Box::from_raw(data.cast::<Callback>()) })();
        }
        let stream = self.stream.cu_stream();
        let data = Box::into_raw(Box::new(callback)).cast();
        // SAFETY: the stream is live, and the callbacks here only send on a channel.
        unsafe { sys::cuLaunchHostFunc(stream, Some(call), data) }.result().unwrap();
    }
}
