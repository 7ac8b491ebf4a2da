//! The `cuda` module beside cudarc: on a GPU if there is one, else on the stand-in driver.

#![cfg(target_os = "linux")]

mod borrows;
mod faults;
#[cfg(feature = "ops")]
mod graphs;
mod host_slices;
mod raw;
#[path = "../stand_in/mod.rs"]
mod stand_in;

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cudarc::driver::sys::CUgraphInstantiate_flags as Flags;
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
use cudarc::driver::{CudaContext, CudaStream, DevicePtr, DriverError, result, sys};
use gpu_futures::cuda::{self, CompletedExt, ForeignCall, SharedEvent};
use gpu_futures::testing::Gate;
use gpu_futures::{Buffer, Device, Error, Result, Stream};

const FLAGS: Flags = Flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;

type Outcome = Result<(), Box<dyn std::error::Error>>;

/// The tests take turns: cudarc's `new_stream` waits for every stream, held ones too.
fn on_cuda(test: impl AsyncFnOnce(Device, Arc<CudaContext>) -> Outcome) {
    static TURN: Mutex<()> = Mutex::new(());
    let test = async {
        test(Device::open("cuda:0").unwrap(), CudaContext::new(0).unwrap()).await.unwrap();
    };
    if Device::open("cuda:0").is_err() {
        return stand_in::run(test);
    }
    let _turn = TURN.lock();
    stand_in::block_on(test);
}

fn is_pending(future: &mut (impl Future + Unpin)) -> bool {
    stand_in::poll_once(future).is_pending()
}

fn kinds_of_stream(context: &Arc<CudaContext>) -> Result<[Arc<CudaStream>; 3]> {
    Ok([context.default_stream(), context.per_thread_stream(), context.new_stream()?])
}

fn hold(stream: &Arc<CudaStream>) -> Result<Gate> {
    Gate::hold(&cuda::adopt_stream(stream)?)
}

#[test]
fn a_cudarc_stream_is_awaited_up_to_the_call() {
    on_cuda(async |_, context| {
        for stream in kinds_of_stream(&context)? {
            let first = hold(&stream)?;
            let mut earlier = stream.completed();
            let second = hold(&stream)?;
            let mut later = stream.completed();
            assert!(is_pending(&mut earlier));
            first.open();
            earlier.await?;
            assert!(is_pending(&mut later));
            second.open();
            later.await?;
        }
        Ok(())
    });
}

#[test]
fn a_wrong_estimate_for_a_cudarc_stream_changes_no_result() {
    on_cuda(async |_, context| {
        let stream = context.new_stream()?;
        for time in [Duration::ZERO, Duration::MAX] {
            let gate = hold(&stream)?;
            let mut completed = stream.completed().with_estimate(time);
            assert!(is_pending(&mut completed));
            gate.open();
            completed.await?;
        }
        Ok(())
    });
}

#[test]
fn events_are_awaited_owned_borrowed_or_raw() {
    on_cuda(async |device, context| {
        let stream = context.new_stream()?;
        context.new_event(None)?.completed().await?;
        let gate = hold(&stream)?;
        let event = Arc::new(stream.record_event(None)?);
        let (mut owned, mut lent) = (cuda::event_completed(Arc::clone(&event)), event.completed());
        // SAFETY: the event outlives the future.
        let mut raw = unsafe { cuda::raw_event_completed(&device, event.cu_event()) };
        assert!(is_pending(&mut owned) && is_pending(&mut lent) && is_pending(&mut raw));
        gate.open();
        tokio::try_join!(owned, lent, raw)?;
        Ok(())
    });
}

#[test]
fn a_leaked_wait_does_not_touch_a_borrowed_event_again() {
    on_cuda(async |_, context| {
        let stream = context.new_stream()?;
        let gate = hold(&stream)?;
        let event = stream.record_event(None)?;
        let mut wait = event.completed();
        assert!(is_pending(&mut wait));
        std::mem::forget(wait);
        drop(event);
        // The reactor sweeps for this wait, and the stand-in aborts if it asks about the other.
        let (end, ()) = tokio::join!(biased; stream.completed(), async { gate.open() });
        Ok(end?)
    });
}

