//! The `waits` benchmark, with NVIDIA's `cuda-async` as one more way of waiting.

#[path = "../../waits/bare.rs"]
mod bare;
#[path = "../../waits/latency.rs"]
mod latency;
#[path = "../../waits/load.rs"]
mod load;
#[path = "../../waits/model.rs"]
mod model;
#[path = "../../waits/run.rs"]
mod run;
#[path = "../../support/mod.rs"]
mod support;
#[path = "../../waits/ways.rs"]
mod ways;

use std::sync::{Arc, LazyLock};

use bare::Gpu;
use cuda_async::device_future::DeviceFuture;
use cuda_async::device_operation::{DeviceOp, ExecutionContext};
use cuda_async::error::DeviceError;

static CONTEXT: LazyLock<Arc<cuda_core::Context>> =
    LazyLock::new(|| cuda_core::Context::new(0).unwrap());

struct Spins {
    gpu: Arc<Gpu>,
    nanos: u64,
    kernels: usize,
}

impl DeviceOp for Spins {
    type Output = ();

    unsafe fn execute(self, context: &ExecutionContext) -> Result<(), DeviceError> {
        CONTEXT.bind_to_thread()?;
        for _ in 0..self.kernels {
            // SAFETY: the context keeps its stream alive.
            unsafe { self.gpu.launch(context.get_cuda_stream().cu_stream().cast(), self.nanos) };
        }
        Ok(())
    }
}

impl IntoFuture for Spins {
    type Output = Result<(), DeviceError>;
    type IntoFuture = DeviceFuture<(), Self>;

    fn into_future(self) -> Self::IntoFuture {
        DeviceFuture::scheduled(self, ExecutionContext::new(CONTEXT.new_stream().unwrap()))
    }
}

fn lane(gpu: &Arc<Gpu>) -> ways::PeerLane {
    let (gpu, stream) = (Arc::clone(gpu), CONTEXT.new_stream().unwrap());
    Box::new(move |nanos, kernels| {
        let spins = Spins { gpu: Arc::clone(&gpu), nanos, kernels };
        let future = DeviceFuture::scheduled(spins, ExecutionContext::new(Arc::clone(&stream)));
        Box::pin(async { future.await.unwrap() })
    })
}

fn main() {
    run::all(Some(lane));
}
