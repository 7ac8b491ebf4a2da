//! Which places of a timeline have failed, and why.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use crate::error::Error;

/// How many streams a fault's message lists as reached: the first ones, and the last.
const TOLD_STEPS: usize = 8;
/// How many of a stream's cleared faults keep their messages.
const KEPT_FAULTS: usize = 1024;

/// An error, and the streams that have inherited it, in order.
#[derive(Clone)]
pub(crate) struct Fault {
    cause: Error,
    steps: Vec<String>,
    /// How many steps are left out before the last one.
    untold: usize,
}

impl From<Error> for Fault {
    fn from(cause: Error) -> Self {
        Self { cause, steps: Vec::new(), untold: 0 }
    }
}

impl Fault {
    /// Records that another stream inherits the fault. `step` says which stream, and how.
    pub(crate) fn reaching(mut self, step: String) -> Self {
        if self.steps.len() == TOLD_STEPS {
            self.steps.pop();
            self.untold += 1;
        }
        self.steps.push(step);
        self
    }

    pub(crate) fn into_error(mut self) -> Error {
        if self.steps.is_empty() {
            return self.cause;
        }
        if self.untold > 0 {
            self.steps.insert(TOLD_STEPS - 1, format!("{} more streams", self.untold));
        }
        // The loss of another device is only a fault of the stream that waited for it.
        let cause = match self.cause {
            Error::Fault { message } => message,
            other => other.to_string(),
        };
        Error::Fault { message: format!("{cause}; it reached {}", self.steps.join(", then ")) }
    }
}

struct Span {
    first: u64,
    /// The place at which the fault was cleared, or `u64::MAX`.
    last: u64,
    fault: Option<Box<Fault>>,
}

/// A fault covers the places from its own to the next clear, even if reported after that clear.
#[derive(Default)]
pub(super) struct Faults {
    /// In order, with at most one between two clears.
    spans: Vec<Span>,
    /// The places of the clears that have not passed, in order. A fault may still precede them.
    clears: VecDeque<u64>,
    /// The first place of a fault that cannot be cleared, and that fault.
    lasting: Option<(u64, Fault)>,
    /// How many there have been. One that only moves an earlier one does not count.
    pub(super) count: u64,
}

impl Faults {
    pub(super) fn record(&mut self, first: u64, fault: Fault) {
        if self.lasting.as_ref().is_some_and(|(from, _)| *from <= first) {
            return;
        }
        let next_clear = self.clears.get(self.clears.partition_point(|&clear| clear < first));
        let last = next_clear.copied().unwrap_or(u64::MAX);
        let span = Span { first, last, fault: Some(Box::new(fault)) };
        match self.spans.binary_search_by_key(&last, |span| span.last) {
            Ok(index) if first < self.spans[index].first => self.spans[index] = span,
            Ok(_) => {}
            Err(index) => {
                self.spans.insert(index, span);
                self.count += 1;
            }
        }
    }

    /// Fails `first` and all later places, also those that follow a clear which has not passed.
    pub(super) fn record_all_from(&mut self, first: u64, fault: &Fault) {
        let after_clears = self.clears.iter().filter(|&&clear| clear >= first).map(|it| it + 1);
        for start in Vec::from_iter([first].into_iter().chain(after_clears)) {
            self.record(start, fault.clone());
        }
    }

    pub(super) fn record_lasting(&mut self, first: u64, fault: Fault) {
        self.count += u64::from(self.lasting.is_none());
        if self.lasting.as_ref().is_none_or(|(from, _)| first < *from) {
            self.lasting = Some((first, fault));
        }
    }

    pub(super) fn lasting(&self) -> Option<Error> {
        self.lasting.clone().map(|(_, fault)| fault.into_error())
    }

    /// Stops faults at or before `last`, the latest place, from failing later places.
    pub(super) fn clear(&mut self, last: u64, passed: u64) {
        self.clears.push_back(last);
        self.clears.drain(..self.clears.partition_point(|&clear| clear <= passed));
        if let Some(span) = self.spans.pop_if(|span| span.last == u64::MAX)
            && span.first <= last
        {
            self.spans.push(Span { last, ..span });
        }
        let old = self.spans.iter_mut().rev().skip(KEPT_FAULTS);
        old.map_while(|span| span.fault.take()).for_each(drop);
    }

    /// The last place that has failed, or 0.
    pub(super) fn last(&self) -> u64 {
        match self.lasting {
            Some(_) => u64::MAX,
            None => self.spans.last().map_or(0, |span| span.last),
        }
    }

    fn spans_from(&self, place: u64) -> &[Span] {
        &self.spans[self.spans.partition_point(|span| span.last < place)..]
    }

    /// The ranges of failed places. Ranges that end before `place` are left out.
    pub(super) fn ranges_from(&self, place: u64) -> impl Iterator<Item = RangeInclusive<u64>> {
        let spans = self.spans_from(place).iter().map(|span| span.first..=span.last);
        spans.chain(self.lasting.iter().map(|(first, _)| *first..=u64::MAX))
    }

    fn span_at(&self, place: u64) -> Option<&Span> {
        self.spans_from(place).first().filter(|span| span.first <= place)
    }

    fn lasting_at(&self, place: u64) -> Option<&Fault> {
        self.lasting.as_ref().filter(|(first, _)| *first <= place).map(|(_, fault)| fault)
    }

    pub(super) fn covers(&self, place: u64) -> bool {
        self.span_at(place).is_some() || self.lasting_at(place).is_some()
    }

    pub(super) fn at(&self, place: u64) -> Option<Fault> {
        let Some(span) = self.span_at(place) else { return self.lasting_at(place).cloned() };
        let untold = || {
            let message = format!("cause discarded: the stream had {KEPT_FAULTS} faults since");
            Error::Fault { message }.into()
        };
        Some(span.fault.as_deref().cloned().unwrap_or_else(untold))
    }
}
