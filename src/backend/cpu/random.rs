//! Random fills on the CPU.
//!
//! The code that turns random words into values is inlined into both [`Piece::portable`] and
//! `Piece::avx2`, so one source is compiled for two instruction sets.

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::real::Real;
use crate::backend::host::CHUNK;
use crate::backend::host::workers::Workers;
use crate::backend::{ElementType, Sampler};
use crate::util::philox::{BATCH_BLOCKS, Batch, Philox};

const BATCH_WORDS: usize = 4 * BATCH_BLOCKS;

/// Fills `out` with random values. `out` must be the aligned bytes of elements of type
/// `whole.element`, and `whole.sampler` must have been made for that type.
pub(super) fn fill(out: &mut [u8], whole: Piece, workers: &Workers) {
    let size = whole.element.size();
    workers.for_chunks(out, CHUNK * size, |at, out| {
        let blocks = at / size / Sampler::per_block(whole.element);
        Piece { position: whole.position.wrapping_add(blocks as u64), ..whole }.fastest(out);
    });
}

/// A random fill, or the part of a fill that starts at the Philox block `position`.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    pub(super) philox: Philox,
    pub(super) position: u64,
    pub(super) element: ElementType,
    pub(super) sampler: Sampler,
}

/// A batch of words that is aligned so that it can also be read as 64-bit words.
#[repr(align(32))]
struct Words(Batch);

impl Piece {
    fn fastest(&self, out: &mut [u8]) {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has the feature.
            return unsafe { self.avx2(out) };
        }
        self.portable(out);
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    fn avx2(&self, out: &mut [u8]) {
        self.draw(out, |position, attempt, words| self.philox.batch_avx2(position, attempt, words));
    }

    fn portable(&self, out: &mut [u8]) {
        self.draw(out, |position, attempt, words| self.philox.batch(position, attempt, words));
    }

    #[inline(always)]
    fn draw(&self, out: &mut [u8], batch: impl Fn(u64, u32, &mut Batch)) {
        let Words(words) = &mut Words([0; BATCH_WORDS]);
        let sampler = &self.sampler;
        let size = self.element.size();
        let mut position = self.position;
        for out in out.chunks_mut(BATCH_BLOCKS * Sampler::per_block(self.element) * size) {
            batch(position, 0, words);
            let redraw = |attempt, words: &mut Batch| batch(position, attempt, words);
            match self.element {
                ElementType::F16 => halves::<f16>(out, words, sampler),
                ElementType::Bf16 => halves::<bf16>(out, words, sampler),
                ElementType::F32 => floats::<f32>(cast_slice_mut(out), words, sampler),
                ElementType::F64 => floats::<f64>(cast_slice_mut(out), words, sampler),
                _ if size == 1 => integers::<u8>(out, words, sampler, redraw),
                _ if size == 2 => integers::<u16>(cast_slice_mut(out), words, sampler, redraw),
                _ if size == 4 => integers::<u32>(cast_slice_mut(out), words, sampler, redraw),
                _ => integers::<u64>(cast_slice_mut(out), words, sampler, redraw),
            }
            position = position.wrapping_add(BATCH_BLOCKS as u64);
        }
    }
}

#[inline(always)]
fn halves<H: Pod>(out: &mut [u8], words: &Batch, sampler: &Sampler)
where
    [H]: HalfFloatSliceExt,
{
    let out = cast_slice_mut::<u8, H>(out);
    let mut wide = [0.0; BATCH_WORDS];
    floats::<f32>(&mut wide, words, sampler);
    out.convert_from_f32_slice(&wide[..out.len()]);
}

#[inline(always)]
fn floats<R: Real>(out: &mut [R], words: &Batch, sampler: &Sampler) {
    let words = cast_slice::<u32, R::Word>(words);
    let real = R::from_f64;
    let min = |value: R, top: R| if value < top { value } else { top };
    match *sampler {
        Sampler::Uniform { offset, span, scale, top } => {
            let offset = real(offset);
            let span = real(span);
            let scale = real(scale);
            let top = real(top);
            for (out, &word) in out.iter_mut().zip(words) {
                *out = min((offset + R::unit(word) * span) * scale, top);
            }
        }
        Sampler::Normal { mean, std, limit } => {
            let mean = real(mean);
            let std = real(std);
            let limit = real(limit);
            let max = |value: R, floor: R| if value > floor { value } else { floor };
            let shape = |z: R| max(min(mean + z * std, limit), -limit);
            // Two short loops rather than one long one let the processor overlap their iterations.
            let mut radii = [R::zeroed(); BATCH_WORDS / 2];
            let mut angles = [R::Word::zeroed(); BATCH_WORDS / 2];
            for ((radius, angle), pair) in
                radii.iter_mut().zip(&mut angles).zip(words.as_chunks::<2>().0)
            {
                (*radius, *angle) = (R::radius(pair[0]), pair[1]);
            }
            let (pairs, odd) = out.as_chunks_mut::<2>();
            for ((pair, &radius), &angle) in pairs.iter_mut().zip(&radii).zip(&angles) {
                let [cos, sin] = R::direction(angle);
                *pair = [shape(radius * cos), shape(radius * sin)];
            }
            if let [last] = odd {
                *last = shape(radii[pairs.len()] * R::direction(angles[pairs.len()])[0]);
            }
        }
        Sampler::Integers { .. } => unreachable!("the sampler was made for these elements"),
    }
}

