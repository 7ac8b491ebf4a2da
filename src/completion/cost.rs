//! How long each kind of work takes on one device, learned from the waits of all of its streams.

use std::hash::{BuildHasher, Hash};
use std::ops::Range;

use lru::LruCache;
use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use super::policy::{BRIEF, WakeCosts};

/// The most kinds that a device remembers, at about 150 bytes each.
pub(crate) const KINDS: usize = 4096;
const HISTORY: usize = 12;

/// A time in microseconds. Unlike a `Duration`, it can be negative and is easy to scale and
/// average.
pub(crate) type Micros = f64;

/// Identifies a kind of work that should always take about the same time, such as one kernel at one
/// launch shape.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct CostKey {
    key: u64,
    /// The fraction by which this work should exceed the cost that is stored under `key`.
    excess: f32,
}

impl CostKey {
    #[inline]
    pub(crate) fn of(what: impl Hash) -> Self {
        Self { key: FxBuildHasher.hash_one(what), excess: 0.0 }
    }

    /// Returns a key for work whose time is proportional to `amount`. All amounts between two
    /// consecutive powers of two share one stored cost, which is scaled for each amount.
    pub(crate) fn sized(what: impl Hash, amount: usize) -> Self {
        let (amount, class) = (amount.max(1), amount.max(1).ilog2());
        Self { excess: amount as f32 / (1usize << class) as f32 - 1.0, ..Self::of((what, class)) }
    }

    /// Returns a key for this work plus its wait for `other` on another stream.
    pub(crate) fn behind(self, other: Self) -> Self {
        Self { key: Self::of((self.key, other.key)).key, ..self }
    }

    fn scale(self) -> f64 {
        1.0 + f64::from(self.excess)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Estimate {
    pub(crate) length: Micros,
    /// The typical error of `length` in recent runs. It is never zero.
    pub(crate) error: Micros,
}

impl Estimate {
    /// The estimate for a new kind of work. Its error is so large that this kind receives most of
    /// the correction when a forecast is wrong.
    const UNKNOWN: Self = Self { length: 0.0, error: 1000.0 };
}

/// The lengths that one piece of work is likely to have.
pub(crate) struct Lengths {
    /// The likely ranges, sorted. The list is empty if the lengths follow no pattern.
    pub(crate) likely: SmallVec<[Range<Micros>; 4]>,
    /// Three quarters of the shortest recent length, or zero until `HISTORY` lengths are known.
    pub(crate) least: Micros,
    pub(crate) mean: Micros,
    /// Whether the last three lengths were all likely ones.
    pub(crate) is_steady: bool,
}

struct Cost {
    estimate: Estimate,
    /// The recent lengths, oldest first.
    recent: SmallVec<[f32; HISTORY]>,
    /// The number of the update that last changed this cost.
    update: u64,
}

pub(crate) struct Costs {
    kinds: LruCache<u64, Cost, FxBuildHasher>,
    /// Counts the calls of `learn`.
    update: u64,
    pub(crate) wake: WakeCosts,
}

impl Default for Costs {
    fn default() -> Self {
        let kinds = LruCache::unbounded_with_hasher(FxBuildHasher);
        Self { kinds, update: 0, wake: WakeCosts::default() }
    }
}

impl Costs {
    pub(crate) fn estimate(&self, kind: CostKey) -> Estimate {
        self.kinds.peek(&kind.key).map_or(Estimate::UNKNOWN, |Cost { estimate, .. }| Estimate {
            length: estimate.length * kind.scale(),
            error: estimate.error * kind.scale(),
        })
    }

    /// Notes that each of `kinds` took longer than its estimate, by `errors` times the estimate's
    /// error. So when only the total time of several kinds is known, most of the correction goes to
    /// the kinds whose estimates are least certain.
    pub(crate) fn learn(&mut self, kinds: impl Iterator<Item = CostKey>, errors: f64) {
        self.update += 1;
        for kind in kinds {
            let new = || Cost { estimate: Estimate::UNKNOWN, recent: SmallVec::new(), update: 0 };
            let cost = self.kinds.get_or_insert_mut(kind.key, new);
            if std::mem::replace(&mut cost.update, self.update) != self.update {
                // `estimate` does not scale `Estimate::UNKNOWN`, so the first correction is for the
                // actual amount. Divide it by the scale before storing it.
                cost.correct(if cost.recent.is_empty() { errors / kind.scale() } else { errors });
            }
            if self.kinds.len() > KINDS {
                self.kinds.pop_lru();
            }
        }
    }

    pub(crate) fn lengths(&self, kind: CostKey) -> Lengths {
        let Some(cost) = self.kinds.peek(&kind.key) else {
            let likely = [0.0..BRIEF].into_iter().collect();
            return Lengths { likely, least: 0.0, mean: 0.0, is_steady: false };
        };
        let recent = cost.recent.iter().map(|&length| f64::from(length) * kind.scale());
        Lengths::of(&recent.collect::<SmallVec<[_; HISTORY]>>())
    }

    #[cfg(test)]
    pub(crate) fn len(&self) -> usize {
        self.kinds.len()
    }
}

impl Cost {
    /// Moves the estimated length by `errors` times its error, updates the error, and adds the new
    /// length to the history.
    fn correct(&mut self, errors: f64) {
        let Estimate { length, error } = &mut self.estimate;
        let miss = (*error * errors).max(-*length);
        *length += miss;
        *error = if self.recent.is_empty() {
            miss.abs() / 8.0
        } else {
            (*error * 2.0 + miss.abs()) / 3.0
        }
        .max(*length / 4096.0 + 0.05);
        if self.recent.len() == HISTORY {
            self.recent.remove(0);
        }
        self.recent.push(*length as f32);
    }
}

impl Lengths {
    /// Finds the narrow ranges that each contain at least a third of `recent`. There may be
    /// several, since a kernel's arguments may select among a few lengths. A single length under
    /// `BRIEF` also forms a range, because spinning for that long costs little.
    fn of(recent: &[Micros]) -> Self {
        let mut sorted = SmallVec::<[_; HISTORY]>::from_slice(recent);
        sorted.sort_unstable_by(f64::total_cmp);
        let reach = |shortest: Micros| shortest * (1.0 + 1.0 / 16.0) + 25.0;
        let quorum = sorted.len().div_ceil(3).max(2);
        let mut likely = SmallVec::<[Range<_>; 4]>::new();
        let mut rest = &sorted[..];
        while let Some(&start) = rest.first() {
            let (alike, later) = rest.split_at(rest.partition_point(|&time| time <= reach(start)));
            if alike.len() < quorum && start >= BRIEF {
                rest = &rest[1..];
                continue;
            }
            likely.push(start..alike[alike.len() * 3 / 4] + start / 512.0 + 25.0);
            rest = later;
        }

        let is_likely = |time: &&Micros| {
            likely.iter().any(|range| (range.start..=reach(range.start)).contains(time))
        };
        let is_steady = recent.iter().rev().take(3).all(|time| is_likely(&time));
        // A few random lengths can be similar by chance. So if the latest lengths do not all fit
        // the ranges, and fewer than half of all lengths do, keep only the brief ranges.
        if !is_steady && recent.iter().filter(is_likely).count() * 2 < recent.len() {
            likely.retain(|range| range.start < BRIEF);
        }
        let least = if recent.len() == HISTORY { sorted[0] * 0.75 } else { 0.0 };
        Self { likely, least, mean: recent.iter().sum::<f64>() / recent.len() as f64, is_steady }
    }
}
