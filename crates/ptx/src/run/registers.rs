//! The registers of a warp, with what the checks know of their values.

use super::fault::Unwritten;
use crate::lanes::{Lanes, Mask, WARP, for_lanes};
use crate::regions::Origin;

/// What one lane has in one register.
#[derive(Clone, Copy, Default)]
pub(super) struct Value {
    pub(super) bits: u64,
    pub(super) origin: Origin,
    /// The read of unwritten shared memory that the value was computed from, if any.
    pub(super) unwritten: Option<Unwritten>,
}

/// The registers of a warp. Each call's registers follow its caller's. Lanes in different calls may
/// share an index, so a write must change only the lanes that execute it.
#[derive(Default)]
pub(super) struct Registers {
    pub(super) values: Vec<Lanes>,
    pub(super) origins: Vec<Origins>,
    /// For each register and lane, the read of unwritten memory that the value derives from. This
    /// is empty until the warp first gets such a value.
    unwritten: Vec<[Option<Unwritten>; WARP]>,
}

#[derive(Clone)]
pub(super) struct Origins {
    /// The origin that all live lanes share, if they share one. They nearly always do.
    common: Option<Origin>,
    each: [Origin; WARP],
}

impl Registers {
    pub(super) fn start(&mut self) {
        self.unwritten.clear();
    }

    pub(super) fn reserve(&mut self, count: usize) {
        let len = self.values.len().max(count);
        self.values.resize(len, [0; WARP]);
        self.origins
            .resize(len, Origins { common: Some(Origin::NONE), each: [Origin::NONE; WARP] });
    }

    #[inline]
    pub(super) fn get(&self, register: usize, lane: usize) -> Value {
        let bits = self.values[register][lane];
        let origin = self.origins[register].get(lane);
        Value { bits, origin, unwritten: self.unwritten(register, lane) }
    }

    #[inline]
    pub(super) fn set(&mut self, register: usize, lane: usize, value: Value) {
        self.values[register][lane] = value.bits;
        self.origins[register].set_one(lane, value.origin);
        self.set_unwritten(register, lane, value.unwritten);
    }

    #[inline]
    pub(super) fn has_unwritten(&self) -> bool {
        !self.unwritten.is_empty()
    }

    #[inline]
    pub(super) fn unwritten(&self, register: usize, lane: usize) -> Option<Unwritten> {
        self.unwritten.get(register)?[lane]
    }

    #[inline]
    pub(super) fn set_unwritten(&mut self, register: usize, lane: usize, read: Option<Unwritten>) {
        if read.is_some() && register >= self.unwritten.len() {
            self.unwritten.resize(register + 1, [None; WARP]);
        }
        if let Some(lanes) = self.unwritten.get_mut(register) {
            lanes[lane] = read;
        }
    }
}

impl Origins {
    #[inline]
    pub(super) fn common(&self) -> Option<Origin> {
        self.common
    }

    #[inline]
    pub(super) fn get(&self, lane: usize) -> Origin {
        self.common.unwrap_or(self.each[lane])
    }

    /// Gives the lanes of `mask` one origin. `live` is the lanes that have not exited.
    #[inline]
    pub(super) fn set(&mut self, mask: Mask, live: Mask, origin: Origin) {
        if mask == live {
            self.common = Some(origin);
        } else if self.common != Some(origin) {
            let each = self.separate();
            for_lanes(mask, |lane| each[lane] = origin);
        }
    }

    #[inline]
    pub(super) fn set_one(&mut self, lane: usize, origin: Origin) {
        if self.common != Some(origin) {
            self.separate()[lane] = origin;
        }
    }

    fn separate(&mut self) -> &mut [Origin; WARP] {
        if let Some(common) = self.common.take() {
            self.each = [common; WARP];
        }
        &mut self.each
    }
}
