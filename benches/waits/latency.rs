//! One task that queues work and waits, over and over: how late, and at what cost.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::runs::Runs;
use super::support::Goal::AtMost;
use super::support::{Meter, median_seconds, micros, note, quantile, report, rounds};
use super::ways::{Bench, Lane, Way};
use super::work::{self, Job, Round, UPLOADS};

const WARM_UP: usize = 24;
const MILLIS_PER_CELL: usize = 400;

/// Each entry has a row, the way that the default is compared with, the bound on the ratio of their
/// lateness, and the bound on the default's cores.
const TARGETS: [(&str, Way, f64, f64); 13] = [
    ("empty", Way::Blocking, 1.1, 1.09),
    ("20 us", Way::Blocking, 1.15, 1.09),
    ("200 us", Way::Blocking, 1.3, 0.51),
    ("2 ms", Way::Blocking, 1.5, 0.09),
    ("20 ms", Way::Blocking, 2.0, 0.05),
    ("20 us and 2 ms", Way::Peer, 1.0, 0.4),
    ("2 ms ± 5%", Way::Peer, 0.5, 0.22),
    ("growing", Way::Peer, 0.5, 0.2),
    ("mixed", Way::Peer, 0.4, 0.15),
    ("mixed and queued", Way::Peer, 0.4, 0.15),
    ("mixed and busy meanwhile", Way::Peer, 0.4, 0.15),
    ("random", Way::Peer, 1.0, 0.3),
    ("random with estimates", Way::Peer, 0.4, 0.15),
];

struct Cell {
    median: f64,
    p99: f64,
    /// Without the time in which the task computes.
    cores: f64,
}

async fn measure(lane: Lane, row: Vec<Round>) -> Cell {
    let mut row = row.iter().cycle();
    for round in row.by_ref().take(WARM_UP) {
        lane.round_trip(round).await;
    }
    let meter = Meter::start();
    let mut late = Vec::new();
    let mut computed = Duration::ZERO;
    let least = rounds(40);
    let seconds = rounds(MILLIS_PER_CELL) as f64 / 1e3;
    for round in row {
        let start = Instant::now();
        lane.round_trip(round).await;
        late.push(micros(start.elapsed()) - micros(round.length()));
        computed += round.meanwhile;
        if late.len() >= least && meter.seconds() > seconds {
            break;
        }
    }
    let cores = meter.cores() - computed.as_secs_f64() / meter.seconds();
    Cell { median: quantile(&mut late, 0.5), p99: quantile(&mut late, 0.99), cores }
}

async fn measure_all(bench: &Bench, ways: &[Way], row: &[Round]) -> Runs<Way, Cell> {
    let cell = async |way| tokio::spawn(measure(bench.lane(way), row.to_vec())).await.unwrap();
    Runs::measure(ways, cell).await
}

/// An upload's length is how much longer a blocking wait takes for it than for an empty kernel.
async fn uploads(bench: &Bench) -> Vec<Job> {
    let lane = bench.lane(Way::Blocking);
    let seconds = async |job| {
        let round = Round::of([job]);
        median_seconds(21, async || lane.round_trip(&round).await).await
    };
    let floor = seconds(Job::spin(0)).await;
    let mut uploads = Vec::new();
    for bytes in UPLOADS {
        let whole = seconds(Job::Upload { bytes, length: Duration::ZERO }).await;
        let length = Duration::from_secs_f64((whole - floor).max(0.0));
        uploads.push(Job::Upload { bytes, length });
    }
    uploads
}

pub async fn run(bench: &Bench) {
    let ways = bench.ways(&[Way::Blocking, Way::Informed, Way::SleepAndQuery]);
    let device = if bench.is_simulated() {
        "the clock driver (simulated)".to_owned()
    } else {
        bench.gpu.context.name().unwrap()
    };
    println!("device,way,work,median_us,p99_us,cores");
    for (work, row) in work::rows(&uploads(bench).await) {
        if !work::is_row_wanted(work) {
            continue;
        }
        let runs = measure_all(bench, &ways, &row).await;
        for &way in &ways {
            let median = runs.median(way, |c| c.median);
            let p99 = runs.median(way, |c| c.p99);
            let cores = runs.median(way, |cell| cell.cores);
            println!("{device},{},{work},{median:.1},{p99:.0},{cores:.3}", way.name());
        }
        report_targets(work, &runs);
    }
}

fn report_targets(work: &str, runs: &Runs<Way, Cell>) {
    let target = TARGETS.into_iter().find(|target| target.0 == work);
    let (_, rival, bound, most_cores) = target.expect("every row has a target");
    let over_rival = |way| runs.ratio(way, rival, |cell| cell.median);
    let what = format!("{work}: lateness over {}'s", rival.name());
    if let Some(ratio) = over_rival(Way::DEFAULT) {
        report(&what, ratio, AtMost(bound));
    }
    for way in [Way::Cudarc, Way::Blocking, Way::Informed, Way::SleepAndQuery] {
        if let Some(ratio) = over_rival(way).filter(|_| way != rival) {
            note(&format!("{what}, {}", way.name()), ratio);
        }
    }
    let cores = runs.median(Way::DEFAULT, |cell| cell.cores);
    report(&format!("{work}: cores"), cores, AtMost(most_cores));
}

/// 2 ms of work, while as many threads as there are cores compete for them.
pub async fn beside_busy_threads(bench: &Bench) {
    let stop = Arc::new(AtomicBool::new(false));
    let ways = [Way::DEFAULT, Way::Blocking];
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    for stop in std::iter::repeat_n(Arc::clone(&stop), cores) {
        std::thread::spawn(move || while !stop.load(Relaxed) {});
    }
    let runs = measure_all(bench, &ways, &[Round::of([Job::spin(2000)])]).await;
    stop.store(true, Relaxed);
    for way in ways {
        let median = runs.median(way, |c| c.median);
        let p99 = runs.median(way, |c| c.p99);
        println!(
            "2 ms beside {cores} busy threads, {}: {median:.0} us late, p99 {p99:.0}",
            way.name()
        );
    }
    // The median hides the time slices that a blocked thread loses to the others.
    let ratio = runs.ratio(Way::DEFAULT, Way::Blocking, |cell| cell.p99).unwrap();
    report("2 ms beside busy threads: p99 lateness over blocking's", ratio, AtMost(1.0));
}
