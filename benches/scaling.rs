//! Costs that must stay flat at ten times the size. They are the crate's own, so the CPU device shows them.
//!
//! `cargo bench --bench scaling -- [allocations] [readers] [completed] [guards] [recorder] [graphs] [faults]`

#[path = "support/heap.rs"]
mod heap;
mod support;

use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Waker};

use cpu_time::{ProcessTime, ThreadTime};
use gpu_futures::testing::{Gate, fault};
use gpu_futures::trace::Recorder;
use gpu_futures::{Buffer, Device, GraphPool, Parameter, Result, Stream};
use heap::{HELD, PEAK};
use support::Goal::AtMost;
use support::{micros, quantile, report, rounds, wanted};

fn cpu() -> Device {
    Device::open("cpu").unwrap()
}

fn stream() -> Stream {
    Stream::new(&cpu()).unwrap()
}

/// This thread's microseconds, so that sharing a core does not count.
fn time(f: impl FnOnce()) -> f64 {
    let start = ThreadTime::now();
    f();
    micros(start.elapsed())
}

/// Compares the microseconds that `cost` gives at `size` and at a tenth of it. The target leaves
/// room for cache misses, and a cost that grows with the size gives 10.
async fn compare(what: &str, size: usize, cost: impl AsyncFn(usize) -> f64) {
    let mut medians = [0.0; 2];
    for (median, size) in medians.iter_mut().zip([size / 10, size]) {
        let mut samples = Vec::new();
        for _ in 0..rounds(5) {
            samples.push(cost(size).await);
            cpu().trim().await.unwrap();
        }
        *median = quantile(&mut samples, 0.5);
    }
    let [small, large] = medians;
    let what = format!("{what}: {size} ({large:.2} µs) over a tenth ({small:.2} µs)");
    report(&what, large / small, AtMost(3.0));
}

/// The spare blocks have the right size, but are busy on another stream, which is the worst case.
async fn allocation(spare: usize) -> f64 {
    const CALLS: usize = 200;
    let held = stream();
    let own = stream();
    let _gate = Gate::hold(&held).unwrap();
    drop(held.in_scope(|| Vec::from_iter((0..spare).map(|_| Buffer::<u8>::zeros(1024).unwrap()))));
    let mut live = Vec::with_capacity(CALLS);
    let allocate = || live.extend((0..CALLS).map(|_| Buffer::<u8>::zeros(1024).unwrap()));
    own.in_scope(|| time(allocate)) / CALLS as f64
}

/// `count` streams that wait for one gate.
fn held_streams(count: usize) -> (Gate, Vec<Stream>) {
    let held = stream();
    let streams = Vec::from_iter((0..count).map(|_| stream()));
    let gate = Gate::hold(&held).unwrap();
    streams.iter().for_each(|stream| stream.wait_stream(&held).unwrap());
    (gate, streams)
}

async fn read(readers: usize) -> f64 {
    let shared = Buffer::<u8>::zeros(8).unwrap();
    let mut copies = Buffer::zeros(8 * readers).unwrap().into_chunks(8).unwrap();
    let (_gate, streams) = held_streams(readers);
    let read = |(stream, copy): (&Stream, &mut Buffer<u8>)| {
        stream.in_scope(|| copy.copy_from(&shared)).unwrap();
    };
    time(|| streams.iter().zip(&mut copies).for_each(read)) / readers as f64
}

/// The slowest hundredth of the polls that it takes to visit every stream.
async fn poll(streams: usize) -> f64 {
    let _held = held_streams(streams);
    let mut completed = cpu().completed();
    let mut context = Context::from_waker(Waker::noop());
    let poll = |_| time(|| assert!(Pin::new(&mut completed).poll(&mut context).is_pending()));
    quantile(&mut Vec::from_iter((0..1000).map(poll)), 0.99)
}

async fn guard(count: usize) -> f64 {
    let stream = stream();
    let guards = Vec::from_iter((0..count).map(|_| stream.enter()));
    time(|| drop(guards)) / count as f64
}

/// Like [`compare`], and also compares the most bytes that the host held for each item.
async fn compare_with_memory(what: &str, size: usize, cost: impl AsyncFn(usize) -> f64) {
    compare(what, size, &cost).await;
    let mut each = [0.0; 2];
    for (each, size) in each.iter_mut().zip([size / 10, size]) {
        let before = HELD.load(Relaxed);
        PEAK.store(before, Relaxed);
        cost(size).await;
        *each = (PEAK.load(Relaxed) - before) as f64 / size as f64;
        cpu().trim().await.unwrap();
    }
    let [small, large] = each;
    report(&format!("  its memory: {large:.0} bytes over {small:.0}"), large / small, AtMost(3.0));
}

fn buffers(count: usize) -> Vec<Buffer<u8>> {
    Vec::from_iter((0..count).map(|_| Buffer::zeros(8).unwrap()))
}

/// The time that a capture of `f` takes for each of `count` items.
fn capture(count: usize, f: impl FnOnce() -> Result<()>) -> f64 {
    let stream = stream();
    time(|| drop(stream.capture(f).unwrap())) / count as f64
}

async fn live_temporaries(count: usize) -> f64 {
    capture(count, || buffers(count).iter_mut().try_for_each(|buffer| buffer.fill(1).map(drop)))
}

