//! Tests of the wait policy against a simulated clock, with the costs measured on an H200's 16-core
//! host.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::backlog::{Backlog, ENTRIES, Hint, Label};
use super::cost::{CostKey, Costs, KINDS};
use super::policy::{MAX_POLL_INTERVAL, Step, micros};
use super::wait_mode::WaitMode;

/// What one query costs the reactor, including going back to sleep.
const QUERY: Duration = micros(7);
/// The lateness of a wait that was spinning when its work ended.
const PROMPT: Duration = micros(1);
const MIXED: [u64; 6] = [100, 250, 600, 1200, 2500, 5000];

/// How long a task takes to run after a wake-up, when it has slept for `slept`.
fn wake_cost(slept: Duration) -> Duration {
    micros(match slept.as_micros() {
        ..600 => 25,
        600..6000 => 75,
        _ => 190,
    })
}

/// A stream of a polled device, and the one task that uses it.
struct Stream {
    backlog: Backlog,
    mode: WaitMode,
    now: Instant,
    /// When each place ends, from place 0.
    ends: Vec<Instant>,
    passed: u64,
    cpu_time: Duration,
    rng: StdRng,
}

impl Stream {
    fn new() -> Self {
        Self::of(&Arc::default())
    }

    fn of(costs: &Arc<Mutex<Costs>>) -> Self {
        let backlog = Backlog::new(Arc::clone(costs));
        let now = Instant::now();
        Self {
            backlog,
            mode: WaitMode::default(),
            now,
            ends: vec![now],
            passed: 0,
            cpu_time: Duration::ZERO,
            rng: StdRng::seed_from_u64(1),
        }
    }

    /// Queues work of about `length` microseconds.
    fn submit(&mut self, kind: CostKey, length: u64) -> u64 {
        let place = self.ends.len();
        let noise = self.rng.random_range(0..=length / 500);
        self.ends.push(self.ends[place - 1].max(self.now + micros(6)) + micros(length + noise));
        self.backlog.push(place as u64, Label::new("work", kind), self.now, self.passed);
        self.now += micros(4);
        place as u64
    }

    fn submit_mixed(&mut self) -> u64 {
        let length = MIXED[self.rng.random_range(0..MIXED.len())];
        self.submit(CostKey::of(length), length)
    }

    /// Simulates `Timeline::search` between two places.
    fn query(&mut self, first: u64, last: u64) {
        let ended = (self.ends.partition_point(|&end| end <= self.now) as u64 - 1).min(last);
        let passed = Some(ended).filter(|&ended| ended >= first);
        let pending = Some(first.max(ended + 1)).filter(|&pending| pending <= last);
        self.backlog.record_query(passed, pending, self.now);
        self.passed = passed.unwrap_or(self.passed);
    }

    /// Simulates a wait for `place`, and returns how long after the work the wait ended.
    fn wait(&mut self, place: u64) -> Duration {
        let since = self.now;
        let mut is_asleep = false;
        let mut alarm = None::<Instant>;
        loop {
            self.query(if is_asleep { self.passed + 1 } else { place }, place);
            if self.passed >= place {
                self.now += if is_asleep { wake_cost(self.now - since) } else { Duration::ZERO };
                return self.now - self.ends[place as usize].max(since);
            }
            let adaptive = || self.backlog.forecast(place, since).step(self.now, true);
            let (time, cpu_time) = match self.mode.step(self.now - since).unwrap_or_else(adaptive) {
                Step::Spin if std::mem::take(&mut is_asleep) => {
                    let cost = wake_cost(self.now - since);
                    if let Some(alarm) = alarm.take() {
                        self.backlog.woke(alarm - since, self.now + cost - alarm);
                    }
                    (cost, QUERY)
                }
                Step::Spin => (PROMPT, PROMPT),
                Step::Sleep { interval, alarm: next, .. } => {
                    assert!(!interval.is_zero());
                    (is_asleep, alarm) = (true, next);
                    (interval, QUERY)
                }
            };
            (self.now, self.cpu_time) = (self.now + time, self.cpu_time + cpu_time);
        }
    }

