//! Records the global memory that a launch accesses.

use std::ops::Range;

use super::pages::PageMap;
use super::races::Action;
use crate::code::Access;
use crate::lanes::{Lanes, Mask, for_runs};

/// The bytes of global memory that a launch accessed. The ranges of each list are sorted, and do not
/// touch each other.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    /// The bytes that plain loads read.
    pub reads: Vec<Range<u64>>,
    /// The bytes that plain stores wrote.
    pub writes: Vec<Range<u64>>,
    /// The bytes that atomic operations updated.
    pub updates: Vec<Range<u64>>,
    /// The bytes of atomic and volatile loads and stores, by which a kernel may poll or set a flag.
    pub flags: Vec<Range<u64>>,
}

/// A [`Footprint`] in the form that is quick to add to.
#[derive(Default)]
pub(super) struct Recorder {
    reads: ByteSet,
    writes: ByteSet,
    updates: ByteSet,
    flags: ByteSet,
}

impl Recorder {
    /// Notes that each lane of `mask`, which is not empty, made `access` at its address.
    #[inline]
    pub(super) fn note(&mut self, access: &Access, action: Action, mask: Mask, at: &Lanes) {
        let set = match (action, access.strength.scope()) {
            (Action::Read, None) => &mut self.reads,
            (Action::Write, None) => &mut self.writes,
            (Action::Read | Action::Write, Some(_)) => &mut self.flags,
            (Action::Update | Action::IdempotentUpdate, _) => &mut self.updates,
        };
        for_runs(mask, at, access.bytes(), |range| set.insert(range));
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.reads.merge(other.reads);
        self.writes.merge(other.writes);
        self.updates.merge(other.updates);
        self.flags.merge(other.flags);
    }

    pub(super) fn finish(self) -> Footprint {
        let sets = [self.reads, self.writes, self.updates, self.flags];
        let [reads, writes, updates, flags] = sets.map(ByteSet::ranges);
        Footprint { reads, writes, updates, flags }
    }
}

/// A word of a [`Page`] has a bit for each of this many bytes.
const WORD: u64 = u64::BITS as u64;
const WORDS_IN_PAGE: u64 = 16;

type Page = [u64; WORDS_IN_PAGE as usize];

/// A sparse set of addresses, as pages by their number.
#[derive(Default)]
struct ByteSet(PageMap<Page>);

impl ByteSet {
    #[inline]
    fn insert(&mut self, Range { mut start, end }: Range<u64>) {
        while start < end {
            let (word, bit) = (start / WORD, start % WORD);
            let count = (end - start).min(WORD - bit);
            let page = self.0.entry(word / WORDS_IN_PAGE).or_default();
            page[(word % WORDS_IN_PAGE) as usize] |= u64::MAX >> (WORD - count) << bit;
            start += count;
        }
    }

    fn merge(&mut self, other: Self) {
        for (number, theirs) in other.0 {
            let ours = self.0.entry(number).or_default();
            ours.iter_mut().zip(theirs).for_each(|(ours, theirs)| *ours |= theirs);
        }
    }

    fn ranges(self) -> Vec<Range<u64>> {
        let mut pages = Vec::from_iter(self.0);
        pages.sort_unstable_by_key(|&(number, _)| number);
        let words =
            pages.into_iter().flat_map(|(number, page)| (number * WORDS_IN_PAGE..).zip(page));
        let mut ranges: Vec<Range<u64>> = Vec::new();
        for (word, mut bits) in words {
            while bits != 0 {
                let bit = u64::from(bits.trailing_zeros());
                let count = u64::from((bits >> bit).trailing_ones());
                let start = word * WORD + bit;
                match ranges.last_mut() {
                    Some(last) if last.end == start => last.end += count,
                    _ => ranges.push(start..start + count),
                }
                bits &= !(u64::MAX >> (WORD - count) << bit);
            }
        }
        ranges
    }
}

#[cfg(test)]
mod tests {
    use super::ByteSet;

    #[test]
    fn ranges_are_sorted_and_joined_across_words_pages_and_sets() {
        let (mut set, mut other) = (ByteSet::default(), ByteSet::default());
        [5000..5001, 60..70, 1000..1024, 8..12, 13..14].into_iter().for_each(|it| set.insert(it));
        [1024..3000, 64..128].into_iter().for_each(|it| other.insert(it));
        set.merge(other);
        assert_eq!(set.ranges(), [8..12, 13..14, 60..128, 1000..3000, 5000..5001]);
    }
}
