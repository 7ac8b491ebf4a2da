//! Submissions that nobody waits for one by one.

use std::ffi::c_void;
use std::time::Instant;

use gpu_futures::cuda::cudarc::driver::result;
use gpu_futures::{Buffer, LaunchConfig, WaitMode};

use super::support::Goal::AtMost;
use super::support::{median_seconds, quantile, report, rounds, size};
use super::ways::Bench;
use super::work::THREE_BUFFERS;

pub async fn ignored(bench: &Bench) {
    let launches = size(4000);
    let kernel = &bench.three_buffers;
    let function = bench.gpu.module.load_function(THREE_BUFFERS).unwrap();
    let stream = bench.stream(WaitMode::Adaptive);
    let bare = bench.gpu.stream();
    let _guard = stream.enter();
    let [a, b, mut c] = [(); 3].map(|()| Buffer::<f32>::zeros(1).unwrap());

    let mut ours = || {
        for _ in 0..launches {
            // SAFETY: the kernel takes three pointers and touches no memory.
            unsafe { kernel.launch(LaunchConfig::new([1; 3], [1; 3]), (&a, &b, &mut c)) }.unwrap();
        }
        stream.synchronize().unwrap();
    };
    let raw = |with_event: bool| {
        bench.gpu.context.bind_to_thread().unwrap();
        let function = function.cu_function();
        let stream = bare.stream.cu_stream();
        let one = (1, 1, 1);
        let mut null = 0u64;
        let mut args = [(&raw mut null).cast::<c_void>(); 3];
        for _ in 0..launches {
            // SAFETY: as above, and the stream is live.
            unsafe { result::launch_kernel(function, one, one, 0, stream, &mut args) }.unwrap();
            with_event.then(|| bare.record());
        }
        bare.block();
    };
    let nanos_each = |run: &mut dyn FnMut()| {
        let start = Instant::now();
        run();
        start.elapsed().as_secs_f64() * 1e9 / launches as f64
    };
    let mut all =
        || [nanos_each(&mut ours), nanos_each(&mut || raw(true)), nanos_each(&mut || raw(false))];
    let times: Vec<_> = (0..rounds(61)).map(|_| all()).collect();
    let median = |figure: fn([f64; 3]) -> f64| {
        quantile(&mut times.iter().copied().map(figure).collect::<Vec<_>>(), 0.5)
    };
    println!(
        "ignored launches: {:.0} ns for cuLaunchKernel, {:.0} for the event, {:.0} for the crate",
        median(|[_, _, bare]| bare),
        median(|[_, with_event, bare]| with_event - bare),
        median(|[ours, with_event, _]| ours - with_event),
    );
    let what = "ignored launches of three buffers: time over cuLaunchKernel's";
    report(what, median(|[ours, _, bare]| ours / bare), AtMost(1.15));
}

pub async fn host_functions(bench: &Bench) {
    // Few enough to fit in a stream's queue.
    const QUEUED: usize = 200;
    if bench.is_simulated() {
        return println!("host functions: the clock driver cannot hold a stream");
    }
    let stream = bench.stream(WaitMode::Adaptive);
    let singly = median_seconds(201, async || stream.launch_host(|| ()).unwrap().await.unwrap());
    println!("host functions: {:.0} us each, awaited singly", singly.await * 1e6);
    let queued = median_seconds(9, async || {
        (0..QUEUED).for_each(|_| drop(stream.launch_host(|| ()).unwrap()));
        stream.completed().await.unwrap();
    });
    report("queued host functions: us each", queued.await * 1e6 / QUEUED as f64, AtMost(100.0));
}
