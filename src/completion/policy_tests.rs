//! The policy against a simulated clock, with the costs measured on an H200's 16-core host.

use std::time::Duration;

use super::policy::{Forecast, LONGEST_NAP, Step, WaitMode, micros};

/// What one query costs the reactor, including going back to sleep.
const LOOK: Duration = micros(7);

/// How long a task takes to run after a wake-up, when it has slept for `slept`.
fn wake_cost(slept: Duration) -> Duration {
    micros(match slept.as_micros() {
        ..600 => 25,
        600..6000 => 75,
        _ => 190,
    })
}

struct Outcome {
    median_late: Duration,
    cores: f64,
}

/// One wait for work that takes `work`. Returns its lateness and the CPU time that it used.
fn simulate(
    forecast: &mut Forecast,
    mode: WaitMode,
    work: Duration,
    may_spin: bool,
) -> (Duration, Duration) {
    let (mut now, mut busy, mut asleep) = (Duration::ZERO, Duration::ZERO, false);
    while now < work {
        match forecast.step(mode, now, may_spin) {
            Step::Spin if asleep => {
                forecast.woke(now, wake_cost(now));
                (now, busy, asleep) = (now + wake_cost(now), busy + LOOK, false);
            }
            Step::Spin => (now, busy) = (now + micros(1), busy + micros(1)),
            Step::Sleep { nap, .. } => {
                assert!(!nap.is_zero());
                (now, busy, asleep) = (now + nap, busy + LOOK, true);
            }
        }
    }
    forecast.ended(now);
    forecast.learn();
    (now - work + if asleep { wake_cost(now) } else { Duration::ZERO }, busy)
}

/// Waits for each length of work in turn, and measures only the second half of the waits.
fn run(mode: WaitMode, lengths: impl IntoIterator<Item = u64>, may_spin: bool) -> Outcome {
    let (mut forecast, mut late) = (Forecast::default(), Vec::new());
    let (mut busy, mut total) = (Duration::ZERO, Duration::ZERO);
    for (round, work) in lengths.into_iter().map(micros).take(400).enumerate() {
        let (lateness, used) = simulate(&mut forecast, mode, work, may_spin);
        if round >= 200 {
            late.push(lateness);
            (busy, total) = (busy + used, total + work + lateness);
        }
    }
    late.sort();
    Outcome { median_late: late[late.len() / 2], cores: busy.div_duration_f64(total) }
}

fn random(range: std::ops::Range<u64>) -> impl Iterator<Item = u64> {
    use rand::{RngExt, SeedableRng};
    let mut rng = rand::rngs::StdRng::seed_from_u64(1);
    std::iter::repeat_with(move || rng.random_range(range.clone()))
}

#[test]
fn repeated_work_is_caught_spinning_and_cheaply() {
    for (work, cores) in [(6, 1.0), (26, 1.0), (206, 0.5), (2006, 0.15), (20_006, 0.06)] {
        let outcome = run(WaitMode::Adaptive, random(work..work + work / 200 + 2), true);
        assert!(outcome.median_late <= micros(1), "{work}: {:?}", outcome.median_late);
        assert!(outcome.cores <= cores, "{work}: {}", outcome.cores);
    }
}

#[test]
fn lengths_that_take_turns_are_each_learned() {
    for lengths in [&[26, 2006][..], &[206, 20_006], &[26, 2006, 20_006]] {
        let mut forecast = Forecast::default();
        for (round, work) in lengths.iter().copied().cycle().take(200).enumerate() {
            let (late, _) = simulate(&mut forecast, WaitMode::Adaptive, micros(work), true);
            assert!(round < 100 || late <= micros(1), "{lengths:?}, round {round}: {late:?}");
        }
    }
    assert!(run(WaitMode::Adaptive, [26, 2006].into_iter().cycle(), true).cores <= 0.15);
}

#[test]
fn unpredictable_work_is_polled_within_its_budget() {
    let outcome = run(WaitMode::Adaptive, random(200..5000), true);
    assert!(outcome.median_late <= micros(130), "{:?}", outcome.median_late);
    assert!(outcome.cores <= 0.25, "{}", outcome.cores);
}

#[test]
fn a_wrong_guess_costs_at_most_one_nap_and_is_unlearned() {
    for (before, after) in [(20_000, 10), (20_000, 3000), (10, 20_000), (2000, 2500)] {
        let mut forecast = Forecast::default();
        let mut wait = |work| simulate(&mut forecast, WaitMode::Adaptive, micros(work), true).0;
        (0..30).for_each(|_| _ = wait(before));
        assert!(wait(after) <= LONGEST_NAP + wake_cost(Duration::MAX));
        (0..20).for_each(|_| _ = wait(after));
        assert!(wait(after) <= micros(1), "{before} then {after}");
    }
}

#[test]
fn a_wait_of_seconds_costs_little_in_the_sleeping_modes() {
    for mode in [WaitMode::Adaptive, WaitMode::Poll, WaitMode::Callback] {
        let work = Duration::from_secs(3);
        let (_, busy) = simulate(&mut Forecast::default(), mode, work, true);
        assert!(busy < work / 50, "{mode:?}: {busy:?}");
    }
}

#[test]
fn only_spin_spins_in_a_crowd() {
    let mut forecast = Forecast::default();
    (0..20).for_each(|_| forecast.ended(micros(500)));
    forecast.learn();
    for elapsed in (0..1000).map(micros) {
        assert!(matches!(
            forecast.step(WaitMode::Adaptive, elapsed, false),
            Step::Sleep { alarm: None, .. }
        ));
        assert_eq!(forecast.step(WaitMode::Spin, elapsed, false), Step::Spin);
    }
}