#[test]
fn an_adopted_stream_is_ordered_with_its_owner_s_work() {
    on_cuda(async |device, context| {
        for theirs in kinds_of_stream(&context)? {
            let ours = cuda::adopt_stream(&theirs)?;
            assert_eq!((ours.device(), &ours), (&device, &cuda::adopt_stream(&theirs)?));
            let _guard = ours.enter();
            let (mut slice, mut seen) = (theirs.clone_htod(&[1u8; 4])?, theirs.alloc_zeros(4)?);
            let mut buffer = Buffer::<u8>::zeros(4)?;
            let mut call = ForeignCall::new(&ours)?;
            // SAFETY: the address is used only on this stream, while the buffer lives.
            let address = unsafe { call.writes(&mut buffer) }?.address();
            drop(call);

            let gate = Gate::hold(&ours)?;
            buffer.fill(7)?;
            let (target, raw) = (seen.device_ptr(&theirs).0, theirs.cu_stream());
            // SAFETY: both have four bytes.
            unsafe { result::memcpy_dtod_async(target, address, 4, raw) }?;
            let source = slice.device_ptr(&theirs).0;
            // SAFETY: as above.
            unsafe { result::memcpy_dtod_async(address, source, 4, raw) }?;
            theirs.memset_zeros(&mut slice)?;
            gate.open();
            assert_eq!(buffer.to_vec().await?, [1; 4]);
            assert_eq!(theirs.clone_dtoh::<u8, _>(&seen)?, [7; 4]);
            theirs.memset_zeros(&mut seen)?;
        }
        assert_eq!(cuda::adopt_stream(&context.default_stream())?, device.default_stream());
        Ok(())
    });
}

#[test]
fn an_adopted_stream_is_kept_alive_but_not_owned() {
    on_cuda(async |device, context| {
        let download = || async { Buffer::full(2, 7u8)?.to_vec().await };
        let ours = cuda::adopt_stream(&context.new_stream()?)?;
        assert_eq!(ours.scope(download()).await?, [7, 7]);

        let theirs = context.new_stream()?;
        // SAFETY: `theirs` outlives the result and its work.
        let ours = unsafe { cuda::adopt_raw_stream(&device, theirs.cu_stream()) }?;
        assert_eq!(ours.scope(download()).await?, [7, 7]);
        drop(ours);
        assert_eq!(theirs.clone_dtoh(&theirs.alloc_zeros::<u8>(2)?)?, [0, 0]);
        Ok(())
    });
}

#[test]
fn the_per_thread_stream_covers_the_work_of_every_thread() {
    on_cuda(async |_, context| {
        // SAFETY: only the waits under test order the uses of the slices.
        unsafe { context.disable_event_tracking() };
        let (theirs, held) = (context.per_thread_stream(), context.new_stream()?);
        let (answer, mut slice) = (theirs.clone_htod(&[42u8])?, theirs.alloc_zeros::<u8>(1)?);
        let (adopted, mut copy) = (cuda::adopt_stream(&theirs)?, Buffer::<u8>::zeros(1)?);
        theirs.completed().await?;

        // The gate stands for a long kernel on the other thread's stream.
        let gate = hold(&held)?;
        let (event, other_thread) = (held.record_event(None)?, Arc::clone(&theirs));
        let write = move || {
            other_thread.wait(&event)?;
            other_thread.memcpy_dtod(&answer, &mut slice).map(|()| (answer, slice))
        };
        let (_answer, slice) = tokio::task::spawn_blocking(write).await??;
        let lent =
            Stream::new(adopted.device())?.in_scope(|| cuda::copy_from_slice(&mut copy, &slice))?;
        let mut waits = [theirs.completed(), adopted.completed(), lent];
        assert_eq!(waits.each_mut().map(is_pending), [true; 3]);
        gate.open();
        futures::future::try_join_all(waits).await?;
        assert_eq!((theirs.clone_dtoh(&slice)?, copy.to_vec().await?), (vec![42], vec![42]));
        Ok(())
    });
}

#[test]
fn another_context_becomes_a_device_of_its_own() {
    on_cuda(async |device, primary| {
        // Which of cudarc's constructors exist depends on its version feature.
        type Create = extern "C" fn(&mut sys::CUcontext, usize, i32, u32, i32) -> u32;
        // SAFETY: it is loaded already.
        let driver = unsafe { libloading::Library::new("libcuda.so.1") }?;
        // SAFETY: the type is that of `cuda.h`.
        let create = unsafe { driver.get::<Create>("cuCtxCreate_v3") }?;
        let mut raw = std::ptr::null_mut();
        assert_eq!(create(&mut raw, 0, 0, 0, primary.cu_device()), 0);
        // SAFETY: the context is new, and of that device.
        let context = unsafe { CudaContext::from_raw_context(0, primary.cu_device(), raw) }?;
        let theirs = context.new_stream()?;
        let ours = cuda::adopt_stream(&theirs)?;
        assert_ne!(*ours.device(), device);
        let source = ours.in_scope(|| Buffer::full(2, 7u8))?;
        let mut copy = device.default_stream().in_scope(|| Buffer::<u8>::zeros(2))?;
        copy.copy_from(&source)?;
        assert_eq!(copy.to_vec().await?, [7, 7]);
        Ok(())
    });
}

