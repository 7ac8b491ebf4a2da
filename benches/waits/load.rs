//! Many streams, and long waits.

use std::time::{Duration, Instant};

use futures::future::try_join_all;

use super::runs::Runs;
use super::support::Goal::{AtLeast, AtMost};
use super::support::{Meter, note, report, rounds};
use super::ways::{Bench, Way};
use super::work::{Job, Round, is_row_wanted};

pub const STREAMS: usize = 64;

/// Awaits a second and cores, with a task on each stream.
async fn rate(bench: &Bench, way: Way, round: &Round) -> (f64, f64) {
    let lanes: Vec<_> = (0..STREAMS).map(|_| (bench.lane(way), round.clone())).collect();
    let meter = Meter::start();
    let end = Instant::now() + Duration::from_millis(rounds(500) as u64);
    let tasks = lanes.into_iter().map(|(lane, round)| {
        tokio::spawn(async move {
            let mut count = 0;
            while Instant::now() < end {
                lane.round_trip(&round).await;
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
        ("empty", Round::of([Job::spin(0)]), 1.0),
        ("20 us", Round::of([Job::spin(20)]), 1.0),
        ("two of 200 us", Round::of([Job::spin(200); 2]), 1.0),
        ("200 us", Round::of([Job::spin(200)]), 4.0),
        ("5 ms", Round::of([Job::spin(5000)]), 7.0),
    ];
    let ways = bench.ways(&[Way::SPIN, Way::POLL, Way::QueryAndYield]);
    for (work, round, factor) in rows.into_iter().filter(|row| is_row_wanted(row.0)) {
        let runs = Runs::measure(&ways, async |way| rate(bench, way, &round).await).await;
        for &way in &ways {
            let name = way.name();
            let thousands = runs.median(way, |(rate, _)| rate / 1e3);
            let cores = runs.median(way, |(_, cores)| *cores);
            println!(
                "64 streams, {work}, {name}: {thousands:.1} thousand a second, {cores:.2} cores"
            );
        }
        let over = |rival| runs.ratio(Way::DEFAULT, rival, |(rate, _)| *rate);
        let what = |figure| format!("64 streams, {work}: {figure}");
        if let Some(ratio) = over(Way::Peer) {
            report(&what("rate over cuda-async's"), ratio, AtLeast(factor));
        }
        for way in [Way::Cudarc, Way::QueryAndYield] {
            if let Some(ratio) = runs.ratio(way, Way::Peer, |(rate, _)| *rate) {
                note(&format!("{}, {}", what("rate over cuda-async's"), way.name()), ratio);
            }
        }
        let worst = [Way::SPIN, Way::POLL].into_iter().filter_map(over).fold(f64::MAX, f64::min);
        report(&what("rate over the best other mode's"), worst, AtLeast(0.85));
    }
}

pub async fn long_wait(bench: &Bench) {
    let lane = bench.lane(Way::DEFAULT);
    let meter = Meter::start();
    lane.round_trip(&Round::of([Job::spin(3_000_000)])).await;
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
