//! When a wait spins, sleeps or is suspended, as a pure function of times.
//!
//! A suspended task is late by two wake-ups: the reactor's and its own thread's. So whenever the
//! work may end, the task queries the device itself. It spins if the [`Forecast`] is precise, and
//! otherwise takes short sleeps between its queries. A wrong forecast costs time, never
//! correctness.

use std::time::{Duration, Instant};

use super::wait_mode::WaitMode;

pub(crate) const fn micros(n: u64) -> Duration {
    Duration::from_micros(n)
}

/// Work of this length ends before a thread could go to sleep and wake again.
pub(crate) const BRIEF: Duration = micros(40);
/// The longest that a task sleeps between two queries.
pub(crate) const MAX_SLEEP: Duration = micros(80);
const MIN_SLEEP: Duration = micros(20);
/// The range of times by which the reactor wakes a task ahead of the work's earliest end.
const MIN_LEAD: Duration = micros(130);
const MAX_LEAD: Duration = micros(600);
/// The longest spin on either side of an expected end. The reactor is hardly later than that.
const MAX_MARGIN: Duration = micros(1000);
/// How much longer than it asked for a thread may take to come back from a short sleep.
const OVERSLEEP: Duration = micros(25);
/// How long a task goes on with short sleeps before it leaves the queries to the reactor. By then
/// the reactor's lateness is a small part of the wait.
const SLEEP_PHASE: Duration = micros(6000);
pub(crate) const MIN_POLL_INTERVAL: Duration = micros(25);
/// The longest poll interval of most waits. A long wait may use a longer interval, which is still
/// under a hundredth of the time waited so far.
pub(crate) const MAX_POLL_INTERVAL: Duration = micros(1000);
/// How often a `Callback` wait queries the device, in case a fault prevents the callback.
const FAULT_CHECK: Duration = micros(10_000);

/// What a wait does at some moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// The task queries in a loop.
    Spin,
    /// The task's thread sleeps for this long, and the task then queries.
    Sleep(Duration),
    /// The task is suspended, and the reactor queries.
    Suspend {
        /// The time until the reactor's next query.
        interval: Duration,
        /// How much that query may be delayed, so that the reactor can query other streams in the
        /// same wake-up.
        slack: Duration,
    },
}

/// The steps that an adaptive wait may take besides [`Step::Suspend`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Allowed {
    /// Many streams are awaited, so a task spins only for work that may end within this time from
    /// the start of its wait.
    SpinWithin(Duration),
    /// The task's thread has other work, or cannot sleep precisely.
    Spin,
    /// The task may also sleep, at this cost.
    SpinAndSleep(SleepCost),
}

/// A running mean of how much longer than requested a thread's short sleeps take. That is also about
/// the CPU time of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SleepCost(Duration);

impl SleepCost {
    pub(crate) const UNKNOWN: Self = Self(micros(10));

    /// Returns the mean after one more sleep. A preemption counts no more than a slow wake-up.
    pub(crate) fn after(self, overslept: Duration) -> Self {
        Self((self.0 * 15 + overslept.min(OVERSLEEP)) / 16)
    }

    /// Returns how long to sleep while the work may end at any moment. The sleeps then take about a
    /// sixth of a core, so a host that wakes threads cheaply is more prompt.
    fn sleep(self) -> Duration {
        (self.0 * 5).clamp(MIN_SLEEP, MAX_SLEEP)
    }
}

/// When some work should end.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Forecast {
    /// When the work started, or will start.
    began: Instant,
    /// The earliest time at which the work is likely to end.
    earliest: Instant,
    /// When the spin that covers `earliest` stops.
    spin_end: Instant,
    /// Whether that spin covers all the likely ends.
    pub(crate) is_precise: bool,
}

impl WaitMode {
    /// Returns the next step of a wait that has lasted `elapsed`, or `None` if the step depends on
    /// a forecast.
    pub(crate) fn step(self, elapsed: Duration) -> Option<Step> {
        match self {
            Self::Adaptive => None,
            Self::Spin => Some(Step::Spin),
            Self::Poll => Some(suspend(backoff(elapsed))),
            Self::Callback => Some(suspend(FAULT_CHECK)),
        }
    }
}

impl Forecast {
    /// Returns the forecast for work that takes `length` from `began`. `deviation` is the mean error
    /// of such lengths.
    pub(crate) fn new(began: Instant, length: Duration, deviation: Duration) -> Self {
        // For normal errors, two and a half mean errors on either side cover 95% of the ends.
        let margin = deviation * 5 / 2;
        let earliest = began + length.saturating_sub(margin);
        // On average a wait spins for one margin, so this limits spinning to about an eighth of a
        // long wait.
        let is_precise = margin <= (BRIEF + length / 8).min(MAX_MARGIN);
        let latest = if is_precise { began + length + margin } else { earliest };
        Self { began, earliest, spin_end: latest + BRIEF, is_precise }
    }

    /// Returns the next step of an adaptive wait that began at `since`.
    pub(crate) fn step(&self, since: Instant, now: Instant, allowed: Allowed) -> Step {
        let remaining = self.earliest.saturating_duration_since(now);
        if let Allowed::SpinWithin(time) = allowed {
            let spins = self.ends_within(time, since, now);
            return if spins { Step::Spin } else { self.suspend(remaining, now) };
        }
        // The reactor wakes the task well ahead of time, since the cost of that wake-up is unknown
        // and grows with the length of the suspension. Short sleeps then bridge the gap cheaply.
        let lead = (MIN_LEAD + self.earliest.saturating_duration_since(since) / 64).min(MAX_LEAD);
        match allowed {
            _ if remaining > lead + BRIEF => self.suspend(remaining - lead, now),
            Allowed::SpinAndSleep(_) if remaining > BRIEF => {
                Step::Sleep(MAX_SLEEP.min(remaining - OVERSLEEP))
            }
            _ if now < self.spin_end => Step::Spin,
            Allowed::SpinAndSleep(cost) if now < self.spin_end + SLEEP_PHASE => {
                Step::Sleep(cost.sleep())
            }
            _ => self.suspend(Duration::ZERO, now),
        }
    }

    /// Whether the work could end within `time` of `since`, and is not overdue at `now`.
    pub(crate) fn ends_within(&self, time: Duration, since: Instant, now: Instant) -> bool {
        self.earliest < since + time && now < self.spin_end
    }

    /// Suspends a task whose work is not expected to need attention for the time `quiet`. The
    /// reactor still queries now and then, in case the forecast is wrong.
    fn suspend(&self, quiet: Duration, now: Instant) -> Step {
        let slack = backoff(now.saturating_duration_since(self.began));
        let interval =
            if quiet.is_zero() { slack } else { quiet.min(slack.max(MAX_POLL_INTERVAL)) };
        Step::Suspend { interval, slack }
    }
}

fn suspend(interval: Duration) -> Step {
    Step::Suspend { interval, slack: interval }
}

/// Returns the reactor's poll interval for work that has taken `elapsed` so far.
fn backoff(elapsed: Duration) -> Duration {
    let longest = (elapsed / 128).clamp(MAX_POLL_INTERVAL, MAX_POLL_INTERVAL * 4);
    (elapsed / 28).clamp(MIN_POLL_INTERVAL, longest)
}