#[test]
fn a_stream_that_was_handed_out_covers_other_code_s_work() {
    on_cuda(async |device, context| {
        let (ours, held) = (Stream::new(&device)?, context.new_stream()?);
        // SAFETY: no slice is used on it.
        let theirs = unsafe { cuda::cudarc_stream(&ours) }?;
        assert_eq!(cuda::raw_stream(&ours)?, theirs.cu_stream());
        let gate = hold(&held)?;
        // SAFETY: both handles are live.
        unsafe {
            sys::cuStreamWaitEvent(theirs.cu_stream(), held.record_event(None)?.cu_event(), 0)
        }
        .result()?;
        let mut end = ours.completed();
        assert!(is_pending(&mut end));

        drop(ours);
        gate.open();
        end.await?;
        let next = Stream::new(&device)?;
        assert_ne!(cuda::raw_stream(&next)?, theirs.cu_stream(), "it is still in their hands");
        Ok(())
    });
}

#[test]
fn memory_moves_both_ways_without_a_copy_and_in_order() {
    on_cuda(async |device, context| {
        let ours = Stream::new(&device)?;
        for tracks in [true, false] {
            if !tracks {
                // SAFETY: each slice is used on one stream only.
                unsafe { context.disable_event_tracking() };
            }
            let (theirs, next) = (context.new_stream()?, context.new_stream()?);
            let (sevens, mut slice) = (theirs.clone_htod(&[7u8; 4])?, theirs.alloc_zeros(4)?);
            let mut copy = ours.in_scope(|| Buffer::<u8>::zeros(4))?;
            let (address, in_use) = (slice.device_ptr(&theirs).0, device.memory_stats().in_use);

            let gate = hold(&theirs)?;
            theirs.memcpy_dtod(&sevens, &mut slice)?;
            let mut buffer = cuda::from_slice(slice).map_err(|(error, _)| error)?;
            assert_eq!(device.memory_stats().in_use, in_use + 4);
            let mut copied = ours.in_scope(|| copy.copy_from(&buffer))?;
            ours.in_scope(|| buffer.fill(9))?;
            let slice = cuda::into_slice(buffer, &next).map_err(|(error, _)| error)?;
            assert!(is_pending(&mut copied) && is_pending(&mut next.completed()));
            gate.open();

            assert_eq!(
                (slice.device_ptr(&next).0, device.memory_stats().in_use),
                (address, in_use)
            );
            assert_eq!((next.clone_dtoh(&slice)?, copy.to_vec().await?), (vec![9; 4], vec![7; 4]));
        }
        Ok(device.trim().await?)
    });
}

#[test]
fn empty_memory_moves_both_ways() {
    on_cuda(async |device, context| {
        let theirs = context.new_stream()?;
        let buffer = cuda::from_slice(theirs.alloc_zeros::<f32>(0)?).map_err(|(error, _)| error)?;
        assert!(buffer.to_vec().await?.is_empty());
        assert!(cuda::into_slice(buffer, &theirs).map_err(|(error, _)| error)?.is_empty());
        Ok(device.trim().await?)
    });
}

#[test]
fn a_refused_move_hands_the_memory_back() {
    on_cuda(async |device, context| {
        let (theirs, cpu) = (context.new_stream()?, Device::open("cpu")?.default_stream());
        let on_cpu = cpu.in_scope(|| Buffer::full(2, 7u8))?;
        let (error, on_cpu) = cuda::into_slice(on_cpu, &theirs).unwrap_err();
        assert!(matches!(error, Error::DeviceMismatch { .. }), "{error}");
        assert_eq!(on_cpu.to_vec().await?, [7, 7]);
        assert!(matches!(cuda::raw_stream(&cpu), Err(Error::Unsupported { .. })));

        let limit = device.memory_stats().limit;
        device.set_memory_limit(1);
        let refused = cuda::from_slice(theirs.clone_htod(&[7u8; 2])?);
        device.set_memory_limit(limit);
        let (error, slice) = refused.unwrap_err();
        assert!(matches!(error, Error::OutOfMemory { .. }), "{error}");
        assert_eq!(theirs.clone_dtoh(&slice)?, [7, 7]);
        Ok(())
    });
}