    fn run(&mut self, kind: CostKey, length: u64) -> Duration {
        let place = self.submit(kind, length);
        self.wait(place)
    }

    /// Calls `round` many times, and awaits the place that it returns. Returns the 90th percentile
    /// of the lateness and the number of cores used, both for the second half of the rounds.
    fn measure(mut self, mut round: impl FnMut(&mut Self) -> u64) -> (Duration, f64) {
        let mut half = |stream: &mut Self| {
            let start = stream.now;
            let used = stream.cpu_time;
            let mut once = || {
                let place = round(stream);
                stream.wait(place)
            };
            let mut late = [(); 200].map(|()| once());
            late.sort();
            (late[180], (stream.cpu_time - used).div_duration_f64(stream.now - start))
        };
        half(&mut self);
        half(&mut self)
    }
}

#[track_caller]
fn assert_within((late, cores): (Duration, f64), latest: Duration, most: f64) {
    assert!(late <= latest && cores <= most, "{late:?} late at {cores} cores");
}

#[test]
fn repeated_work_is_caught_spinning_and_cheaply() {
    for (length, cores) in [(0, 1.0), (20, 1.0), (200, 0.5), (2000, 0.1), (20_000, 0.03)] {
        let measured = Stream::new().measure(|stream| stream.submit(CostKey::of(1), length));
        assert_within(measured, PROMPT, cores);
    }
}

#[test]
fn kinds_in_random_order_are_each_learned() {
    assert_within(Stream::new().measure(Stream::submit_mixed), PROMPT, 0.1);
}

#[test]
fn kinds_are_learned_though_only_the_last_of_a_batch_is_awaited() {
    let batch = |stream: &mut Stream| {
        (0..stream.rng.random_range(1..=8)).map(|_| stream.submit_mixed()).max().unwrap()
    };
    assert_within(Stream::new().measure(batch), PROMPT, 0.1);
}

#[test]
fn a_forecast_counts_from_the_start_of_the_work() {
    let after_other_work = |stream: &mut Stream| {
        let place = stream.submit_mixed();
        let left = stream.ends[place as usize] - stream.now;
        stream.now += left.mul_f64(stream.rng.random_range(0.0..0.8));
        place
    };
    assert_within(Stream::new().measure(after_other_work), PROMPT, 0.1);
}

#[test]
fn a_kind_may_have_a_few_lengths() {
    for lengths in [&[20, 2000][..], &[200, 20_000]] {
        let mut lengths = lengths.iter().cycle();
        let next = |stream: &mut Stream| stream.submit(CostKey::of(1), *lengths.next().unwrap());
        assert_within(Stream::new().measure(next), PROMPT, 0.15);
    }
}

#[test]
fn a_copy_of_a_new_size_is_forecast_from_its_bytes() {
    let copy = |stream: &mut Stream| {
        let bytes = stream.rng.random_range(16 << 20..128 << 20);
        stream.submit(CostKey::sized("copy", bytes), bytes as u64 / 53_000)
    };
    assert_within(Stream::new().measure(copy), PROMPT, 0.15);
}

#[test]
fn a_new_stream_knows_what_a_dropped_one_learned() {
    let costs = Arc::default();
    let late = [(); 30].map(|()| Stream::of(&costs).run(CostKey::of(1), 2000));
    assert!(late[0] > micros(50) && late[29] <= PROMPT, "{late:?}");
}

#[test]
fn unpredictable_work_is_polled_unless_the_caller_knows_its_length() {
    let random = |has_hint: bool| {
        Stream::new().measure(|stream| {
            let length = stream.rng.random_range(200..5000);
            let place = stream.submit(CostKey::of(1), length);
            has_hint.then(|| stream.backlog.set_hint(place, Hint::Takes(micros(length))));
            place
        })
    };
    assert_within(random(false), micros(160), 0.25);
    assert_within(random(true), PROMPT, 0.1);
}

