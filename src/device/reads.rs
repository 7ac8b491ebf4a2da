//! Each stream's last read of an allocation.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::completion::{Place, Timeline};

/// An index is built once there are this many places. Fewer places are searched linearly.
const FEW: usize = 8;

#[derive(Clone, Default)]
pub(crate) struct LastReads {
    places: SmallVec<[Place; 2]>,
    index: Option<Box<Index>>,
}

#[derive(Clone)]
struct Index {
    /// Maps the address of a timeline to the position of its read in `places`.
    positions: FxHashMap<usize, usize>,
    /// The length of `places` at which passed places are next removed. This is twice the length
    /// after the last removal.
    prune_at: usize,
}

impl Index {
    #[cold]
    fn position(&self, timeline: &Arc<Timeline>) -> Option<usize> {
        self.positions.get(&key(timeline)).copied()
    }
}

fn key(timeline: &Arc<Timeline>) -> usize {
    Arc::as_ptr(timeline).addr()
}

impl LastReads {
    #[inline]
    pub(super) fn places(&self) -> &[Place] {
        &self.places
    }

    #[inline]
    pub(super) fn on(&self, timeline: &Arc<Timeline>) -> Option<&Place> {
        self.position(timeline).map(|at| &self.places[at])
    }

    #[inline]
    fn position(&self, timeline: &Arc<Timeline>) -> Option<usize> {
        match &self.index {
            Some(index) => index.position(timeline),
            None => self.places.iter().position(|place| place.is_on(timeline)),
        }
    }

    #[inline]
    pub(super) fn note(&mut self, place: &Place) {
        match self.position(&place.timeline) {
            Some(at) if self.places[at].number < place.number => self.places[at].move_to(place),
            Some(_) => {}
            None => self.push(place),
        }
    }

    fn push(&mut self, place: &Place) {
        if self.index.as_ref().is_none_or(|index| self.places.len() >= index.prune_at) {
            self.forget_passed();
        }
        if let Some(index) = &mut self.index {
            index.positions.insert(key(&place.timeline), self.places.len());
        }
        self.places.push(place.clone());
    }

    pub(super) fn forget_passed(&mut self) {
        self.places.retain(|place| !place.has_passed());
        self.index = (self.places.len() >= FEW).then(|| {
            let positions = self.places.iter().map(|place| key(&place.timeline)).zip(0..).collect();
            Box::new(Index { positions, prune_at: 2 * self.places.len() })
        });
    }

    #[inline]
    pub(super) fn clear(&mut self) {
        self.places.clear();
        self.index = None;
    }
}
