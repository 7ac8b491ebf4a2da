//! A stream's recent submissions, and when each should end. Like `policy`, this module reads no
//! clock.
//!
//! The host observes the ends of only a few submissions, and knows only that each end lies between
//! two queries. So a forecast adds up the [`Costs`] of all the work since the last observed end,
//! and the next observed end corrects all of those costs.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use smol_str::SmolStr;

use super::cost::{CostKey, Costs, Estimate, Micros};
use super::policy::{BRIEF, Forecast};
use super::stats::Submitted;

/// The most entries in a backlog, which is more than a CUDA queue holds. Further submissions have
/// no name and no forecast.
pub(crate) const ENTRIES: usize = 1024;
/// Limits how many entries `expected_end` adds up for another stream's submission, and how many
/// `push` keeps when the stream is idle.
const FEW_ENTRIES: usize = 64;
/// How long an idle device takes to start work after its submission.
const LATENCY: Micros = 5.0;

/// A submission's name and kind of work.
#[derive(Clone, Debug, Default)]
pub(crate) struct Label {
    /// The name in logs. It is empty if the submission only waits or marks a place.
    pub(crate) name: SmolStr,
    pub(crate) kind: CostKey,
}

impl Label {
    #[inline]
    pub(crate) fn new(name: &'static str, kind: CostKey) -> Self {
        Self { name: SmolStr::new_static(name), kind }
    }
}

/// A caller's estimate for the work at a place.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Hint {
    /// The submission takes this long, not counting its time in the queue.
    Takes(Duration),
    /// The submission ends this long after the given instant, whatever is queued before it.
    EndsIn(Duration, Instant),
}

struct Entry {
    place: u64,
    label: Label,
    /// When the work could start if its own stream were idle.
    ready: Instant,
    hint: Option<f32>,
    /// Whether this entry's end is independent of earlier entries, because they had passed when it
    /// was submitted, or because `hint` includes them.
    is_independent: bool,
}

/// An observation that `place` ended between the instants `after` and `before`.
#[derive(Clone, Copy)]
struct Ended {
    place: u64,
    after: Instant,
    before: Instant,
}

/// The total of consecutive entries that may have run back to back. Times count from `origin`.
struct Run {
    origin: Instant,
    /// The indices of the run's first and last entries.
    first: usize,
    last: usize,
    start: Micros,
    end: Micros,
    error: Micros,
}

impl Run {
    fn instant(&self, time: Micros) -> Instant {
        self.origin + duration(time)
    }

    fn forecast(&self) -> Forecast {
        Forecast::new(
            self.instant(self.start),
            duration(self.end - self.start),
            duration(self.error),
        )
    }

    fn offset(&self, instant: Instant) -> Micros {
        instant.saturating_duration_since(self.origin).as_secs_f64() * 1e6
    }
}

fn duration(time: Micros) -> Duration {
    Duration::from_nanos((time * 1e3) as u64)
}

impl Entry {
    fn estimate(&self, costs: &Costs) -> Estimate {
        match self.hint.map(f64::from) {
            Some(length) => Estimate { length, error: length / 256.0 + LATENCY },
            None => costs.estimate(self.label.kind),
        }
    }
}

pub(crate) struct Backlog {
    costs: Arc<Mutex<Costs>>,
    /// The entries, sorted by place. An entry stays after its place has passed, until its end has
    /// been accounted for.
    entries: VecDeque<Entry>,
    /// When the work before `entries` ended.
    free_since: Option<Instant>,
    /// The place that a query last found pending, and the time of that query.
    pending: Option<(u64, Instant)>,
    /// An observed end that has not been applied to the costs yet. Applying it is deferred, so that
    /// it does not delay the waiting task.
    unlearned: Option<Ended>,
    forecast: Option<(u64, Forecast)>,
    /// The submission times are kept in the backlog so that a submission takes only one lock.
    pub(crate) submitted: Submitted,
}

impl Backlog {
    pub(crate) fn new(costs: Arc<Mutex<Costs>>) -> Self {
        Self {
            costs,
            entries: VecDeque::new(),
            free_since: None,
            pending: None,
            unlearned: None,
            forecast: None,
            submitted: Submitted::default(),
        }
    }

    /// Adds the latest submission. `passed` is the last place that has passed.
    #[inline]
    pub(crate) fn push(&mut self, place: u64, label: Label, ready: Instant, passed: u64) {
        let is_independent = place - 1 <= passed;
        if is_independent && (self.unlearned.is_none() || self.entries.len() > FEW_ENTRIES) {
            self.learn();
            self.entries.clear();
        } else if self.entries.len() == ENTRIES {
            if passed < self.entries[0].place {
                return;
            }
            self.learn();
            self.entries.drain(..self.count_through(passed));
        }
        self.entries.push_back(Entry { place, label, ready, hint: None, is_independent });
    }

