//! A stream, a task and a host, on a simulated clock.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::completion::backlog::{Backlog, Label};
use crate::completion::cost::{CostKey, Costs};
use crate::completion::policy::{Allowed, SleepCost, Step, micros};
use crate::completion::wait_mode::WaitMode;

/// The time from one query of a spin to the next.
const QUERY: Duration = micros(1);

/// What waking a thread costs, in microseconds. The policy knows none of these figures.
#[derive(Clone, Copy, Debug)]
pub(super) struct Host {
    /// How late a thread runs after the shortest sleep.
    least_delay: f64,
    /// The further delay for each square root of the microseconds slept.
    growth: f64,
    /// The CPU time of going to sleep and waking again.
    cpu_time: f64,
}

/// Bare metal, a virtual machine like the H200's host, and a slow virtual machine.
pub(super) const HOSTS: [Host; 3] = [
    Host { least_delay: 2.0, growth: 0.1, cpu_time: 3.0 },
    Host { least_delay: 5.0, growth: 1.2, cpu_time: 10.0 },
    Host { least_delay: 9.0, growth: 1.9, cpu_time: 18.0 },
];

/// A stream of a polled device, and the one task that uses it.
pub(super) struct Stream {
    pub(super) backlog: Backlog,
    pub(super) mode: WaitMode,
    pub(super) allowed: Allowed,
    pub(super) now: Instant,
    /// When each place ends, from place 0.
    pub(super) ends: Vec<Instant>,
    pub(super) cpu_time: Duration,
    pub(super) rng: StdRng,
    host: Host,
    passed: u64,
}

/// The median lateness of many waits, and the cores that they kept busy.
#[derive(Debug)]
pub(super) struct Measured {
    pub(super) late: Duration,
    pub(super) cores: f64,
}

impl Stream {
    pub(super) fn new(host: Host) -> Self {
        Self::sharing(host, &Arc::default())
    }

    pub(super) fn sharing(host: Host, costs: &Arc<Mutex<Costs>>) -> Self {
        let now = Instant::now();
        Self {
            backlog: Backlog::new(Arc::clone(costs)),
            mode: WaitMode::default(),
            allowed: Allowed::SpinAndSleep(SleepCost::UNKNOWN),
            now,
            ends: vec![now],
            cpu_time: Duration::ZERO,
            rng: StdRng::seed_from_u64(1),
            host,
            passed: 0,
        }
    }

    /// Queues work of about `length` microseconds. Its time varies by 1% either way, and one run in
    /// fifty takes up to half as long again.
    pub(super) fn submit(&mut self, kind: CostKey, length: u64) -> u64 {
        let factor = if self.rng.random_ratio(1, 50) { 1.0..1.5 } else { 0.99..1.01 };
        let length = micros(length).mul_f64(self.rng.random_range(factor));
        let latency = micros(self.rng.random_range(3..9));
        let place = self.ends.len();
        self.ends.push(self.ends[place - 1].max(self.now + latency) + length);
        self.backlog.push(place as u64, Label::new("work", kind), self.now, self.passed);
        self.now += micros(4);
        place as u64
    }

    /// Simulates `Timeline::search` between two places.
    pub(super) fn query(&mut self, first: u64, last: u64) {
        let ended = (self.ends.partition_point(|&end| end <= self.now) as u64 - 1).min(last);
        let passed = Some(ended).filter(|&ended| ended >= first);
        let pending = Some(first.max(ended + 1)).filter(|&pending| pending <= last);
        self.backlog.record_query(passed, pending, self.now);
        self.passed = passed.unwrap_or(self.passed);
    }

    /// Wakes a thread that has slept for `slept`. One wake-up in a hundred is preempted too.
    fn wake(&mut self, slept: Duration) {
        let Host { least_delay, growth, cpu_time } = self.host;
        let usual = least_delay + growth * (slept.as_secs_f64() * 1e6).min(20_000.0).sqrt();
        let preempted = if self.rng.random_ratio(1, 100) { 300.0 } else { 0.0 };
        self.now += micros(1).mul_f64(usual * self.rng.random_range(0.6..1.4) + preempted);
        self.cpu_time += micros(1).mul_f64(cpu_time);
    }

    fn sleep(&mut self, time: Duration) {
        assert!(!time.is_zero());
        self.now += time;
        self.wake(time);
    }

    /// Simulates a wait for `place`, and returns how long after the work the wait ended.
    pub(super) fn wait(&mut self, place: u64) -> Duration {
        let since = self.now;
        let mut suspended = None;
        loop {
            self.query(if suspended.is_some() { self.passed + 1 } else { place }, place);
            let forecast = self.backlog.forecast(place, since);
            let adaptive = || forecast.step(since, self.now, self.allowed);
            let step = self.mode.step(self.now - since).unwrap_or_else(adaptive);
            match (step, suspended) {
                (Step::Suspend { interval, .. }, _) if self.passed < place => {
                    suspended.get_or_insert(self.now);
                    self.sleep(interval);
                }
                (_, Some(at)) => {
                    suspended = None;
                    self.wake(self.now - at);
                }
                _ if self.passed >= place => {
                    return self.now - self.ends[place as usize].max(since);
                }
                (Step::Sleep(time), None) => {
                    let due = self.now + time;
                    self.sleep(time);
                    if let Allowed::SpinAndSleep(cost) = &mut self.allowed {
                        *cost = cost.after(self.now - due);
                    }
                }
                (_, None) => {
                    self.now += QUERY;
                    self.cpu_time += QUERY;
                }
            }
        }
    }

    pub(super) fn run(&mut self, kind: CostKey, length: u64) -> Duration {
        let place = self.submit(kind, length);
        self.wait(place)
    }

    /// Calls `round` many times, and awaits the place that it returns. Measures the second half of
    /// the rounds.
    pub(super) fn measure(mut self, mut round: impl FnMut(&mut Self) -> u64) -> Measured {
        let mut half = |stream: &mut Self| {
            let start = stream.now;
            let used = stream.cpu_time;
            let mut once = || {
                let place = round(stream);
                stream.wait(place)
            };
            let mut late = [(); 300].map(|()| once());
            late.sort();
            let cores = (stream.cpu_time - used).div_duration_f64(stream.now - start);
            Measured { late: late[150], cores }
        };
        half(&mut self);
        half(&mut self)
    }
}
