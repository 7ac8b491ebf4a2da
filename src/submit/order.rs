//! The first step of a submission: making its stream wait for other work.

use std::cmp::Reverse;
use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

use smallvec::SmallVec;
use smol_str::SmolStr;

use super::Submission;
use crate::completion::Place;
use crate::device::allocation::Use;
use crate::device::dependents::{Cause, Dependent};
use crate::device::observe;
use crate::device::stream_state::{Recent, StreamState};
use crate::device::uses::Hazard;
use crate::error::{Error, Result};
use crate::util::offload;

/// Why a stream waits. The reason decides whether the stream fails if the awaited work fails.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reason<'a> {
    /// The new work would race with the awaited work on memory. The waiting stream inherits no
    /// fault.
    Order,
    /// The new work, which has this name, reads what the awaited work writes.
    Data(&'a str),
    /// The new work uses a module's variable that the awaited work may write.
    Variable,
    /// The user asked for the wait.
    Wait,
}

impl Reason<'_> {
    /// Returns `None` if the waiting stream inherits no fault.
    fn cause(self) -> Option<Cause> {
        match self {
            Self::Order => None,
            Self::Data(work) => Some(Cause::Buffer(SmolStr::new(work))),
            Self::Variable => Some(Cause::Variable),
            Self::Wait => Some(Cause::Wait),
        }
    }
}

impl Submission<'_> {
    /// Makes the stream wait for the earlier work that could race with `uses`.
    #[inline]
    pub(super) fn order(&mut self, uses: &[Use<'_>]) -> Result<()> {
        let is_ordered = |used: &Use<'_>| used.follows_own_use(&self.stream.timeline);
        if uses.iter().all(is_ordered) { Ok(()) } else { self.wait_for_hazards(uses) }
    }

    #[inline(never)]
    fn wait_for_hazards(&mut self, uses: &[Use<'_>]) -> Result<()> {
        // The submission gives up its label during the waits. If a wait fails, the work is never
        // queued, so the submission's place must not carry the work's name and cost.
        let label = take(&mut self.label);
        self.wait_for_hazards_of(&label.name, uses)?;
        self.label = label;
        Ok(())
    }

    fn wait_for_hazards_of(&mut self, name: &str, uses: &[Use<'_>]) -> Result<()> {
        // Collect the hazards before waiting for them. A wait can block on a full queue, so no
        // buffer's lock may be held during a wait.
        let mut hazards = SmallVec::<[Hazard; 4]>::new();
        for (index, used) in uses.iter().enumerate() {
            if let Some(sources) = used.variable_sources(&self.stream.timeline, &uses[..index]) {
                sources.iter().try_for_each(|place| self.wait(place, Reason::Variable))?;
            }
            used.allocation.uses.lock().hazards(
                Some(&self.stream.timeline),
                used.access,
                &mut hazards,
            );
        }
        if hazards.is_empty() {
            return Ok(());
        }
        // Wait first for the writes that this work reads, and for later places before earlier ones.
        // Those waits make many of the other waits redundant.
        hazards.sort_unstable_by_key(|hazard| Reverse((hazard.is_source, hazard.place.number)));
        hazards.iter().try_for_each(|Hazard { place, is_source }| {
            self.wait(place, if *is_source { Reason::Data(name) } else { Reason::Order })
        })
    }

    /// Makes the work that is queued from here on wait for `place`.
    pub(crate) fn wait(&mut self, place: &Place, reason: Reason<'_>) -> Result<()> {
        let inherits = reason != Reason::Order;
        // A later place on the same stream implies this one, unless a fault was cleared in between.
        let is_implied = !inherits || !place.is_cleared();
        let is_settled = if inherits { place.succeeded() } else { place.has_passed() };
        if is_settled || (is_implied && place.is_on(&self.stream.timeline)) {
            return Ok(());
        }
        let Some(other) = StreamState::of(&place.timeline) else {
            return self.wait_on_host(place, reason);
        };
        let waited = self.wait_for_stream(&other, place, reason, is_implied);
        // `other` may be the last handle to a stream of another back end, whose destructor must not
        // run inside this queue's `DriverCalls::enter`.
        offload::drop_if_last(Some(other));
        waited
    }

    /// Waits for `place` of `other`. If `is_implied`, a wait for a later place covers this one.
    fn wait_for_stream(
        &mut self,
        other: &Arc<StreamState>,
        place: &Place,
        reason: Reason<'_>,
        is_implied: bool,
    ) -> Result<()> {
        let covers = |&(id, number): &(u64, u64)| {
            id == other.id && (number == place.number || (is_implied && number > place.number))
        };
        if self.recent.as_ref().is_some_and(|recent| recent.waits.iter().any(covers)) {
            return Ok(());
        }

        // Read `is_held` before `has_failed`. A wait on the host fails its place before the place
        // passes, so this order cannot miss the fault.
        let may_fail = other.is_held() || place.has_failed();
        let on_device = Arc::ptr_eq(&other.device, &self.stream.device)
            && other.id != self.stream.id
            && !may_fail
            && self.wait_on_device(other, place)?;
        if !on_device {
            self.wait_on_host(place, reason)?;
        } else if let Some(cause) = reason.cause() {
            other.add_dependent(Dependent { source: place.clone(), waiter: self.place(), cause });
        }
        match other.timeline.backlog.lock().expected_end(place.number) {
            Ok(end) => self.behind.0 = self.behind.0.max(Some(end)),
            Err(kind) => self.behind.1 = Some(kind),
        }
        observe::stream_waited((other.id, place.number), (self.stream.id, self.number));
        if reason != Reason::Order
            && let Some(Recent { waits, .. }) = self.recent.as_deref_mut()
        {
            waits.retain(|(id, _)| *id != other.id);
            let most = waits.inline_size();
            waits.truncate(most - 1);
            waits.insert(0, (other.id, place.number));
        }
        Ok(())
    }

    /// Makes the device wait for `place` of `other`. Returns `false` if the queue cannot do that.
    fn wait_on_device(&mut self, other: &StreamState, place: &Place) -> Result<bool> {
        let Some(waits) = self.stream.queue.device_waits() else { return Ok(false) };
        match self.queue(|_| waits.wait(&*other.queue, place.number)) {
            Err(Error::Unsupported { .. }) => Ok(false),
            queued => queued.map(|()| true),
        }
    }

    /// Holds the queue, and releases it from the host when `place` has passed.
    pub(super) fn wait_on_host(&mut self, place: &Place, reason: Reason<'_>) -> Result<()> {
        self.stream.watch_dependency(self.number, place);
        // After the hold is queued, any driver call may block until the hold is released. So no
        // driver call is made until the release is arranged.
        let hold = self.queue(|queue| queue.hold())?;
        let here = self.place();
        let there = place.clone();
        here.timeline.add_dependency(here.number)?;
        self.stream.last_host_wait.store(self.number, Release);
        let waiter = reason.cause().map(|cause| (cause, Arc::clone(&self.stream.title)));
        let device = Arc::clone(&self.stream.device);
        place.after(move || {
            // A device's loss is reported to its streams one at a time, and may not have reached
            // this stream yet.
            if let Err(loss) = device.check() {
                here.timeline.fail_permanently(here.number, loss);
            } else if let Some(((cause, waiter), fault)) = waiter.zip(there.fault()) {
                here.timeline.fail(here.number, fault.reaching(cause.describe(&waiter)));
            }
            drop(hold);
            here.timeline.remove_dependency(here.number);
        });
        Ok(())
    }
}
