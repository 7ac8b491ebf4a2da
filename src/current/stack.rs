//! One context: a current device, and a current stream for each device.

use std::ops::Range;

use super::choice::{Choice, ConflictSites, Entry, Origin};
use super::conflict::{self, Conflict};
use crate::device::{Device, default_device};
use crate::error::{Error, Result};
use crate::stream::{LeaseHandle, Stream};

/// The owner of the choices that no guard undoes.
const BASE: u64 = 0;

/// A list of choices with their owners, in which a later choice overrides an earlier one. A guard
/// removes its own choices and restores no saved value, so guards can be dropped in any order. One
/// owner's choices are adjacent.
#[derive(Default)]
pub(super) struct Stack {
    entries: Vec<Entry>,
    guards: u64,
    /// How many entries are [`Choice::Dropped`]. At most half of the entries are, and the last
    /// entry never is.
    dropped: usize,
    /// While this is false no guards are in conflict, so a lookup need not search for a conflict.
    may_conflict: bool,
}

/// A view of a stack's entries, from the oldest up to some position.
#[derive(Clone, Copy, Default)]
pub(super) struct Choices<'a> {
    entries: &'a [Entry],
    conflict: Option<Conflict>,
}

/// What a lookup found. The default device is resolved later, since opening it must happen outside
/// the stack's lock, and only if needed.
pub(super) enum Found {
    Stream(Result<Stream>),
    /// No device is chosen, so the answer is this stack's stream on the default device.
    OnDefault(Stack),
}

impl Found {
    pub(super) fn resolve(self) -> Result<Stream> {
        match self {
            Self::Stream(stream) => stream,
            Self::OnDefault(mut stack) => stack.all().stream_on(&default_device()?),
        }
    }
}

impl<'a> Choices<'a> {
    /// If a conflict between guards makes the entry at `index` ambiguous, returns those guards.
    fn conflict_at(self, index: usize) -> Option<ConflictSites> {
        match self.entries[index].origin {
            Origin::Enclosing => None,
            Origin::Guard { .. } => Some(self.conflict.filter(|it| index < it.trusted_from)?.sites),
            Origin::Ambiguous(sites) => Some(sites),
        }
    }

    /// Applies `pick` to the choices, latest first, and returns the first `Some`. The result is an
    /// error if that choice is ambiguous.
    fn latest<T>(self, pick: impl Fn(&'a Choice) -> Option<T>) -> Option<Result<T>> {
        let mut latest_first = self.entries.iter().enumerate().rev();
        let (index, value) = latest_first.find_map(|(at, it)| Some((at, pick(&it.choice)?)))?;
        Some(match self.conflict_at(index) {
            Some([first, second]) => Err(Error::AmbiguousStream { first, second }),
            None => Ok(value),
        })
    }

    pub(super) fn stream_on(self, device: &Device) -> Result<Stream> {
        let chosen = self.latest(|choice| choice.stream().filter(|it| it.device() == device));
        chosen.map_or_else(|| Ok(device.default_stream()), |stream| stream.cloned())
    }

    /// The current stream of the current device.
    pub(super) fn current(self) -> Found {
        match self.latest(Choice::device) {
            Some(device) => Found::Stream(device.and_then(|device| self.stream_on(device))),
            None => Found::OnDefault(self.snapshot()),
        }
    }

    /// A stack with the same current device and streams, but no guards.
    pub(super) fn snapshot(self) -> Stack {
        let mut stack = Stack::default();
        for (index, entry) in self.entries.iter().enumerate().filter(|(_, it)| !it.is_dropped()) {
            let origin = self.conflict_at(index).map_or(Origin::Enclosing, Origin::Ambiguous);
            let choice = entry.choice.clone();
            // A setter's choice holds no lease, but the scope or task that inherits the choice must.
            let lease = entry.lease.clone().or_else(|| choice.lease());
            stack.add(Entry { owner: BASE, choice, origin, lease });
        }
        stack
    }
}

impl Stack {
    pub(super) fn all(&mut self) -> Choices<'_> {
        let conflict = self.may_conflict.then(|| conflict::find(&self.entries)).flatten();
        self.may_conflict = conflict.is_some();
        Choices { entries: &self.entries, conflict }
    }