/// An unsigned integer. It is also used for the signed type of the same size.
trait Unsigned: Pod {
    type Word: Pod;

    /// Maps `word` to a value by Lemire's method. Returns the value, and whether it is rejected and
    /// must be drawn again.
    fn draw(word: Self::Word, low: u64, range: u64, threshold: u64) -> (Self, bool);
}

macro_rules! unsigned {
    ($($ty:ty: $word:ty, $double:ty;)*) => {$(
        impl Unsigned for $ty {
            type Word = $word;

            #[inline(always)]
            fn draw(word: $word, low: u64, range: u64, threshold: u64) -> (Self, bool) {
                let product = word as $double * range as $word as $double + word as $double;
                let value = (low as $word).wrapping_add((product >> <$word>::BITS) as $word);
                (value as Self, (product as $word) < threshold as $word)
            }
        }
    )*};
}

unsigned! {
    u8: u32, u64;
    u16: u32, u64;
    u32: u32, u64;
    u64: u64, u128;
}

#[inline(always)]
fn integers<T: Unsigned>(
    out: &mut [T],
    words: &mut Batch,
    sampler: &Sampler,
    redraw: impl Fn(u32, &mut Batch),
) {
    let Sampler::Integers { low, range, threshold } = *sampler else {
        unreachable!("the sampler was made for these elements")
    };
    let mut unsettled = false;
    for (out, &word) in out.iter_mut().zip(cast_slice(words)) {
        let (value, rejected) = T::draw(word, low, range, threshold);
        *out = value;
        unsettled |= rejected;
    }
    if !unsettled {
        return;
    }
    // Redraw the whole batch rather than single blocks. A batch costs about as much as a few single
    // blocks, and a wide range rejects up to half of the words.
    let mut pending = [true; BATCH_WORDS];
    let mut attempt = 0;
    loop {
        let mut unsettled = false;
        for ((out, pending), &word) in out.iter_mut().zip(&mut pending).zip(cast_slice(words)) {
            let (value, rejected) = T::draw(word, low, range, threshold);
            *out = if *pending { value } else { *out };
            *pending &= rejected;
            unsettled |= *pending;
        }
        if !unsettled {
            return;
        }
        attempt += 1;
        redraw(attempt, words);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::{Distribution, Scalar};
    use crate::element::Element;

    #[test]
    fn the_portable_path_gives_the_bits_of_the_vector_path() {
        fn floats<T: Element>(a: T, b: T) -> Vec<(ElementType, Distribution)> {
            let a = Scalar::new(a);
            let b = Scalar::new(b);
            let uniform = Distribution::Uniform { low: a, high: b };
            vec![(T::TYPE, uniform), (T::TYPE, Distribution::Normal { mean: a, std: b })]
        }
        fn integers<T: Element>(low: T, high: T) -> Vec<(ElementType, Distribution)> {
            vec![(
                T::TYPE,
                Distribution::Integers { low: Scalar::new(low), high: Scalar::new(high) },
            )]
        }

        let cases = [
            floats(f16::NEG_ONE, f16::PI),
            floats(bf16::NEG_ONE, bf16::PI),
            floats(-0.1f32, 7.3),
            floats(f32::MIN, f32::MAX),
            floats(-0.1f64, 7.3),
            integers(-100i8, 100),
            integers(3u16, 60_000),
            integers(0u32, 1 << 31),
            integers(i64::MIN, 5),
        ];
        for (element, distribution) in cases.concat() {
            let sampler = Sampler::new(&distribution, element).unwrap();
            // The fills cross a carry into the counter's second word, and the point where the
            // position wraps around.
            for position in [0, u64::from(u32::MAX) - 6, u64::MAX - 101] {
                let philox = Philox::new(0x0123_4567_89ab_cdef);
                let piece = Piece { philox, position, element, sampler };
                let mut fastest = vec![0u64; 20_001];
                let mut portable = vec![0u64; 20_001];
                let bytes = 20_001 * element.size();
                piece.fastest(&mut cast_slice_mut(&mut fastest)[..bytes]);
                piece.portable(&mut cast_slice_mut(&mut portable)[..bytes]);
                assert!(fastest == portable, "{distribution:?} at {position}");
                assert!(portable.iter().any(|&word| word != 0));
            }
        }
    }
}