#[test]
fn work_that_varies_is_polled_only_once_it_could_end() {
    let varying = |stream: &mut Stream| {
        let length = stream.rng.random_range(3000..6000);
        stream.submit(CostKey::of(1), length)
    };
    assert_within(Stream::new().measure(varying), micros(130), 0.09);
}

#[test]
fn an_estimate_for_a_whole_stream_counts_from_the_call() {
    let foreign = |stream: &mut Stream| {
        let length = stream.rng.random_range(200..5000);
        stream.submit(CostKey::of(1), length);
        let marker = stream.submit(CostKey::default(), 0);
        stream.backlog.set_hint(marker, Hint::EndsIn(micros(length), stream.now));
        marker
    };
    assert_within(Stream::new().measure(foreign), PROMPT, 0.1);
}

#[test]
fn a_wrong_guess_costs_at_most_one_interval_and_is_unlearned() {
    let latest = MAX_POLL_INTERVAL + wake_cost(Duration::MAX);
    for (before, after) in [(20_000, 10), (20_000, 3000), (10, 20_000), (2000, 2500)] {
        let mut stream = Stream::new();
        (0..30).for_each(|_| _ = stream.run(CostKey::of(1), before));
        let late = [(); 30].map(|()| stream.run(CostKey::of(1), after));
        assert!(late[0] <= latest && late[29] <= PROMPT, "{before} then {after}: {late:?}");

        for hint in [Duration::ZERO, micros(before), Duration::MAX] {
            let place = stream.submit(CostKey::of(1), after);
            let used = stream.cpu_time;
            stream.backlog.set_hint(place, Hint::Takes(hint));
            assert!(stream.wait(place) <= latest, "{hint:?} for {after}");
            assert!(stream.cpu_time - used <= micros(300 + after / 10), "{hint:?} for {after}");
        }
    }
}

#[test]
fn a_wait_of_seconds_costs_little_in_the_sleeping_modes() {
    for mode in [WaitMode::Adaptive, WaitMode::Poll, WaitMode::Callback] {
        let mut stream = Stream { mode, ..Stream::new() };
        stream.run(CostKey::of(1), 3_000_000);
        assert!(stream.cpu_time < Duration::from_millis(30), "{mode:?}: {:?}", stream.cpu_time);
    }
}

#[test]
fn a_wait_that_may_not_spin_sleeps_through_the_expected_end() {
    let mut stream = Stream::new();
    (0..20).for_each(|_| _ = stream.run(CostKey::of(1), 500));
    let place = stream.submit(CostKey::of(1), 500);
    let since = stream.now;
    let forecast = stream.backlog.forecast(place, since);
    assert_eq!(forecast.step(since + micros(495), true), Step::Spin);
    for now in (0..1000).map(|elapsed| since + micros(elapsed)) {
        assert!(matches!(forecast.step(now, false), Step::Sleep { alarm: None, .. }));
    }
}

#[test]
fn work_whose_end_is_seen_late_is_not_kept() {
    let mut stream = Stream::new();
    (0..20).for_each(|_| _ = stream.run(CostKey::of(1), 200));
    for _ in 0..100 {
        let place = stream.submit(CostKey::of(1), 200);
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
    let mut stream = Stream::of(&costs);
    (0..2 * KINDS).for_each(|kind| _ = stream.run(CostKey::of(kind), 10));
    assert_eq!(costs.lock().len(), KINDS);

    let last = (0..2 * ENTRIES).map(|_| stream.submit(CostKey::of(1), 100)).max().unwrap();
    assert_eq!(stream.backlog.name_after(last - ENTRIES as u64), None);
    assert!(stream.wait(last) <= MAX_POLL_INTERVAL * 2 + wake_cost(Duration::MAX));
}
