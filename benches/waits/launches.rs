//! Submissions that nobody waits for one by one.

use std::ffi::c_void;
use std::time::Instant;

use gpu_futures::cuda::cudarc::driver::result;
use gpu_futures::{Buffer, LaunchConfig, WaitMode};

use super::support::Goal::AtMost;
use super::support::{median_seconds, note, quantile, report, rounds, size};
use super::ways::Bench;
use super::work::THREE_BUFFERS;

/// The nanoseconds that one launch takes.
struct Times {
    same_buffers: f64,
    changing_buffers: f64,
    bare_with_event: f64,
    bare: f64,
}

pub async fn ignored(bench: &Bench) {
    let launches = size(4000);
    let kernel = &bench.three_buffers;
    let function = bench.gpu.module.load_function(THREE_BUFFERS).unwrap();
    let stream = bench.stream(WaitMode::Adaptive);
    let bare = bench.gpu.stream();
    let _guard = stream.enter();
    let [a, b] = [(); 2].map(|()| Buffer::<f32>::zeros(1).unwrap());
    let mut targets = [(); 2].map(|()| Buffer::<f32>::zeros(1).unwrap());

    // With two targets in turn, each launch stays the last write of its target, and needs an event.
    let mut ours = |alternates: bool| {
        for index in 0..launches {
            let c = &mut targets[index & usize::from(alternates)];
            // SAFETY: the kernel takes three pointers and touches no memory.
            unsafe { kernel.launch(LaunchConfig::new([1; 3], [1; 3]), (&a, &b, c)) }.unwrap();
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
    let mut all = || Times {
        same_buffers: nanos_each(&mut || ours(false)),
        changing_buffers: nanos_each(&mut || ours(true)),
        bare_with_event: nanos_each(&mut || raw(true)),
        bare: nanos_each(&mut || raw(false)),
    };
    let times: Vec<_> = (0..rounds(61)).map(|_| all()).collect();
    let median = |figure: fn(&Times) -> f64| {
        quantile(&mut times.iter().map(figure).collect::<Vec<_>>(), 0.5)
    };
    println!(
        "ignored launches: {:.0} ns for cuLaunchKernel, {:.0} for the crate, {:.0} for an event",
        median(|times| times.bare),
        median(|times| times.same_buffers - times.bare),
        median(|times| times.bare_with_event - times.bare),
    );
    let what = "ignored launches of three buffers: time over cuLaunchKernel's";
    report(what, median(|times| times.same_buffers / times.bare), AtMost(1.1));
    note("the same with two targets in turn", median(|times| times.changing_buffers / times.bare));
    note("cuLaunchKernel with an event", median(|times| times.bare_with_event / times.bare));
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
