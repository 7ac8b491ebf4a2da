//! The blocks of memory that the pool stores and hands out.

use smallvec::SmallVec;

use crate::backend::{Backend, Memory};
use crate::completion::Place;
use crate::device::stream_state::StreamState;

pub(crate) struct Block {
    pub(crate) memory: Memory,
    pub(crate) size: usize,
    /// The id of the stream that last took the block.
    pub(crate) last_stream: u64,
    /// Work of earlier owners that may not have passed.
    pub(crate) uses: SmallVec<[Place; 2]>,
}

impl Block {
    pub(super) fn is_idle(&self) -> bool {
        self.uses.iter().all(Place::has_passed)
    }

    /// Whether `stream` can use the block without waiting for another stream.
    pub(super) fn suits(&self, stream: &StreamState) -> bool {
        self.uses.iter().all(|place| place.has_passed() || place.is_on(&stream.timeline))
    }

    /// Frees idle blocks of `backend`'s device memory.
    pub(crate) fn free_all(blocks: Vec<Self>, backend: &dyn Backend) {
        if let Some(reclaim) = backend.reclaim() {
            reclaim.free_spare(blocks.into_iter().map(|block| block.memory).collect());
        }
    }

    /// Frees the block once its uses have passed.
    pub(crate) fn release(mut self) {
        let uses = std::mem::take(&mut self.uses).into_vec();
        Place::after_all(uses, || crate::util::offload::spawn(|| drop(self)));
    }
}
