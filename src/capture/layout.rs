//! Fitting temporaries into blocks of memory, so that those whose lives overlap lie apart.

use std::cmp::Reverse;
use std::ops::Range;

/// As `cuMemAlloc` aligns its blocks, which kernels and cuBLAS may count on.
const ALIGN: usize = 256;

/// Bytes of one block.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Slot {
    pub(super) block: usize,
    pub(super) bytes: Range<usize>,
}

impl Slot {
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        self.block == other.block && overlap(&self.bytes, &other.bytes)
    }

    pub(super) fn covers(&self, other: &Self) -> bool {
        let (outer, inner) = (&self.bytes, &other.bytes);
        self.block == other.block && outer.start <= inner.start && inner.end <= outer.end
    }
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

/// The start of the smallest gap between the `taken` slots that has room for `bytes`.
pub(super) fn fit<'a>(
    block_sizes: impl Iterator<Item = usize>,
    taken: impl Iterator<Item = &'a Slot>,
    bytes: usize,
) -> Option<Slot> {
    let ends = block_sizes.enumerate().map(|(block, size)| (block, size, size));
    let mut all: Vec<_> =
        taken.map(|slot| (slot.block, slot.bytes.start, slot.bytes.end)).chain(ends).collect();
    all.sort_unstable();
    let gaps = all.chunk_by(|a, b| a.0 == b.0).flat_map(|in_block| {
        in_block.iter().scan(0, |free: &mut usize, &(block, start, end)| {
            let gap = (start.saturating_sub(*free), block, *free);
            *free = (*free).max(end.checked_next_multiple_of(ALIGN).unwrap_or(end));
            Some(gap)
        })
    });
    let (_, block, start) = gaps.filter(|&(room, ..)| room >= bytes).min()?;
    Some(Slot { block, bytes: start..start + bytes })
}

/// What a temporary needs, and the slot that it has if it cannot be moved.
pub(super) struct Request {
    pub(super) bytes: usize,
    pub(super) life: Range<usize>,
    pub(super) slot: Option<Slot>,
}

/// A slot for each request, the largest first. What does not fit into the blocks goes into one
/// more, which is as large as it must be.
pub(super) fn plan(block_sizes: &[usize], mut requests: Vec<Request>) -> Vec<Slot> {
    let mut open: Vec<_> = (0..requests.len()).filter(|&at| requests[at].slot.is_none()).collect();
    open.sort_by_key(|&at| Reverse(requests[at].bytes));
    for at in open {
        let Request { bytes, life, .. } = &requests[at];
        let beside = requests.iter().filter(|other| overlap(&other.life, life));
        let sizes = block_sizes.iter().copied().chain([usize::MAX]);
        requests[at].slot = fit(sizes, beside.filter_map(|other| other.slot.as_ref()), *bytes);
    }
    requests.into_iter().map(|request| request.slot.expect("the last block has no end")).collect()
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn the_smallest_gap_is_taken() {
        let taken = [Slot { block: 0, bytes: 0..300 }, Slot { block: 1, bytes: 256..512 }];
        let fit = |bytes| fit([1024, 512].into_iter(), taken.iter(), bytes);
        assert_eq!(fit(256), Some(Slot { block: 1, bytes: 0..256 }));
        assert_eq!(fit(257), Some(Slot { block: 0, bytes: 512..769 }));
        assert_eq!(fit(513), None);
    }

    #[test]
    fn random_lives_lie_apart_within_half_more_than_their_peak() {
        for seed in 0..200 {
            let mut rng = StdRng::seed_from_u64(seed);
            let (longest, largest) = (rng.random_range(2..20), rng.random_range(1..64));
            let draw = |at| {
                (ALIGN * rng.random_range(1..=largest), at..at + rng.random_range(1..=longest))
            };
            let all: Vec<_> = (0..60).map(draw).collect();
            let request = |(bytes, life)| Request { bytes, life, slot: None };
            let slots = plan(&[], all.iter().cloned().map(request).collect());
            let mut peak = 0;
            for now in 0..60 {
                let live: Vec<_> = (0..60).filter(|&at| all[at].1.contains(&now)).collect();
                peak = peak.max(live.iter().map(|&at| all[at].0).sum());
                assert!(live.iter().all(|&at| at == now || !slots[at].overlaps(&slots[now])));
            }
            let size = slots.iter().map(|slot| slot.bytes.end).max().unwrap();
            assert!(size * 2 <= peak * 3, "seed {seed}: {size} bytes for a peak of {peak}");
        }
    }
}
