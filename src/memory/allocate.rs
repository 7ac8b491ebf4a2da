//! Taking memory from a device's pools, and growing them.

use std::sync::Arc;

use crate::backend::{ElementType, Memory, Queue, Region};
use crate::capture;
use crate::completion::{Completion, WaitMode};
use crate::device::allocation::Allocation;
use crate::device::pool::{Block, FirstUse, Outlook, Pool, Purpose};
use crate::device::state::retry_for_memory;
use crate::device::stream_state::StreamState;
use crate::device::{Device, out_of_memory};
use crate::error::{Error, Result};
use crate::stream::Stream;
use crate::submit::{Reason, Submission};
use crate::util::{fork, offload};

/// A pinned allocation waits while more than this much dropped pinned memory is still busy.
const PINNED_BACKLOG: usize = 256 << 20;
/// Pinned allocations that cannot wait may exceed the limit by this much, so that a sum does not fail
/// because copies have filled the pool.
const PINNED_SLACK: usize = 1 << 20;

impl Allocation {
    /// Allocates device memory with unspecified contents. The block is chosen for a first use on
    /// `stream`.
    pub(crate) fn on_device(stream: &Stream, bytes: usize) -> Result<Arc<Self>> {
        if capture::is_active() {
            return capture::allocate(bytes, || Self::on_device(stream, bytes));
        }
        Self::new(stream.device(), Purpose::Buffer, bytes, |pool| take_or_grow(pool, stream, bytes))
    }

