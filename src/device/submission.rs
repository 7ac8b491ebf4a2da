//! A stream's turn to queue things, and the waits for other work that come first.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use parking_lot::MutexGuard;
use smallvec::SmallVec;
use smol_str::SmolStr;

use super::capture;
use super::observe::{self, Observed};
use super::stream_state::StreamState;
use crate::backend::{Hold, Queue};
use crate::completion::{Place, WaitMode};
use crate::error::Result;

/// A submitter asks how far the device has got once in this many submissions, so that markers are
/// reused even if nobody ever waits.
const REAP_EVERY: u64 = 128;
/// How many of its latest waits a stream remembers, so as not to repeat them.
const REMEMBERED_WAITS: usize = 8;

/// Streams' ids and places on them whose faults are inherited, the latest first.
pub(super) type Waits = SmallVec<[(u64, u64); REMEMBERED_WAITS]>;

/// Why a stream waits, which decides whether it fails with the work that it waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reason<'a> {
    /// The two would race on memory. No fault is inherited.
    Order,
    /// The work of this name reads what the other writes.
    Data(&'a str),
    /// The user has asked for it.
    Wait,
}

/// All that it queues ends at one place.
pub(crate) struct Submission<'a> {
    stream: &'a StreamState,
    /// `None` only during the drop.
    waits: Option<MutexGuard<'a, Waits>>,
    number: u64,
    ring: bool,
    /// Something is in the queue, so the place must be marked even if a later call fails.
    queued: bool,
    observed: Option<Observed>,
}

impl<'a> Submission<'a> {
    pub(super) fn begin(stream: &'a StreamState) -> Result<Self> {
        stream.device.check()?;
        let what = "capture a host function, a gate, a timed event, `clear_fault` or foreign work";
        capture::refuse(stream, what)?;
        let waits = Some(stream.turn.lock());
        stream.device.note(stream.queue.begin())?;
        let number = stream.submitted.load(Relaxed) + 1;
        let ring = stream.settings.mode == WaitMode::Callback;
        Ok(Self { stream, waits, number, ring, queued: false, observed: None })
    }

    /// Names the work that is queued from here on, for traces.
    #[inline]
    pub(crate) fn name(&mut self, name: &str) {
        self.observed = Observed::start(self.stream, name, self.number);
        self.queued |= self.observed.as_ref().is_some_and(Observed::is_timed);
    }

    /// Makes a call that queues something.
    pub(crate) fn queue<T>(&mut self, call: impl FnOnce(&dyn Queue) -> Result<T>) -> Result<T> {
        let value = self.stream.device.note(call(&*self.stream.queue))?;
        self.queued = true;
        Ok(value)
    }

    pub(crate) fn has_queued(&self) -> bool {
        self.queued
    }

    /// The place that this submission will have. Others may not wait for it before it is finished.
    pub(crate) fn place(&self) -> Place {
        self.stream.place(self.number)
    }

    /// Has the device call back at this place.
    pub(crate) fn ring(&mut self) {
        self.ring = true;
    }

    /// Orders what is queued from here on behind `place`.
    pub(crate) fn wait(&mut self, place: &Place, reason: Reason<'_>) -> Result<()> {
        let inherits = reason != Reason::Order;
        // A later place on the same stream stands for this one, unless a clear lies between them.
        let is_implied = !inherits || !place.is_cleared();
        let is_settled = if inherits { place.succeeded() } else { place.has_passed() };
        if is_settled || (is_implied && place.is_on(&self.stream.timeline)) {
            return Ok(());
        }
        let Some(other) = StreamState::of(place) else { return self.wait_on_host(place, reason) };
        let covers = |&(id, number): &(u64, u64)| {
            id == other.id && (number == place.number || (is_implied && number > place.number))
        };
        if self.waits.as_ref().is_some_and(|waits| waits.iter().any(covers)) {
            return Ok(());
        }

        // In this order: a bridge fails its timeline before it lets it pass.
        let may_fail =
            other.timeline.passed() < other.last_host_wait.load(Acquire) || place.has_failed();
        let on_device = Arc::ptr_eq(&other.device, &self.stream.device)
            && other.id != self.stream.id
            && !may_fail
            && self.queue(|queue| queue.wait(&*other.queue, place.number))?;
        if !on_device {
            self.wait_on_host(place, reason)?;
        }
        observe::stream_waited((other.id, place.number), (self.stream.id, self.number));
        if inherits && let Some(waits) = &mut self.waits {
            waits.retain(|(id, _)| *id != other.id);
            waits.truncate(REMEMBERED_WAITS - 1);
            waits.insert(0, (other.id, place.number));
        }
        Ok(())
    }