    /// The current stream, in the usual case that the latest choice is a stream and its device.
    #[inline]
    pub(super) fn top(&self) -> Option<Stream> {
        match self.entries.last().filter(|_| !self.may_conflict)? {
            Entry { origin: Origin::Ambiguous(_), .. } => None,
            Entry { choice: Choice::Both(stream), .. } => Some(stream.clone()),
            _ => None,
        }
    }

    /// Returns the choices that precede those of `guard`.
    pub(super) fn below(&mut self, guard: u64) -> Choices<'_> {
        let end = self.span(guard).start;
        let all = self.all();
        Choices { entries: &all.entries[..end], ..all }
    }

    /// Returns the stream that `guard` makes current, ignoring later guards. The guard must have
    /// chosen a device.
    pub(super) fn chosen_by(&self, guard: u64) -> Stream {
        let latest_first =
            || self.entries[..self.span(guard).end].iter().rev().map(|it| &it.choice);
        let device = latest_first().find_map(Choice::device).expect("the guard chose a device");
        let stream = latest_first().filter_map(Choice::stream).find(|it| it.device() == device);
        stream.cloned().unwrap_or_else(|| device.default_stream())
    }

    /// The owner of the latest choice, unless nothing is chosen.
    pub(super) fn innermost(&self) -> Option<u64> {
        self.entries.last().map(|entry| entry.owner)
    }

    pub(super) fn has_guard(&self) -> bool {
        self.innermost().is_some_and(|owner| owner != BASE)
    }

    /// The latest choice of `owner`, unless its choices have been undone.
    pub(super) fn latest_of(&self, owner: u64) -> Option<&Choice> {
        Some(&self.entries[self.span(owner)].iter().rfind(|entry| !entry.is_dropped())?.choice)
    }

    /// Returns the indices of the entries that `guard` owns.
    fn span(&self, guard: u64) -> Range<usize> {
        // Guards are numbered as they are pushed, so the entries are sorted by owner.
        let start = self.entries.partition_point(|entry| entry.owner < guard);
        start..self.entries.partition_point(|entry| entry.owner <= guard)
    }

    /// Adds a guard, and returns its number.
    #[inline]
    pub(super) fn push(&mut self, choice: Choice, origin: Origin) -> u64 {
        self.guards += 1;
        let new = Entry { owner: self.guards, lease: choice.lease(), choice, origin };
        if let Some(site) = new.site() {
            // Comparing with the latest guard from the same site is enough. Either the older guards
            // from that site agree with it, or `may_conflict` is already set.
            let mut older = conflict::guards(&self.entries);
            let twin = older.rfind(|guard| guard[0].site() == Some(site));
            self.may_conflict |=
                twin.is_some_and(|twin| conflict::disagree(twin, std::slice::from_ref(&new)));
        }
        self.entries.push(new);
        self.guards
    }

    /// Notes that a future which suspended under `guard` has resumed. Its branch was suspended in
    /// the meantime, so other branches must have created the newer guards.
    pub(super) fn resume_under(&mut self, guard: u64) {
        let Some(newest) = self.innermost().filter(|&newest| newest != guard) else { return };
        let span = self.span(guard);
        for entry in &mut self.entries[span] {
            if let Origin::Guard { last_concurrent_guard, .. } = &mut entry.origin {
                *last_concurrent_guard = newest;
                self.may_conflict = true;
            }
        }
    }

    /// Removes and returns the latest of a guard's choices. Also returns whether the guard has
    /// more.
    #[inline]
    pub(super) fn pop(&mut self, guard: u64) -> (Option<Entry>, bool) {
        if self.dropped == 0
            && let Some(entry) = self.entries.pop_if(|entry| entry.owner == guard)
        {
            return (Some(entry), self.innermost() == Some(guard));
        }
        self.pop_out_of_order(guard)
    }

    #[cold]
    fn pop_out_of_order(&mut self, guard: u64) -> (Option<Entry>, bool) {
        let span = self.span(guard);
        let mut own = self.entries[span].iter_mut().filter(|entry| !entry.is_dropped());
        let Some(entry) = own.next_back() else { return (None, false) };
        let dropped = Entry { choice: Choice::Dropped, lease: None, ..*entry };
        let popped = (Some(std::mem::replace(entry, dropped)), own.next().is_some());
        self.dropped += 1;
        while self.entries.pop_if(|entry| entry.is_dropped()).is_some() {
            self.dropped -= 1;
        }
        if self.dropped > self.entries.len() / 2 {
            self.entries.retain(|entry| !entry.is_dropped());
            self.dropped = 0;
        }
        popped
    }

    /// Replaces all of a guard's choices with `choice`, at the same position in the stack. Returns
    /// the old entries.
    pub(super) fn reset(&mut self, guard: u64, choice: Choice) -> Vec<Entry> {
        let span = self.span(guard);
        let origin = self.entries[span.start].origin;
        let new = Entry { owner: guard, lease: choice.lease(), choice, origin };
        self.may_conflict = true;
        self.entries.splice(span, [new]).collect()
    }

    /// Adds a choice that lasts until the innermost guard is dropped. If there is no guard, the
    /// choice lasts as long as the stack.
    pub(super) fn set(&mut self, choice: Choice, lease: Option<LeaseHandle>) {
        let guard = self.entries.last().filter(|entry| entry.owner != BASE);
        let (owner, origin) = guard.map_or((BASE, Origin::Enclosing), |it| (it.owner, it.origin));
        self.may_conflict |= owner != BASE;
        self.add(Entry { owner, choice, origin, lease });
    }

    /// Like [`set`](Self::set), but the new choice holds no lease. The owner keeps the leases of
    /// the choices that are overridden, since a later call may choose a leased stream again.
    pub(super) fn set_keeping_leases(&mut self, choice: Choice) {
        let own = self.span(self.innermost().unwrap_or(BASE));
        let device = choice.stream().map(Stream::device);
        let is_hidden =
            |it: &&mut Entry| it.choice.stream().is_none_or(|it| Some(it.device()) == device);
        let hidden = self.entries[own.clone()].iter_mut().filter(is_hidden);
        let leases = Vec::from_iter(hidden.filter_map(|entry| entry.lease.take()));
        self.set(choice, None);
        let Entry { owner, origin, .. } = *self.entries.last().expect("`set` added an entry");
        let keep = |lease| Entry { owner, choice: Choice::Nothing, origin, lease: Some(lease) };
        self.entries.splice(own.start..own.start, leases.into_iter().map(keep));
    }

    /// Adds `new` to the choices of the innermost owner. That owner's choices which `new` overrides
    /// are removed, so that repeated calls use no more memory.
    fn add(&mut self, new: Entry) {
        let own = self.span(new.owner);
        self.dropped -= self.entries[own.clone()].iter().filter(|old| old.is_dropped()).count();
        let is_replaced =
            |old: &Stream| new.choice.stream().is_some_and(|new| new.device() == old.device());
        let is_hidden = |old: &mut Entry| {
            let stream = old.choice.stream().filter(|stream| !is_replaced(stream)).cloned();
            let device = old.choice.device().filter(|_| new.choice.device().is_none());
            old.choice = match (stream, device) {
                (Some(stream), Some(_)) => Choice::Both(stream),
                (Some(stream), None) => Choice::Stream(stream),
                (None, Some(device)) => Choice::Device(device.clone()),
                (None, None) => return true,
            };
            old.lease.take_if(|_| old.choice.stream().is_none());
            false
        };
        self.entries.extract_if(own, is_hidden).for_each(drop);
        self.entries.push(new);
    }

    /// Removes and returns the leases of a scope that has finished.
    pub(super) fn take_leases(&mut self) -> Vec<LeaseHandle> {
        let own = self.span(BASE);
        self.entries[own].iter_mut().filter_map(|entry| entry.lease.take()).collect()
    }
}
