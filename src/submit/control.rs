//! Events, gates and host functions use no memory, so their submissions are only queued and marked.

use std::mem::take;

use super::{Reason, Submission};
use crate::backend::Hold;
use crate::capture;
use crate::completion::{CostKey, Label, Place};
use crate::device::stream_state::StreamState;
use crate::error::Result;

impl<'a> Submission<'a> {
    /// Starts a submission, which is marked when it is finished or dropped.
    pub(crate) fn begin(stream: &'a StreamState) -> Result<Self> {
        stream.device.check()?;
        let what = "capture a host function, a gate, a timed or shared event, or `clear_fault`";
        capture::refuse(what)?;
        let submission = Self::lock(stream, Label::default());
        stream.begin().map(|()| submission)
    }

    /// Asks the device to call back when it reaches this place.
    pub(crate) fn ring(&mut self) {
        self.ring = true;
    }

    /// Marks the place, even if nothing was queued.
    pub(crate) fn finish(mut self) -> Place {
        self.mark();
        self.place()
    }

    /// Marks what is queued so far as a place of its own, and goes on with the next place.
    pub(crate) fn split(&mut self, ring: bool) -> Place {
        let place = self.place();
        let label = take(&mut self.label);
        self.stream.queue.mark(self.number, self.ring || ring);
        self.publish();
        (self.number, self.label) = (self.number + 1, label);
        place
    }

    /// Holds the queue, and returns the place before the hold, and the hold. The caller must
    /// arrange the hold's release before it makes any other call.
    pub(crate) fn hold_behind(&mut self) -> Result<(Place, Hold)> {
        let is_idle = self.stream.ends_at_last_mark() && self.stream.last().has_passed();
        // Ask for a callback at the place before the hold, since a query of that place could block
        // until the hold is released.
        let before = if is_idle { self.stream.last() } else { self.split(true) };
        Ok((before, self.queue(|queue| queue.hold())?))
    }

    /// Ends the submission with a hold that the caller releases.
    pub(crate) fn finish_held(mut self) -> Result<Hold> {
        let stream = self.stream;
        let number = self.number;
        let ring = self.ring;
        self.observed.iter_mut().for_each(|observed| observed.end(stream));
        let hold = self.queue(|queue| match queue.driver_calls() {
            Some(calls) => calls.hold_and_mark(number, ring),
            None => queue.hold().inspect(|_| queue.mark(number, ring)),
        })?;
        self.publish();
        self.is_held = true;
        Ok(hold)
    }

    /// Stops the faults of earlier submissions from failing this submission and later ones.
    fn clear_fault(mut self) -> Result<()> {
        let last = self.stream.last();
        if last.succeeded() && !last.timeline.is_faulted() {
            return Ok(());
        }
        // Some queues, such as a remote one, run ahead of the host. Hold the queue until the
        // earlier work has passed, so that any fault is known before later work starts.
        if !last.has_passed() {
            self.wait_on_host(&last, Reason::Order)?;
        }
        last.timeline.clear(last.number)?;
        self.recent.iter_mut().for_each(|recent| recent.waits.clear());
        self.mark();
        Ok(())
    }
}

/// Returns the place at the end of all the work queued on `stream` so far. If another library may
/// have queued work since the last mark, this marks a new place.
pub(crate) fn end(stream: &StreamState) -> Result<Place> {
    stream.device.check()?;
    match capture::end(stream) {
        Some(captured) => captured,
        None if !stream.ends_at_last_mark() => {
            // The mark is not part of any captured work, so it is allowed even while this thread
            // captures other streams.
            let mut submission = capture::suspended(|| Submission::begin(stream))?;
            submission.label.kind = CostKey::of(("another library's", stream.id));
            Ok(submission.finish())
        }
        None => Ok(stream.last()),
    }
}

/// Lets later work on `stream` and on its forks run, even if earlier work fails.
pub(crate) fn clear_fault(stream: &StreamState) -> Result<()> {
    // Query first, to detect a device loss that has not been reported yet.
    stream.last().query();
    Submission::begin(stream)?.clear_fault()?;
    let forks = stream.forks.lock().clone();
    forks.iter().try_for_each(|fork| Submission::begin(fork)?.clear_fault())
}
