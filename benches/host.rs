//! What needs no GPU: host functions, guards, and very many waiters.
//!
//! `cargo bench --bench host -- [functions] [guards] [waiters] [tracing]`

mod support;

use std::hint::black_box;
use std::pin::Pin;
use std::task::{Context, Waker};
use std::time::Instant;

use cpu_time::ThreadTime;
use futures::future::try_join_all;
use gpu_futures::testing::Gate;
use gpu_futures::{Device, Stream, current_stream};
use support::Goal::{AtLeast, AtMost};
use support::{median_seconds, micros, quantile, report, rounds, wanted};
use tokio::task::spawn_blocking;

tokio::task_local!(static LOCAL: Stream);

fn cpu_stream() -> Stream {
    Stream::new(&Device::open("cpu").unwrap()).unwrap()
}

async fn host_functions() {
    const CALLS: usize = 10_000;
    let stream = cpu_stream();
    let ours =
        median_seconds(CALLS, async || stream.launch_host(|| ()).unwrap().await.unwrap()).await;
    let theirs = median_seconds(CALLS, async || spawn_blocking(|| ()).await.unwrap()).await;
    report("launch_host and await: time over spawn_blocking's", ours / theirs, AtMost(1.0));

    let ours = median_seconds(15, async || {
        (0..CALLS).for_each(|_| drop(stream.launch_host(|| ()).unwrap()));
        stream.completed().await.unwrap();
    });
    let theirs = median_seconds(15, async || {
        for handle in (0..CALLS).map(|_| spawn_blocking(|| ())).collect::<Vec<_>>() {
            handle.await.unwrap();
        }
    });
    let ours = ours.await;
    let theirs = theirs.await;
    report("launch_host pipelined: rate over spawn_blocking's", theirs / ours, AtLeast(2.0));
}

/// This thread's nanoseconds for each call, in the best of nine runs, so that sharing a core does not count.
fn nanos_each(mut f: impl FnMut()) -> f64 {
    const CALLS: u32 = 200_000;
    let mut samples = [0.0; 9].map(|_| {
        let start = ThreadTime::now();
        (0..CALLS).for_each(|_| f());
        micros(start.elapsed()) * 1e3 / f64::from(CALLS)
    });
    quantile(&mut samples, 0.0)
}

/// The cost of a guard and of a read, with a stream already current.
fn guard_costs(stream: &Stream) -> [f64; 2] {
    let enter = nanos_each(|| drop(black_box(stream.enter())));
    let _guard = stream.enter();
    [enter, nanos_each(|| drop(black_box(current_stream())))]
}

async fn guards() {
    let stream = cpu_stream();
    let scope = nanos_each(|| LOCAL.sync_scope(black_box(stream.clone()), || black_box(())));
    let read = LOCAL.sync_scope(stream.clone(), || nanos_each(|| drop(black_box(LOCAL.get()))));
    println!("task_local! of a Stream: {scope:.1} ns for a scope, {read:.1} ns for a read");

    let in_bare_task = || tokio::spawn(async { guard_costs(&cpu_stream()) });
    let scoped = stream.spawn(async { guard_costs(&cpu_stream()) }).await.unwrap();
    let bare = in_bare_task().await.unwrap();
    for (place, [enter, current]) in [("a scope", scoped), ("a bare task", bare)] {
        report(
            &format!("guard in {place} ({enter:.1} ns): over task_local's"),
            enter / scope,
            AtMost(3.0),
        );
        report(
            &format!("current_stream in {place} ({current:.1} ns): over task_local's"),
            current / read,
            AtMost(3.0),
        );
    }

    let crowd =
        try_join_all((0..16).map(|_| spawn_blocking(|| guard_costs(&cpu_stream())))).await.unwrap();
    for (index, what) in ["guard", "current_stream"].into_iter().enumerate() {
        let cost = quantile(&mut crowd.iter().map(|costs| costs[index]).collect::<Vec<_>>(), 0.5);
        report(
            &format!("{what} with 16 threads: over one thread's"),
            cost / bare[index],
            AtMost(1.1),
        );
    }
}

/// What a launch pays for tracing and the recorder when neither is on: two loads.
async fn tracing_off() {
    let stream = cpu_stream();
    let recording = std::sync::atomic::AtomicBool::new(false);
    let is_on = || black_box(&recording).load(std::sync::atomic::Ordering::Relaxed);
    let checks = nanos_each(|| _ = black_box(is_on() || tracing::enabled!(tracing::Level::WARN)));
    let kernel =
        gpu_futures::Kernel::builder("idle").cpu(|| ()).load(stream.device()).await.unwrap();
    let _guard = stream.enter();
    let config = gpu_futures::LaunchConfig::for_len(1);
    // SAFETY: a CPU body.
    let launch = nanos_each(|| drop(unsafe { kernel.launch(config, ()) }));
    report(
        &format!("tracing with no subscriber: per cent of a launch ({launch:.0} ns)"),
        100.0 * checks / launch,
        AtMost(2.0),
    );
}

/// A figure of this process from Linux, or NaN elsewhere.
fn status(field: &str) -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next());
    value.and_then(|value| value.parse().ok()).unwrap_or(f64::NAN)
}

async fn waiters() {
    let device = Device::best().unwrap();
    let held = Stream::new(&device).unwrap();
    let other = Stream::new(&device).unwrap();
    let round_trip =
        || median_seconds(500, async || other.launch_host(|| ()).unwrap().await.unwrap());

    let gate = Gate::hold(&held).unwrap();
    let before = status("VmRSS:");
    for _ in 0..1_000_000 {
        let gave_up = Pin::new(&mut held.completed()).poll(&mut Context::from_waker(Waker::noop()));
        assert!(gave_up.is_pending());
    }
    report(
        "a million abandoned waits: growth in MiB",
        (status("VmRSS:") - before) / 1024.0,
        AtMost(0.5),
    );
    drop(gate);

    let alone = round_trip().await;
    for count in [100_000, 1_000_000].map(|count| rounds(count) as u32) {
        let gate = Gate::hold(&held).unwrap();
        let before = status("VmRSS:");
        let start = Instant::now();
        let tasks: Vec<_> = (0..count).map(|_| tokio::spawn(held.completed())).collect();
        // Tasks start in order, so all of them are waiting once this one has run.
        tokio::spawn(async {}).await.unwrap();
        let started = start.elapsed();
        let bytes = (status("VmRSS:") - before) * 1024.0 / f64::from(count);
        let beside = round_trip().await / alone;
        let threads = status("Threads:");
        let start = Instant::now();
        gate.open();
        for task in tasks {
            task.await.unwrap().unwrap();
        }
        let nanos = micros(started + start.elapsed()) * 1e3 / f64::from(count);
        println!(
            "{count} waiters: {nanos:.0} ns and {bytes:.0} bytes each with their tasks, {threads} threads, \
             another stream's round trip {beside:.2} times its usual"
        );
    }
}

#[tokio::main]
async fn main() {
    if wanted("waiters") {
        waiters().await;
    }
    if wanted("functions") {
        host_functions().await;
    }
    if wanted("tracing") {
        tracing_off().await;
    }
    if wanted("guards") {
        guards().await;
    }
}
