//! Streams used without the crate, for the ways of waiting that people write by hand.

use std::ffi::c_void;
use std::sync::Arc;

use gpu_futures::cuda::cudarc::driver::{CudaContext, CudaFunction, CudaStream, result, sys};
use gpu_futures::cuda::cudarc::nvrtc;

pub type Callback = Box<dyn FnOnce() + Send>;

pub trait Bare: Send + Sync {
    /// Queues a kernel that runs for `nanos`.
    fn launch(&self, nanos: u64);
    fn is_idle(&self) -> bool;
    fn block(&self);
    fn call_back(&self, callback: Callback);
}

pub const SPIN: &str = r#"
__device__ unsigned long long now() {
#ifdef __CUDA_ARCH__
  unsigned long long time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
#else
  return clock64();
#endif
}

extern "C" __global__ void spin(unsigned long long nanos) {
  if (nanos == 0) return;
  for (unsigned long long start = now(); now() - start < nanos;) {}
}
"#;

/// The same kernel as the crate launches, loaded by cudarc.
pub struct Gpu {
    context: Arc<CudaContext>,
    spin: CudaFunction,
}

impl Gpu {
    pub fn open(cubin: Vec<u8>) -> Arc<Self> {
        let context = CudaContext::new(0).unwrap();
        let module = context.load_module(nvrtc::Ptx::from_binary(cubin)).unwrap();
        Arc::new(Self { spin: module.load_function("spin").unwrap(), context })
    }

    pub fn bare(self: &Arc<Self>) -> Arc<dyn Bare> {
        Arc::new(GpuStream(Arc::clone(self), self.context.new_stream().unwrap()))
    }

    /// # Safety
    ///
    /// `stream` is a live stream of the first GPU.
    pub unsafe fn launch(&self, stream: sys::CUstream, mut nanos: u64) {
        let (function, one) = (self.spin.cu_function(), (1, 1, 1));
        let mut args = [(&raw mut nanos).cast::<c_void>()];
        // SAFETY: the caller's promise; the kernel takes one number and touches no memory.
        unsafe { result::launch_kernel(function, one, one, 0, stream, &mut args) }.unwrap();
    }
}

struct GpuStream(Arc<Gpu>, Arc<CudaStream>);

impl Bare for GpuStream {
    fn launch(&self, nanos: u64) {
        self.0.context.bind_to_thread().unwrap();
        // SAFETY: the stream is live.
        unsafe { self.0.launch(self.1.cu_stream(), nanos) };
    }

    fn is_idle(&self) -> bool {
        self.0.context.bind_to_thread().unwrap();
        // SAFETY: the stream is live.
        unsafe { sys::cuStreamQuery(self.1.cu_stream()) == sys::CUresult::CUDA_SUCCESS }
    }

    fn block(&self) {
        self.1.synchronize().unwrap();
    }

    fn call_back(&self, callback: Callback) {
        unsafe extern "C" fn call(data: *mut c_void) {
            // SAFETY: it is the box from below, and the driver calls once.
            (unsafe { Box::from_raw(data.cast::<Callback>()) })();
        }
        let data = Box::into_raw(Box::new(callback)).cast();
        // SAFETY: the stream is live, and the callbacks here only send on a channel.
        unsafe { sys::cuLaunchHostFunc(self.1.cu_stream(), Some(call), data) }.result().unwrap();
    }
}
