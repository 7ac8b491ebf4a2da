//! The work that has used an allocation. Later work waits for it, and may inherit its faults.

use std::sync::Arc;

use smallvec::SmallVec;

use super::reads::LastReads;
use crate::completion::{Place, Timeline};

/// What work does with an allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    /// The work may read and write any byte, as a kernel may.
    Update,
    /// The work writes all bytes in this range, and reads none.
    Overwrite {
        start: usize,
        end: usize,
    },
}

impl Access {
    pub(crate) fn writes(self) -> bool {
        self != Self::Read
    }

    /// Returns the access to record if the work was only partly queued. Such work may not have
    /// overwritten any byte.
    pub(crate) fn if_partly_queued(self) -> Self {
        if self.reads() { self } else { Self::Overwrite { start: 0, end: 0 } }
    }

    /// Whether the access overwrites all of an allocation of `bytes` bytes.
    pub(crate) fn overwrites(self, bytes: usize) -> bool {
        matches!(self, Self::Overwrite { start: 0, end } if end >= bytes)
    }

    pub(crate) fn reads(self) -> bool {
        !matches!(self, Self::Overwrite { .. })
    }
}

/// Earlier work that a use must wait for.
pub(crate) struct Hazard {
    pub(crate) place: Place,
    /// Whether the use reads what the earlier work wrote, and so fails if that work fails.
    pub(crate) is_source: bool,
}

pub(crate) struct Uses {
    bytes: usize,
    /// The uses by the block's earlier owners. The first write waits for them and then clears this
    /// list.
    inherited: SmallVec<[Place; 2]>,
    write: Option<Place>,
    /// Earlier writes that may fail even if `write` succeeds, oldest first. Each is paired with the
    /// byte offset up to which later writes have overwritten its data.
    pub(super) earlier_writes: Vec<(Place, usize)>,
    /// Each stream's last read since `write`. All of these reads have waited for `write`.
    pub(super) reads: LastReads,
    /// Counts the writes, so that a chunked copy can detect a write between two of its chunks.
    pub(crate) writes: u32,
    pub(crate) host: HostUses,
    /// Whether reads inherit the faults of writes. If false, the uses are only ordered. That is for
    /// an allocation that keeps no data, or whose faults a remote client tracks.
    pub(crate) passes_faults: bool,
}

/// How many borrows of pinned memory the host holds, or is waiting for.
#[derive(Default)]
pub(crate) struct HostUses {
    reads: usize,
    writes: usize,
}

impl HostUses {
    pub(crate) fn count(&mut self, writes: bool) -> &mut usize {
        if writes { &mut self.writes } else { &mut self.reads }
    }

    pub(crate) fn conflicts(&self, writes: bool) -> bool {
        self.writes > 0 || (writes && self.reads > 0)
    }
}

impl Uses {
    pub(crate) fn new(bytes: usize, inherited: SmallVec<[Place; 2]>) -> Self {
        Self {
            bytes,
            inherited,
            write: None,
            earlier_writes: Vec::new(),
            reads: LastReads::default(),
            writes: 0,
            host: HostUses::default(),
            passes_faults: true,
        }
    }

    /// Returns the initial record for the part of the allocation that has `bytes` bytes and begins
    /// at `start`.
    pub(crate) fn part(&mut self, start: usize, bytes: usize) -> Self {
        self.reads.forget_passed();
        let shift = |(write, end): &(Place, usize)| (write.clone(), end.saturating_sub(start));
        Self {
            write: self.write.clone(),
            earlier_writes: self
                .earlier_writes
                .iter()
                .map(shift)
                .filter(|(_, end)| *end < bytes)
                .collect(),
            reads: self.reads.clone(),
            ..Self::new(bytes, self.inherited.clone())
        }
    }

    /// An upper bound on the number of places that a copy of this record stores on the heap.
    pub(crate) fn heap_entries(&self) -> usize {
        let spilled = |len: usize| if len > 2 { len } else { 0 };
        self.earlier_writes.len()
            + spilled(self.inherited.len())
            + spilled(self.reads.places().len())
    }