    /// Waits through the host: holds the queue, and lets go when `place` has passed.
    fn wait_on_host(&mut self, place: &Place, reason: Reason<'_>) -> Result<()> {
        if self.stream.device.backend.is_polled() {
            watch(place.clone());
        } else {
            let mut unwatched = self.stream.unwatched.lock();
            let passed = unwatched.partition_point(|(at, _)| *at <= self.stream.timeline.passed());
            unwatched.drain(..passed);
            unwatched.push_back((self.number, place.clone()));
        }
        // A driver call may now wait for the hold, so none is made until its release is arranged.
        let hold = self.queue(|queue| queue.hold())?;
        let (here, there) = (self.place(), place.clone());
        here.timeline.add_dependency(here.number)?;
        self.stream.last_host_wait.store(self.number, Release);
        let waiter = (reason != Reason::Order).then(|| Arc::clone(&self.stream.title));
        let reader = if let Reason::Data(work) = reason { Some(SmolStr::new(work)) } else { None };
        let device = Arc::clone(&self.stream.device);
        place.after(move || {
            // A device's streams are lost one by one, and this one's turn may be yet to come.
            if let Err(loss) = device.check() {
                here.timeline.fail_for_good(here.number, loss);
            } else if let Some((waiter, fault)) = waiter.zip(there.fault()) {
                let step = match reader {
                    Some(work) => format!("{waiter} through a buffer that {work:?} read"),
                    None => format!("{waiter} through a wait"),
                };
                here.timeline.fail(here.number, fault.reaching(step));
            }
            drop(hold);
            here.timeline.remove_dependency(here.number);
        });
        Ok(())
    }

    /// Holds the queue, and returns the place before the hold. The caller arranges the release
    /// before it makes any other call.
    pub(crate) fn hold_behind(&mut self) -> Result<(Place, Hold)> {
        let is_idle = !self.stream.queue.is_shared() && self.stream.last().has_passed();
        // The device tells of that place by itself, since a query may wait for the hold.
        let ring = std::mem::replace(&mut self.ring, true);
        let before = if is_idle { self.stream.last() } else { self.split() };
        self.ring = ring;
        Ok((before, self.queue(|queue| queue.hold())?))
    }

    /// Ends the submission with a hold that the caller releases.
    pub(crate) fn finish_held(mut self) -> Result<Hold> {
        let (stream, number, ring) = (self.stream, self.number, self.ring);
        let mut observed = self.observed.take();
        observed.iter_mut().for_each(|observed| observed.end(stream, number));
        let hold = self.queue(|queue| queue.hold_and_mark(number, ring))?;
        stream.submitted.store(number, Release);
        self.queued = false;
        drop(self);
        observed.into_iter().for_each(|observed| observed.report(stream, number));
        Ok(hold)
    }

    /// Keeps the faults of earlier submissions from this one and later ones.
    pub(super) fn clear_fault(mut self) -> Result<()> {
        let last = self.stream.last();
        if last.succeeded() && !last.timeline.is_faulted() {
            return Ok(());
        }
        // A queue that runs ahead, as a remote one does, must know of a fault before it goes on.
        if !last.has_passed() {
            self.wait_on_host(&last, Reason::Order)?;
        }
        last.timeline.clear(last.number)?;
        self.waits.iter_mut().for_each(|waits| waits.clear());
        self.finish();
        Ok(())
    }

    /// Marks what is in the queue so far as a place of its own, and keeps the turn.
    pub(crate) fn split(&mut self) -> Place {
        let place = self.place();
        self.mark();
        self.number += 1;
        self.queued = false;
        place
    }

    pub(crate) fn finish(self) -> Place {
        self.finish_with(|_| ())
    }

    /// Marks the place, and calls `note` before another submission can follow.
    pub(crate) fn finish_with(mut self, note: impl FnOnce(&Place)) -> Place {
        let place = self.place();
        self.end(|| note(&place));
        place
    }

    fn end(&mut self, note: impl FnOnce()) {
        self.queued = false;
        if let Some(observed) = &mut self.observed {
            observed.end(self.stream, self.number);
        }
        self.mark();
        note();
        self.waits = None;
        if let Some(observed) = self.observed.take() {
            observed.report(self.stream, self.number);
        }
        // A split takes two numbers, and could step over a single one.
        if self.number % REAP_EVERY < 2 && self.number > 1 {
            let _ = self.stream.timeline.refresh(0, self.number);
        }
    }

    fn mark(&self) {
        self.stream.queue.mark(self.number, self.ring);
        self.stream.submitted.store(self.number, Release);
    }
}

/// Has `place`, and all that it waits for through the host, reported without a query. A query may
/// wait for the hold that the caller is about to make.
fn watch(place: Place) {
    let mut places = vec![place];
    while let Some(place) = places.pop() {
        let Some(stream) = StreamState::of(&place).filter(|_| !place.has_passed()) else {
            continue;
        };
        stream.queue.watch(place.number);
        let mut unwatched = stream.unwatched.lock();
        let count = unwatched.partition_point(|(at, _)| *at <= place.number);
        // The earliest comes off first, so that one callback stream serves them all.
        places.extend(unwatched.drain(..count).rev().map(|(_, there)| there));
    }
}

impl Drop for Submission<'_> {
    fn drop(&mut self) {
        if self.queued {
            self.end(|| ());
        }
    }
}
