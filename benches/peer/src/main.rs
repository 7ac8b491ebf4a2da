//! The `waits` benchmark, with NVIDIA's `cuda-async` as one more way of waiting.

#[path = "../../waits/bare.rs"]
mod bare;
#[path = "../../waits/latency.rs"]
mod latency;
#[path = "../../waits/launches.rs"]
mod launches;
#[path = "../../waits/load.rs"]
mod load;
#[path = "../../waits/run.rs"]
mod run;
#[path = "../../waits/runs.rs"]
mod runs;
#[path = "../../waits/socket.rs"]
mod socket;
#[path = "../../support/mod.rs"]
mod support;
#[path = "../../waits/timers.rs"]
mod timers;
#[path = "../../waits/ways.rs"]
mod ways;
#[path = "../../waits/work.rs"]
mod work;

use std::sync::{Arc, LazyLock};

use bare::Gpu;
use cuda_async::device_future::DeviceFuture;
use cuda_async::device_operation::{DeviceOp, ExecutionContext};
use cuda_async::error::DeviceError;

static CONTEXT: LazyLock<Arc<cuda_core::Context>> =
    LazyLock::new(|| cuda_core::Context::new(0).unwrap());

struct Jobs {
    gpu: Arc<Gpu>,
    jobs: Vec<work::Job>,
}

impl DeviceOp for Jobs {
    type Output = ();

    unsafe fn execute(self, context: &ExecutionContext) -> Result<(), DeviceError> {
        CONTEXT.bind_to_thread()?;
        for job in self.jobs {
            // SAFETY: the context keeps its stream alive.
            unsafe { self.gpu.queue(context.get_cuda_stream().cu_stream().cast(), job) };
        }
        Ok(())
    }
}

impl IntoFuture for Jobs {
    type Output = Result<(), DeviceError>;
    type IntoFuture = DeviceFuture<(), Self>;

    fn into_future(self) -> Self::IntoFuture {
        DeviceFuture::scheduled(self, ExecutionContext::new(CONTEXT.new_stream().unwrap()))
    }
}

fn lane(gpu: &Arc<Gpu>) -> ways::PeerLane {
    let gpu = Arc::clone(gpu);
    let stream = CONTEXT.new_stream().unwrap();
    Box::new(move |jobs| {
        let jobs = Jobs { gpu: Arc::clone(&gpu), jobs };
        let future = DeviceFuture::scheduled(jobs, ExecutionContext::new(Arc::clone(&stream)));
        Box::pin(async { future.await.unwrap() })
    })
}

fn main() {
    run::all(Some(lane), concat!(env!("CARGO_MANIFEST_DIR"), "/../clock-driver/run"));
}