    /// Whether `stream` has made a use that has waited for all that `access` would wait for. If so,
    /// [`hazards`](Self::hazards) would find nothing. This usual case is much quicker to check.
    #[inline]
    pub(crate) fn follows_own_use(&self, stream: &Arc<Timeline>, access: Access) -> bool {
        let is_own = |place: &Place| place.is_on(stream) && !place.is_cleared();
        let wrote_last =
            || self.earlier_writes.is_empty() && self.write.as_ref().is_some_and(is_own);
        let follows = self.inherited.is_empty()
            && match (self.reads.places(), access.writes()) {
                ([], _) => wrote_last(),
                ([read], _) => is_own(read),
                (_, false) => self.reads.on(stream).is_some_and(is_own),
                (_, true) => false,
            };
        if cfg!(debug_assertions) && follows {
            let mut found = SmallVec::<[Hazard; 1]>::new();
            self.hazards(Some(stream), access, &mut found);
            assert!(found.is_empty(), "the quick check has missed a hazard");
        }
        follows
    }

    /// Adds to `found` the earlier work that a use must wait for. The use is on `stream`, whose
    /// submit lock must be held, or on the host if `stream` is `None`.
    #[inline]
    pub(crate) fn hazards(
        &self,
        stream: Option<&Arc<Timeline>>,
        access: Access,
        found: &mut impl Extend<Hazard>,
    ) {
        let is_ours = |place: &Place| stream.is_some_and(|stream| place.is_on(stream));
        let fails_together = |place: &Place| is_ours(place) && !place.is_cleared();
        let mut report = |place: &Place, is_source: bool| {
            let is_source = is_source && self.passes_faults;
            let is_implied = if is_source { fails_together(place) } else { is_ours(place) };
            if !is_implied {
                found.extend([Hazard { place: place.clone(), is_source }]);
            }
        };
        self.inherited.iter().for_each(|place| report(place, false));
        if access.writes() {
            self.reads.places().iter().for_each(|read| report(read, false));
        }
        if !access.reads() {
            let unread = self.write.iter().filter(|_| self.reads.places().is_empty());
            unread.for_each(|write| report(write, false));
        } else if !stream.and_then(|stream| self.reads.on(stream)).is_some_and(fails_together) {
            self.sources().for_each(|write| report(write, true));
        }
    }

    /// The writes whose data the allocation may hold.
    pub(crate) fn sources(&self) -> impl Iterator<Item = &Place> {
        self.write.iter().chain(self.earlier_writes.iter().map(|(place, _)| place))
    }

    /// Records a use that has waited for its hazards. The stream's submit lock must still be held.
    #[inline]
    pub(crate) fn note(&mut self, place: &Place, access: Access) {
        match access {
            Access::Read => return self.reads.note(place),
            Access::Overwrite { start, end } if start > 0 || end < self.bytes => {
                self.overwrite_part(place, start, end);
            }
            // This write has inherited the earlier writes' faults, or overwrites all their data.
            _ => self.earlier_writes.clear(),
        }
        match self.write.as_mut().filter(|write| write.is_on(&place.timeline)) {
            Some(last) => last.move_to(place),
            None => self.write = Some(place.clone()),
        }
        self.writes = self.writes.wrapping_add(1);
        if !self.reads.places().is_empty() || !self.inherited.is_empty() {
            self.reads.clear();
            self.inherited.clear();
        }
    }

    /// Records a partial write. Consecutive partial writes that run from the first byte to the last
    /// count as overwriting the whole allocation.
    fn overwrite_part(&mut self, place: &Place, start: usize, end: usize) {
        let fails_with = |early: &Place, late: &Place| {
            late.has_failed() || (early.is_on(&late.timeline) && !early.is_cleared())
        };
        if let Some(last) = self.write.as_ref().filter(|last| !last.succeeded()) {
            // Forget each earlier write whose failure implies that `last` fails too. Tracking
            // `last` is enough, because at least as much of its data remains.
            self.earlier_writes.retain(|(early, _)| !fails_with(early, last));
            if !last.is_on(&place.timeline) || last.is_cleared() {
                self.earlier_writes.push((last.clone(), 0));
            }
        }
        let latest_failure = self.earlier_writes.iter().rposition(|(write, _)| write.has_failed());
        self.earlier_writes.drain(..latest_failure.unwrap_or(0));
        self.earlier_writes.retain_mut(|(write, overwritten)| {
            if (start..end).contains(overwritten) {
                *overwritten = end;
            }
            *overwritten < self.bytes && !write.succeeded()
        });
    }

    /// Returns the record for memory that was written by the work up to place `written`.
    pub(crate) fn written_by(bytes: usize, written: Option<Place>) -> Self {
        Self { write: written, ..Self::new(bytes, SmallVec::new()) }
    }

    pub(crate) fn pending(&self) -> SmallVec<[Place; 2]> {
        let all = self.inherited.iter().chain(&self.write).chain(self.reads.places());
        all.filter(|place| !place.has_passed()).cloned().collect()
    }
}
