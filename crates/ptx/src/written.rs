//! Which bytes of memory have been written.

use std::fmt;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// A word has a bit for each of this many bytes.
const WORD: u64 = u64::BITS as u64;

/// A record of which bytes in a range of addresses have been written. All addresses that its methods
/// get must lie within that range.
pub struct Written {
    /// The address that the first bit stands for. It is a multiple of [`WORD`], so the bits of an
    /// aligned access lie in one word.
    start: u64,
    words: Box<[AtomicU64]>,
}

impl fmt::Debug for Written {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Written").finish_non_exhaustive()
    }
}

impl Written {
    /// Returns a record in which no byte has been written.
    pub fn nothing(addresses: Range<u64>) -> Self {
        let start = addresses.start / WORD * WORD;
        // A vector of zeros needs no physical memory until it is changed.
        let zeros = vec![0; (addresses.end - start).div_ceil(WORD) as usize];
        Self { start, words: zeros.into_iter().map(AtomicU64::new).collect() }
    }

    /// Notes that these bytes have been written, or that they count as unwritten again.
    pub fn set(&self, addresses: Range<u64>, is_written: bool) {
        for (first, bits) in pieces(addresses) {
            let word = self.word(first);
            let changed = bits & if is_written { !word.load(Relaxed) } else { word.load(Relaxed) };
            match (changed, is_written) {
                (0, _) => {}
                (_, true) => _ = word.fetch_or(changed, Relaxed),
                (_, false) => _ = word.fetch_and(!changed, Relaxed),
            }
        }
    }

    /// Returns the runs of unwritten bytes among `addresses`, in rising order.
    pub fn gaps(&self, addresses: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let Range { start: mut next, end } = addresses;
        std::iter::from_fn(move || {
            let start = self.find(next..end, false)?;
            next = self.find(start..end, true).unwrap_or(end);
            Some(start..next)
        })
    }

    fn find(&self, addresses: Range<u64>, is_written: bool) -> Option<u64> {
        pieces(addresses).find_map(|(first, bits)| {
            let written = self.word(first).load(Relaxed);
            let found = bits & if is_written { written } else { !written };
            (found != 0).then(|| first + u64::from(found.trailing_zeros()))
        })
    }

    /// Whether every byte of an aligned access has been written.
    #[inline]
    pub(crate) fn has_all(&self, address: u64, size: u64) -> bool {
        !self.word(address).load(Relaxed) & bits(address, size) == 0
    }

    /// Whether any byte of an aligned access has been written.
    #[inline]
    pub(crate) fn has_any(&self, address: u64, size: u64) -> bool {
        self.word(address).load(Relaxed) & bits(address, size) != 0
    }

    #[inline]
    fn word(&self, address: u64) -> &AtomicU64 {
        &self.words[((address - self.start) / WORD) as usize]
    }
}

/// Returns the bits for `count` bytes that lie in one word. `count` is not 0.
#[inline]
fn bits(address: u64, count: u64) -> u64 {
    u64::MAX >> (WORD - count) << (address % WORD)
}

/// Splits `addresses` by words. Each piece has the first address of its word, and its bits there.
#[inline]
fn pieces(Range { mut start, end }: Range<u64>) -> impl Iterator<Item = (u64, u64)> {
    std::iter::from_fn(move || {
        let count = end.checked_sub(start).filter(|&it| it > 0)?.min(WORD - start % WORD);
        let piece = (start / WORD * WORD, bits(start, count));
        start += count;
        Some(piece)
    })
}

#[cfg(test)]
mod tests {
    use super::Written;

    #[test]
    fn gaps_are_exact_across_words() {
        let written = Written::nothing(100..400);
        written.set(101..130, true);
        written.set(192..399, true);
        written.set(255..257, false);
        assert_eq!(
            Vec::from_iter(written.gaps(100..400)),
            [100..101, 130..192, 255..257, 399..400]
        );
        assert_eq!(Vec::from_iter(written.gaps(140..256)), [140..192, 255..256]);
        assert_eq!(written.gaps(257..399).next(), None);
        assert!(written.has_any(128, 4) && !written.has_all(128, 4) && !written.has_any(132, 4));
    }
}
