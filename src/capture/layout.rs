//! Fitting temporaries into blocks of memory, so that temporaries whose lives overlap share no
//! bytes.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// The alignment that `cuMemAlloc` guarantees, on which kernels and cuBLAS may rely.
const ALIGN: usize = 256;
/// Largest-first packing takes time for each pair of temporaries that are alive together. It is
/// used for up to `MAX_PAIRS` such pairs, plus `MAX_PAIRS_EACH` for each temporary.
const MAX_PAIRS: usize = 1 << 17;
const MAX_PAIRS_EACH: usize = 64;

/// A range of bytes within one block.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Slot {
    pub(super) block: usize,
    pub(super) bytes: Range<usize>,
}

/// Returns a slot of `bytes` bytes at the start of the smallest gap between the `taken` slots that
/// is large enough.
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

/// A temporary's size and life. `slot` is set in advance if the temporary's address is fixed.
pub(super) struct Request {
    pub(super) bytes: usize,
    pub(super) life: Range<usize>,
    pub(super) slot: Option<Slot>,
}

/// Returns a slot for each request. The requests must be sorted by the start of their lives.
/// Requests that do not fit into the given blocks go into one extra block of unlimited size.
pub(super) fn plan(block_sizes: &[usize], mut requests: Vec<Request>) -> Vec<Slot> {
    match neighbours(&requests) {
        Some(neighbours) => place_largest_first(block_sizes, &mut requests, &neighbours),
        None => place_in_order(block_sizes.len(), &mut requests),
    }
    requests.into_iter().map(|request| request.slot.expect("the last block has no end")).collect()
}

/// Returns, for each request, the requests whose lives overlap its own. Returns `None` if there are
/// too many such pairs.
fn neighbours(requests: &[Request]) -> Option<Vec<Vec<usize>>> {
    let mut pairs_left = MAX_PAIRS + MAX_PAIRS_EACH * requests.len();
    let mut all = vec![Vec::new(); requests.len()];
    let mut live = Vec::<usize>::new();
    for (at, request) in requests.iter().enumerate() {
        live.retain(|&other| requests[other].life.end > request.life.start);
        pairs_left = pairs_left.checked_sub(live.len())?;
        live.iter().for_each(|&other| all[other].push(at));
        all[at].extend(&live);
        live.push(at);
    }
    Some(all)
}

/// Places the largest requests first. This packs more tightly than `place_in_order`, but takes time
/// for each pair of neighbours.
fn place_largest_first(block_sizes: &[usize], requests: &mut [Request], neighbours: &[Vec<usize>]) {
    let mut open: Vec<_> = (0..requests.len()).filter(|&at| requests[at].slot.is_none()).collect();
    open.sort_by_key(|&at| Reverse(requests[at].bytes));
    for at in open {
        let taken = neighbours[at].iter().filter_map(|&other| requests[other].slot.as_ref());
        let sizes = block_sizes.iter().copied().chain([usize::MAX]);
        requests[at].slot = fit(sizes, taken, requests[at].bytes);
    }
}

/// Places the requests in `block` in the order of their lives, as a best-fit allocator would. This
/// stays fast however many requests are alive at once.
fn place_in_order(block: usize, requests: &mut [Request]) {
    let mut gaps = Gaps::default();
    gaps.add(0..usize::MAX);
    // The end of each live request's life, and the start and end of its bytes.
    let mut live = BTreeSet::<(usize, usize, usize)>::new();
    for Request { bytes, life, slot } in requests.iter_mut().filter(|it| it.slot.is_none()) {
        while let Some(&(life_end, start, end)) = live.first()
            && life_end <= life.start
        {
            live.pop_first();
            gaps.add(start..end);
        }
        let Range { start, end } = gaps.take(bytes.next_multiple_of(ALIGN));
        live.insert((life.end, start, end));
        *slot = Some(Slot { block, bytes: start..start + *bytes });
    }
}

/// The free ranges of a block. Adjacent ranges are always merged.
#[derive(Default)]
struct Gaps {
    /// The end of each gap, by its start.
    by_start: BTreeMap<usize, usize>,
    /// The length and the start of each gap.
    by_len: BTreeSet<(usize, usize)>,
}

impl Gaps {
    fn add(&mut self, Range { start, end }: Range<usize>) {
        let before =
            self.by_start.range(..start).next_back().filter(|(_, their_end)| **their_end == start);
        let start = before.map_or(start, |(&their_start, _)| their_start);
        self.remove(start);
        let end = self.remove(end).unwrap_or(end);
        self.by_start.insert(start, end);
        self.by_len.insert((end - start, start));
    }

    /// Removes the gap that begins at `start`, and returns its end.
    fn remove(&mut self, start: usize) -> Option<usize> {
        self.by_start.remove(&start).inspect(|end| _ = self.by_len.remove(&(end - start, start)))
    }

    /// Takes `bytes` bytes from the start of the smallest gap that is large enough.
    fn take(&mut self, bytes: usize) -> Range<usize> {
        let &(len, start) =
            self.by_len.range((bytes, 0)..).next().expect("the last gap has no end");
        self.remove(start);
        if len > bytes {
            self.add(start + bytes..start + len);
        }
        start..start + bytes
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    impl Slot {
        fn overlaps(&self, other: &Self) -> bool {
            let a = &self.bytes;
            let b = &other.bytes;
            self.block == other.block && a.start < b.end && b.start < a.end
        }
    }

    #[test]
    fn the_smallest_gap_is_taken() {
        let taken = [Slot { block: 0, bytes: 0..300 }, Slot { block: 1, bytes: 256..512 }];
        let fit = |bytes| fit([1024, 512].into_iter(), taken.iter(), bytes);
        assert_eq!(fit(256), Some(Slot { block: 1, bytes: 0..256 }));
        assert_eq!(fit(257), Some(Slot { block: 0, bytes: 512..769 }));
        assert_eq!(fit(513), None);
    }

    /// Plans `count` requests, one starting at each step. Checks that requests that are alive
    /// together share no bytes, and that the block is at most 1.5 times the peak of live bytes.
    fn check_random_lives(seed: u64, count: usize, longest: Range<usize>) {
        let mut rng = StdRng::seed_from_u64(seed);
        let longest = rng.random_range(longest);
        let largest = rng.random_range(1..64);
        let random_fill =
            |at| (ALIGN * rng.random_range(1..=largest), at..at + rng.random_range(1..=longest));
        let all: Vec<_> = (0..count).map(random_fill).collect();
        let request = |(bytes, life)| Request { bytes, life, slot: None };
        let slots = plan(&[], all.iter().cloned().map(request).collect());
        let mut peak = 0;
        for now in 0..count {
            let live: Vec<_> = (0..count).filter(|&at| all[at].1.contains(&now)).collect();
            peak = peak.max(live.iter().map(|&at| all[at].0).sum());
            assert!(live.iter().all(|&at| at == now || !slots[at].overlaps(&slots[now])));
        }
        let size = slots.iter().map(|slot| slot.bytes.end).max().unwrap();
        assert!(size * 2 <= peak * 3, "seed {seed}: {size} bytes for a peak of {peak}");
    }

    #[test]
    fn random_lives_lie_apart_within_half_more_than_their_peak() {
        (0..200).for_each(|seed| check_random_lives(seed, 60, 2..20));
    }

    #[test]
    fn so_do_lives_with_too_many_neighbours_for_the_best_packing() {
        (0..5).for_each(|seed| check_random_lives(seed, 2000, 600..1500));
    }
}
