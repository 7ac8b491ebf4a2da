//! The reclaimer: a thread that frees spare blocks which exceed a limit or have timed out.
//!
//! The reclaimer frees only idle blocks. A busy block would stay allocated until its work ends
//! anyway, and a loop that submits ahead of the device needs to reuse it.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::block::Block;
use super::spare::first_pending;
use super::state::{Reclaimer, Shared, State};
use crate::util::threads;
use crate::util::threads::Stack;

/// The shortest and the longest pause before the reclaimer checks busy blocks again.
const PAUSES: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(250)];
/// If spare blocks have no timeout, the thread exits after this long with no drop and nothing to
/// free.
const LINGER: Duration = Duration::from_secs(5);

impl State {
    /// The number of spare bytes that must be freed to meet the spare limit and the memory limit.
    pub(super) fn excess(&self) -> usize {
        let over_limit = self.stats.reserved.saturating_sub(self.stats.limit);
        self.spare.bytes.saturating_sub(self.spare_limit).max(over_limit).min(self.spare.bytes)
    }

    fn needs_reclaimer(&self) -> bool {
        self.spare.bytes > 0 && (self.spare_timeout.is_some() || self.excess() > 0)
    }

    /// Removes the idle blocks that have timed out or exceed a limit. A block has timed out if its
    /// drop number is at most `expired`. Returns the blocks, and whether busy blocks remain that
    /// should be freed too.
    fn take_unwanted(&mut self, expired: u64) -> (Vec<Block>, bool) {
        let mut excess = self.excess();
        let mut keys = Vec::new();
        let mut has_busy = false;
        for (key, block) in self.spare.oldest_first() {
            let is_expired = key.1.0 <= expired;
            if !is_expired && excess == 0 {
                break;
            }
            if block.is_idle() {
                excess = excess.saturating_sub(block.size);
                keys.push(key);
            } else {
                has_busy |= is_expired;
            }
        }
        (keys.into_iter().filter_map(|key| self.evict(key)).collect(), has_busy || excess > 0)
    }
}

impl Shared {
    /// Starts or wakes the reclaimer if it may have blocks to free. `is_changed` says that a
    /// setting has changed, which always wakes a waiting reclaimer.
    pub(super) fn reclaim(self: &Arc<Self>, mut state: MutexGuard<'_, State>, is_changed: bool) {
        match state.reclaimer {
            Reclaimer::Absent if state.needs_reclaimer() => {
                state.reclaimer = Reclaimer::Busy;
                drop(state);
                let this = Arc::clone(self);
                if threads::start("gpu-reclaimer", Stack::Ordinary, move || this.run()).is_err() {
                    // The next drop tries again.
                    self.state.lock().reclaimer = Reclaimer::Absent;
                }
            }
            Reclaimer::Waiting if is_changed || state.excess() > 0 => {
                state.reclaimer = Reclaimer::Busy;
                self.changed.notify_one();
            }
            _ => {}
        }
    }

    /// The reclaimer's main loop. Dropping a buffer does not read the clock. Instead, this loop
    /// ticks once per timeout, and a block times out if it stays spare from one tick to the next.
    fn run(&self) {
        let mut state = self.state.lock();
        let mut tick = Instant::now();
        let mut drops_at_tick = state.spare.drops;
        let mut expired = 0;
        let mut pause = PAUSES[0];
        while !state.is_closed {
            let period = state.spare_timeout.unwrap_or(LINGER).max(PAUSES[0]);
            if tick.elapsed() >= period {
                if drops_at_tick == state.spare.drops && !state.needs_reclaimer() {
                    break;
                }
                (tick, expired, drops_at_tick) = (Instant::now(), drops_at_tick, state.spare.drops);
            }
            let expired = if state.spare_timeout.is_some() { expired } else { 0 };
            let (blocks, has_busy) = state.take_unwanted(expired);
            if !blocks.is_empty() {
                MutexGuard::unlocked(&mut state, || self.free(blocks));
                pause = PAUSES[0];
            } else if has_busy {
                self.changed.wait_for(&mut state, pause);
                pause = (2 * pause).min(PAUSES[1]);
                let places = first_pending(state.spare.oldest_first());
                let query = || places.into_iter().for_each(|place| _ = place.try_query());
                MutexGuard::unlocked(&mut state, query);
            } else {
                state.reclaimer = Reclaimer::Waiting;
                self.changed.wait_for(&mut state, period.saturating_sub(tick.elapsed()));
                state.reclaimer = Reclaimer::Busy;
            }
        }
        state.reclaimer = Reclaimer::Absent;
    }

    fn free(&self, blocks: Vec<Block>) {
        let Some(backend) = self.backend.as_ref().and_then(Weak::upgrade) else { return };
        // A panic in the back end must not end the thread, because the thread would never be
        // restarted.
        let _ = crate::error::catch_panic(|| Block::free_all(blocks, &*backend));
    }
}
