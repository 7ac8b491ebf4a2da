//! A block of memory while it has an owner, with the work that uses it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;

use super::Use;
use super::uses::Uses;
use crate::backend::{ElementType, Memory, Region, Scalar, Work};
use crate::completion::{Completion, WaitMode};
use crate::device::pool::{Block, FirstUse, Pool};
use crate::device::stream_state::StreamState;
use crate::device::submission::{Reason, Submission};
use crate::device::{Device, capture};
use crate::error::{Error, Result};
use crate::stream::Stream;
use crate::{fork, offload};

/// A task that keeps taking pinned memory waits once this much of what it dropped is still busy.
const PINNED_BACKLOG: usize = 256 << 20;

pub(crate) struct Allocation {
    pub(crate) device: Device,
    pub(crate) is_pinned: bool,
    address: u64,
    pub(super) bytes: usize,
    /// `None` once it has been given up.
    block: Option<Block>,
    pub(crate) uses: Mutex<Uses>,
    /// It has been captured, so a graph may use it without a borrow.
    pub(super) is_replayed: AtomicBool,
    /// If it is replayed, a submission holds this from finding its hazards to noting its use.
    pub(super) turn: Mutex<()>,
}

fn pool(device: &Device, is_pinned: bool) -> &Pool {
    if is_pinned { &device.inner().pinned } else { &device.inner().memory }
}

impl Allocation {
    /// Counts `bytes` as in use, and wraps the block that `find` gives.
    fn new(
        device: &Device,
        is_pinned: bool,
        bytes: usize,
        find: impl FnOnce(&Pool) -> Result<Block>,
    ) -> Result<Arc<Self>> {
        fork::check()?;
        let pool = pool(device, is_pinned);
        pool.admit(bytes)?;
        let mut block = find(pool).inspect_err(|_| pool.put(bytes, None))?;
        let uses = Uses::new(bytes, std::mem::take(&mut block.uses));
        let (device, address) = (device.clone(), block.memory.address());
        Ok(Arc::new(Self {
            device,
            is_pinned,
            address,
            bytes,
            block: Some(block),
            uses: uses.into(),
            is_replayed: AtomicBool::new(false),
            turn: Mutex::new(()),
        }))
    }

    /// Device memory with unspecified contents, best used first on `stream`.
    pub(crate) fn on_device(stream: &Stream, bytes: usize) -> Result<Arc<Self>> {
        if capture::is_active() {
            return capture::suspended(|| Self::zeroed(stream, bytes));
        }
        let state = stream.state();
        Self::new(stream.device(), false, bytes, |pool| {
            match pool.take(bytes, FirstUse::Stream(state)) {
                Some(block) => Ok(Block { home: state.id, ..block }),
                None => match grow(pool, state, bytes, false) {
                    // The system may have less than our limit allows, and our spare blocks are in the way.
                    Err(Error::OutOfMemory { .. })
                        if bytes <= stream.device().inner().state.backend.capacity() =>
                    {
                        grow(pool, state, bytes, true)
                    }
                    grown => grown,
                },
            }
        })
    }

    /// For a capture, in which the work that should overwrite stale contents does not run.
    #[cold]
    fn zeroed(stream: &Stream, bytes: usize) -> Result<Arc<Self>> {
        let allocation = Self::on_device(stream, bytes)?;
        let (to, value) = (allocation.region(ElementType::U8, 0, bytes), Scalar::new(0u8));
        let uses = [Use::overwrite(&allocation)];
        // SAFETY: nobody else has it, and the value has the region's type.
        unsafe { stream.submit_at(&Work::Fill { to, value }, &uses) }?;
        Ok(allocation)
    }

