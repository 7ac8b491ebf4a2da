//! Tests of the forecast and the wait policy, with noisy work and on hosts of different speeds.

mod simulation;

use std::sync::Arc;
use std::time::Duration;

use rand::RngExt;
use simulation::{HOSTS, Measured, Stream};

use super::backlog::{ENTRIES, Hint};
use super::cost::{CostKey, KINDS};
use super::policy::{Allowed, MAX_POLL_INTERVAL, MAX_SLEEP, SleepCost, Step, micros};
use super::wait_mode::WaitMode;

/// The lateness of a wait that was spinning when its work ended.
const SPINNING: Duration = micros(1);
/// The most median lateness of a wait that takes short sleeps.
const SLEEPING: Duration = micros(65);
/// The most that a preempted wake-up of the reactor and one of the task add up to.
const TWO_WAKE_UPS: Duration = micros(1100);

fn kind() -> CostKey {
    CostKey::of(1)
}

fn submit_mixed(stream: &mut Stream) -> u64 {
    let length = [100, 250, 600, 1200, 2500, 5000][stream.rng.random_range(0..6)];
    stream.submit(CostKey::of(length), length)
}

/// Asserts that on every host the waits for `round` are at most `latest` late in the median, and
/// keep at most `most` cores busy.
#[track_caller]
fn assert_within(latest: Duration, most: f64, mut round: impl FnMut(&mut Stream) -> u64) {
    for host in HOSTS {
        let Measured { late, cores } = Stream::new(host).measure(&mut round);
        assert!(late <= latest && cores <= most, "{late:?} late at {cores} cores on {host:?}");
    }
}

#[test]
fn repeated_work_is_caught_spinning_and_cheaply() {
    for (length, cores) in [(0, 1.0), (20, 1.0), (200, 0.5), (2000, 0.12), (20_000, 0.07)] {
        assert_within(SPINNING, cores, |stream| stream.submit(kind(), length));
    }
}

#[test]
fn work_that_varies_by_a_twentieth_is_caught_spinning() {
    assert_within(SPINNING, 0.22, |stream| {
        let length = stream.rng.random_range(1900..=2100);
        stream.submit(kind(), length)
    });
}

#[test]
fn work_that_grows_and_starts_again_is_caught_spinning() {
    let mut lengths = (1000..3000).step_by(20).cycle();
    assert_within(SPINNING, 0.2, |stream| stream.submit(kind(), lengths.next().unwrap()));
}

#[test]
fn kinds_in_random_order_are_each_learned() {
    assert_within(SPINNING, 0.15, submit_mixed);
}

#[test]
fn kinds_are_learned_though_only_the_last_of_a_batch_is_awaited() {
    assert_within(SPINNING, 0.15, |stream| {
        (0..stream.rng.random_range(1..=8)).map(|_| submit_mixed(stream)).max().unwrap()
    });
}

#[test]
fn a_forecast_counts_from_the_start_of_the_work() {
    assert_within(SPINNING, 0.15, |stream| {
        let place = submit_mixed(stream);
        let left = stream.ends[place as usize] - stream.now;
        stream.now += left.mul_f64(stream.rng.random_range(0.0..0.8));
        place
    });
}

#[test]
fn brief_runs_of_a_kind_that_is_often_long_are_caught_spinning() {
    let mut lengths = [20, 20, 2000].into_iter().cycle();
    assert_within(SPINNING, 0.3, |stream| stream.submit(kind(), lengths.next().unwrap()));
}

#[test]
fn a_copy_of_a_new_size_is_forecast_from_its_bytes() {
    assert_within(SPINNING, 0.2, |stream| {
        let bytes = stream.rng.random_range(16 << 20..128 << 20);
        stream.submit(CostKey::sized("copy", bytes), bytes as u64 / 53_000)
    });
}

#[test]
fn a_new_stream_knows_what_a_dropped_one_learned() {
    let costs = Arc::default();
    let mut late = [(); 41].map(|()| Stream::sharing(HOSTS[1], &costs).run(kind(), 2000));
    assert!(late[0] > SPINNING, "{late:?}");
    late.sort();
    assert!(late[20] <= SPINNING, "{late:?}");
}

#[test]
fn unpredictable_work_is_slept_for_unless_the_caller_knows_its_length() {
    let random = |stream: &mut Stream, has_hint: bool| {
        let length = stream.rng.random_range(200..5000);
        let place = stream.submit(kind(), length);
        has_hint.then(|| stream.backlog.set_hint(place, Hint::Takes(micros(length))));
        place
    };
    assert_within(SLEEPING, 0.25, |stream| random(stream, false));
    assert_within(SPINNING, 0.12, |stream| random(stream, true));
}

#[test]
fn a_host_that_wakes_threads_cheaply_is_more_prompt_at_the_same_cost() {
    let [fast, _, slow] = HOSTS.map(|host| {
        Stream::new(host).measure(|stream| {
            let length = stream.rng.random_range(200..5000);
            stream.submit(kind(), length)
        })
    });
    assert!(fast.late * 3 < slow.late && fast.cores < slow.cores, "{fast:?} and {slow:?}");
}

