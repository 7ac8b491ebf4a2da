//! A stream's recent submissions, and when each should end. Like the policy, it reads no clock.
//!
//! The host sees only a few of them end, and only between two queries. So the forecast adds up the
//! [`Costs`] of all the work since the last end that was seen, and they all learn from the next.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use smallvec::SmallVec;
use smol_str::SmolStr;

use super::cost::{CostKey, Costs, Estimate, Lengths, Micros};
use super::policy::{BRIEF, Forecast, Window, longest_spin, micros};
use super::stats::Submitted;

/// More than a CUDA queue holds. Work beyond this has no name and no forecast.
pub(crate) const ENTRIES: usize = 1024;
/// The most entries that a submission adds up for another stream, or keeps on an idle one.
const FEW_ENTRIES: usize = 64;
/// From a submission to an idle device until its start.
const LATENCY: Micros = 5.0;

/// What a submission is.
#[derive(Clone, Debug, Default)]
pub(crate) struct Label {
    /// For logs. Empty if the submission only waits or marks.
    pub(crate) name: SmolStr,
    pub(crate) kind: CostKey,
}

impl Label {
    #[inline]
    pub(crate) fn new(name: &'static str, kind: CostKey) -> Self {
        Self { name: SmolStr::new_static(name), kind }
    }
}

/// What a caller has said of the work at a place.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Hint {
    /// That submission alone takes this long.
    Takes(Duration),
    /// It ends this long after this moment, whatever is queued before it.
    EndsIn(Duration, Instant),
}

struct Entry {
    place: u64,
    label: Label,
    /// When it could start, if its own stream were idle.
    ready: Instant,
    hint: Option<f32>,
    /// Whether its end does not depend on earlier entries: they had passed, or `hint` includes them.
    is_independent: bool,
}

/// A place ended between two moments.
#[derive(Clone, Copy)]
struct Ended {
    place: u64,
    after: Instant,
    before: Instant,
}

/// The sum of some entries that may have run back to back. Times count from `origin`.
struct Run {
    origin: Instant,
    /// The indices of its first and last entries, and of the one with the largest error.
    first: usize,
    last: usize,
    least_known: usize,
    start: Micros,
    end: Micros,
    error: Micros,
}

impl Run {
    fn instant(&self, time: Micros) -> Instant {
        self.origin + duration(time)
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
            Some(length) => Estimate { length, error: length / 128.0 + 5.0 },
            None => costs.estimate(self.label.kind),
        }
    }

    fn lengths(&self, costs: &Costs) -> Lengths {
        if self.hint.is_none() {
            return costs.lengths(self.label.kind);
        }
        let Estimate { length, error } = self.estimate(costs);
        let likely = [length - error..length + error + 25.0].into_iter().collect();
        Lengths { likely, least: 0.0, mean: length, is_steady: true }
    }
}

pub(crate) struct Backlog {
    costs: Arc<Mutex<Costs>>,
    /// By place. An entry stays after its place has passed, until its end has been accounted for.
    entries: VecDeque<Entry>,
    /// When the work before `entries` ended.
    free_since: Option<Instant>,
    /// A place that was last seen pending, and when.
    pending: Option<(u64, Instant)>,
    /// Learned from later, so that the task does not wait for that.
    unlearned: Option<Ended>,
    forecast: Option<(u64, Forecast)>,
    /// It is here so that a submission takes only one lock.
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

    /// Notes what queries at `now` found: a place that has passed, and one that has not.
    pub(crate) fn saw(&mut self, passed: Option<u64>, pending: Option<u64>, now: Instant) {
        if let Some(place) = passed
            && let Some((_, after)) = self.pending.take_if(|(pending, _)| *pending <= place)
        {
            self.ended(place, after, now);
        }
        self.pending = pending.map(|place| (place, now)).or(self.pending);
    }

    pub(crate) fn ended(&mut self, place: u64, after: Instant, before: Instant) {
        self.learn();
        self.unlearned = Some(Ended { place, after, before: before.max(after) });
    }

    /// Notes that a task ran `late` after the alarm that ended its `sleep`.
    pub(crate) fn woke(&self, sleep: Duration, late: Duration) {
        self.costs.lock().wake.note(sleep, late);
    }