    pub(crate) fn set_hint(&mut self, place: u64, hint: Hint) {
        let Some(index) = self.index(place) else { return };
        let entry = &mut self.entries[index];
        let (Hint::Takes(length) | Hint::EndsIn(length, _)) = hint;
        // The length is capped at one day, so that `Instant` cannot overflow.
        entry.hint = Some(length.as_secs_f32().min(86_400.0) * 1e6);
        if let Hint::EndsIn(_, from) = hint {
            (entry.ready, entry.is_independent) = (from, true);
        }
        self.forecast = None;
    }

    /// The name of the earliest work after `passed`.
    pub(crate) fn name_after(&self, passed: u64) -> Option<&str> {
        let mut names = self.entries.range(self.count_through(passed)..).map(|e| &*e.label.name);
        names.find(|name| !name.is_empty())
    }

    /// Notes the results of queries at `now`: the place `passed` has passed, and the place
    /// `pending` has not.
    pub(crate) fn record_query(&mut self, passed: Option<u64>, pending: Option<u64>, now: Instant) {
        if let Some(place) = passed
            && let Some((_, after)) = self.pending.take_if(|(pending, _)| *pending <= place)
        {
            self.ended(place, after, now);
        }
        self.pending = pending.map(|place| (place, now)).or(self.pending);
    }

    /// Notes that `place` ended between `after` and `before`.
    pub(crate) fn ended(&mut self, place: u64, after: Instant, before: Instant) {
        self.learn();
        self.unlearned = Some(Ended { place, after, before: before.max(after) });
    }

    /// Returns when `place` should end. If the forecast is too uncertain, returns the kind of the
    /// work instead.
    pub(crate) fn expected_end(&self, place: u64) -> Result<Instant, CostKey> {
        let index = self.index(place).ok_or(CostKey::default())?;
        let run = (index < FEW_ENTRIES).then(|| self.run(index, &self.costs.lock()));
        let known = run.filter(|run| run.forecast().is_precise);
        known.map(|run| run.instant(run.end)).ok_or(self.entries[index].label.kind)
    }

    /// Returns the forecast for `place`, and caches it. `since` is when the wait for `place` began.
    pub(crate) fn forecast(&mut self, place: u64, since: Instant) -> Forecast {
        self.learn();
        if let Some((_, cached)) = self.forecast.filter(|(of, _)| *of == place) {
            return cached;
        }
        let forecast = match self.index(place) {
            Some(index) => self.run(index, &self.costs.lock()).forecast(),
            None => Forecast::new(since, Duration::ZERO, Duration::ZERO),
        };
        self.forecast = Some((place, forecast));
        forecast
    }

    /// Corrects the costs with the end in `unlearned`, and removes the entries that this accounts
    /// for.
    fn learn(&mut self) {
        let Some(Ended { place, after, before }) = self.unlearned.take() else { return };
        let Some(index) = self.index(place) else { return };
        let mut costs = self.costs.lock();
        let run = self.run(index, &costs);
        let after = run.offset(after);
        let before = run.offset(before);
        // If the forecast lies outside `after..before`, assume that the work ended as far inside
        // that range as the forecast is outside it, but not beyond the middle.
        let nearest = run.end.clamp(after, before);
        let half = (before - after) / 2.0;
        let end = nearest + (nearest - run.end).clamp(-half, half);
        if end == run.end && duration(half - 2.0 * run.error) > BRIEF {
            // The forecast fits the queries and is more precise than they are, so there is nothing
            // to learn. Keep the run's entries, since a later end may still correct their costs.
            self.entries.drain(..run.first);
            return;
        }
        let unhinted =
            self.entries.range(run.first..=run.last).filter(|entry| entry.hint.is_none());
        costs.learn(unhinted.map(|entry| entry.label.kind), (end - run.end) / run.error);
        self.entries.drain(..=index);
        (self.free_since, self.forecast) = (Some(run.instant(end)), None);
    }

    /// Adds up the entries up to the index `last`. The sum starts at the last entry before which
    /// the stream was certain to be idle.
    fn run(&self, last: usize, costs: &Costs) -> Run {
        let origin = self.entries[0].ready.min(self.entries[last].ready);
        let mut run = Run { origin, first: 0, last, start: 0.0, end: 0.0, error: 0.0 };
        run.end = self.free_since.map_or(0.0, |since| run.offset(since));
        for (index, entry) in self.entries.range(..=last).enumerate() {
            let ready = run.offset(entry.ready) + LATENCY;
            let estimate = entry.estimate(costs);
            let start = if entry.is_independent { ready } else { ready.max(run.end) };
            if index == 0 || entry.is_independent || ready > run.end + 2.0 * run.error {
                run.first = index;
                run.start = start;
                run.error = 0.0;
            }
            run.end = start + estimate.length;
            run.error += estimate.error;
        }
        run
    }

    #[cfg(test)]
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    fn index(&self, place: u64) -> Option<usize> {
        self.entries.binary_search_by_key(&place, |entry| entry.place).ok()
    }

    fn count_through(&self, place: u64) -> usize {
        self.entries.partition_point(|entry| entry.place <= place)
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        // Apply the last observation, so that later streams benefit even from a stream that served
        // only one request.
        if !crate::util::fork::is_child() {
            self.learn();
        }
    }
}
