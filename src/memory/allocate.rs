//! Taking memory from a device's pools, and growing them.

use std::sync::Arc;

use crate::backend::{Memory, Queue};
use crate::capture;
use crate::completion::{Completion, WaitMode};
use crate::device::allocation::Allocation;
use crate::device::pool::{Block, FirstUse, Pool};
use crate::device::state::retry_for_memory;
use crate::device::stream_state::StreamState;
use crate::device::{Device, out_of_memory};
use crate::error::{Error, Result};
use crate::stream::Stream;
use crate::submit::{Reason, Submission};
use crate::util::offload;

/// A pinned allocation waits while more than this much dropped pinned memory is still busy.
const PINNED_BACKLOG: usize = 256 << 20;

impl Allocation {
    /// Allocates device memory with unspecified contents. The block is chosen for a first use on
    /// `stream`.
    pub(crate) fn on_device(stream: &Stream, bytes: usize) -> Result<Arc<Self>> {
        if capture::is_active() {
            return capture::allocate(bytes, || Self::on_device(stream, bytes));
        }
        let state = stream.state();
        Self::new(stream.device(), false, bytes, |pool| {
            match pool.take(bytes, FirstUse::Stream(state)) {
                Some(block) => Ok(Block { last_stream: state.id, ..block }),
                None => match grow(pool, state, bytes, false) {
                    // The device may have less free memory than the limit allows. Evict all spare
                    // blocks and retry.
                    Err(Error::OutOfMemory { .. })
                        if bytes <= stream.device().inner().state.backend.capacity() =>
                    {
                        state.device.retry_on_oom(|| grow(pool, state, bytes, true))
                    }
                    grown => grown,
                },
            }
        })
    }

    /// Allocates pinned memory with unspecified contents. If the pool has no block that suits
    /// `first_use`, this blocks for up to a millisecond for each MiB.
    pub(crate) fn pinned_now(
        device: &Device,
        bytes: usize,
        first_use: FirstUse<'_>,
    ) -> Result<Arc<Self>> {
        let last_stream = if let FirstUse::Stream(state) = first_use { state.id } else { u64::MAX };
        Self::new(device, true, bytes, |pool| match pool.take(bytes, first_use) {
            Some(block) => Ok(Block { last_stream, ..block }),
            None => {
                let state = &device.inner().state;
                let grow = |is_exact| -> Result<Block> {
                    let reservation = pool.reserve_pinned(bytes, is_exact)?;
                    let memory = match state.backend.pinned_memory() {
                        Some(pinned) => state.note(pinned.alloc(reservation.size))?,
                        None => Memory::host(reservation.size)?,
                    };
                    Ok(reservation.fill(memory, last_stream))
                };
                // Freeing pinned memory stalls the device, so first retry with the exact size
                // instead of the rounded size.
                let free = |timeout| out_of_memory::free_pinned_memory(state, timeout);
                match grow(false) {
                    Err(error) if error.is_out_of_memory() => {
                        grow(true).or_else(|error| retry_for_memory(error, free, || grow(true)))
                    }
                    grown => grown,
                }
            }
        })
    }

    /// Allocates idle pinned memory with unspecified contents. The future owns no memory while
    /// pending, so leaking the future leaks no memory.
    pub(crate) async fn pinned(device: &Device, bytes: usize) -> Result<Arc<Self>> {
        loop {
            // The block is taken only after the request is admitted, so a refusal loses no block.
            let spare = |pool: &Pool| pool.take(bytes, FirstUse::Host).ok_or(Error::NotReady);
            match Self::new(device, true, bytes, spare) {
                Err(Error::NotReady) => {}
                taken => return taken,
            }
            let device = device.clone();
            offload::run(move || Self::pinned_now(&device, bytes, FirstUse::Host).map(drop))
                .await?;
        }
    }

    /// Waits while too much dropped pinned memory is still busy.
    pub(crate) async fn pinned_backlog(device: &Device) {
        while let Some(place) = device.pool(true).backlog(PINNED_BACKLOG) {
            // Stop on a fault: the place may not pass soon, and the error belongs to other work.
            if Completion::new(place, WaitMode::Poll).await.is_err() {
                return;
            }
        }
    }
}

/// Allocates a new block in stream order, after freeing the blocks that were evicted to make room.
fn grow(pool: &Pool, state: &StreamState, bytes: usize, evict_all: bool) -> Result<Block> {
    let mut reservation = pool.reserve(bytes, state, evict_all);
    let mut submission = Submission::begin(state)?;
    while let Some(block) = reservation.evicted.pop() {
        free(&mut submission, block);
    }
    let memory = submission.queue(|queue| queue.alloc(reservation.size))?;
    let mut block = reservation.fill(memory, state.id);
    block.uses.push(submission.finish());
    Ok(block)
}

/// Frees `block` in stream order. If that is not possible, frees it once its uses have passed.
fn free(submission: &mut Submission<'_>, block: Block) {
    if block.uses.iter().try_for_each(|place| submission.wait(place, Reason::Order)).is_err() {
        return block.release();
    }
    let free = |queue: &dyn Queue| match queue.ordered_free() {
        // SAFETY: the stream has just been ordered behind all of the block's uses.
        Some(ordered) => Ok(unsafe { ordered.free(block.memory) }),
        None => Ok(Some(block.memory)),
    };
    if let Ok(Some(memory)) = submission.queue(free) {
        Block { memory, ..block }.release();
    }
}
