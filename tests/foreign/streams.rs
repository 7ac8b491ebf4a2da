//! `raw_stream_completed` on the streams of libraries that share no type with the crate.

use std::ffi::c_void;
use std::sync::{Mutex, mpsc};

use futures::FutureExt;
use gpu_futures::cuda::raw_stream_completed;

type Outcome = Result<(), Box<dyn std::error::Error>>;

/// The tests take turns, since making a stream waits for the other test's held stream.
static TURN: Mutex<()> = Mutex::new(());

/// Checks that a wait for a stream, which `release` holds, ends once the stream is released.
///
/// # Safety
///
/// `stream` is a live stream of a primary context.
unsafe fn ends_on_release(stream: *mut c_void, release: mpsc::Sender<()>) -> Outcome {
    // SAFETY: the caller's promise.
    let mut completed = unsafe { raw_stream_completed(stream) };
    tokio::runtime::Builder::new_current_thread().build()?.block_on(async {
        assert!((&mut completed).now_or_never().is_none());
        drop(release);
        Ok(completed.await?)
    })
}

#[test]
fn a_stream_of_an_older_cudarc_is_awaited() -> Outcome {
    unsafe extern "C" fn wait(released: *mut c_void) {
        // SAFETY: the argument is the box below.
        _ = unsafe { Box::<mpsc::Receiver<()>>::from_raw(released.cast()) }.recv();
    }

    let _turn = TURN.lock();
    let context = cudarc::driver::CudaContext::new(0)?;
    for stream in [context.new_stream()?, context.default_stream()] {
        let (release, released) = mpsc::channel();
        let (raw, released) = (stream.cu_stream(), Box::into_raw(Box::new(released)));
        // SAFETY: the stream is live, and `wait` takes the box.
        unsafe { cudarc::driver::sys::cuLaunchHostFunc(raw, Some(wait), released.cast()) }
            .result()?;
        // SAFETY: cudarc uses the primary context.
        unsafe { ends_on_release(raw.cast(), release) }?;
    }
    Ok(())
}

#[test]
fn a_stream_of_cuda_core_is_awaited() -> Outcome {
    let _turn = TURN.lock();
    let stream = cuda_core::CudaContext::new(0)?.new_stream()?;
    let (release, released) = mpsc::channel();
    stream.launch_host_function(move || _ = released.recv())?;
    // SAFETY: cuda-core uses the primary context.
    unsafe { ends_on_release(stream.cu_stream().cast(), release) }
}
