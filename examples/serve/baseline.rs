//! How a service waits without this crate. It is here only to be measured.

use gpu_futures::cuda::cudarc::driver::sys;
use gpu_futures::{Completion, Result, cuda, current_stream};

/// Waits on one of tokio's blocking threads: in `cuStreamSynchronize` on a GPU, and in
/// `done.synchronize()` on other devices.
pub async fn wait(done: Completion) -> Result<()> {
    let block = move || match cuda::raw_stream(&current_stream()?) {
        // SAFETY: the stream is current, and so alive.
        Ok(raw) => Ok(unsafe { sys::cuStreamSynchronize(raw) }.result()?),
        Err(_) => done.synchronize(),
    };
    gpu_futures::spawn_blocking(block).await.expect("waiting does not panic")
}
