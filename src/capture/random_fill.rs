//! A captured random fill, which takes new numbers from its generator at each launch.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// A generator's position, which the generator shares with the graphs that have captured it.
#[derive(Clone, Debug)]
pub(crate) struct SharedPosition(Arc<AtomicU64>);

impl SharedPosition {
    pub(crate) fn new(position: u64) -> Self {
        Self(Arc::new(position.into()))
    }

    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    pub(crate) fn set(&self, position: u64) {
        self.0.store(position, Relaxed);
    }

    /// Takes the next `blocks` blocks of the sequence, and returns the position of the first.
    pub(crate) fn take(&self, blocks: u64) -> u64 {
        self.0.fetch_add(blocks, Relaxed)
    }

    /// Undoes [`take`](Self::take), unless another thread has taken later blocks in the meantime.
    pub(crate) fn give_back(&self, start: u64, blocks: u64) {
        let _ = self.0.compare_exchange(start.wrapping_add(blocks), start, Relaxed, Relaxed);
    }
}

#[derive(Clone)]
pub(crate) struct RandomFill {
    /// The index of the fill among the graph's nodes.
    pub(crate) node: usize,
    pub(crate) position: SharedPosition,
    pub(crate) blocks: u64,
}
