//! Memory that is kept as 8-byte words. An aligned element never lies in two of them.

#[inline]
fn ones(size: usize) -> u64 {
    u64::MAX >> (64 - 8 * size)
}

/// The `size` bytes at `address`, out of the word that has them.
#[inline]
pub(super) fn extract(word: u64, address: u64, size: usize) -> u64 {
    (word >> (address % 8 * 8)) & ones(size)
}

/// `word`, with `value` as the `size` bytes at `address`.
#[inline]
pub(super) fn insert(word: u64, address: u64, size: usize, value: u64) -> u64 {
    let shift = address % 8 * 8;
    word & !(ones(size) << shift) | (value & ones(size)) << shift
}
