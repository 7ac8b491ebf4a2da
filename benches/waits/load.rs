//! Many streams, many launches, and long waits.

use std::time::{Duration, Instant};

use futures::future::{join_all, try_join_all};
use gpu_futures::WaitMode;

use super::support::Goal::{AtLeast, AtMost};
use super::support::{Meter, median_seconds, micros, quantile, report, rounds, size};
use super::ways::{Bench, Way, launch};

const STREAMS: usize = 64;

/// Awaits a second and cores, with a task on each stream.
async fn rate(bench: &Bench, way: Way, nanos: u64, kernels: usize) -> (f64, f64) {
    let lanes: Vec<_> = (0..STREAMS).map(|_| bench.lane(way)).collect();
    let (meter, end) = (Meter::start(), Instant::now() + Duration::from_millis(rounds(500) as u64));
    let tasks = lanes.into_iter().map(|lane| {
        tokio::spawn(async move {
            let mut count = 0;
            while Instant::now() < end {
                lane.round_trip(nanos, kernels).await;
                count += 1;
            }
            // Kept, so that destroying streams is not timed.
            (count, lane)
        })
    });
    let done = try_join_all(tasks).await.unwrap();
    (f64::from(done.iter().map(|done| done.0).sum::<u32>()) / meter.seconds(), meter.cores())
}

pub async fn fan_out(bench: &Bench) {
    let rows = [
        ("empty", 0, 1, 1.0),
        ("two of 200 us", 200_000, 2, 1.0),
        ("200 us", 200_000, 1, 4.0),
        ("5 ms", 5_000_000, 1, 7.0),
    ];
    for (work, nanos, kernels, factor) in rows {
        let mut ours = 0.0;
        for way in bench.ways() {
            let (rate, cores) = rate(bench, way, nanos, kernels).await;
            println!(
                "64 streams, {work}, {}: {:.1} thousand a second, {cores:.2} cores",
                way.name(),
                rate / 1e3
            );
            if way == Way::DEFAULT {
                ours = rate;
                if work == "5 ms" {
                    report("64 streams, 5 ms: cores", cores, AtMost(0.5));
                }
            } else if way == Way::Peer {
                report(
                    &format!("64 streams, {work}: rate over cuda-async's"),
                    ours / rate,
                    AtLeast(factor),
                );
            }
        }
    }
}

pub async fn ignored_launches(bench: &Bench) {
    let launches = size(50_000);
    let (stream, bare) = (bench.stream(WaitMode::Adaptive), bench.bare());
    let ours = median_seconds(5, async || {
        stream.in_scope(|| (0..launches).for_each(|_| drop(launch(&bench.kernel, 0))));
        stream.synchronize().unwrap();
    })
    .await;
    let raw = median_seconds(5, async || {
        (0..launches).for_each(|_| bare.launch(0));
        bare.block();
    })
    .await;
    println!(
        "ignored launches: the crate adds {:.0} ns to each",
        (ours - raw) * 1e9 / launches as f64
    );
    if bench.gpu.is_some() {
        report("ignored launches: time over cuLaunchKernel's", ours / raw, AtMost(1.15));
    }
}

/// The 99th percentile of how late a 1 ms timer fires, in microseconds.
async fn heartbeat() -> f64 {
    let (mut ticks, mut late) = (tokio::time::interval(Duration::from_millis(1)), Vec::new());
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
    for _ in 0..rounds(2000) {
        late.push(micros(ticks.tick().await.elapsed()));
    }
    quantile(&mut late, 0.99)
}

/// Needs a runtime of one thread.
pub async fn heartbeat_beside_waits(bench: &Bench) {
    let idle = heartbeat().await;
    let lanes: Vec<_> = (0..STREAMS).map(|_| bench.lane(Way::DEFAULT)).collect();
    let waits = tokio::spawn(async move {
        loop {
            join_all(lanes.iter().map(|lane| lane.round_trip(5_000_000, 1))).await;
        }
    });
    let busy = tokio::spawn(heartbeat()).await.unwrap();
    waits.abort();
    println!("heartbeat p99: {idle:.0} us idle, {busy:.0} us beside 64 joined waits");
    report("heartbeat: us above an idle runtime's", busy - idle, AtMost(200.0));
}

pub async fn long_wait(bench: &Bench) {
    let lane = bench.lane(Way::DEFAULT);
    let meter = Meter::start();
    lane.round_trip(3_000_000_000, 1).await;
    report("a wait of 3 s: cores", meter.cores(), AtMost(0.02));

    tokio::time::sleep(Duration::from_millis(50)).await;
    if let Some(before) = reactor_sleeps() {
        tokio::time::sleep(Duration::from_secs(1)).await;
        report(
            "nothing in flight: the reactor's wake-ups in 1 s",
            reactor_sleeps().unwrap() - before,
            AtMost(0.0),
        );
    }
}

/// How often the reactor has gone to sleep, where Linux tells.
fn reactor_sleeps() -> Option<f64> {
    let mut threads = std::fs::read_dir("/proc/self/task").ok()?.flatten();
    let status = threads.find_map(|thread| {
        std::fs::read_to_string(thread.path().join("status"))
            .ok()
            .filter(|s| s.contains("gpu-reactor"))
    })?;
    status
        .lines()
        .find_map(|line| line.strip_prefix("voluntary_ctxt_switches:")?.trim().parse().ok())
}
