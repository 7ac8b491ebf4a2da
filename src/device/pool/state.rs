//! A pool's counters and settings, and the choice of block sizes.

use std::ops::RangeInclusive;
use std::sync::Weak;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;

use super::block::Block;
use super::spare::{Key, Spare};
use crate::backend::Backend;
use crate::device::MemoryStats;

pub(super) struct Shared {
    /// This lock is never held while querying a device, since a query may run actions that drop
    /// buffers.
    pub(super) state: Mutex<State>,
    /// Wakes the reclaimer.
    pub(super) changed: Condvar,
    /// This is notified when a block or a staging request leaves a pinned pool's count of what is in use.
    pub(super) returned: Notify,
    /// `None` for pinned memory, which is not reclaimed, since freeing it stalls the device.
    pub(super) backend: Option<Weak<dyn Backend>>,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) is_pinned: bool,
    /// The default memory limit, which applies until the user sets a limit.
    pub(super) capacity: usize,
    pub(super) stats: MemoryStats,
    /// The total bytes of all live `Admission`s.
    pub(super) admitted: usize,
    /// The part of `admitted` and of the bytes in use that is for staging.
    pub(super) staging: usize,
    /// The part of `staging` that is for writers.
    pub(super) for_writers: usize,
    pub(super) spare: Spare,
    pub(super) spare_limit: usize,
    pub(super) spare_timeout: Option<Duration>,
    pub(super) reclaimer: Reclaimer,
    pub(super) is_closed: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Reclaimer {
    #[default]
    Absent,
    /// The thread is running, and will check the pool again soon.
    Busy,
    /// The thread sleeps until a block may time out, or until it is notified.
    Waiting,
}

impl State {
    /// Returns how many bytes larger than its buffer the next block may be.
    ///
    /// The extra bytes are unusable for as long as the buffer lives. No extra bytes are allowed if
    /// the user has set a limit below the capacity, since the next request may ask for all the
    /// memory that is left.
    fn allowance(&self) -> usize {
        let MemoryStats { in_use, reserved, limit, .. } = self.stats;
        let total = if self.is_pinned {
            self.capacity.min(limit) / 8
        } else if limit < self.capacity {
            0
        } else {
            self.capacity / 128
        };
        total.saturating_sub((reserved - self.spare.bytes).saturating_sub(in_use))
    }

    /// Rounds `bytes` up to a size class, so that similar sizes share blocks. This adds at most an
    /// eighth, or at most 256 bytes for small sizes.
    fn class(&self, bytes: usize) -> usize {
        // Pinned blocks are rarely freed, so they have few size classes.
        let coarsest = if self.is_pinned { usize::MAX } else { 2 << 20 };
        bytes.max(1).next_multiple_of((bytes.next_power_of_two() / 16).clamp(256, coarsest))
    }

    /// The sizes of the spare blocks that may hold `bytes`.
    pub(super) fn sizes_for(&self, bytes: usize) -> RangeInclusive<usize> {
        let extra = if self.is_pinned { bytes } else { bytes / 2 };
        let allowed = bytes.max(1).saturating_add(self.allowance());
        bytes..=self.class(bytes).saturating_add(extra).min(allowed)
    }

    pub(super) fn new_size(&self, bytes: usize) -> usize {
        // Pinned blocks stay in the pool when requests outgrow them. Rounding a growing request up
        // to a power of two keeps the total of the outgrown blocks below the size of the newest
        // block.
        let is_rising = self.is_pinned
            && bytes > 2
            && self.spare.sized(bytes / 2 + 1..=bytes - 1).next().is_some();
        let size = if is_rising { bytes.next_power_of_two() } else { self.class(bytes) };
        if size - bytes <= self.allowance() { size } else { bytes.max(1) }
    }

    /// Removes a spare block that is about to be freed.
    pub(super) fn evict(&mut self, key: Key) -> Option<Block> {
        self.spare.remove(key).inspect(|block| self.stats.reserved -= block.size)
    }
}
