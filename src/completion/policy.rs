//! When a wait spins, sleeps and queries the device, as a pure function of times.
//!
//! Most of a sleeping wait's latency is the cost of waking a thread. So a task whose work has a
//! [`Forecast`] is woken just before the expected end, and spins across it. A wrong forecast costs
//! time, never correctness.

use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::wait_mode::WaitMode;

pub(crate) const fn micros(n: u64) -> Duration {
    Duration::from_micros(n)
}

/// Work of this many microseconds ends before a thread could go to sleep and wake again.
pub(crate) const BRIEF: f64 = 50.0;
pub(crate) const MIN_POLL_INTERVAL: Duration = micros(25);
/// The longest poll interval of most waits. A long wait may use a longer interval, which is still
/// under a hundredth of the time waited so far.
pub(crate) const MAX_POLL_INTERVAL: Duration = micros(1000);
/// How often a `Callback` wait queries the device, in case a fault prevents the callback.
const FAULT_CHECK: Duration = micros(10_000);

/// What to do at some moment of a wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Spin,
    Sleep {
        /// The time until the reactor's next query.
        interval: Duration,
        /// How much that query may be delayed, so that the reactor can query other streams in the
        /// same wake-up.
        slack: Duration,
        /// When the task should be woken to spin.
        alarm: Option<Instant>,
    },
}

/// A range of time in which the work is likely to end.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Window {
    /// When to wake the task, so that it runs by `start`.
    pub(crate) alarm: Instant,
    pub(crate) start: Instant,
    pub(crate) end: Instant,
}

/// When some work should end.
#[derive(Debug)]
pub(crate) struct Forecast {
    /// With windows, this is when the work could start. Without windows, it is the earliest time at
    /// which the work could end. On average, the work ends `length` after `start`.
    pub(crate) start: Instant,
    pub(crate) length: Duration,
    /// The ranges in which the work is likely to end, sorted by their start.
    pub(crate) windows: SmallVec<[Window; 3]>,
    /// Whether the work is unlikely to end outside the windows, so that queries there can be rare.
    pub(crate) is_steady: bool,
}

fn sleep(interval: Duration) -> Step {
    Step::Sleep { interval, slack: interval, alarm: None }
}

/// Returns the poll interval for work of unknown length, which has taken `elapsed` so far.
fn backoff(elapsed: Duration) -> Duration {
    let longest = (elapsed / 128).clamp(MAX_POLL_INTERVAL, MAX_POLL_INTERVAL * 4);
    (elapsed / 28).clamp(MIN_POLL_INTERVAL, longest)
}

impl WaitMode {
    /// Returns the next step of a wait that has lasted `elapsed`, or `None` if the step depends on
    /// a forecast.
    pub(crate) fn step(self, elapsed: Duration) -> Option<Step> {
        match self {
            Self::Adaptive => None,
            Self::Spin => Some(Step::Spin),
            Self::Poll => Some(sleep(backoff(elapsed))),
            Self::Callback => Some(sleep(FAULT_CHECK)),
        }
    }
}

impl Forecast {
    /// Returns the next step of an adaptive wait. Unless `may_spin` is set, the wait also sleeps
    /// during the windows.
    pub(crate) fn step(&self, now: Instant, may_spin: bool) -> Step {
        let elapsed = now.saturating_duration_since(self.start);
        // Lateness grows with the interval, and CPU time grows with the length divided by the
        // interval. An interval of the square root of the length balances the two.
        let short = if elapsed < self.length * 3 && self.length < Duration::from_millis(500) {
            micros((self.length.as_micros() as u64).isqrt()).max(MIN_POLL_INTERVAL)
        } else {
            backoff(elapsed)
        };
        let Some(&Window { alarm, start, .. }) = self.window(now) else {
            let interval =
                self.start.saturating_duration_since(now).min(MAX_POLL_INTERVAL).max(short);
            return Step::Sleep { interval, slack: short, alarm: None };
        };
        let until = if may_spin { alarm } else { start };
        if until <= now + MIN_POLL_INTERVAL {
            return if may_spin { Step::Spin } else { sleep(short) };
        }
        let (interval, slack) = if self.is_steady {
            // The first query in the window is likely to find the work finished, so the query may
            // be delayed for longer to share a wake-up with other streams.
            (backoff(elapsed).max(MAX_POLL_INTERVAL), short * 2)
        } else {
            (short, short)
        };
        Step::Sleep { interval: interval.min(until - now), slack, alarm: may_spin.then_some(alarm) }
    }

    /// Whether `now` is in or before a window that starts less than `BRIEF` after `since`, the
    /// start of the wait.
    pub(crate) fn is_brief(&self, since: Instant, now: Instant) -> bool {
        self.window(now).is_some_and(|window| window.start < since + micros(BRIEF as u64))
    }

    fn window(&self, now: Instant) -> Option<&Window> {
        self.windows.iter().find(|window| now < window.end)
    }
}

/// Returns the longest time that a wait for work of this length spins on either side of the
/// expected end.
pub(crate) fn longest_spin(length: Duration) -> Duration {
    micros(70) + length / 16
}

/// How late a task runs after an alarm, for short, medium and long sleeps. A thread wakes more
/// slowly from a longer sleep.
#[derive(Debug)]
pub(crate) struct WakeCosts([Duration; 3]);

impl Default for WakeCosts {
    fn default() -> Self {
        Self([micros(50), micros(100), micros(200)])
    }
}

impl WakeCosts {
    fn class(sleep: Duration) -> usize {
        [micros(600), micros(6000)].partition_point(|&bound| bound < sleep)
    }

    /// How early to wake a task that would sleep this long.
    pub(crate) fn lead(&self, sleep: Duration) -> Duration {
        self.0[Self::class(sleep)].min(longest_spin(sleep))
    }

    /// Notes that a task ran `late` after the alarm that ended its `sleep`.
    ///
    /// The estimate rises by an eighth or falls by a fiftieth, so it settles where one wake-up in
    /// seven is later than the estimate. A long preemption moves it no more than any other late
    /// wake-up.
    pub(crate) fn note(&mut self, sleep: Duration, late: Duration) {
        let cost = &mut self.0[Self::class(sleep)];
        *cost = if late > *cost { *cost + *cost / 8 } else { *cost - *cost / 50 };
        *cost = (*cost).clamp(micros(5), MAX_POLL_INTERVAL);
    }
}
