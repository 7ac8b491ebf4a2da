//! The registers of a warp, with what the checks know of their values.

use super::suspects::Suspect;
use crate::lanes::{Lanes, Mask, WARP, for_lanes};
use crate::regions::Origin;

/// What one lane has in one register.
#[derive(Clone, Copy, Default)]
pub(super) struct Value {
    pub(super) bits: u64,
    pub(super) origin: Origin,
    pub(super) suspect: Option<Suspect>,
}

/// The registers of a warp. Each call's registers follow its caller's. Lanes in different calls may
/// share an index, so a write must change only the lanes that execute it.
#[derive(Default)]
pub(super) struct Registers {
    pub(super) values: Vec<Lanes>,
    pub(super) origins: Vec<Origins>,
    /// This is empty until the warp first gets a suspect value.
    suspects: Vec<Suspects>,
}

/// The lanes in which a register's value is suspect. Only their entries of `each` are valid.
#[derive(Clone, Copy, Default)]
struct Suspects {
    lanes: Mask,
    each: [Option<Suspect>; WARP],
}

#[derive(Clone)]
pub(super) struct Origins {
    /// The origin that all live lanes share, if they share one. They nearly always do.
    common: Option<Origin>,
    each: [Origin; WARP],
}

impl Registers {
    pub(super) fn start(&mut self) {
        self.suspects.clear();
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
        let suspects = self.suspects.get(register).filter(|it| it.lanes & 1 << lane != 0);
        Value { bits, origin, suspect: suspects.and_then(|it| it.each[lane]) }
    }

    #[inline]
    pub(super) fn set(&mut self, register: usize, lane: usize, value: Value) {
        self.values[register][lane] = value.bits;
        self.origins[register].set_one(lane, value.origin);
        self.set_suspect(register, lane, value.suspect);
    }

    #[inline]
    pub(super) fn has_suspects(&self) -> bool {
        !self.suspects.is_empty()
    }

    #[inline]
    pub(super) fn suspect_lanes(&self, register: usize) -> Mask {
        self.suspects.get(register).map_or(0, |it| it.lanes)
    }

    #[inline]
    pub(super) fn set_suspect(&mut self, register: usize, lane: usize, suspect: Option<Suspect>) {
        if suspect.is_none() {
            return self.clear_suspects(register, 1 << lane);
        }
        self.suspects.resize(self.suspects.len().max(register + 1), Suspects::default());
        self.suspects[register].lanes |= 1 << lane;
        self.suspects[register].each[lane] = suspect;
    }

    #[inline]
    pub(super) fn clear_suspects(&mut self, register: usize, mask: Mask) {
        if let Some(suspects) = self.suspects.get_mut(register) {
            suspects.lanes &= !mask;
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
