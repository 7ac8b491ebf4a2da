//! The recent accesses to a page of memory.
//!
//! In most kernels each warp accesses consecutive elements that no other warp touches. A page keeps such an
//! access as one [`Run`], and spreads its runs over single words at the first access of any other form.

use std::ops::Range;

use super::hazard::{Context, Hazard};
use super::messages::Mailbox;
use super::stamp::{Action, Layout, Stamp, Thread};
use super::words::{WORD, WORDS, Words};
use crate::code::Strength;
use crate::lanes::{Lanes, Mask, WARP, first, for_lanes, lanes};

/// The bytes of memory that a [`Page`] covers.
pub(super) const PAGE: u64 = WORD * WORDS as u64;
/// Whole warps need no more runs than this to cover a page.
const MOST_RUNS: usize = PAGE as usize / WARP;

#[derive(Default)]
pub(in crate::run) struct Page {
    /// These do not overlap. A page has either runs or `words`.
    runs: Vec<Run>,
    words: Words,
    /// Whether a stamp may be in flight.
    has_had_copies: bool,
    /// What has been released to the whole device through this page.
    pub(super) mailbox: Mailbox,
}

/// An access in which lane `i` has the element `i` of an array.
#[derive(Clone, Copy)]
struct Run {
    /// The stamp of the warp's first lane.
    stamp: Stamp,
    /// The address that the warp's first lane has or would have.
    base: u64,
    size: u32,
    mask: Mask,
}

impl Run {
    #[inline]
    fn address(self, lane: usize) -> u64 {
        self.base.wrapping_add(lane as u64 * u64::from(self.size))
    }

    #[inline]
    fn addresses(self) -> Range<u64> {
        self.address(first(self.mask))..self.address(WARP - self.mask.leading_zeros() as usize)
    }
}

/// Returns the index of the word that is `part` words after the one at `address`.
#[inline]
fn word_at(address: u64, part: u64) -> usize {
    (address / WORD + part) as usize % WORDS
}

impl Page {
    pub(in crate::run) fn clear(&mut self) {
        self.has_had_copies = false;
        self.forget_finished();
    }

    /// Forgets the accesses that have finished. That is right for shared memory once its whole block has
    /// passed a barrier.
    pub(in crate::run) fn forget_finished(&mut self) {
        self.runs.clear();
        if self.has_had_copies {
            let finished =
                self.words.stamps(0..WORDS).filter(|it| it.strength() != Strength::InFlight);
            finished.for_each(|stamp| *stamp = Stamp::default());
        } else {
            self.words.clear();
        }
    }

    /// Records an aligned access of `size` bytes for each lane of `mask`, and appends each lane's worst
    /// hazard to `hazards`. `stamp` is that of the warp's first lane. The lanes of `same` store the value
    /// that is already there.
    #[inline]
    pub(super) fn record(
        &mut self,
        context: Context<'_>,
        stamp: Stamp,
        (addresses, size): (&Lanes, u64),
        (mask, same): (Mask, Mask),
        hazards: &mut Vec<(usize, Hazard)>,
    ) {
        let (layout, stamp) = (context.layout, stamp.with_bytes((1 << size.min(WORD)) - 1));
        self.has_had_copies |= stamp.strength() == Strength::InFlight;
        if self.words.is_empty() && !self.has_had_copies {
            let base = addresses[first(mask)].wrapping_sub(first(mask) as u64 * size);
            if self.record_run(layout, Run { stamp, base, size: size as u32, mask }, addresses) {
                return;
            }
        }
        self.spread_runs(layout);

        let start = hazards.len();
        let stamp_of = |lane: usize| layout.for_lane(stamp, lane).shifted(addresses[lane] % WORD);
        for part in 0..size.div_ceil(WORD) {
            let access = |lane: usize| (word_at(addresses[lane], part), stamp_of(lane));
            // The lanes keep their order, so a lane that stores the same value comes after the first store.
            let mut rest = mask;
            while let Some(lane) = lanes(self.words.record_simple(layout, rest, access)).next() {
                rest &= Mask::MAX << lane << 1;
                let (word, stamp) = access(lane);
                let Some(hazard) = self.words.record(context, stamp, word, same & 1 << lane != 0)
                else {
                    continue;
                };
                match hazards[start..].iter_mut().find(|(other, _)| *other == lane) {
                    Some((_, worst)) => {
                        *worst = context.worse(Some(*worst), Some(hazard)).unwrap_or(hazard)
                    }
                    None => hazards.push((lane, hazard)),
                }
            }
        }
    }

    /// Returns false unless `addresses` are those of `run`, and no other thread has touched them.
    #[inline]
    fn record_run(&mut self, layout: Layout, run: Run, addresses: &Lanes) -> bool {
        let mut differences = 0;
        for_lanes(run.mask, |lane| differences |= addresses[lane] ^ run.address(lane));
        if differences != 0 {
            return false;
        }
        let Range { start, end } = run.addresses();
        let is_full = self.runs.len() == MOST_RUNS;
        match self
            .runs
            .iter_mut()
            .find(|it| it.addresses().start < end && start < it.addresses().end)
        {
            Some(kept)
                if (kept.base, kept.size, kept.mask) == (run.base, run.size, run.mask)
                    && layout.replaces(run.stamp, kept.stamp) =>
            {
                *kept = run;
            }
            None if !is_full => self.runs.push(run),
            _ => return false,
        }
        true
    }

    #[inline]
    fn spread_runs(&mut self, layout: Layout) {
        for run in std::mem::take(&mut self.runs) {
            for lane in lanes(run.mask) {
                let stamp = layout.for_lane(run.stamp, lane).shifted(run.address(lane) % WORD);
                for part in 0..u64::from(run.size).div_ceil(WORD) {
                    self.words.insert(layout, stamp, word_at(run.address(lane), part));
                }
            }
        }
    }

    /// Turns the in-flight stamps that `thread` made at instruction `at` into the stamps that `landed`
    /// gives. `addresses` are whole words of this page.
    pub(super) fn land(
        &mut self,
        addresses: Range<u64>,
        (thread, at): (Thread, usize),
        layout: Layout,
        landed: impl Fn(Action) -> Stamp,
    ) {
        let first = word_at(addresses.start, 0);
        let count = (addresses.end - addresses.start).div_ceil(WORD) as usize;
        for stamp in self.words.stamps(first..first + count) {
            let is_own = layout.thread(*stamp) == thread && layout.instruction(*stamp) == at;
            if is_own && stamp.strength() == Strength::InFlight {
                *stamp =
                    landed(stamp.action()).with_bytes(stamp.bytes()).with_writers(stamp.writers());
            }
        }
    }
}
