//! How long each kind of work takes on one device, learned from the waits of all of its streams.

use std::hash::{BuildHasher, Hash};

use lru::LruCache;
use rustc_hash::FxBuildHasher;

/// The most kinds that a device remembers, at about 70 bytes each.
pub(crate) const KINDS: usize = 4096;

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
    /// The length of the latest run, which follows drifting work without lag.
    pub(crate) length: Micros,
    /// A running mean of the error of `length`. It is never zero.
    pub(crate) error: Micros,
}

impl Estimate {
    /// The estimate for a new kind of work. Its error is so large that this kind receives most of
    /// the correction when a forecast is wrong.
    const UNKNOWN: Self = Self { length: 0.0, error: 1000.0 };
    /// The least error. An estimate receives corrections in proportion to its error, so an error of
    /// zero would fix the estimate for ever.
    const LEAST_ERROR: Micros = 0.25;

    /// Returns the estimate after a kind's first run, which is often slower than later ones.
    fn first(length: Micros) -> Self {
        let length = length.max(0.0);
        Self { length, error: (length / 8.0).max(Self::LEAST_ERROR) }
    }

    /// Moves the length by `errors` times the error, and adds that move to the error's mean.
    fn correct(&mut self, errors: f64) {
        let miss = (self.error * errors).max(-self.length);
        self.length += miss;
        self.error = (self.error + (miss.abs() - self.error) / 3.0).max(Self::LEAST_ERROR);
    }
}

struct Cost {
    estimate: Estimate,
    /// The number of the update that last changed this cost, or 0 before the first.
    update: u64,
}

pub(crate) struct Costs {
    kinds: LruCache<u64, Cost, FxBuildHasher>,
    /// Counts the calls of `learn`.
    update: u64,
}

impl Default for Costs {
    fn default() -> Self {
        let kinds = LruCache::unbounded_with_hasher(FxBuildHasher);
        Self { kinds, update: 0 }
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
            let new = || Cost { estimate: Estimate::UNKNOWN, update: 0 };
            let cost = self.kinds.get_or_insert_mut(kind.key, new);
            match std::mem::replace(&mut cost.update, self.update) {
                // `estimate` does not scale `Estimate::UNKNOWN`, so the first correction is for the
                // actual amount. Divide it by the scale before storing it.
                0 => {
                    cost.estimate = Estimate::first(Estimate::UNKNOWN.error * errors / kind.scale())
                }
                previous if previous != self.update => cost.estimate.correct(errors),
                _ => {}
            }
            if self.kinds.len() > KINDS {
                self.kinds.pop_lru();
            }
        }
    }

    #[cfg(test)]
    pub(crate) fn len(&self) -> usize {
        self.kinds.len()
    }
}
