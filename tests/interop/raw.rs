//! Streams and events as plain pointers.

use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::driver::CudaContext;
use gpu_futures::Error;
use gpu_futures::cuda::{self, raw_stream_completed};

use super::{hold, is_pending, kinds_of_stream, on_cuda, stand_in};

#[test]
fn a_raw_stream_is_awaited_up_to_the_call_even_if_it_is_destroyed() {
    on_cuda(async |_, context| {
        let held = context.new_stream()?;
        for stream in kinds_of_stream(&context)? {
            let gate = hold(&held)?;
            stream.wait(&held.record_event(None)?)?;
            // SAFETY: the stream is live, and belongs to the primary context.
            let mut completed = unsafe { raw_stream_completed(stream.cu_stream().cast()) };
            drop(stream);
            assert!(is_pending(&mut completed));
            gate.open();
            completed.await?;
        }
        Ok(())
    });
}

#[test]
fn a_raw_wait_opens_no_device_and_outlives_the_library_s_context() {
    stand_in::run(async {
        let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
        let (stalls, streams) = (stand_in::stalls(), stand_in::live()["stream"]);
        // SAFETY: the stream is live, and belongs to the primary context.
        let completed = unsafe { raw_stream_completed(stream.cu_stream().cast()) };
        assert_eq!((stand_in::stalls(), stand_in::live()["stream"]), (stalls, streams));
        drop(stream);
        assert_eq!(completed.await, Ok(()));
    });
}

#[test]
fn a_default_stream_needs_a_current_context() {
    on_cuda(async |_, _| {
        // SAFETY: the null stream is always live.
        let completed = std::thread::spawn(|| unsafe { raw_stream_completed(null_mut()) });
        let error = completed.join().unwrap().await.unwrap_err();
        assert!(matches!(error, Error::Invalid { what: "stream", .. }), "{error}");
        Ok(())
    });
}

#[test]
fn events_and_adopted_streams_may_be_plain_pointers() {
    on_cuda(async |device, context| {
        let stream = context.new_stream()?;
        let gate = hold(&stream)?;
        let event = stream.record_event(None)?;
        let pointers: [*mut c_void; 2] = [stream.cu_stream().cast(), event.cu_event().cast()];
        // SAFETY: the stream outlives the result and its work.
        let adopted = unsafe { cuda::adopt_raw_stream(&device, pointers[0]) }?;
        // SAFETY: the event outlives the result.
        let mut recorded = unsafe { cuda::raw_event_completed(&device, pointers[1]) };
        let mut completed = adopted.completed();
        assert!(is_pending(&mut recorded) && is_pending(&mut completed));
        gate.open();
        recorded.await?;
        Ok(completed.await?)
    });
}
