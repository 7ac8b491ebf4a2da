//! The asynchronous copies of a block that no thread has waited for yet.
//!
//! The stamps of such a copy are ordered before no other access. The wait *lands* the copy, which makes
//! them ordinary stamps.

use std::collections::HashMap;

use super::place::Place;
use super::races::Time;
use super::turn::Turn;
use crate::code::{CopyQueue, GroupStep};
use crate::lanes::{Lanes, Mask, WARP, lanes};

/// A block that never waits would use memory without bound, so its copies land when it has this many.
const MOST_FLIGHTS: usize = 1 << 17;

#[derive(Default)]
pub(super) struct InFlight {
    flights: Vec<Flight>,
    /// How many groups each thread has committed to each queue.
    groups: HashMap<(usize, CopyQueue), u64>,
}

impl InFlight {
    pub(super) fn clear(&mut self) {
        self.flights.clear();
        self.groups.clear();
    }
}

/// The target or the source of one thread's copy.
#[derive(Clone, Copy)]
struct Flight {
    thread: usize,
    at: usize,
    side: Side,
    place: Place,
    group: Option<(CopyQueue, u64)>,
    phase: Option<Phase>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Target,
    Source,
}

/// What a thread must wait for, to know that a copy has finished.
#[derive(Clone, Copy)]
pub(super) enum Wait {
    /// The thread's group with this number.
    Group(CopyQueue, u64),
    Barrier(Phase),
}

/// A phase of an `mbarrier`.
#[derive(Clone, Copy)]
pub(super) struct Phase {
    /// The barrier's index in shared memory.
    object: u64,
    number: u64,
    /// When the copy was tied to the phase. The copying thread arrives after that, so a thread that waits for
    /// the phase is ordered after this time.
    time: Time,
}

impl Turn<'_> {
    pub(super) fn wait_for_next_group(&self, queue: CopyQueue, lane: usize) -> Wait {
        let committed = self.in_flight.groups.get(&(self.thread(lane), queue));
        Wait::Group(queue, committed.copied().unwrap_or(0))
    }

    /// Returns the phase that the barrier at the index `object` completes next.
    pub(super) fn next_phase(&mut self, object: u64) -> Phase {
        let number = self.shared.barriers.get(&object).map_or(0, |it| it.phases);
        Phase { object, number, time: self.order.now() }
    }

    pub(super) fn start_flight(&mut self, lane: usize, (side, place): (Side, Place), wait: Wait) {
        if self.in_flight.flights.len() == MOST_FLIGHTS {
            self.land_where(|_| Some(0));
        }
        let (group, phase) = match wait {
            Wait::Group(queue, number) => (Some((queue, number)), None),
            Wait::Barrier(phase) => (None, Some(phase)),
        };
        let (thread, at) = (self.thread(lane), self.at);
        self.in_flight.flights.push(Flight { thread, at, side, place, group, phase });
    }

    /// Executes `commit_group`, `wait_group` or `wait_all`.
    pub(super) fn step_groups(&mut self, queue: CopyQueue, step: GroupStep, mask: Mask) {
        let mut committed = [0; WARP];
        for lane in lanes(mask) {
            let count = self.in_flight.groups.entry((self.thread(lane), queue)).or_default();
            *count += u64::from(!matches!(step, GroupStep::Wait { .. }));
            committed[lane] = *count;
        }
        let (pending, only_reads) = match step {
            GroupStep::Commit => return,
            GroupStep::Wait { pending, only_reads } => (pending, only_reads),
            GroupStep::WaitAll => (0, false),
        };
        let (warp, now) = (self.warp.index, self.order.now());
        self.land_where(|flight| {
            let (own_queue, number) = flight.group.filter(|_| flight.thread / WARP == warp)?;
            let is_due = own_queue == queue
                && number < committed[flight.thread % WARP].saturating_sub(pending);
            (is_due && (flight.side == Side::Source || !only_reads)).then_some(now)
        });
    }

    /// Makes each lane's copies count towards the barrier at that lane's index.
    pub(super) fn hand_copies_to_barriers(&mut self, mask: Mask, objects: &Lanes) {
        let mut phases = [None; WARP];
        lanes(mask).for_each(|lane| phases[lane] = Some(self.next_phase(objects[lane])));
        for flight in &mut self.in_flight.flights {
            if flight.thread / WARP == self.warp.index
                && matches!(flight.group, Some((CopyQueue::Plain, _)))
            {
                flight.phase = flight.phase.or(phases[flight.thread % WARP]);
            }
        }
    }

    /// Lands the copies that count towards the first `phases` phases of the barrier at the index `object`.
    pub(super) fn land_at_barrier(&mut self, object: u64, phases: u64) {
        self.land_where(|flight| {
            flight.phase.filter(|it| it.object == object && it.number < phases).map(|it| it.time)
        });
    }

    /// Lands the flights for which `time` gives a time.
    fn land_where(&mut self, time: impl Fn(&Flight) -> Option<Time>) {
        let mut flights = std::mem::take(&mut self.in_flight.flights);
        flights.retain(|flight| {
            let landed =
                time(flight).map(|time| self.land(flight.place, (flight.thread, flight.at), time));
            landed.is_none()
        });
        self.in_flight.flights = flights;
    }
}
