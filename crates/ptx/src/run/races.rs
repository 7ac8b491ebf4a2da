//! Race detection in shared memory: which warps have accessed each cell, and how those accesses are
//! ordered.
//!
//! Time is a counter that rises at each barrier or signal. For all the reads of a cell since the
//! last block-wide barrier, the cell keeps only the earliest time. So a race may be missed among
//! warps that synchronize by other means, but no false race is reported.

use std::ops::Range;

use crate::lanes::{Mask, WARP, lanes, select};

/// A vector clock. For each warp it holds a time, and that warp's accesses before that time happen
/// before whatever the clock's owner does next.
#[derive(Clone, Copy, Default)]
pub(super) struct Clock([u64; WARP]);

impl Clock {
    fn merge(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(own, other)| *own = other.max(*own));
    }
}

/// A summary of a cell's reads, writes or atomic updates.
#[derive(Clone, Copy, Default)]
struct Stamp {
    warps: Mask,
    /// The time of the first access. `at` is the instruction that made that access.
    time: u64,
    at: u32,
}

#[derive(Clone, Copy, Default)]
struct Cell {
    write: Stamp,
    atomic: Stamp,
    read: Stamp,
}

#[derive(Clone, Copy)]
pub(super) struct Accessor {
    pub(super) warp: usize,
    pub(super) at: u32,
    /// Atomic accesses do not race with each other.
    pub(super) is_atomic: bool,
}

/// The earlier access of a race.
pub(super) struct Conflict {
    pub(super) verb: &'static str,
    pub(super) warp: usize,
    pub(super) at: usize,
}

pub(super) struct Races {
    cells: Vec<Cell>,
    /// A cell stands for `1 << shift` bytes.
    shift: u32,
    now: u64,
    /// When the block started. Older stamps were left by a previous block.
    started: u64,
    /// When the whole block last passed a barrier. Accesses with older stamps cannot race.
    ordered: u64,
    clocks: Vec<Clock>,
    /// The single clock that all flags and locks share. It orders more accesses than they really
    /// do, so some races may be missed.
    signals: Clock,
}

impl Races {
    pub(super) fn new(bytes: usize, granule: usize, warps: usize) -> Self {
        Self {
            cells: vec![Cell::default(); bytes.div_ceil(granule)],
            shift: granule.ilog2(),
            now: 0,
            started: 0,
            ordered: 0,
            clocks: vec![Clock::default(); warps],
            signals: Clock::default(),
        }
    }

    /// Starts a block in which only the bytes of `written` are initialized.
    pub(super) fn start(&mut self, written: Range<usize>) {
        self.order_all();
        self.started = self.now;
        let cells = written.start >> self.shift..written.end >> self.shift;
        self.cells[cells].iter_mut().for_each(|cell| cell.write.time = self.now);
        self.order_all();
    }

    pub(super) fn order_all(&mut self) {
        self.now += 1;
        self.ordered = self.now;
    }

    /// Orders the past accesses of `warp`, and the accesses that it has synchronized with, before
    /// any warp that acquires `clock`.
    pub(super) fn release(&mut self, warp: usize, clock: &mut Clock) {
        self.now += 1;
        clock.merge(&self.clocks[warp]);
        clock.0[warp] = self.now;
    }

    pub(super) fn acquire(&mut self, warp: usize, clock: &Clock) {
        self.clocks[warp].merge(clock);
    }

    pub(super) fn send_signal(&mut self, warp: usize) {
        let mut signals = self.signals;
        self.release(warp, &mut signals);
        self.signals = signals;
    }

    pub(super) fn receive_signals(&mut self, warp: usize) {
        self.clocks[warp].merge(&self.signals);
    }

    #[inline]
    fn cells_of(&self, index: u64, size: usize) -> Range<usize> {
        index as usize >> self.shift..((index as usize + size - 1) >> self.shift) + 1
    }

    /// Records each lane's read of `size` bytes, and returns the lanes that read unwritten bytes.
    /// On a race, the error has the racing lane.
    #[inline]
    pub(super) fn read(
        &mut self,
        by: Accessor,
        mask: Mask,
        index: impl Fn(usize) -> u64,
        size: usize,
    ) -> Result<Mask, (usize, Conflict)> {
        let Self { shift, now, started, ordered, .. } = *self;
        let cells = &mut self.cells[..];
        let mut unusual = 0;
        let mut unwritten = 0;
        let parts = || (0..size).step_by(1 << shift);
        let cell_of = |lane, part| (index(lane) as usize + part) >> shift;
        // Most reads are of data that the block wrote before its last barrier, and need no other
        // check.
        for part in parts() {
            unusual |= select(mask, |lane| {
                let cell = &mut cells[cell_of(lane, part)];
                if !by.is_atomic {
                    cell.read.add(by, now, ordered);
                }
                cell.changed().wrapping_sub(started) >= ordered - started
            });
        }
        for lane in lanes(unusual) {
            for cell in parts().map(|part| &self.cells[cell_of(lane, part)]) {
                self.check_read(by, cell).map_err(|conflict| (lane, conflict))?;
                unwritten |= Mask::from(cell.changed() < started) << lane;
            }
        }
        Ok(unwritten)
    }

    fn check_read(&self, by: Accessor, cell: &Cell) -> Result<(), Conflict> {
        // A warp that is among the cell's writers does not race with the other writers, because a
        // cell has several writers only if they all wrote the same value.
        if cell.write.warps & 1 << by.warp == 0 {
            self.check(by, &cell.write, "wrote")?;
        }
        if by.is_atomic { Ok(()) } else { self.check(by, &cell.atomic, "atomically changed") }
    }

    /// Records a write. `is_same` says that the write stores the value that is already there.
    #[inline]
    pub(super) fn write(
        &mut self,
        by: Accessor,
        index: u64,
        size: usize,
        is_same: bool,
    ) -> Result<(), Conflict> {
        for cell in self.cells_of(index, size) {
            let Cell { write, atomic, read } = self.cells[cell];
            // Several warps may write the same value, as in `if (found) flag = 1;`, because their
            // order does not matter.
            if is_same && !by.is_atomic && write.time >= self.ordered && atomic.time < self.ordered
            {
                self.cells[cell].write.warps |= 1 << by.warp;
                continue;
            }
            self.check(by, &write, "wrote")?;
            self.check(by, &read, "read")?;
            if by.is_atomic {
                self.cells[cell].atomic.add(by, self.now, self.ordered);
            } else {
                self.check(by, &atomic, "atomically changed")?;
                self.cells[cell].write = Stamp { time: self.now, warps: 1 << by.warp, at: by.at };
            }
        }
        Ok(())
    }

    #[inline]
    fn check(&self, by: Accessor, stamp: &Stamp, verb: &'static str) -> Result<(), Conflict> {
        if stamp.time < self.ordered {
            return Ok(());
        }
        let is_unordered = |&warp: &usize| stamp.time >= self.clocks[by.warp].0[warp];
        let other = lanes(stamp.warps & !(1 << by.warp)).find(is_unordered);
        other.map_or(Ok(()), |warp| Err(Conflict { verb, warp, at: stamp.at as usize }))
    }
}

impl Cell {
    #[inline]
    fn changed(&self) -> u64 {
        self.write.time.max(self.atomic.time)
    }
}

impl Stamp {
    #[inline]
    fn add(&mut self, by: Accessor, now: u64, ordered: u64) {
        if self.time < ordered {
            *self = Self { time: now, warps: 0, at: by.at };
        }
        self.warps |= 1 << by.warp;
    }
}