    /// Pinned memory with unspecified contents, for `first_use` to use first. If the pool has none,
    /// this blocks for up to a millisecond for each MiB.
    pub(crate) fn pinned_now(
        device: &Device,
        bytes: usize,
        first_use: FirstUse<'_>,
    ) -> Result<Arc<Self>> {
        let home = if let FirstUse::Stream(state) = first_use { state.id } else { u64::MAX };
        Self::new(device, true, bytes, |pool| match pool.take(bytes, first_use) {
            Some(block) => Ok(Block { home, ..block }),
            None => {
                let reservation = pool.reserve(bytes, None, false).or_else(|_| {
                    // Freeing pinned memory stalls the device, but it is that or failing.
                    pool.drain_idle().into_iter().for_each(Block::release);
                    pool.reserve(bytes, None, false)
                })?;
                let inner = device.inner();
                let memory =
                    inner.state.note(inner.state.backend.alloc_pinned(reservation.size))?;
                Ok(reservation.fill(memory, home))
            }
        })
    }

    /// Idle pinned memory with unspecified contents. The future owns none while it is pending, so
    /// leaking it leaks none.
    pub(crate) async fn pinned(device: &Device, bytes: usize) -> Result<Arc<Self>> {
        let pool = pool(device, true);
        loop {
            if let Some(block) = pool.take(bytes, FirstUse::Host) {
                // The block is reserved already, and the pinned limit is never lowered.
                return Self::new(device, true, bytes, |_| Ok(block));
            }
            let device = device.clone();
            offload::run(move || Self::pinned_now(&device, bytes, FirstUse::Host).map(drop))
                .await?;
        }
    }

    /// Waits while too much dropped pinned memory is still busy.
    pub(crate) async fn pinned_backlog(device: &Device) {
        while let Some(place) = pool(device, true).backlog(PINNED_BACKLOG) {
            // A failed place may not pass for a while, and its fault is not this task's.
            if Completion::new(place, WaitMode::Poll).await.is_err() {
                return;
            }
        }
    }

    /// Wraps device memory from elsewhere. `take` is called only if the limit allows it.
    pub(crate) fn adopt(
        device: &Device,
        bytes: usize,
        take: impl FnOnce() -> Block,
    ) -> Result<Arc<Self>> {
        Self::new(device, false, bytes, |pool| {
            let block = take();
            pool.transfer(block.size, 0);
            Ok(block)
        })
    }

    /// Gives up the memory for good. The caller must have ordered its next use.
    pub(crate) fn into_memory(mut self) -> Memory {
        let block = self.block.take().expect("only this and the drop take it");
        pool(&self.device, self.is_pinned).transfer(0, block.size);
        block.memory
    }

    pub(crate) fn region(&self, element: ElementType, start: usize, len: usize) -> Region {
        debug_assert!((start + len) * element.size() <= self.bytes);
        let address = self.address + (start * element.size()) as u64;
        Region { address, len, element, on_host: self.is_pinned }
    }

    /// Whether the host, and so any CPU stream, can reach this memory.
    pub(crate) fn is_host_memory(&self) -> bool {
        self.is_pinned || super::runs_on_host(&self.device)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if fork::is_child() {
            return std::mem::forget(self.block.take());
        }
        let uses = self.uses.get_mut().pending();
        let block = self.block.take().map(|block| Block { uses, ..block });
        pool(&self.device, self.is_pinned).put(self.bytes, block);
    }
}

/// Allocates a new block in stream order, behind the frees that make room for it.
fn grow(pool: &Pool, state: &StreamState, bytes: usize, squeeze: bool) -> Result<Block> {
    let mut reservation = pool.reserve(bytes, Some(state), squeeze)?;
    let mut submission = state.begin()?;
    while let Some(block) = reservation.evicted.pop() {
        free(&mut submission, block);
    }
    let memory = submission.queue(|queue| queue.alloc(reservation.size))?;
    let mut block = reservation.fill(memory, state.id);
    block.uses.push(submission.finish());
    Ok(block)
}

fn free(submission: &mut Submission<'_>, block: Block) {
    if block.uses.iter().try_for_each(|place| submission.wait(place, Reason::Order)).is_err() {
        return block.release();
    }
    // SAFETY: the stream has just been ordered behind all of the block's uses.
    if let Ok(Some(memory)) = submission.queue(|queue| Ok(unsafe { queue.free(block.memory) })) {
        Block { memory, ..block }.release();
    }
}
