//! Philox4x32-10, from Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3" (2011).

const ROUNDS: usize = 10;
const MULTIPLIERS: [u32; 2] = [0xD251_1F53, 0xCD9E_8D57];
const KEY_STEPS: [u32; 2] = [0x9E37_79B9, 0xBB67_AE85];

/// The number of blocks that are generated at a time. It is large enough to amortize the setup, and
/// small enough for a batch to stay in the cache.
pub(crate) const BATCH_BLOCKS: usize = 64;

/// The words of consecutive blocks.
pub(crate) type Batch = [u32; 4 * BATCH_BLOCKS];

/// The key of each round.
#[derive(Clone, Copy)]
pub(crate) struct Philox([[u32; 2]; ROUNDS]);

impl Philox {
    pub(crate) fn new(seed: u64) -> Self {
        let key = [seed as u32, (seed >> 32) as u32];
        Self(std::array::from_fn(|round| {
            [0, 1].map(|half| key[half].wrapping_add(KEY_STEPS[half].wrapping_mul(round as u32)))
        }))
    }

    #[inline]
    fn encrypt(&self, mut counter: [u32; 4]) -> [u32; 4] {
        for [k0, k1] in self.0 {
            let [c0, c1, c2, c3] = counter;
            let p0 = u64::from(c0) * u64::from(MULTIPLIERS[0]);
            let p1 = u64::from(c2) * u64::from(MULTIPLIERS[1]);
            counter =
                [(p1 >> 32) as u32 ^ c1 ^ k0, p1 as u32, (p0 >> 32) as u32 ^ c3 ^ k1, p0 as u32];
        }
        counter
    }

    /// Returns the block at `position`. `attempt` is above zero only when a rejected word is drawn
    /// again.
    #[inline]
    pub(crate) fn block(&self, position: u64, attempt: u32) -> [u32; 4] {
        self.encrypt([position as u32, (position >> 32) as u32, attempt, 0])
    }

    /// Fills `words` with consecutive blocks, starting at `position`.
    pub(crate) fn batch(&self, position: u64, attempt: u32, words: &mut Batch) {
        for (index, block) in words.as_chunks_mut().0.iter_mut().enumerate() {
            *block = self.block(position.wrapping_add(index as u64), attempt);
        }
    }

    /// Like [`batch`](Self::batch), but uses AVX2.
    ///
    /// A vector holds the same word of four blocks, each in the low half of a 64-bit lane. The
    /// multiplication ignores the high halves, so they are never cleared.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    pub(crate) fn batch_avx2(&self, position: u64, attempt: u32, words: &mut Batch) {
        use std::arch::x86_64::*;

        /// The number of four-block groups that are computed together, to hide the latency of the
        /// multiplication. More groups would spill registers.
        const WAYS: usize = 2;

        let splat = |word: u32| _mm256_set1_epi32(word as i32);
        let m0 = splat(MULTIPLIERS[0]);
        let m1 = splat(MULTIPLIERS[1]);
        let mut keys = [[splat(0); 2]; ROUNDS];
        for (key, [k0, k1]) in keys.iter_mut().zip(self.0) {
            *key = [splat(k0), splat(k1)];
        }
        let round = |mut ways: [[__m256i; 4]; WAYS], round: usize| {
            let [k0, k1] = keys[round];
            let mix = |product, word, key| {
                _mm256_xor_si256(_mm256_srli_epi64::<32>(product), _mm256_xor_si256(word, key))
            };
            for way in &mut ways {
                let [c0, c1, c2, c3] = *way;
                let p0 = _mm256_mul_epu32(c0, m0);
                let p1 = _mm256_mul_epu32(c2, m1);
                *way = [mix(p1, c1, k0), p1, mix(p0, c3, k1), p0];
            }
            ways
        };
        // The lanes are in this order so that the unpacking below puts the blocks in sequence.
        let lanes = _mm256_setr_epi64x(0, 2, 1, 3);
        let mut positions = _mm256_add_epi64(_mm256_set1_epi64x(position as i64), lanes);
        for group in words.as_chunks_mut::<{ 16 * WAYS }>().0 {
            let mut ways = [[_mm256_setzero_si256(); 4]; WAYS];
            for way in &mut ways {
                *way = [positions, _mm256_srli_epi64::<32>(positions), splat(attempt), splat(0)];
                positions = _mm256_add_epi64(positions, _mm256_set1_epi64x(4));
            }
            // The rounds are unrolled, so that the compiler can hoist the loop-invariant parts of
            // the first rounds.
            let ways = round(round(round(round(round(ways, 0), 1), 2), 3), 4);
            let ways = round(round(round(round(round(ways, 5), 6), 7), 8), 9);
            for ([c0, c1, c2, c3], out) in ways.into_iter().zip(group.as_chunks_mut::<16>().0) {
                let join =
                    |low, high| _mm256_blend_epi32::<0xAA>(low, _mm256_slli_epi64::<32>(high));
                let front = join(c0, c1);
                let back = join(c2, c3);
                let blocks =
                    [_mm256_unpacklo_epi64(front, back), _mm256_unpackhi_epi64(front, back)];
                *out = bytemuck::cast(blocks);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gives_the_known_answers_published_with_random123() {
        let zeros = Philox::new(0).encrypt([0; 4]);
        assert_eq!(zeros, [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]);
        let ones = Philox::new(u64::MAX).encrypt([u32::MAX; 4]);
        assert_eq!(ones, [0x408f_276d, 0x41c8_3b0e, 0xa20b_c7c6, 0x6d54_51fd]);
        let pi = Philox::new(0x299f_31d0_a409_3822);
        let pi = pi.encrypt([0x243f_6a88, 0x85a3_08d3, 0x1319_8a2e, 0x0370_7344]);
        assert_eq!(pi, [0xd16c_fe09, 0x94fd_cceb, 0x5001_e420, 0x2412_6ea1]);
    }
}