    /// When `place` should end if that is well known, and otherwise what kind of work it is.
    pub(crate) fn expected_end(&self, place: u64) -> Result<Instant, CostKey> {
        let index = self.index(place).ok_or(CostKey::default())?;
        let run = (index < FEW_ENTRIES).then(|| self.run(index, &self.costs.lock()));
        let known = run.filter(|run| run.error < BRIEF / 2.0 + (run.end - run.start) / 32.0);
        known.map(|run| run.instant(run.end)).ok_or(self.entries[index].label.kind)
    }

    /// `since` is when the wait for `place` began.
    pub(crate) fn forecast(&mut self, place: u64, since: Instant) -> &Forecast {
        self.learn();
        let cached = self.forecast.take().filter(|(of, _)| *of == place);
        let forecast = cached.unwrap_or_else(|| (place, self.predict(place, since)));
        &self.forecast.insert(forecast).1
    }

    fn predict(&self, place: u64, since: Instant) -> Forecast {
        let Some(index) = self.index(place) else {
            let brief = Window { alarm: since, start: since, end: since + micros(BRIEF as u64) };
            let windows = [brief].into_iter().collect();
            return Forecast { start: since, length: Duration::ZERO, windows, is_steady: false };
        };
        let costs = self.costs.lock();
        let run = self.run(index, &costs);
        // The entry that is least known gives the windows, and the others shift and widen them.
        let entry = &self.entries[run.least_known];
        let own = entry.estimate(&costs);
        let lengths = entry.lengths(&costs);
        let others = run.end - own.length;
        let margin = 2.0 * (run.error - own.error);
        let is_known =
            duration(margin) <= longest_spin(duration(others + lengths.mean - run.start));
        let windows = lengths.likely.iter().filter(|_| is_known).map(|likely| {
            let start = run.instant(others + likely.start - margin);
            let lead = costs.wake.lead(start.saturating_duration_since(since));
            let alarm = start.checked_sub(lead).unwrap_or(start);
            Window { alarm, start, end: run.instant(others + likely.end + margin) }
        });
        let windows: SmallVec<_> = windows.collect();
        let start = if windows.is_empty() && is_known {
            (others + lengths.least - margin).max(run.start)
        } else {
            run.start
        };
        let (start, length) = (run.instant(start), duration(others + lengths.mean - start));
        Forecast { start, length, windows, is_steady: lengths.is_steady }
    }

    fn learn(&mut self) {
        let Some(Ended { place, after, before }) = self.unlearned.take() else { return };
        let Some(index) = self.index(place) else { return };
        let mut costs = self.costs.lock();
        let run = self.run(index, &costs);
        let after = run.offset(after);
        let before = run.offset(before);
        // Assume an end as far inside the two moments as the forecast was outside them.
        let nearest = run.end.clamp(after, before);
        let half = (before - after) / 2.0;
        let end = nearest + (nearest - run.end).clamp(-half, half);
        if end == run.end && half > 2.0 * run.error + BRIEF {
            // The forecast says more than the queries do. A later end may still teach this run.
            self.entries.drain(..run.first);
            return;
        }
        let unhinted =
            self.entries.range(run.first..=run.last).filter(|entry| entry.hint.is_none());
        costs.learn(unhinted.map(|entry| entry.label.kind), (end - run.end) / run.error);
        self.entries.drain(..=index);
        (self.free_since, self.forecast) = (Some(run.instant(end)), None);
    }

    /// Adds up the entries up to the index `last`, since the device was last certain to be idle.
    fn run(&self, last: usize, costs: &Costs) -> Run {
        let origin = self.entries[0].ready.min(self.entries[last].ready);
        let mut run =
            Run { origin, first: 0, last, least_known: 0, start: 0.0, end: 0.0, error: 0.0 };
        run.end = self.free_since.map_or(0.0, |since| run.offset(since));
        let mut largest = 0.0;
        for (index, entry) in self.entries.range(..=last).enumerate() {
            let ready = run.offset(entry.ready) + LATENCY;
            let estimate = entry.estimate(costs);
            let start = if entry.is_independent { ready } else { ready.max(run.end) };
            if index == 0 || entry.is_independent || ready > run.end + 2.0 * run.error {
                (run.first, run.start, run.error, largest) = (index, start, 0.0, 0.0);
            }
            if estimate.error >= largest {
                (run.least_known, largest) = (index, estimate.error);
            }
            (run.end, run.error) = (start + estimate.length, run.error + estimate.error);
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
        // A stream that served one request still teaches the next.
        if !crate::util::fork::is_child() {
            self.learn();
        }
    }
}
