//! A running block. A host thread reuses the block's memory for the next block that it runs.

use std::sync::PoisonError;

use super::barrier::{Barriers, Passed};
use super::execute::Stop;
use super::fault::{Cause, Result};
use super::footprint::Recorder;
use super::in_flight::InFlight;
use super::launch::{Launch, coordinates};
use super::races::{KnownPages, Order, Page};
use super::shared::Shared;
use super::suspects::Sources;
use super::turn::{Common, Scratch, Turn, Warp};
use crate::checks::Check;
use crate::lanes::{Mask, WARP, first, lanes};

pub(super) struct Block<'a> {
    launch: &'a Launch<'a>,
    common: Common,
    warps: Vec<Warp>,
    /// The warps that have not exited. A block has at most 32, so a `Mask` holds them.
    live: Mask,
    barriers: Barriers,
    /// How many more instructions the block may execute.
    allowance: u64,
    scratch: Box<Scratch>,
}

impl<'a> Block<'a> {
    pub(super) fn new(launch: &'a Launch<'a>) -> Self {
        let warps = launch.threads().div_ceil(WARP);
        let common = Common {
            coordinates: [0; 3],
            shared: Shared::new(launch),
            order: Order::new(warps),
            pages: KnownPages::default(),
            sources: Sources::default(),
            in_flight: InFlight::default(),
            recorder: launch.recorder.as_ref().map(|_| Recorder::default()),
        };
        Self {
            launch,
            common,
            warps: (0..warps).map(|index| Warp::new(launch, index)).collect(),
            live: 0,
            barriers: Barriers::default(),
            allowance: 0,
            scratch: Box::default(),
        }
    }

    pub(super) fn start(&mut self, index: u64) {
        self.common.coordinates = coordinates(index, self.launch.shape.grid);
        self.common.shared.start();
        self.common.order.start(index);
        self.common.sources.clear();
        self.common.in_flight.clear();
        self.warps.iter_mut().for_each(|warp| warp.start(self.launch));
        self.live = Mask::MAX >> (WARP - self.warps.len());
        self.barriers.clear();
        self.allowance = self.launch.settings.budget;
    }

    pub(super) fn executed(&self) -> u64 {
        self.launch.settings.budget - self.allowance
    }

    /// Gives a turn to each warp that can run. Returns whether the block has ended.
    pub(super) fn advance(&mut self) -> Result<bool> {
        for warp in lanes(self.runnable()) {
            match self.turn(warp) {
                Ok(Stop::Paused) => continue,
                Ok(Stop::Exited) => self.live &= !(1 << warp),
                Ok(Stop::Arrived(arrival)) => {
                    self.barriers.arrive(warp, arrival, &mut self.common.order);
                    if !arrival.waits() {
                        self.warps[warp].pass_barrier(self.launch, 0);
                    }
                }
                Err(fault) if fault.cause == Cause::Unwritten => {
                    return self.look_for_race(warp).and(Err(fault));
                }
                Err(fault) => return Err(fault),
            }
            while let Some(passed) = self.barriers.pass(self.live, &mut self.common.order) {
                self.check_attendance(&passed)?;
                if passed.warps == self.live {
                    self.common.shared.history.iter_mut().for_each(Page::forget_finished);
                }
                for warp in lanes(passed.warps) {
                    self.warps[warp].pass_barrier(self.launch, passed.result);
                }
            }
        }
        if self.live != 0 && self.runnable() == 0 {
            Err(self.barriers.deadlock(self.launch, self.live))
        } else {
            Ok(self.live == 0)
        }
    }

    fn runnable(&self) -> Mask {
        self.live & !self.barriers.waiting()
    }

    fn turn(&mut self, warp: usize) -> Result<Stop> {
        let mut turn = Turn::new(self.launch, &mut self.common, &mut self.warps[warp]);
        turn.run(&mut self.allowance, &mut self.scratch)
    }

    /// Looks for threads that have exited before a barrier which is for the whole block.
    fn check_attendance(&self, passed: &Passed) -> Result<()> {
        let Passed { threads, first: (warp, arrival), .. } = *passed;
        let all = self.launch.threads();
        if arrival.expected.is_some() || threads == all {
            return Ok(());
        }
        let place = (warp * WARP + first(arrival.lanes), arrival.at);
        self.launch.raise(Check::SkippedBarriers, self.common.coordinates, place, || {
            format!("only {threads} of {all} threads reach a barrier, and the others have exited")
        })
    }

    /// Gives the other warps a turn after the warp `reader` has read unwritten memory. If one of
    /// them then writes that memory, the real bug is a race, which is the more useful fault to
    /// report.
    fn look_for_race(&mut self, reader: usize) -> Result<()> {
        for warp in lanes(self.runnable() & !(1 << reader)) {
            match self.turn(warp) {
                Err(fault) if fault.cause == Cause::Race => return Err(fault),
                _ => {}
            }
        }
        Ok(())
    }
}

impl Drop for Block<'_> {
    fn drop(&mut self) {
        if let Some((all, own)) = self.launch.recorder.as_ref().zip(self.common.recorder.take()) {
            all.lock().unwrap_or_else(PoisonError::into_inner).merge(own);
        }
    }
}
