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

#[test]
fn an_update_changes_later_launches_and_not_one_that_is_pending() {
    /// `CUDA_KERNEL_NODE_PARAMS_v2`.
    #[repr(C)]
    struct KernelNode(usize, [u32; 7], *const *const usize, [usize; 3]);

    run(|gpu| {
        let ([stream], [word, first, second]) = (streams(), [(); 3].map(|()| Word::new()));
        let args = [[&raw const first.0], [&raw const second.0]];
        let [before, after] = args
            .each_ref()
            .map(|args| KernelNode(gpu.count, [1, 1, 1, 1, 1, 1, 0], args.as_ptr(), [0; 3]));
        let graph = made!(cuGraphCreate(0u32));
        let node = made!(cuGraphAddKernelNode_v2(graph, 0usize, 0usize, &raw const before));
        let executable = made!(cuGraphInstantiateWithFlags(graph, 0u64));
        word.hold(stream);
        cu!(cuGraphLaunch(executable, stream));
        cu!(cuGraphExecKernelNodeSetParams_v2(executable, node, &raw const after));
        cu!(cuGraphLaunch(executable, stream));
        let end = record(stream);
        assert!(stay_pending(&[end]));
        drop(word);
        assert!(ends(end));
        assert_eq!([first.get(), second.get()], [1, 2]);
    });
}

#[test]
fn work_on_the_null_stream_ruins_the_capture_of_a_blocking_stream() {
    const CAPTURE_IMPLICIT: u32 = 906;
    run(|_| {
        let (blocking, memory) = (made!(cuStreamCreate(0u32)), made!(cuMemAlloc_v2(1usize)));
        cu!(cuStreamBeginCapture_v2(blocking, RELAXED));
        assert_eq!(status!(cuMemsetD8Async(memory, 0u8, 1usize, 0usize)), CAPTURE_IMPLICIT);
        assert_eq!(
            status!(cuStreamEndCapture(blocking, [0usize].as_mut_ptr())),
            CAPTURE_INVALIDATED
        );
    });
}
