//! When a wait spins, sleeps and queries the device, as a pure function of durations.
//!
//! Most of a sleeping wait's latency is the cost of waking a thread. So each stream records how
//! long its recent waits took. If several took about as long, the next waiter is woken just before
//! that time and spins. A wrong prediction costs time, never correctness.

use std::time::Duration;

use smallvec::SmallVec;

/// How a task waits for a stream or an event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WaitMode {
    /// Sleeps until just before the work is expected to end, then spins briefly. Work of unknown
    /// length is waited for as by [`Poll`](Self::Poll).
    #[default]
    Adaptive,
    /// Spins for the whole wait, yielding to other tasks in between. Costs a core.
    Spin,
    /// Sleeps while the reactor thread queries the device, less often as the wait gets longer.
    Poll,
    /// Sleeps until the driver calls back. Uses the least CPU and has the highest latency. On CUDA,
    /// each callback idles the stream for about 50 µs.
    Callback,
}

pub(crate) const fn micros(n: u64) -> Duration {
    Duration::from_micros(n)
}

/// Work this short ends before a thread could go to sleep and wake again.
const BRIEF: Duration = micros(50);
const SHORTEST_NAP: Duration = micros(25);
pub(crate) const LONGEST_NAP: Duration = micros(1000);
/// How often a `Callback` wait queries the device, in case a fault prevents the callback.
const FAULT_CHECK: Duration = micros(10_000);
const HISTORY: usize = 12;

/// What to do at some moment of a wait. All times count from the wait's start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Spin,
    Sleep {
        /// The time until the reactor's next query.
        nap: Duration,
        /// When the task should be woken to spin.
        alarm: Option<Duration>,
    },
}

/// A range of elapsed time in which several recent waits ended.
#[derive(Clone, Copy, Debug)]
struct Window {
    start: Duration,
    end: Duration,
}

/// A prediction of when a stream's next wait ends, from the durations of its recent waits.
#[derive(Debug)]
pub(crate) struct Forecast {
    /// The durations of recent waits, oldest first.
    recent: SmallVec<[Duration; HISTORY]>,
    /// The latest duration, if `windows` does not reflect it yet.
    unlearned: Option<Duration>,
    /// Sorted by start.
    windows: SmallVec<[Window; 4]>,
    /// The latest wait ended in a window, so queries between windows can be less frequent.
    on_track: bool,
    /// How late a task runs after an alarm, by `sleep_class`. Longer sleeps wake more slowly.
    wake_cost: [Duration; 3],
}

impl Default for Forecast {
    fn default() -> Self {
        Self {
            recent: SmallVec::new(),
            unlearned: None,
            windows: smallvec::smallvec![Window { start: Duration::ZERO, end: BRIEF }],
            on_track: false,
            wake_cost: [micros(35), micros(80), micros(200)],
        }
    }
}

impl Forecast {
    /// The next step of a wait that is `elapsed` old. Without `may_spin`, `Adaptive` sleeps during
    /// the windows too, and the reactor queries.
    pub(crate) fn step(&self, mode: WaitMode, elapsed: Duration, may_spin: bool) -> Step {
        let longest =
            if elapsed < Duration::from_millis(500) { LONGEST_NAP } else { LONGEST_NAP * 2 };
        let nap = (elapsed / 28).clamp(SHORTEST_NAP, longest);
        let window = match mode {
            WaitMode::Spin => return Step::Spin,
            WaitMode::Callback => return Step::Sleep { nap: FAULT_CHECK, alarm: None },
            WaitMode::Poll => None,
            WaitMode::Adaptive => self.windows.iter().find(|window| elapsed < window.end),
        };
        let Some(window) = window else { return Step::Sleep { nap, alarm: None } };
        let alarm = window.start.saturating_sub(self.lead(window.start));
        if alarm <= elapsed || alarm <= SHORTEST_NAP {
            return if may_spin { Step::Spin } else { Step::Sleep { nap, alarm: None } };
        }
        let nap = if self.on_track { (alarm / 3).clamp(micros(300), LONGEST_NAP) } else { nap };
        Step::Sleep { nap: nap.min(alarm - elapsed), alarm: may_spin.then_some(alarm) }
    }

    /// Whether a wait that is `elapsed` old is within a window that starts before `BRIEF`.
    pub(crate) fn is_brief(&self, elapsed: Duration) -> bool {
        self.windows.first().is_some_and(|window| window.start < BRIEF && elapsed < window.end)
    }

    /// Notes that the work of a wait was first seen done after `took`.
    pub(crate) fn ended(&mut self, took: Duration) {
        if self.recent.len() == HISTORY {
            self.recent.remove(0);
        }
        self.recent.push(took);
        self.unlearned = Some(took);
    }

    /// Recomputes the windows. Called at the start of the next wait, when the device is busy and
    /// the computation delays nothing.
    pub(crate) fn learn(&mut self) {
        let Some(took) = self.unlearned.take() else { return };

        let mut sorted = self.recent.clone();
        sorted.sort_unstable();
        let quorum = sorted.len().div_ceil(3).max(2);
        self.windows.clear();
        self.on_track = false;
        let mut rest = &sorted[..];
        while let Some(&start) = rest.first() {
            let reach = start + start / 16 + SHORTEST_NAP;
            let (alike, later) = rest.split_at(rest.partition_point(|&time| time <= reach));
            if alike.len() < quorum && start >= BRIEF {
                rest = &rest[1..];
                continue;
            }
            let end = alike[alike.len() * 3 / 4] + start / 512 + SHORTEST_NAP;
            self.windows.push(Window { start, end });
            self.on_track |= (start..=reach).contains(&took);
            rest = later;
        }
    }

    /// Notes that a task ran `late` after an alarm set for `alarm`.
    pub(crate) fn woke(&mut self, alarm: Duration, late: Duration) {
        let cost = &mut self.wake_cost[sleep_class(alarm)];
        // Clamp the sample, since one long preemption does not predict the next wake-up.
        *cost = (*cost * 7 + late.min(*cost * 3 + micros(10))) / 8;
    }

    /// How long before `end` to wake the task. The cap limits the share of a wait spent spinning.
    fn lead(&self, end: Duration) -> Duration {
        (self.wake_cost[sleep_class(end)] * 5 / 4 + micros(5)).min(micros(70) + end / 16)
    }
}

fn sleep_class(sleep: Duration) -> usize {
    [micros(600), micros(6000)].partition_point(|&bound| bound < sleep)
}
