//! Converts random words to floats. The functions have no branches and no calls, so that loops over
//! them vectorize.
//!
//! Only IEEE operations are used, none of them fused, so every processor gives the same bits.

use std::ops::{Add, Mul, Neg};

use bytemuck::Pod;

/// `f32` or `f64`.
pub(super) trait Real:
    Pod + PartialOrd + Add<Output = Self> + Mul<Output = Self> + Neg<Output = Self> + Send + Sync
{
    /// The unsigned integer of the same size.
    type Word: Pod;

    fn from_f64(value: f64) -> Self;

    /// Maps a word to a value in `0..1`. The value is a multiple of 2⁻²⁴ for `f32`, and of 2⁻⁵³ for
    /// `f64`.
    fn unit(word: Self::Word) -> Self;

    /// The radius of the Box-Muller transform.
    fn radius(word: Self::Word) -> Self;

    /// Treats the word as a fraction of a full turn, and returns the cosine and sine of that angle.
    fn direction(word: Self::Word) -> [Self; 2];
}

/// Returns the coefficients of `ln((1 + s) / (1 - s)) / 2s` as a power series in `s²`.
const fn log_series<const N: usize>() -> [f64; N] {
    let mut terms = [0.0; N];
    let mut k = 0;
    while k < N {
        terms[k] = 1.0 / (2 * k + 1) as f64;
        k += 1;
    }
    terms
}

/// Returns the coefficients of a power series in `x²`. The series is `cos(x)` if `power` is 0, and
/// `sin(x) / x` if `power` is 1.
const fn wave_series<const N: usize>(power: usize) -> [f64; N] {
    let mut terms = [1.0; N];
    let mut k = 1;
    while k < N {
        terms[k] = -terms[k - 1] / ((2 * k + power - 1) * (2 * k + power)) as f64;
        k += 1;
    }
    terms
}

#[inline(always)]
fn polynomial<R: Real, const N: usize>(terms: &[f64; N], x: R) -> R {
    let mut sum = R::from_f64(terms[N - 1]);
    for k in (0..N - 1).rev() {
        sum = sum * x + R::from_f64(terms[k]);
    }
    sum
}

macro_rules! real {
    ($float:ident, $word:ty, $signed:ty, $log_terms:literal, $wave_terms:literal) => {
        impl Real for $float {
            type Word = $word;

            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                value as Self
            }

            #[inline(always)]
            fn unit(word: $word) -> Self {
                let kept = word >> (<$word>::BITS - Self::MANTISSA_DIGITS);
                kept as $signed as Self * (Self::EPSILON / 2.0)
            }

            #[inline(always)]
            fn radius(word: $word) -> Self {
                use std::$float::consts::{FRAC_1_SQRT_2, LN_2};
                const STEP: $float = 1.0 / (1u128 << <$word>::BITS) as $float;
                const FRACTION_BITS: u32 = $float::MANTISSA_DIGITS - 1;

                // `u` is never zero. It keeps the word's full precision near zero, because small
                // values produce the tails of the distribution.
                let u = word as Self * STEP + STEP / 2.0;
                // u = m · 2^exponent, with m within a factor √2 of 1.
                let bits = u.to_bits() as $signed;
                let exponent = (bits - FRAC_1_SQRT_2.to_bits() as $signed) >> FRACTION_BITS;
                let m = Self::from_bits((bits - (exponent << FRACTION_BITS)) as $word);
                let s = (1.0 - m) / (1.0 + m);
                let series = polynomial(&const { log_series::<$log_terms>() }, s * s);
                (exponent as i32 as Self * (-2.0 * LN_2) + 4.0 * s * series).sqrt()
            }

            #[inline(always)]
            fn direction(word: $word) -> [Self; 2] {
                const SIGN: $word = 1 << (<$word>::BITS - 1);
                const STEP: $float = std::$float::consts::FRAC_PI_4 / SIGN as $float;

                // The top two bits of `quarter` give the nearest quarter turn, and `x` is the
                // remaining angle in radians.
                let quarter = word.wrapping_add(SIGN >> 2);
                let x = (word << 2) as $signed as Self * STEP;
                let cos = polynomial(&const { wave_series::<$wave_terms>(0) }, x * x);
                let sin = polynomial(&const { wave_series::<$wave_terms>(1) }, x * x) * x;
                let (cos, sin) = if quarter << 1 & SIGN == 0 { (cos, sin) } else { (-sin, cos) };
                let flip = |value: Self| Self::from_bits(value.to_bits() ^ quarter & SIGN);
                [flip(cos), flip(sin)]
            }
        }
    };
}

real!(f32, u32, i32, 4, 5);
real!(f64, u64, i64, 10, 9);

#[cfg(test)]
mod tests {
    use std::f64::consts::TAU;

    use super::*;

    /// Returns test words: both ends of the range, the values around every eighth of a turn and
    /// every power of two, and values in between.
    fn words() -> impl Iterator<Item = u64> {
        let edges = (0..64).map(|bit| 1u64 << bit).chain((0..8).map(|eighth| eighth << 61));
        let edges = edges.flat_map(|edge| [edge, edge.wrapping_sub(1), edge.wrapping_neg()]);
        edges.chain((0..200_000u64).map(|step| step.wrapping_mul(0x9E37_79B9_7F4A_7C15)))
    }

    #[test]
    fn the_series_agree_with_the_standard_library() {
        let near = |found: f64, exact: f64, within| {
            assert!((found - exact).abs() <= within, "{found} is not {exact}");
        };
        for word in words() {
            let (sin, cos) = (word as i64 as f64 / 2f64.powi(64) * TAU).sin_cos();
            let u = word as f64 / 2f64.powi(64) + 0.5f64.powi(65);
            near(f64::radius(word), (-2.0 * u.ln()).sqrt(), 4e-15);
            near(f64::direction(word)[0], cos, 1e-15);
            near(f64::direction(word)[1], sin, 1e-15);

            let word = (word >> 32) as u32;
            let u = word as f32 / 2f32.powi(32) + 0.5f32.powi(33);
            near(f32::radius(word).into(), (-2.0 * f64::from(u).ln()).sqrt(), 1e-6);
            near(f32::direction(word)[0].into(), cos, 2e-7);
            near(f32::direction(word)[1].into(), sin, 2e-7);
        }
    }
}
