//! Finds the submissions whose marks nobody needs.
//!
//! A place is needed by whoever has its completion, and by the next user of each buffer that
//! records it. So once the completion has been dropped, and the next submission has replaced the
//! place in the same buffers' records, nobody can wait for the place any more.

use super::uses::Access;
use crate::completion::Timeline;

/// A place that is a multiple of this is marked in any case, so that the host learns of the queue's
/// progress.
pub(crate) const MARK_EVERY: u64 = 32;

/// What a stream remembers of its latest submission that used memory.
#[derive(Default)]
pub(crate) struct Repeats {
    place: u64,
    /// The address of each `Allocation` that was used, and the access. A new allocation at the same
    /// address is not mistaken for a repeat, since dropping the old one requests its pending places.
    uses: Vec<(usize, Access)>,
    /// The first place of the series of repeats that ends with `place`.
    first: u64,
}

/// What a submission does about marks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Marking {
    /// The submission first marks the deferred places, which someone may need, and then its own.
    All,
    /// The submission marks its own place, which also covers the deferred places.
    Own,
    /// The submission defers its own mark, since it is likely to be ignored as the last one was.
    Deferred,
}

impl Repeats {
    /// Notes that the submission at `place` has `uses`, and returns what it should mark.
    #[inline]
    pub(crate) fn next(
        &mut self,
        timeline: &Timeline,
        place: u64,
        uses: impl Iterator<Item = (usize, Access)> + Clone,
    ) -> Marking {
        let is_repeat = self.place + 1 == place
            && timeline.demand.is_ignored(self.first, self.place)
            && self.uses.iter().copied().eq(uses.clone());
        self.place = place;
        if !is_repeat {
            self.first = place;
            self.uses.clear();
            self.uses.extend(uses);
            Marking::All
        } else if place.is_multiple_of(MARK_EVERY) {
            self.first = place;
            Marking::Own
        } else {
            Marking::Deferred
        }
    }
}
