//! A block of memory while it has an owner, with the work that uses it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;

use super::Use;
use super::uses::Uses;
use crate::backend::{ElementType, Memory, Region, Scalar, Work};
use crate::completion::{Completion, WaitMode};
use crate::device::lane::Lane;
use crate::device::pool::{Block, Pool, Taker};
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
        let lane = stream.lane();
        Self::new(stream.device(), false, bytes, |pool| {
            match pool.take(bytes, Taker::Stream(lane)) {
                Some(block) => Ok(Block { home: lane.id, ..block }),
                None => match grow(pool, lane, bytes, false) {
                    // The system may have less than our limit allows, and our spare blocks are in the way.
                    Err(Error::OutOfMemory { .. })
                        if bytes <= stream.device().inner().roster.backend.capacity() =>
                    {
                        grow(pool, lane, bytes, true)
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

    /// Pinned memory with unspecified contents, for `taker` to use first. If the pool has none,
    /// this blocks for up to a millisecond for each MiB.
    pub(crate) fn pinned_now(device: &Device, bytes: usize, taker: Taker<'_>) -> Result<Arc<Self>> {
        let home = if let Taker::Stream(lane) = taker { lane.id } else { u64::MAX };
        Self::new(device, true, bytes, |pool| match pool.take(bytes, taker) {
            Some(block) => Ok(Block { home, ..block }),
            None => {
                let vacancy = pool.vacate(bytes, None, false).or_else(|_| {
                    // Freeing pinned memory stalls the device, but it is that or failing.
                    pool.drain_idle().into_iter().for_each(Block::release);
                    pool.vacate(bytes, None, false)
                })?;
                let inner = device.inner();
                let memory = inner.roster.note(inner.roster.backend.alloc_pinned(vacancy.size))?;
                Ok(vacancy.fill(memory, home))
            }
        })
    }

    /// Idle pinned memory with unspecified contents. The future owns none while it is pending, so
    /// leaking it leaks none.
    pub(crate) async fn pinned(device: &Device, bytes: usize) -> Result<Arc<Self>> {
        let pool = pool(device, true);
        loop {
            if let Some(block) = pool.take(bytes, Taker::Host) {
                // The block is reserved already, and the pinned limit is never lowered.
                return Self::new(device, true, bytes, |_| Ok(block));
            }
            let device = device.clone();
            offload::run(move || Self::pinned_now(&device, bytes, Taker::Host).map(drop)).await?;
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
fn grow(pool: &Pool, lane: &Lane, bytes: usize, squeeze: bool) -> Result<Block> {
    let mut vacancy = pool.vacate(bytes, Some(lane), squeeze)?;
    let mut submission = lane.begin()?;
    while let Some(block) = vacancy.evicted.pop() {
        free(&mut submission, block);
    }
    let memory = submission.queue(|queue| queue.alloc(vacancy.size))?;
    let mut block = vacancy.fill(memory, lane.id);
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
