//! The local memory of a warp's threads. Offsets count from each thread's first byte.

use std::collections::HashMap;

use super::fault::Unwritten;
use super::registers::Value;
use super::words;
use crate::lanes::WARP;
use crate::regions::Origin;

#[derive(Default)]
pub(super) struct Local {
    /// The first word of each lane, then the second, and so on.
    words: Vec<u64>,
    origins: Vec<Origin>,
    /// The bytes whose values derive from unwritten shared memory, keyed by lane and byte offset.
    unwritten: HashMap<(usize, u64), Unwritten>,
}

impl Local {
    pub(super) fn start(&mut self) {
        self.unwritten.clear();
    }

    /// Makes room for `bytes` in each thread.
    pub(super) fn reserve(&mut self, bytes: u64) {
        let len = self.words.len().max(bytes.div_ceil(8) as usize * WARP);
        self.words.resize(len, 0);
        self.origins.resize(len, Origin::NONE);
    }

    #[inline]
    pub(super) fn load(&self, lane: usize, offset: u64, size: usize) -> Value {
        let word = offset as usize / 8 * WARP + lane;
        let origin = if size == 8 { self.origins[word] } else { Origin::NONE };
        let unwritten = if self.unwritten.is_empty() {
            None
        } else {
            (offset..offset + size as u64).find_map(|it| self.unwritten.get(&(lane, it)))
        };
        let bits = words::extract(self.words[word], offset, size);
        Value { bits, origin, unwritten: unwritten.copied() }
    }

    #[inline]
    pub(super) fn store(&mut self, lane: usize, offset: u64, size: usize, value: Value) {
        let word = offset as usize / 8 * WARP + lane;
        self.words[word] = words::insert(self.words[word], offset, size, value.bits);
        self.origins[word] = if size == 8 { value.origin } else { Origin::NONE };
        if value.unwritten.is_some() || !self.unwritten.is_empty() {
            for byte in offset..offset + size as u64 {
                match value.unwritten {
                    Some(read) => self.unwritten.insert((lane, byte), read),
                    None => self.unwritten.remove(&(lane, byte)),
                };
            }
        }
    }
}
