//! One task that launches a kernel and waits, over and over: how late, and at what cost.

use std::time::Instant;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::support::Goal::AtMost;
use super::support::{Meter, micros, quantile, report, rounds};
use super::ways::{Bench, Lane, Way};

const WARM_UP: usize = 24;
const MILLIS_PER_CELL: usize = 400;

/// The kernels' lengths in microseconds, in turn.
fn workloads() -> Vec<(&'static str, Vec<u64>)> {
    let mut rng = StdRng::seed_from_u64(1);
    vec![
        ("empty", vec![0]),
        ("20 us", vec![20]),
        ("200 us", vec![200]),
        ("2 ms", vec![2000]),
        ("20 ms", vec![20_000]),
        ("20 us and 2 ms", vec![20, 2000]),
        ("random", (0..997).map(|_| rng.random_range(200..5000)).collect()),
    ]
}

#[derive(Clone, Copy)]
struct Cell {
    median: f64,
    p99: f64,
    cores: f64,
    /// The medians of the even and the odd rounds, which tell alternating kernels apart.
    halves: [f64; 2],
}

async fn measure(lane: Lane, lengths: Vec<u64>) -> Cell {
    let mut lengths = lengths.into_iter().cycle();
    for length in lengths.by_ref().take(WARM_UP) {
        lane.round_trip(length * 1000, 1).await;
    }
    let (meter, mut late) = (Meter::start(), Vec::new());
    let (least, seconds) = (rounds(40), rounds(MILLIS_PER_CELL) as f64 / 1e3);
    for length in lengths {
        let start = Instant::now();
        lane.round_trip(length * 1000, 1).await;
        late.push(micros(start.elapsed()) - length as f64);
        if late.len() >= least && meter.seconds() > seconds {
            break;
        }
    }
    let cores = meter.cores();
    let half =
        |skip| quantile(&mut late.iter().copied().skip(skip).step_by(2).collect::<Vec<_>>(), 0.5);
    let halves = [half(0), half(1)];
    Cell { median: quantile(&mut late, 0.5), p99: quantile(&mut late, 0.99), cores, halves }
}

pub async fn run(bench: &Bench) {
    let mut cells = Vec::new();
    println!("device,way,work,median_us,p99_us,cores");
    for way in bench.ways() {
        for (work, lengths) in workloads() {
            let cell = tokio::spawn(measure(bench.lane(way), lengths)).await.unwrap();
            let (device, Cell { median, p99, cores, .. }) = (bench.kernel.device(), cell);
            println!("{device},{},{work},{median:.1},{p99:.0},{cores:.3}", way.name());
            cells.push((way, work, cell));
        }
    }

    let find = |way, work| cells.iter().find(|c| (c.0, c.1) == (way, work)).map(|c| c.2);
    let compare = |work, rival: Way, bound| {
        if let Some((ours, theirs)) = find(Way::DEFAULT, work).zip(find(rival, work)) {
            let what = format!("{work}: lateness over {}'s", rival.name());
            report(&what, ours.median / theirs.median, AtMost(bound));
        }
    };
    compare("empty", Way::Blocking, 1.15);
    compare("20 us", Way::Blocking, 1.3);
    compare("200 us", Way::Blocking, 1.3);
    compare("2 ms", Way::Peer, 0.4);
    compare("20 ms", Way::Peer, 0.4);
    compare("random", Way::Peer, 1.5);
    for (half, rival, bound) in [(0, Way::Blocking, 1.3), (1, Way::Peer, 0.4)] {
        let mixed = "20 us and 2 ms";
        if let Some((ours, theirs)) = find(Way::DEFAULT, mixed).zip(find(rival, mixed)) {
            let what = format!(
                "{mixed}, the {}: lateness over {}'s",
                ["short", "long"][half],
                rival.name()
            );
            report(&what, ours.halves[half] / theirs.halves[half], AtMost(bound));
        }
    }
    for (work, bound) in [
        ("200 us", 0.5),
        ("2 ms", 0.15),
        ("20 ms", 0.06),
        ("20 us and 2 ms", 0.15),
        ("random", 0.25),
    ] {
        report(&format!("{work}: cores"), find(Way::DEFAULT, work).unwrap().cores, AtMost(bound));
    }
}
