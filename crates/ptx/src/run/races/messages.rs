//! The clocks that strong writes have attached to words of memory.

use std::collections::HashMap;

use super::clock::Clock;
use super::words::WORD;

/// A mailbox keeps this many words apart, and all other words share one clock. That keeps the memory in use
/// small, and can hide a race but cannot invent one.
const MOST_WORDS: usize = 28;

/// A write adds to its word's clock and never replaces it. Atomic operations pass releases on in that way,
/// and after a store an old release is merely redundant.
#[derive(Default)]
pub(super) struct Mailbox {
    words: HashMap<u64, Clock>,
    others: Clock,
    /// The last clock that was merged into `others`. A warp's lanes usually all send the same one.
    last: Clock,
}

impl Mailbox {
    pub(super) fn send(&mut self, address: u64, clock: &Clock) {
        if clock.is_empty() {
            return;
        }
        let has_room = self.words.len() < MOST_WORDS;
        match self.words.get_mut(&(address / WORD)) {
            Some(kept) => kept.merge(clock),
            None if has_room => _ = self.words.insert(address / WORD, clock.clone()),
            None if self.last.is_same(clock) => {}
            None => {
                self.others.merge(clock);
                self.last = clock.clone();
            }
        }
    }

    #[inline]
    pub(super) fn receive(&self, address: u64) -> &Clock {
        self.words.get(&(address / WORD)).unwrap_or(&self.others)
    }
}
