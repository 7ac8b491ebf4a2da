//! Events, callbacks, and what a fault does to them.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use super::raw::*;

#[test]
fn a_query_follows_the_latest_record_and_a_wait_does_not() {
    run(|_| {
        let ([held, waiting, idle], word, event) = (streams(), Word::new(), event());
        assert_eq!(status!(cuEventQuery(event)), 0, "it was never recorded");
        word.hold(held);
        cu!(cuEventRecord(event, held));
        cu!(cuStreamWaitEvent(waiting, event, 0u32));
        let behind = record(waiting);
        assert!(stay_pending(&[event, behind]));
        cu!(cuEventRecord(event, idle));
        assert!(ends(event) && stay_pending(&[behind]));
        drop(word);
        assert!(ends(behind));
    });
}

#[test]
fn elapsed_time_is_signed_and_needs_two_timed_records() {
    const INVALID_HANDLE: u32 = 400;
    run(|_| {
        let ([stream], word, mut ms) = (streams(), Word::new(), f32::NAN);
        let [first, second, unrecorded] = [(); 3].map(|()| made!(cuEventCreate(0u32)));
        let mut elapsed = |from: usize, to: usize| {
            let status = status!(cuEventElapsedTime(&raw mut ms, from, to));
            if status == 0 { Ok(ms) } else { Err(status) }
        };
        cu!(cuEventRecord(first, stream));
        word.hold(stream);
        cu!(cuEventRecord(second, stream));
        assert!(stay_pending(&[second]));
        assert_eq!(elapsed(first, second), Err(NOT_READY));
        assert_eq!(elapsed(unrecorded, second), Err(INVALID_HANDLE));
        assert_eq!(elapsed(record(stream), second), Err(INVALID_HANDLE));
        drop(word);
        assert!(ends(second) && elapsed(second, first).unwrap() < 0.0);
        assert_eq!(elapsed(first, first), Ok(0.0));
    });
}

#[test]
fn after_a_trap_everything_fails_and_only_a_callback_fires() {
    const LAUNCH_FAILED: u32 = 719;
    static CALLBACK: AtomicU32 = AtomicU32::new(0);
    static HOST_FUNCTION: AtomicU32 = AtomicU32::new(0);
    extern "C" fn host_function(_: usize) {
        HOST_FUNCTION.store(1, SeqCst);
    }
    run(|gpu| {
        let ([stream, idle], word) = (streams(), Word::new());
        let finished = record(idle);
        assert!(ends(finished));
        word.hold(stream);
        launch(gpu.trap, stream, 0);
        cu!(cuLaunchHostFunc(stream, host_function as extern "C" fn(_), 0usize));
        add_callback(stream, &CALLBACK);
        drop(word);
        assert!(happens(|| status!(cuEventQuery(finished)) == LAUNCH_FAILED));
        assert_eq!(status!(cuStreamQuery(idle)), LAUNCH_FAILED);
        assert!(happens(|| CALLBACK.load(SeqCst) == LAUNCH_FAILED + 1));
        assert_eq!(HOST_FUNCTION.load(SeqCst), 0);
    });
}

#[test]
fn a_shared_event_keeps_no_time() {
    const INVALID_VALUE: u32 = 1;
    run(|_| {
        let (mut event, mut handle) = (0usize, [0u8; 64]);
        assert_eq!(status!(cuEventCreate(&raw mut event, 4u32)), INVALID_VALUE);
        cu!(cuEventCreate(&raw mut event, 6u32));
        cu!(cuIpcGetEventHandle(&raw mut handle, event));
    });
}
