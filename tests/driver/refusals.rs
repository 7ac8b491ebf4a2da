//! Each driver call fails in turn, and nothing panics, hangs, leaks or gives a wrong answer.

use gpu_futures::testing::Gate;
use gpu_futures::{Buffer, Device, Error, PinnedBuffer};

use crate::stand_in;
use crate::support::*;
use crate::workload::workload;

const UNKNOWN: u32 = 999;

/// Whether a handle is lost if this fails: it releases one, or comes before every call that does.
fn is_needed_to_release(call: &str) -> bool {
    let parts = ["Destroy", "Free", "Unload", "Current", "CaptureMode"];
    parts.iter().any(|part| call.contains(part))
}

#[test]
fn a_refused_call_fails_only_its_caller() {
    stand_in::run(async {
        abort_on_panic();
        gpu();
        let (opened, before) = (stand_in::live(), stand_in::all_calls());
        workload().await.unwrap();
        settle_at(&opened, "no failure").await;
        let mut calls = stand_in::all_calls();
        calls.iter_mut().for_each(|(call, count)| *count -= before.get(call).unwrap_or(&0));
        let mut calls: Vec<_> = calls.into_iter().collect();
        calls.sort_by_key(|(call, _)| is_needed_to_release(call));

        let (mut failures, most) = (0, if stand_in::is_full_size() { 60 } else { 12 });
        for (call, count) in calls {
            // Queries, and the calls around every other, come by the hundred.
            for nth in (1..=count).step_by(count / most + 1) {
                let what = format!("call {nth} of {call}");
                println!("{what}");
                stand_in::fail(&call, nth, UNKNOWN);
                if let Err(error) = workload().await.and(gpu().trim().await) {
                    assert!(error.to_string().contains("999"), "{what}: {error}");
                    failures += 1;
                }
                stand_in::fail("", 0, 0);
                if !is_needed_to_release(&call) {
                    settle_at(&opened, &what).await;
                }
            }
        }
        assert!(failures > 50, "only {failures} refusals were felt");
        workload().await.unwrap();
    });
}

#[test]
fn a_fault_in_any_call_loses_the_device() {
    let calls = "cuEventCreate cuEventDestroy cuEventElapsedTime cuEventQuery cuEventRecord \
        cuFuncGetParamInfo cuGraphInstantiate cuGraphLaunch cuLaunchKernel cuMemAllocAsync \
        cuMemHostAlloc cuMemcpyDtoD cuMemcpyDtoH cuMemcpyHtoD cuModuleLoad cuStreamAddCallback \
        cuGraphCreate cuGraphAddKernelNode cuStreamWaitEvent cuStreamWaitValue";
    stand_in::run_each(&calls.split_whitespace().collect::<Vec<_>>(), async |call| {
        abort_on_panic();
        gpu();
        stand_in::fail(call, 1, 700);
        let error = workload().await.unwrap_err();
        assert!(matches!(error, Error::DeviceLost { code: Some(700), .. }), "{call}: {error}");
        assert_eq!(gpu().completed().await, Err(error));
    });
}

#[test]
fn a_failed_opening_leaves_nothing_and_can_be_tried_again() {
    stand_in::run(async {
        abort_on_panic();
        // This one starts the driver, and holds what all devices share.
        gpu();
        let held = || ["stream", "module", "pinned"].map(|kind| stand_in::live()[kind]);
        let before = held();
        let (mut refused, step) = (0, if stand_in::is_full_size() { 1 } else { 5 });
        while let Err(error) = {
            stand_in::fail("cu", refused + 1, UNKNOWN);
            Device::open("cuda:1")
        } {
            assert_eq!((error.code(), held()), (Some(UNKNOWN), before), "{error}");
            refused += step;
        }
        assert!(refused > before[0], "the refusals went on through the streams' creation");
    });
}

/// A host function holds its stream until the work before it has ended, so the end of that work
/// cannot be learned from the stream's going idle.
#[test]
fn work_whose_marker_was_refused_ends_before_later_work() {
    stand_in::run_each(&[false, true], async |is_shared| {
        let stream = if is_shared { gpu().default_stream() } else { stream_in(MODES[0]) };
        let _guard = stream.enter();
        let mut buffer = Buffer::<u8>::zeros(1).unwrap();
        let gate = Gate::hold(&stream).unwrap();
        stand_in::fail("cuEventRecord", 1, UNKNOWN);
        let fill = buffer.fill(1).unwrap();
        assert!(stand_in::failed().is_some() && !fill.query().unwrap());
        let later_gate = Gate::hold(&stream).unwrap();
        gate.open();
        fill.await.unwrap();

        stand_in::fail("cuEventRecord", 1, UNKNOWN);
        let host = stream.launch_host(|| ()).unwrap();
        let next = stream.launch_host(|| ()).unwrap();
        later_gate.open();
        assert_eq!(tokio::join!(host, next), (Ok(()), Ok(())));
    });
}

#[test]
fn the_driver_s_out_of_memory_is_ours() {
    stand_in::run(async {
        gpu().set_memory_limit(usize::MAX);
        let error = Buffer::<u8>::zeros(1 << 40).unwrap_err();
        assert!(matches!(error, Error::OutOfMemory { .. }), "{error}");
        stand_in::set_memory(1 << 22);
        let error = PinnedBuffer::<u8>::zeros(1 << 23).await.unwrap_err();
        assert!(matches!(error, Error::OutOfMemory { .. }), "{error}");

        // Spare blocks make way when the driver has less than the limit allows.
        drop(Buffer::<u8>::zeros(1 << 20).unwrap());
        stand_in::fail("cuMemAllocAsync", 1, 2);
        assert_eq!(Buffer::full(2, 7u8).unwrap().to_vec().await.unwrap(), [7, 7]);
        assert_eq!(stand_in::calls("cuMemFreeAsync"), 1);
    });
}
