//! What ruins a capture, and how a graph runs.

use super::raw::*;

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;
const CAPTURE_UNSUPPORTED: u32 = 900;
const CAPTURE_INVALIDATED: u32 = 901;

/// How a capture in `mode` ends if another thread makes `call` meanwhile.
fn capture_beside(gpu: Gpu, mode: u32, call: impl FnOnce() + Send + 'static) -> u32 {
    let [stream] = streams();
    cu!(cuStreamBeginCapture_v2(stream, mode));
    launch(gpu.count, stream, 0);
    assert!(gpu.start(call).returns());
    status!(cuStreamEndCapture(stream, [0usize].as_mut_ptr()))
}

#[test]
fn a_query_ruins_a_global_capture_unless_its_thread_is_relaxed() {
    run(|gpu| {
        let event = event();
        let refused = move || assert_eq!(status!(cuEventQuery(event)), CAPTURE_UNSUPPORTED);
        assert_eq!(capture_beside(gpu, GLOBAL, refused), CAPTURE_INVALIDATED);
        assert_eq!(capture_beside(gpu, RELAXED, move || cu!(cuEventQuery(event))), 0);
        let relaxed = move || {
            cu!(cuThreadExchangeStreamCaptureMode([RELAXED].as_mut_ptr()));
            cu!(cuEventQuery(event));
        };
        assert_eq!(capture_beside(gpu, GLOBAL, relaxed), 0);
    });
}

#[test]
fn synchronizing_the_context_ruins_even_a_relaxed_capture() {
    run(|gpu| {
        let refused = || assert_eq!(status!(cuCtxSynchronize()), CAPTURE_UNSUPPORTED);
        assert_eq!(capture_beside(gpu, RELAXED, refused), CAPTURE_INVALIDATED);
    });
}

#[test]
fn the_launches_of_one_graph_run_in_turn_and_outlive_it() {
    run(|gpu| {
        let ([held, other], word, counted) = (streams(), Word::new(), Word::new());
        let mut graph = 0usize;
        cu!(cuStreamBeginCapture_v2(other, RELAXED));
        launch(gpu.count, other, counted.0);
        cu!(cuStreamEndCapture(other, &raw mut graph));
        let executable = made!(cuGraphInstantiateWithFlags(graph, 0u64));
        word.hold(held);
        [held, other].into_iter().for_each(|stream| cu!(cuGraphLaunch(executable, stream)));
        cu!(cuGraphExecDestroy(executable));
        let second = record(other);
        assert!(stay_pending(&[second]));
        drop(word);
        assert!(ends(second) && counted.get() == 2);
    });
}