    /// Like [`on_device`](Self::on_device), and tells a back end that tracks writes that nothing has
    /// written the memory. A capture cannot record that, so it leaves the memory as it is.
    pub(crate) fn unwritten_on_device(stream: &Stream, bytes: usize) -> Result<Arc<Self>> {
        let tracking = stream.state().queue.write_tracking();
        let Some(tracking) = tracking.filter(|_| !capture::is_active()) else {
            return Self::on_device(stream, bytes);
        };
        let mark = |block: &Block| -> Result<_> {
            let mut submission = Submission::begin(stream.state())?;
            block.uses.iter().try_for_each(|place| submission.wait(place, Reason::Order))?;
            submission.queue(|_| {
                tracking.mark_unwritten(Region::new(
                    block.memory.address(),
                    bytes,
                    ElementType::U8,
                ));
                Ok(())
            })?;
            Ok(submission.finish())
        };
        Self::new(stream.device(), Purpose::Buffer, bytes, |pool| {
            let mut block = take_or_grow(pool, stream, bytes)?;
            // A stream that refuses the submission gives its error to the buffer's first use too.
            block.uses.extend(mark(&block).ok());
            Ok(block)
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
        let purpose = Purpose::PinnedBuffer;
        Self::new(device, purpose, bytes, |pool| match pool.take(bytes, first_use, purpose) {
            Some(block) => Ok(Block { last_stream, ..block }),
            None => {
                Ok(Block { last_stream, ..grow_pinned(device, bytes, PINNED_SLACK, || false)? })
            }
        })
    }

    /// Allocates idle pinned memory with unspecified contents. At the pool's limit, this waits for the
    /// memory that is on its way back. The future owns no memory while pending, so leaking the future
    /// leaks no memory.
    pub(crate) async fn pinned(
        device: &Device,
        bytes: usize,
        purpose: Purpose,
    ) -> Result<Arc<Self>> {
        loop {
            fork::check()?;
            device.pool(true).room(bytes, purpose).await;
            if let Some(taken) = Self::take_or_add_pinned(device, bytes, purpose, true).await? {
                return Ok(taken);
            }
        }
    }

    /// Like [`pinned`](Self::pinned) for a writer, but gives up at the pool's limit.
    pub(crate) async fn try_for_writer(device: &Device, bytes: usize) -> Option<Arc<Self>> {
        match Self::take_or_add_pinned(device, bytes, Purpose::Writer, false).await.ok()? {
            None => Self::spare_pinned(device, bytes, Purpose::Writer).ok(),
            taken => taken,
        }
    }

    /// Takes an idle block of the pinned pool, or else fails with [`Error::NotReady`].
    fn spare_pinned(device: &Device, bytes: usize, purpose: Purpose) -> Result<Arc<Self>> {
        // The block is taken only after the request is admitted, so a refusal loses no block.
        Self::new(device, purpose, bytes, |pool| {
            pool.take(bytes, FirstUse::Host, purpose).ok_or(Error::NotReady)
        })
    }

    /// Takes an idle block. If there is none, tries to add one to the pool, and returns `None`. Spare blocks
    /// are freed to make room only if `may_free` is set, and waiting would not help.
    async fn take_or_add_pinned(
        device: &Device,
        bytes: usize,
        purpose: Purpose,
        may_free: bool,
    ) -> Result<Option<Arc<Self>>> {
        match Self::spare_pinned(device, bytes, purpose) {
            Err(Error::NotReady) => {}
            taken => return taken.map(Some),
        }
        let device = device.clone();
        let add = move || {
            let pool = device.pool(true);
            // Other requests wait for the new block, since it counts as staging until it is in the pool.
            let _admission = pool.admit(bytes, Purpose::Staging)?;
            let must_grow = || matches!(pool.outlook(bytes, purpose, bytes), Outlook::Grow);
            if !must_grow() {
                return Ok(None);
            }
            match grow_pinned(&device, bytes, 0, || !may_free || !must_grow()) {
                Ok(block) => pool.put(0, Purpose::Staging, Some(block)),
                Err(Error::NotReady) => {}
                // Other requests may have taken the room that was freed.
                Err(error)
                    if error.is_out_of_memory() && (!must_grow() || pool.is_crowded(bytes)) => {}
                Err(error) => return Err(error),
            }
            Ok(None)
        };
        offload::run(add).await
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

/// Returns how many elements fit a chunk of at most `most` bytes. Under a low limit on pinned memory the
/// chunks are smaller, so that sixteen of them still fit.
pub(super) fn chunk_len<T>(stream: &Stream, most: usize) -> usize {
    let share = stream.device().pool(true).stats().limit / 16;
    (most.min(share) / size_of::<T>()).max(1)
}

/// Allocates a new pinned block. If there is no room and `gives_up` says so, fails with
/// [`Error::NotReady`] instead of freeing spare blocks.
fn grow_pinned(
    device: &Device,
    bytes: usize,
    slack: usize,
    gives_up: impl Fn() -> bool,
) -> Result<Block> {
    let state = &device.inner().state;
    let grow = |is_exact| -> Result<Block> {
        let reservation = device.pool(true).reserve_pinned(bytes, is_exact, slack)?;
        let memory = match state.backend.pinned_memory() {
            Some(pinned) => state.note(pinned.alloc(reservation.size))?,
            None => Memory::host(reservation.size)?,
        };
        Ok(reservation.fill(memory, u64::MAX))
    };
    // Freeing pinned memory stalls the device, so first retry with the exact size instead of the
    // rounded size.
    let grown =
        grow(false).or_else(|error| if error.is_out_of_memory() { grow(true) } else { Err(error) });
    match grown {
        Err(error) if error.is_out_of_memory() && gives_up() => Err(Error::NotReady),
        Err(error) => {
            let free = |timeout| out_of_memory::free_pinned_memory(state, timeout);
            retry_for_memory(error, free, || grow(true))
        }
        grown => grown,
    }
}

/// Returns a block of device memory that suits a first use on `stream`.
fn take_or_grow(pool: &Pool, stream: &Stream, bytes: usize) -> Result<Block> {
    let state = stream.state();
    if let Some(block) = pool.take(bytes, FirstUse::Stream(state), Purpose::Buffer) {
        return Ok(Block { last_stream: state.id, ..block });
    }
    match grow(pool, state, bytes, false) {
        // The device may have less free memory than the limit allows. Evict all spare blocks and retry.
        Err(Error::OutOfMemory { .. })
            if bytes <= stream.device().inner().state.backend.capacity() =>
        {
            state.device.retry_on_oom(|| grow(pool, state, bytes, true))
        }
        grown => grown,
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