async fn chained_temporaries(count: usize) -> f64 {
    let next = |last: Buffer<u8>, _| {
        let mut next = Buffer::zeros(8)?;
        next.copy_from(&last).map(|_| next)
    };
    capture(count, || (0..count).try_fold(Buffer::zeros(8)?, next).map(drop))
}

/// Each fork is joined before the next begins, so each follows all earlier ones.
async fn forks(count: usize) -> f64 {
    let mut buffers = buffers(count);
    let forks = Vec::from_iter((0..count).map(|_| stream()));
    capture(count, || {
        let root = gpu_futures::current_stream()?;
        forks.iter().zip(&mut buffers).try_for_each(|(fork, buffer)| {
            fork.wait_stream(&root)?;
            fork.in_scope(|| buffer.fill(1))?;
            root.wait_stream(fork)
        })
    })
}

/// All forks begin behind one node, and are joined at the end.
async fn parallel_forks(count: usize) -> f64 {
    let mut buffers = buffers(count);
    let forks = Vec::from_iter((0..count).map(|_| stream()));
    capture(count, || {
        let root = gpu_futures::current_stream()?;
        let mut shared = Buffer::zeros(8)?;
        for (fork, buffer) in forks.iter().zip(&mut buffers) {
            fork.in_scope(|| buffer.copy_from(&shared))?;
        }
        forks.iter().try_for_each(|fork| root.wait_stream(fork))?;
        shared.fill(1).map(drop)
    })
}

async fn growing_graphs(count: usize) -> f64 {
    let pool = GraphPool::new(&cpu());
    let stream = stream();
    let graph = |len| pool.capture(&stream, || Buffer::<u8>::zeros(len).map(drop)).unwrap();
    time(|| drop(Vec::from_iter((1..=count).map(graph)))) / count as f64
}

async fn rebind(count: usize) -> f64 {
    let mut old = buffers(count);
    let mut new = buffers(count);
    let fill = || old.iter_mut().try_for_each(|buffer| buffer.fill(1).map(drop));
    let graph = stream().capture(fill).unwrap();
    let rebind = |(old, new): (&Buffer<u8>, &mut Buffer<u8>)| graph.rebind(old, new).unwrap();
    time(|| old.iter().zip(&mut new).for_each(rebind)) / count as f64
}

async fn set(count: usize) -> f64 {
    let mut buffer = Buffer::zeros(8).unwrap();
    let parameters = Vec::from_iter((0..count).map(|_| Parameter::new(0u8)));
    let fill = || parameters.iter().try_for_each(|it| it.fill(&mut buffer).map(drop));
    let graph = stream().capture(fill).unwrap();
    time(|| parameters.iter().for_each(|it| graph.set(it, 1).unwrap())) / count as f64
}

/// A held stream inherits a fault and is cleared, again and again, and then runs all of that.
async fn queued_faults(count: usize) -> f64 {
    let source = stream();
    let stream = stream();
    fault(&source).unwrap();
    source.completed().await.unwrap_err();
    let gate = Gate::hold(&stream).unwrap();
    let meter = ProcessTime::now();
    for _ in 0..count {
        stream.wait_stream(&source).unwrap();
        stream.clear_fault().unwrap();
    }
    gate.open();
    stream.completed().await.unwrap();
    micros(meter.elapsed()) / count as f64
}

async fn recorder() {
    for entries in [20_000, 200_000].map(rounds) {
        let recorder = Recorder::start(entries).unwrap();
        let mut buffer = Buffer::zeros(1).unwrap();
        (0..entries).for_each(|_| drop(buffer.fill(1u8).unwrap()));
        cpu().completed().await.unwrap();
        let before = HELD.load(Relaxed);
        PEAK.store(before, Relaxed);
        recorder.finish(std::io::sink()).unwrap();
        let each = (PEAK.load(Relaxed) - before) as f64 / entries as f64;
        report(
            &format!("Recorder::finish: bytes for each of {entries} entries"),
            each,
            AtMost(32.0),
        );
    }
}

#[tokio::main]
async fn main() {
    let _guard = stream().enter();
    if wanted("allocations") {
        compare("allocation among spare blocks", 100_000, allocation).await;
    }
    if wanted("readers") {
        compare("read among pending reads", 50_000, read).await;
    }
    if wanted("completed") {
        compare("poll of completed among streams", 10_000, poll).await;
    }
    if wanted("guards") {
        compare("drop of a guard in a Vec", 100_000, guard).await;
    }
    if wanted("graphs") {
        compare_with_memory("buffer alive in a capture", 10_000, live_temporaries).await;
        compare_with_memory("temporary in a chain", 30_000, chained_temporaries).await;
        compare_with_memory("fork in a capture, in turn", 3000, forks).await;
        compare_with_memory("fork in a capture, side by side", 3000, parallel_forks).await;
        compare_with_memory("growing graph in a pool", 3000, growing_graphs).await;
        compare_with_memory("rebind of each buffer", 3000, rebind).await;
        compare_with_memory("set of each parameter", 3000, set).await;
    }
    if wanted("faults") {
        compare_with_memory("queued fault and clear", 10_000, queued_faults).await;
    }
    if wanted("recorder") {
        recorder().await;
    }
}
