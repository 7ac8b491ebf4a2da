//! Each way in which `cuda::from_slice` refuses. The stand-in aborts if memory is freed twice, or
//! used after it is freed.

use std::sync::Arc;

use cudarc::driver::sys::CUgraphInstantiate_flags as Flags;
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
use cudarc::driver::{CudaContext, CudaSlice, CudaStream};
use gpu_futures::cuda::{self, CompletedExt};
use gpu_futures::testing::Gate;
use gpu_futures::{Buffer, Device, Error};

use crate::stand_in;
use crate::support::*;

const UNKNOWN: u32 = 999;
const SEVENS: [u8; 4] = [7; 4];

fn sevens_on(ordinal: usize) -> (Arc<CudaStream>, CudaSlice<u8>) {
    let stream = CudaContext::new(ordinal).unwrap().new_stream().unwrap();
    let slice = stream.clone_htod(&SEVENS).unwrap();
    (stream, slice)
}

/// Checks that a refused slice is whole and not counted, and that a second try takes it over.
async fn assert_handed_back(device: &Device, slice: CudaSlice<u8>) {
    let stats = device.memory_stats();
    assert_eq!((stats.in_use, stats.reserved), (0, 0));
    assert_eq!(slice.stream().clone_dtoh(&slice).unwrap(), SEVENS);
    assert_taken_over(device, cuda::from_slice(slice).unwrap()).await;
}

/// Checks the contents, and that the drop frees the memory.
async fn assert_taken_over(device: &Device, buffer: Buffer<u8>) {
    let live = stand_in::live()["memory"];
    assert_eq!((buffer.device(), device.memory_stats().in_use), (device, SEVENS.len()));
    assert_eq!(buffer.to_vec().await.unwrap(), SEVENS);
    drop(buffer);
    device.trim().await.unwrap();
    eventually("the memory is freed", || stand_in::live()["memory"] == live - 1).await;
}

#[test]
fn the_limit_is_that_of_the_slice_s_device() {
    stand_in::run(async {
        let (device, (_, slice)) = (Device::open("cuda:1").unwrap(), sevens_on(1));
        let _guard = gpu().default_stream().enter();
        device.set_memory_limit(SEVENS.len() - 1);
        let (error, slice) = cuda::from_slice(slice).unwrap_err();
        assert!(matches!(error, Error::OutOfMemory { .. }), "{error}");
        device.set_memory_limit(SEVENS.len());
        gpu().set_memory_limit(0);
        assert_handed_back(&device, slice).await;
    });
}

#[test]
fn a_device_that_does_not_open_refuses_a_slice() {
    stand_in::run(async {
        let (_, slice) = sevens_on(0);
        stand_in::fail("cuStreamCreate", 1, UNKNOWN);
        let (error, slice) = cuda::from_slice(slice).unwrap_err();
        assert_eq!(error.code(), Some(UNKNOWN), "{error}");
        assert_handed_back(&gpu(), slice).await;
    });
}

#[test]
fn a_capture_refuses_a_slice_and_survives() {
    stand_in::run_each(&[true, false], async |is_ours| {
        let (theirs, slice) = sevens_on(0);
        let ours = cuda::adopt_stream(&theirs).unwrap();
        let mut refused = None;
        let take = || refused = cuda::from_slice(slice).err();
        if is_ours {
            let graph = ours.capture(|| {
                take();
                Ok(())
            });
            graph.unwrap();
        } else {
            theirs.begin_capture(CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
            take();
            theirs.end_capture(Flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH).unwrap();
        }
        let (error, slice) = refused.unwrap();
        assert!(matches!(error, Error::Capture { .. }), "{error}");
        assert_handed_back(&gpu(), slice).await;
    });
}

#[test]
fn a_lost_device_refuses_a_slice() {
    stand_in::run(async {
        let (_device, (_, mut slice)) = (gpu(), sevens_on(0));
        let live = stand_in::live()["memory"];
        stand_in::fail("cuStreamIsCapturing", 1, 700);
        // The first try finds the loss, and the second knows of it.
        for _ in 0..2 {
            let error;
            (error, slice) = cuda::from_slice(slice).unwrap_err();
            assert!(matches!(error, Error::DeviceLost { code: Some(700), .. }), "{error}");
        }
        assert_eq!((gpu().memory_stats().in_use, stand_in::live()["memory"]), (0, live));
    });
}

/// cudarc stores the error of such a wait instead of returning it.
#[test]
fn a_refused_wait_for_another_stream_s_use_refuses_the_slice() {
    stand_in::run(async {
        let (device, (theirs, slice)) = (gpu(), sevens_on(0));
        stand_in::fail("cuStreamWaitEvent", 1, UNKNOWN);
        let (error, slice) = cuda::from_slice(slice).unwrap_err();
        assert!(matches!(error, Error::Driver { .. }) && error.code() == Some(UNKNOWN), "{error}");
        assert_eq!(theirs.context().check_err(), Ok(()));
        assert_handed_back(&device, slice).await;
    });
}

#[test]
fn no_refused_call_loses_a_slice_or_its_order() {
    stand_in::run_each(&[0, 1, 2], async |kind| {
        abort_on_panic();
        let (device, (writer, sevens)) = (gpu(), sevens_on(0));
        let (context, held) = (writer.context(), cuda::adopt_stream(&writer).unwrap());
        let kinds = [context.default_stream(), context.per_thread_stream(), writer.fork().unwrap()];
        let mut refusals = 0;
        for nth in 1.. {
            let mut slice = kinds[kind].alloc_zeros::<u8>(SEVENS.len()).unwrap();
            let gate = Gate::hold(&held).unwrap();
            writer.memcpy_dtod(&sevens, &mut slice).unwrap();
            stand_in::fail("cu", nth, UNKNOWN);
            let (outcome, call) = (cuda::from_slice(slice), stand_in::failed());
            stand_in::fail("", 0, 0);
            println!("call {nth}: {call:?}");
            match outcome {
                Ok(buffer) => {
                    // cudarc keeps the errors of releasing a slice's events, as it does in a drop.
                    let _ = context.check_err();
                    assert!(poll_once(&mut kinds[kind].completed()).is_pending());
                    gate.open();
                    assert_taken_over(&device, buffer).await;
                }
                Err((error, slice)) => {
                    assert_eq!(error.code(), Some(UNKNOWN), "{error}");
                    refusals += 1;
                    gate.open();
                    assert_handed_back(&device, slice).await;
                }
            }
            if call.is_none() {
                break;
            }
        }
        assert!(refusals >= 3, "only {refusals} refusals were felt");
    });
}
