//! Counters of a stream's work, for monitoring.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// Submissions that are closer together than this are recorded with the same time.
const PRECISION: Duration = Duration::from_millis(1);

/// A snapshot of a stream's work, or of a device's. The counts only rise, except `in_flight`.
///
/// ```
/// # use gpu_futures::{Device, Result, Stream, testing::Gate};
/// # fn main() -> Result<()> {
/// let stream = Stream::new(&Device::best()?)?;
/// let _gate = Gate::hold(&stream)?;
/// let stats = stream.stats();
/// assert!(stats.in_flight > 0 && stats.oldest.is_some());
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct WorkStats {
    /// How many launches, copies, graphs, allocations and other entries have been queued.
    pub submissions: u64,
    /// How many submissions have not ended.
    pub in_flight: u64,
    /// How long ago the earliest submission in flight was queued, to within a millisecond.
    pub oldest: Option<Duration>,
    /// How many waits have found their work pending.
    pub waits: u64,
    /// How long those waits have spun inside their polls, in total.
    pub spun: Duration,
    /// How many times a stream has faulted, by its own work or by work that it depended on.
    pub faults: u64,
}

impl WorkStats {
    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            submissions: self.submissions + other.submissions,
            in_flight: self.in_flight + other.in_flight,
            oldest: self.oldest.max(other.oldest),
            waits: self.waits + other.waits,
            spun: self.spun + other.spun,
            faults: self.faults + other.faults,
        }
    }
}

/// When a stream's pending places were submitted.
#[derive(Default)]
pub(crate) struct Submitted {
    last: u64,
    /// Places and their submission times. Each time also applies to the following places, up to the
    /// next entry.
    times: VecDeque<(u64, Instant)>,
}

impl Submitted {
    #[inline]
    pub(crate) fn push(&mut self, place: u64, now: Instant, passed: u64) {
        if self.last <= passed {
            self.times.clear();
        }
        self.last = place;
        if self.times.back().is_none_or(|&(_, time)| now >= time + PRECISION) {
            self.times.drain(..self.index_after(passed));
            self.times.push_back((place, now));
        }
    }

    /// Returns the index in `times` that applies to the first place after `passed`.
    fn index_after(&self, passed: u64) -> usize {
        self.times.partition_point(|&(place, _)| place - 1 <= passed).saturating_sub(1)
    }

    pub(super) fn stats(&self, passed: u64, now: Instant) -> WorkStats {
        let in_flight = self.last.saturating_sub(passed);
        let since = self.times.get(self.index_after(passed)).filter(|_| in_flight > 0);
        let oldest = since.map(|&(_, time)| now.saturating_duration_since(time));
        WorkStats { submissions: self.last, in_flight, oldest, ..WorkStats::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_is_the_first_pending_place_on_a_stream_that_is_never_idle() {
        let start = Instant::now();
        let mut submitted = Submitted::default();
        let at = |place: u64| start + Duration::from_micros(place * 300);
        for place in 1..=5000 {
            let passed = place.max(2000) - 2000;
            submitted.push(place, at(place), passed);
            let WorkStats { in_flight, oldest, .. } = submitted.stats(passed, at(place));
            let exact = at(place) - at(passed + 1);
            assert!((exact..exact + PRECISION).contains(&oldest.unwrap()), "{place}");
            assert_eq!(in_flight, place - passed);
        }
        assert!(submitted.times.len() <= 501);
        assert_eq!(submitted.stats(u64::MAX, start).oldest, None);
    }
}