#[test]
fn a_task_that_may_not_sleep_still_spins_across_a_precise_forecast() {
    for host in HOSTS {
        let mut stream = Stream::new(host);
        stream.allowed = Allowed::Spin;
        let Measured { late, cores } = stream.measure(|stream| stream.submit(kind(), 2000));
        assert!(late <= SPINNING && cores <= 0.2, "{late:?} late at {cores} cores on {host:?}");
    }
}

#[test]
fn an_estimate_for_a_whole_stream_counts_from_the_call() {
    assert_within(SPINNING, 0.12, |stream| {
        let length = stream.rng.random_range(200..5000);
        stream.submit(kind(), length);
        let marker = stream.submit(CostKey::default(), 0);
        stream.backlog.set_hint(marker, Hint::EndsIn(micros(length), stream.now));
        marker
    });
}

#[test]
fn a_wrong_guess_costs_at_most_one_interval_and_is_unlearned() {
    let latest = MAX_POLL_INTERVAL + TWO_WAKE_UPS;
    for (before, after) in [(20_000, 10), (20_000, 3000), (10, 20_000), (2000, 2500)] {
        let mut stream = Stream::new(HOSTS[1]);
        (0..30).for_each(|_| _ = stream.run(kind(), before));
        let mut late = [(); 60].map(|()| stream.run(kind(), after));
        assert!(late.iter().all(|&late| late <= latest), "{before} then {after}: {late:?}");
        let settled = &mut late[20..];
        settled.sort();
        assert!(settled[20] <= SPINNING, "{before} then {after}: {settled:?}");

        for hint in [Duration::ZERO, micros(before), Duration::MAX] {
            let place = stream.submit(kind(), after);
            let used = stream.cpu_time;
            stream.backlog.set_hint(place, Hint::Takes(hint));
            assert!(stream.wait(place) <= latest, "{hint:?} for {after}");
            assert!(stream.cpu_time - used <= micros(300 + after / 8), "{hint:?} for {after}");
        }
    }
}

#[test]
fn a_wait_of_seconds_costs_little_unless_it_spins() {
    for mode in [WaitMode::Adaptive, WaitMode::Poll, WaitMode::Callback] {
        let mut stream = Stream::new(HOSTS[1]);
        stream.mode = mode;
        for _ in 0..20 {
            stream.cpu_time = Duration::ZERO;
            stream.run(kind(), 3_000_000);
            assert!(stream.cpu_time < micros(25_000), "{mode:?}: {:?}", stream.cpu_time);
        }
    }
}

#[test]
fn a_wait_takes_only_the_steps_that_are_allowed_and_sleeps_briefly() {
    let mut stream = Stream::new(HOSTS[1]);
    (0..20).for_each(|_| _ = stream.run(kind(), 500));
    let place = stream.submit(kind(), 500);
    let since = stream.now;
    let forecast = stream.backlog.forecast(place, since);
    let steps =
        |allowed| (0..10_000).map(move |at| forecast.step(since, since + micros(at), allowed));
    let longest_sleep = |allowed| {
        let sleep = |step| if let Step::Sleep(time) = step { Some(time) } else { None };
        steps(allowed).filter_map(sleep).max()
    };
    let all = Allowed::SpinAndSleep(SleepCost::UNKNOWN);
    assert!(
        steps(Allowed::SpinWithin(micros(300))).all(|step| matches!(step, Step::Suspend { .. }))
    );
    assert_eq!(steps(Allowed::Spin).nth(495), Some(Step::Spin));
    assert_eq!(longest_sleep(Allowed::Spin), None);
    assert_eq!(longest_sleep(all), Some(MAX_SLEEP));
    assert!(matches!(steps(all).next_back(), Some(Step::Suspend { .. })));
}

#[test]
fn work_whose_end_is_seen_late_is_not_kept() {
    let mut stream = Stream::new(HOSTS[0]);
    (0..20).for_each(|_| _ = stream.run(kind(), 200));
    for _ in 0..100 {
        let place = stream.submit(kind(), 200);
        stream.query(place, place);
        stream.backlog.forecast(place, stream.now);
        stream.now += micros(900);
        stream.query(place, place);
    }
    assert_eq!(stream.backlog.len(), 2);
}

#[test]
fn memory_is_bounded_and_work_past_the_bound_is_still_awaited() {
    let costs = Arc::default();
    let mut stream = Stream::sharing(HOSTS[1], &costs);
    (0..2 * KINDS).for_each(|kind| _ = stream.run(CostKey::of(kind), 100));
    assert_eq!(costs.lock().len(), KINDS);

    let last = (0..2 * ENTRIES).map(|_| stream.submit(kind(), 100)).max().unwrap();
    assert_eq!(stream.backlog.name_after(last - ENTRIES as u64), None);
    assert!(stream.wait(last) <= MAX_POLL_INTERVAL * 2 + TWO_WAKE_UPS);
}
