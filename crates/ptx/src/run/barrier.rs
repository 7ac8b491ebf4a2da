//! The barriers of a block. They count warps, as a GPU's do.

use super::fault::{Cause, Fault};
use super::launch::Launch;
use super::races::{Order, View};
use crate::code::BarrierKind;
use crate::lanes::{Mask, WARP, first, lanes};

pub(super) const BARRIERS: usize = 16;

/// Threads of one warp at a barrier.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Arrival {
    pub(super) number: usize,
    pub(super) kind: BarrierKind,
    /// How many warps must arrive. `None` means all the warps that have not exited.
    pub(super) expected: Option<u32>,
    pub(super) lanes: Mask,
    /// The lanes whose predicate is true.
    pub(super) votes: Mask,
    pub(super) at: usize,
}

impl Arrival {
    pub(super) fn waits(self) -> bool {
        self.kind != BarrierKind::Arrive
    }
}

#[derive(Default)]
struct Barrier {
    /// Each arrival, with the index of its warp.
    arrivals: Vec<(usize, Arrival)>,
    waiting: Mask,
    /// What the arrivals knew. A barrier for the whole block does not need this.
    view: View,
}

/// A barrier that has completed.
pub(super) struct Passed {
    /// The warps that waited at the barrier.
    pub(super) warps: Mask,
    /// The result of the barrier's reduction.
    pub(super) result: u64,
    /// How many threads arrived.
    pub(super) threads: usize,
    /// The first arrival, with the index of its warp.
    pub(super) first: (usize, Arrival),
}

#[derive(Default)]
pub(super) struct Barriers {
    all: [Barrier; BARRIERS],
    /// The barriers that have arrivals.
    in_use: Mask,
}

impl Barriers {
    pub(super) fn clear(&mut self) {
        lanes(self.in_use).for_each(|number| self.reset(number));
    }

    fn reset(&mut self, number: usize) {
        self.all[number].arrivals.clear();
        self.all[number].waiting = 0;
        self.all[number].view = View::default();
        self.in_use &= !(1 << number);
    }

    /// The warps that wait at any barrier.
    pub(super) fn waiting(&self) -> Mask {
        lanes(self.in_use).fold(0, |warps, number| warps | self.all[number].waiting)
    }

    pub(super) fn arrive(&mut self, warp: usize, arrival: Arrival, order: &mut Order) {
        let barrier = &mut self.all[arrival.number];
        barrier.arrivals.push((warp, arrival));
        barrier.waiting |= Mask::from(arrival.waits()) << warp;
        if arrival.expected.is_some() || !arrival.waits() {
            order.arrive_at(&mut barrier.view, warp, Mask::MAX);
        }
        self.in_use |= 1 << arrival.number;
    }

    /// Finds a complete barrier, and resets it.
    pub(super) fn pass(&mut self, live: Mask, order: &mut Order) -> Option<Passed> {
        let number = lanes(self.in_use).find(|&number| self.all[number].missing(live) == 0)?;
        let barrier = &self.all[number];
        if barrier.waiting == live {
            order.synchronize_block();
        } else {
            lanes(barrier.waiting).for_each(|warp| order.pass(&barrier.view, warp, Mask::MAX));
        }
        let passed = Passed {
            warps: barrier.waiting,
            result: barrier.result(),
            threads: barrier.arrivals.iter().map(|(_, it)| it.lanes.count_ones() as usize).sum(),
            first: barrier.arrivals[0],
        };
        self.reset(number);
        Some(passed)
    }

    /// Returns the fault to report when all of the `live` warps are waiting at barriers.
    pub(super) fn deadlock(&self, launch: &Launch<'_>, live: Mask) -> Box<Fault> {
        let waiters = || {
            let arrivals = self.all.iter().flat_map(|barrier| &barrier.arrivals);
            arrivals.filter(|(_, arrival)| arrival.waits())
        };
        let &(warp, own) = waiters().min_by_key(|(warp, _)| warp).expect("a warp waits");
        let number = own.number;
        let barrier = &self.all[own.number];
        let arrived = barrier.arrivals.len() * WARP;
        let expected = arrived + barrier.missing(live) as usize * WARP;
        let others = match waiters().find(|(_, other)| other.number != number) {
            Some((warp, other)) => {
                let place = launch.describe(other.at);
                format!("warp {warp} waits for barrier {} at {place}", other.number)
            }
            None => "no other thread is running".to_owned(),
        };
        let message = format!(
            "barrier {number} can never be passed: {arrived} of {expected} threads have arrived, and \
             {others}"
        );
        Fault::new(Cause::Other, warp * WARP + first(own.lanes), own.at, message)
    }
}

impl Barrier {
    /// Returns how many more warps must arrive. The barrier must have at least one arrival.
    fn missing(&self, live: Mask) -> u32 {
        let expected = self.arrivals[0].1.expected.unwrap_or(live.count_ones());
        expected.saturating_sub(self.arrivals.len() as u32)
    }

    fn result(&self) -> u64 {
        let mut arrivals = self.arrivals.iter().map(|(_, arrival)| arrival);
        match self.arrivals[0].1.kind {
            BarrierKind::Count => arrivals.map(|it| u64::from(it.votes.count_ones())).sum(),
            BarrierKind::All => arrivals.all(|it| it.votes == it.lanes).into(),
            BarrierKind::Any => arrivals.any(|it| it.votes != 0).into(),
            BarrierKind::Sync | BarrierKind::Arrive => 0,
        }
    }
}
