//! The local memory of a warp's threads. Offsets count from each thread's first byte.

use std::collections::HashMap;
use std::ops::Range;

use super::registers::Value;
use super::suspects::Suspect;
use super::words;
use crate::lanes::{Mask, WARP, for_lanes};
use crate::regions::Origin;

#[derive(Clone, Copy, Default)]
struct Word {
    bits: u64,
    origin: Origin,
    /// A bit for each byte that has been written since the word's call began.
    written: u8,
}

#[derive(Default)]
pub(super) struct Local {
    /// The first word of each lane, then the second, and so on.
    words: Vec<Word>,
    /// The bytes that hold suspect values, keyed by lane and byte offset.
    suspects: HashMap<(usize, u64), Suspect>,
}

#[inline]
fn index(lane: usize, offset: u64) -> usize {
    offset as usize / 8 * WARP + lane
}

/// Returns the bits of [`Word::written`] that an aligned element has.
#[inline]
fn bits_of(offset: u64, size: usize) -> u8 {
    u8::MAX >> (8 - size) << (offset % 8)
}

impl Local {
    pub(super) fn start(&mut self) {
        self.suspects.clear();
    }

    /// Makes room for a call's frame, which the lanes of `mask` have not written.
    pub(super) fn open_frame(&mut self, frame: Range<u64>, mask: Mask) {
        let len = self.words.len().max(frame.end.div_ceil(8) as usize * WARP);
        self.words.resize(len, Word::default());
        for offset in frame.step_by(8) {
            for_lanes(mask, |lane| self.words[index(lane, offset)].written = 0);
        }
    }

    /// Whether any byte of an element has been written.
    #[inline]
    pub(super) fn is_written(&self, lane: usize, offset: u64, size: usize) -> bool {
        self.words[index(lane, offset)].written & bits_of(offset, size) != 0
    }

    #[inline]
    pub(super) fn load(&self, lane: usize, offset: u64, size: usize) -> Value {
        let word = self.words[index(lane, offset)];
        let origin = if size == 8 { word.origin } else { Origin::NONE };
        let suspect = if self.suspects.is_empty() {
            None
        } else {
            let bytes = (offset..offset + size as u64).filter(|&it| self.is_written(lane, it, 1));
            bytes.filter_map(|byte| self.suspects.get(&(lane, byte)).copied()).next()
        };
        Value { bits: words::extract(word.bits, offset, size), origin, suspect }
    }

    #[inline]
    pub(super) fn store(&mut self, lane: usize, offset: u64, size: usize, value: Value) {
        let word = &mut self.words[index(lane, offset)];
        word.bits = words::insert(word.bits, offset, size, value.bits);
        word.origin = if size == 8 { value.origin } else { Origin::NONE };
        word.written |= bits_of(offset, size);
        if value.suspect.is_some() || !self.suspects.is_empty() {
            for byte in offset..offset + size as u64 {
                match value.suspect {
                    Some(suspect) => self.suspects.insert((lane, byte), suspect),
                    None => self.suspects.remove(&(lane, byte)),
                };
            }
        }
    }
}
