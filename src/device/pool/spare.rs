//! The pool's spare blocks, indexed by size and by age.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::block::Block;
use crate::completion::Place;

/// A block's size and its drop number. Blocks are numbered in the order in which they become spare.
pub(super) type Key = (usize, Reverse<u64>);

#[derive(Default)]
pub(super) struct Spare {
    by_size: BTreeMap<Key, Block>,
    /// Maps each block's drop number to its size.
    by_age: BTreeMap<u64, usize>,
    pub(super) bytes: usize,
    /// The latest drop number that was assigned.
    pub(super) drops: u64,
}

impl Spare {
    pub(super) fn insert(&mut self, block: Block) {
        self.drops += 1;
        self.bytes += block.size;
        self.by_age.insert(self.drops, block.size);
        self.by_size.insert((block.size, Reverse(self.drops)), block);
    }

    pub(super) fn remove(&mut self, key: Key) -> Option<Block> {
        let mut block = self.by_size.remove(&key)?;
        self.by_age.remove(&key.1.0);
        self.bytes -= block.size;
        block.uses.retain(|place| !place.has_passed());
        Some(block)
    }

    /// Returns the blocks whose size is in `sizes`, smallest first. Among blocks of one size, the
    /// newest comes first.
    pub(super) fn sized(
        &self,
        sizes: RangeInclusive<usize>,
    ) -> impl DoubleEndedIterator<Item = (Key, &Block)> + Clone {
        let keys = (*sizes.start(), Reverse(u64::MAX))..=(*sizes.end(), Reverse(0));
        self.by_size.range(keys).map(|(key, block)| (*key, block))
    }

    pub(super) fn oldest_first(&self) -> impl DoubleEndedIterator<Item = (Key, &Block)> + Clone {
        let keys = self.by_age.iter().map(|(&drop, &size)| (size, Reverse(drop)));
        keys.map(|key| (key, &self.by_size[&key]))
    }

    pub(super) fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.by_size.values()
    }

    pub(super) fn into_blocks(self) -> impl Iterator<Item = Block> {
        self.by_size.into_values()
    }
}

/// Returns one place for each stream: its first use, in the order of `blocks`, that is not known to
/// have passed.
pub(super) fn first_pending<'a>(blocks: impl Iterator<Item = (Key, &'a Block)>) -> Vec<Place> {
    let mut first = FxHashMap::default();
    for place in blocks.flat_map(|(_, block)| &block.uses).filter(|place| !place.has_passed()) {
        first.entry(Arc::as_ptr(&place.timeline)).or_insert_with(|| place.clone());
    }
    first.into_values().collect()
}
