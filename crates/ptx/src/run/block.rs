//! A running block. A host thread reuses the block's memory for the next block that it runs.

use std::sync::PoisonError;

use super::barrier::Barriers;
use super::execute::Stop;
use super::fault::{Cause, Result};
use super::footprint::Recorder;
use super::launch::{Launch, coordinates};
use super::shared::Shared;
use super::turn::{Scratch, Turn, Warp};
use crate::lanes::{Mask, WARP, lanes};

pub(super) struct Block<'a> {
    launch: &'a Launch<'a>,
    coordinates: [u32; 3],
    warps: Vec<Warp>,
    /// The warps that have not exited. A block has at most 32, so a `Mask` holds them.
    live: Mask,
    barriers: Barriers,
    shared: Shared,
    /// How many more instructions the block may execute.
    allowance: u64,
    scratch: Box<Scratch>,
    /// What all the blocks that ran here have accessed, if the launch records that.
    recorder: Option<Recorder>,
}

impl<'a> Block<'a> {
    pub(super) fn new(launch: &'a Launch<'a>) -> Self {
        let warps = (0..launch.threads().div_ceil(WARP)).map(|index| Warp::new(launch, index));
        Self {
            launch,
            coordinates: [0; 3],
            warps: warps.collect(),
            live: 0,
            barriers: Barriers::default(),
            shared: Shared::new(launch),
            allowance: 0,
            scratch: Box::default(),
            recorder: launch.recorder.as_ref().map(|_| Recorder::default()),
        }
    }

    pub(super) fn start(&mut self, index: u64) {
        self.coordinates = coordinates(index, self.launch.shape.grid);
        self.warps.iter_mut().for_each(|warp| warp.start(self.launch));
        self.live = Mask::MAX >> (WARP - self.warps.len());
        self.barriers.clear();
        self.shared.start();
        self.allowance = self.launch.budget;
    }

    pub(super) fn executed(&self) -> u64 {
        self.launch.budget - self.allowance
    }

    /// Gives a turn to each warp that can run. Returns whether the block has ended.
    pub(super) fn advance(&mut self) -> Result<bool> {
        for warp in lanes(self.runnable()) {
            match self.turn(warp) {
                Ok(Stop::Paused) => continue,
                Ok(Stop::Exited) => self.live &= !(1 << warp),
                Ok(Stop::Arrived(arrival)) => {
                    self.barriers.arrive(warp, arrival, &mut self.shared.races);
                    if !arrival.waits() {
                        self.warps[warp].pass_barrier(self.launch, 0);
                    }
                }
                Err(fault) if fault.cause == Cause::Unwritten => {
                    return self.look_for_race(warp).and(Err(fault));
                }
                Err(fault) => return Err(fault),
            }
            while let Some((warps, result)) = self.barriers.pass(self.live, &mut self.shared.races)
            {
                lanes(warps).for_each(|warp| self.warps[warp].pass_barrier(self.launch, result));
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
        let warp = &mut self.warps[warp];
        let recorder = self.recorder.as_mut();
        let mut turn = Turn::new(self.launch, self.coordinates, &mut self.shared, warp, recorder);
        turn.run(&mut self.allowance, &mut self.scratch)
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
        if let Some((all, own)) = self.launch.recorder.as_ref().zip(self.recorder.take()) {
            all.lock().unwrap_or_else(PoisonError::into_inner).merge(own);
        }
    }
}
