//! Maps whose keys are the numbers of pages.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

pub(super) type PageMap<T> = HashMap<u64, T, BuildHasherDefault<PageHasher>>;

/// Hashes a page's number with one multiplication, since every access to global memory looks one up.
#[derive(Default)]
pub(super) struct PageHasher(u64);

impl Hasher for PageHasher {
    fn write(&mut self, _: &[u8]) {
        unreachable!("a page's number is a `u64`")
    }

    #[inline]
    fn write_u64(&mut self, number: u64) {
        self.0 = number.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(26);
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}