#[test]
fn a_foreign_call_is_tracked_like_a_launch_even_if_it_fails() {
    on_cuda(async |device, _| {
        let (writer, caller) = (Stream::new(&device)?, Stream::new(&device)?);
        let _guard = writer.enter();
        for fails in [false, true] {
            let (mut x, mut y) = (Buffer::<u8>::zeros(4)?, Buffer::<u8>::zeros(4)?);
            let gates = (Gate::hold(&writer)?, Gate::hold(&caller)?);
            x.fill(7)?;
            let mut call = ForeignCall::new(&caller)?;
            // SAFETY: it is used only in the call.
            let from = unsafe { call.reads(&x) }?;
            // SAFETY: as above.
            let mut to = unsafe { call.writes(&mut y) }?;
            let copy = |stream: &Arc<CudaStream>| {
                stream.memcpy_dtod(&from, &mut to).unwrap();
                if fails { Err("afterwards") } else { Ok(()) }
            };
            // SAFETY: the copy is queued on the given stream, and touches what was declared.
            match unsafe { call.queue(copy) } {
                Ok(mut copied) => assert!(!fails && is_pending(&mut copied)),
                Err(error) => assert!(fails && error.to_string().contains("afterwards"), "{error}"),
            }
            let mut overwritten = x.fill(9)?;
            gates.0.open();
            assert!(is_pending(&mut overwritten));
            gates.1.open();
            assert_eq!(y.to_vec().await?, [7; 4]);
        }
        Ok(())
    });
}

#[test]
fn another_caller_s_deferred_error_stays_where_it_is() {
    on_cuda(async |device, context| {
        let theirs = context.new_stream()?;
        let (slice, event) = (theirs.clone_htod(&[7u8; 2])?, theirs.record_event(None)?);
        let deferred = Err(DriverError(sys::CUresult::CUDA_ERROR_INVALID_VALUE));
        context.record_err(deferred);

        theirs.completed().await?;
        event.completed().await?;
        let buffer = cuda::from_slice(slice).map_err(|(error, _)| error)?;
        assert_eq!(cuda::adopt_stream(&theirs)?.scope(buffer.to_vec()).await?, [7, 7]);
        let slice = cuda::into_slice(buffer, &theirs).map_err(|(error, _)| error)?;
        device.trim().await?;

        assert_eq!(context.check_err(), deferred);
        assert_eq!(theirs.clone_dtoh(&slice)?, [7, 7]);
        Ok(())
    });
}

#[test]
fn a_capturing_stream_is_refused_and_its_capture_survives() {
    on_cuda(async |_, context| {
        // SAFETY: the slice is used on one stream only.
        unsafe { context.disable_event_tracking() };
        let (theirs, other) = (context.new_stream()?, context.new_stream()?);
        let (mut slice, ours) = (theirs.clone_htod(&[7u8; 2])?, cuda::adopt_stream(&theirs)?);
        let gate = hold(&other)?;
        theirs.begin_capture(CU_STREAM_CAPTURE_MODE_GLOBAL)?;
        theirs.memset_zeros(&mut slice)?;

        assert!(matches!(theirs.completed().await, Err(Error::Capture { .. })));
        assert!(matches!(ours.completed().await, Err(Error::Capture { .. })));
        assert!(matches!(ours.in_scope(|| Buffer::<u8>::zeros(1)), Err(Error::Capture { .. })));
        let mut elsewhere = other.completed();
        assert!(is_pending(&mut elsewhere));
        gate.open();
        tokio::spawn(elsewhere).await??;

        theirs.end_capture(FLAGS)?.unwrap().launch()?;
        ours.completed().await?;
        assert_eq!(theirs.clone_dtoh(&slice)?, [0, 0]);
        Ok(())
    });
}

#[test]
fn a_shared_event_is_awaited_in_another_process() {
    const HANDLE: &str = "GPU_FUTURES_SHARED_EVENT";
    const WAITING: &str = "the other process is waiting";
    on_cuda(async |device, _| {
        let stream = Stream::new(&device)?;
        if let Ok(text) = std::env::var(HANDLE) {
            let bytes = text.split(' ').map(str::parse).collect::<Result<Vec<u8>, _>>()?;
            // SAFETY: the parent exported it, and keeps it until this process has ended.
            let event = unsafe { SharedEvent::import(&device, bytes[..].try_into()?) }?;
            event.wait_on(&stream)?;
            let (mut on_host, mut on_device) = (event.completed(), stream.completed());
            assert!(is_pending(&mut on_host) && is_pending(&mut on_device));
            println!("{WAITING}");
            return Ok(tokio::try_join!(on_host, on_device).map(drop)?);
        }

        let (event, gate) = (SharedEvent::new(&device)?, Gate::hold(&stream)?);
        event.record_on(&stream)?;
        let text = event.export()?.map(|byte| byte.to_string()).join(" ");
        let mut child = stand_in::this_test().env(HANDLE, text).stdout(Stdio::piped()).spawn()?;
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let has_waited = lines.any(|line| line.unwrap().contains(WAITING));
        gate.open();
        assert!(child.wait()?.success() && has_waited);
        Ok(event.completed().await?)
    });
}
