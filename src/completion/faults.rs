//! Which places of a timeline have failed, and why.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;

use crate::error::Error;

/// The most streams that a fault's message lists as having inherited the fault. If there are more,
/// the message lists the first ones and the last one.
const MAX_LISTED_STREAMS: usize = 8;
/// A stream keeps this many of its latest faults even if they have no [`Claim`]. Code briefly holds
/// only a place's number before it creates the `Place` with its claim, and the fault must not be
/// forgotten in between.
const KEPT_FAULTS: usize = 64;

/// An error, and the streams that have inherited it, in order.
#[derive(Clone)]
pub(crate) struct Fault {
    cause: Error,
    steps: Vec<String>,
    /// How many steps are left out before the last one.
    omitted: usize,
}

impl From<Error> for Fault {
    fn from(cause: Error) -> Self {
        Self { cause, steps: Vec::new(), omitted: 0 }
    }
}

impl Fault {
    /// Records that another stream inherits the fault. `step` says which stream, and how.
    pub(crate) fn reaching(mut self, step: String) -> Self {
        if self.steps.len() == MAX_LISTED_STREAMS {
            self.steps.pop();
            self.omitted += 1;
        }
        self.steps.push(step);
        self
    }

    pub(crate) fn into_error(mut self) -> Error {
        if self.steps.is_empty() {
            return self.cause;
        }
        if self.omitted > 0 {
            self.steps.insert(MAX_LISTED_STREAMS - 1, format!("{} more streams", self.omitted));
        }
        // The loss of another device is only a fault of the stream that waited for it.
        let cause = match self.cause {
            Error::Fault { message } => message,
            other => other.to_string(),
        };
        Error::Fault { message: format!("{cause}; it reached {}", self.steps.join(", then ")) }
    }
}

/// A reference count that keeps the fault between two clears from being forgotten. Each `Place`
/// between those clears holds a clone, since a completion or a buffer may ask for the place's
/// outcome at any later time.
#[derive(Clone, Default)]
pub(super) struct Claim(Arc<()>);

/// A fault, which covers the places from `first` up to the span's key in `Faults::spans`.
struct Span {
    first: u64,
    fault: Fault,
    /// `None` for the fault before a stream's first clear, which is never forgotten. So a stream
    /// that is never cleared needs no claims.
    claim: Option<Claim>,
}

/// The faults of one timeline. A fault covers the places from its own up to the next clear, even if
/// the fault is reported after that clear.
#[derive(Default)]
pub(super) struct Faults {
    /// The faults, keyed by the last place before the clear that ends each, or by `u64::MAX` if no
    /// clear has followed. There is at most one fault between two clears.
    spans: BTreeMap<u64, Span>,
    /// The clears whose places have not passed, in order, since a fault may still be reported
    /// before them. Each is paired with the claim of the places between the previous clear and
    /// itself.
    clears: VecDeque<(u64, Option<Claim>)>,
    /// The claim of the places after the last clear.
    claim: Option<Claim>,
    /// The first place of a fault that cannot be cleared, and that fault.
    permanent: Option<(u64, Fault)>,
    /// The places that have just failed, and may still have waiters.
    pub(super) unwoken: Vec<RangeInclusive<u64>>,
    /// [`record_all_from`](Self::record_all_from) has failed every pending place up to this one.
    all_failed_to: u64,
    /// `clear` removes the unclaimed spans when there are at least this many spans.
    prune_at: usize,
    /// How many faults there have been. A fault that replaces a known one, by starting at an
    /// earlier place, is not counted again.
    pub(super) count: u64,
}

impl Faults {
    /// Returns the last place that a fault at `place` would cover, and the claim of the covered
    /// places.
    fn next_clear(&self, place: u64) -> (u64, &Option<Claim>) {
        let next = self.clears.get(self.clears.partition_point(|(clear, _)| *clear < place));
        next.map_or((u64::MAX, &self.claim), |(clear, claim)| (*clear, claim))
    }

    pub(super) fn claim(&self, place: u64) -> Option<Claim> {
        self.span_at(place).map_or_else(|| self.next_clear(place).1, |span| &span.claim).clone()
    }

    /// Records a fault from `first` on, unless a fault already covers that place. Returns the last
    /// place before the next clear, or `u64::MAX` if there is no such clear.
    pub(super) fn record(&mut self, first: u64, fault: Fault) -> u64 {
        let (last, claim) = self.next_clear(first);
        let is_known = self.lasting_at(first).is_some()
            || self.spans.get(&last).is_some_and(|known| known.first <= first);
        if !is_known {
            let replaced = self.spans.insert(last, Span { first, fault, claim: claim.clone() });
            self.count += u64::from(replaced.is_none());
            self.unwoken.push(first..=last);
        }
        last
    }

    /// Fails `first` and all later places, including the places after any clear that has not
    /// passed.
    pub(super) fn record_all_from(&mut self, first: u64, fault: &Fault) {
        let mut next = first.max(self.all_failed_to + 1);
        loop {
            let last = self.record(next, fault.clone());
            if last == u64::MAX {
                return;
            }
            (self.all_failed_to, next) = (last, last + 1);
        }
    }

    pub(super) fn record_permanent(&mut self, first: u64, fault: Fault) {
        self.count += u64::from(self.permanent.is_none());
        if self.lasting_at(first).is_none() {
            self.permanent = Some((first, fault));
            self.unwoken.push(first..=u64::MAX);
        }
    }

    pub(super) fn permanent(&self) -> Option<Error> {
        self.permanent.clone().map(|(_, fault)| fault.into_error())
    }

    /// Stops faults at or before `last` from failing later places. `last` must be the latest place
    /// that was submitted.
    pub(super) fn clear(&mut self, last: u64, passed: u64) {
        self.clears.push_back((last, self.claim.replace(Claim::default())));
        self.clears.drain(..self.clears.partition_point(|(clear, _)| *clear <= passed));
        let open = self.spans.remove(&u64::MAX).filter(|span| span.first <= last);
        self.spans.extend(open.map(|span| (last, span)));
        if self.spans.len() >= self.prune_at {
            self.forget_unclaimed();
            self.prune_at = 2 * self.spans.len().max(KEPT_FAULTS);
        }
    }

    /// Removes the spans that no `Place` claims, except the latest `KEPT_FAULTS`. A span that has
    /// not passed also stays, since its entry in `clears` holds a claim.
    fn forget_unclaimed(&mut self) {
        let Some(&newest) = self.spans.keys().nth_back(KEPT_FAULTS) else { return };
        let is_claimed =
            |span: &Span| span.claim.as_ref().is_none_or(|it| Arc::strong_count(&it.0) > 1);
        self.spans.retain(|&last, span| last > newest || is_claimed(span));
    }

    /// The last place that has failed, or 0.
    pub(super) fn last(&self) -> u64 {
        match self.permanent {
            Some(_) => u64::MAX,
            None => self.spans.last_key_value().map_or(0, |(&last, _)| last),
        }
    }

    fn span_at(&self, place: u64) -> Option<&Span> {
        self.spans.range(place..).next().map(|(_, span)| span).filter(|span| span.first <= place)
    }

    fn lasting_at(&self, place: u64) -> Option<&Fault> {
        self.permanent.as_ref().filter(|(first, _)| *first <= place).map(|(_, fault)| fault)
    }

    pub(super) fn covers(&self, place: u64) -> bool {
        self.span_at(place).is_some() || self.lasting_at(place).is_some()
    }

    pub(super) fn at(&self, place: u64) -> Option<Fault> {
        self.span_at(place).map(|span| &span.fault).or_else(|| self.lasting_at(place)).cloned()
    }
}
