//! Entries in memory, and the compiles that are under way.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use super::key::Key;
use crate::error::Result;

/// Set by the first to ask, while the others wait.
pub(super) type Flight = Arc<OnceLock<Result<Arc<[u8]>>>>;

pub(super) struct Memory {
    entries: HashMap<Key, Entry>,
    limit: usize,
    clock: u64,
}

#[derive(Default)]
struct Entry {
    flight: Flight,
    /// `None` until it has landed.
    bytes: Option<usize>,
    used: u64,
}

impl Memory {
    pub(super) fn new(limit: usize) -> Self {
        Self { entries: HashMap::new(), limit, clock: 0 }
    }

    pub(super) fn flight(&mut self, key: Key) -> Flight {
        self.clock += 1;
        let entry = self.entries.entry(key).or_default();
        entry.used = self.clock;
        Arc::clone(&entry.flight)
    }

    /// Keeps the outcome of `flight`, if it is a cubin.
    pub(super) fn land(&mut self, key: Key, flight: &Flight) {
        match flight.get() {
            Some(Ok(cubin)) => {
                _ = self.entries.entry(key).and_modify(|e| e.bytes = Some(cubin.len()))
            }
            _ => _ = self.entries.remove(&key),
        }
        self.set_limit(self.limit);
    }

    pub(super) fn clear(&mut self) {
        self.entries.retain(|_, entry| entry.bytes.is_none());
    }

    /// Evicts the least recently used.
    pub(super) fn set_limit(&mut self, limit: usize) {
        self.limit = limit;
        let landed = self.entries.iter().filter_map(|(key, e)| Some((e.used, e.bytes?, *key)));
        let mut landed: Vec<_> = landed.collect();
        landed.sort_unstable_by_key(|&(used, ..)| std::cmp::Reverse(used));
        let mut total = 0;
        for (_, bytes, key) in landed {
            total += bytes;
            if total > limit {
                self.entries.remove(&key);
            }
        }
    }
}
