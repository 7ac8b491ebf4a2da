//! A 1 ms timer on the one thread of a runtime whose other tasks wait for the device.

use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use tokio::time::sleep_until;

use super::load::STREAMS;
use super::runs::Runs;
use super::support::Goal::AtLeast;
use super::support::{micros, report, rounds};
use super::ways::{Bench, Way};
use super::work::{Job, Round};

const PERIOD: Duration = Duration::from_millis(1);

/// The share of the timer's ticks that its task sees, and the longest gap in microseconds.
async fn ticks() -> (f64, f64) {
    let start = Instant::now();
    let periods = rounds(500) as u32;
    let mut seen = 0;
    let mut longest = Duration::ZERO;
    let mut last = start;
    while last < start + PERIOD * periods {
        // Not an interval, which makes up for ticks that are less than 5 ms late. tokio rounds
        // this deadline up to its next tick.
        sleep_until((last + Duration::from_micros(10)).into()).await;
        let now = Instant::now();
        (seen, longest, last) = (seen + 1, longest.max(now - last), now);
    }
    (f64::from(seen) / (last - start).div_duration_f64(PERIOD), micros(longest))
}

pub async fn beside_short_work(bench: &Bench) {
    let ways = [Way::DEFAULT, Way::SPIN, Way::POLL];
    let runs = Runs::measure(&ways, async |way| {
        let mut tasks = JoinSet::new();
        for length in (8..=32).cycle().take(STREAMS) {
            let lane = bench.lane(way);
            let round = Round::of([Job::spin(length)]);
            tasks.spawn(async move {
                loop {
                    lane.round_trip(&round).await;
                }
            });
        }
        tokio::spawn(ticks()).await.unwrap()
    });
    let runs = runs.await;
    for way in ways {
        let share = runs.median(way, |ticks| ticks.0);
        let gap = runs.median(way, |ticks| ticks.1);
        let name = way.name();
        let percent = share * 100.0;
        println!(
            "a timer beside 64 tasks, {name}: {percent:.0}% of its ticks, gaps up to {gap:.0} us"
        );
    }
    for way in [Way::DEFAULT, Way::SPIN] {
        let ratio = runs.ratio(way, Way::POLL, |ticks| ticks.0).unwrap();
        report(&format!("a timer beside {}: ticks over Poll's", way.name()), ratio, AtLeast(0.9));
    }
}
