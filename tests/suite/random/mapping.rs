//! The mapping of `docs/random.md`, which can never change. The vectors pin it, and a plain
//! transcription of that page checks the device at length.

use std::f64::consts::TAU;

use gpu_futures::{Generator, Integer, bf16, f16};

use super::drawn;
use crate::real::{Real, for_types};
use crate::support::Rig;

/// Several workers' shares and a ragged end.
const LEN: usize = 140_003;
/// The counter's start, its carry into the second word, and its end.
const POSITIONS: [u64; 3] = [0, (1 << 32) - 1001, u64::MAX - 77];
const SEED: u64 = 0xfeed_face_0bad_cafe;

fn at(position: u64) -> Generator {
    let mut rng = Generator::new(SEED);
    rng.set_position(position);
    rng
}

/// The word of element `index`, and its width in bits.
fn word<T>(position: u64, index: usize, attempt: u32) -> (u64, i32) {
    let per_block = if size_of::<T>() == 8 { 2 } else { 4 };
    let block = position.wrapping_add((index / per_block) as u64);
    let (mut c, mut key) =
        ([block as u32, (block >> 32) as u32, attempt, 0], [SEED as u32, (SEED >> 32) as u32]);
    for _ in 0..10 {
        let (p, q) = (u64::from(c[0]) * 0xD251_1F53, u64::from(c[2]) * 0xCD9E_8D57);
        c = [
            (q >> 32) as u32 ^ c[1] ^ key[0],
            q as u32,
            (p >> 32) as u32 ^ c[3] ^ key[1],
            p as u32,
        ];
        key = [key[0].wrapping_add(0x9E37_79B9), key[1].wrapping_add(0xBB67_AE85)];
    }
    match (per_block, index % per_block) {
        (4, lane) => (c[lane].into(), 32),
        (_, lane) => (u64::from(c[2 * lane + 1]) << 32 | u64::from(c[2 * lane]), 64),
    }
}

/// Rounds as the arithmetic for `T` does.
fn rounded<T>(value: f64) -> f64 {
    if size_of::<T>() == 8 { value } else { f64::from(value as f32) }
}

#[tokio::test]
async fn the_documented_vectors_hold() {
    let _rig = Rig::new().await;
    let words = drawn::<u32>(4, |rng, to| rng.integers(to, ..)).await;
    assert_eq!(words, [0x9cea_f053, 0x77f5_493b, 0x12bf_50ad, 0x5742_b3d7]);
    assert_eq!(drawn::<i32>(4, |rng, to| rng.integers(to, -127..128)).await, [29, -8, -109, -41]);
    let redrawn = drawn::<u32>(4, |rng, to| rng.integers(to, ..=1 << 31)).await;
    assert_eq!(redrawn, [21_601_204, 1_006_281_885, 157_263_958, 731_994_603]);
    let wide = drawn::<u64>(2, |rng, to| rng.integers(to, ..10u64.pow(18))).await;
    assert_eq!(wide, [468_586_518_339_104_922, 340_861_549_385_178_773]);

    let singles = drawn::<f32>(4, |rng, to| rng.uniform(to, -1.0..2.0)).await;
    assert_eq!(singles, [0.8388796, 0.40575957, -0.7803049, 0.022584438]);
    let doubles = drawn::<f64>(2, |rng, to| rng.uniform(to, 0.0..1.0)).await;
    assert_eq!(doubles, [0.4685865183391049, 0.34086154938517876]);

    let singles = drawn::<f32>(4, |rng, to| rng.normal(to, 0.0, 1.0)).await;
    let pinned = [-0.97019, 0.194019, -1.235621, 1.923927];
    assert!(singles.iter().zip(pinned).all(|(z, pin)| (z - pin).abs() < 1e-5), "{singles:?}");
    let doubles = drawn::<f64>(2, |rng, to| rng.normal(to, 0.0, 1.0)).await;
    let pinned = [-0.66537486780735, 1.03602380865547];
    assert!(doubles.iter().zip(pinned).all(|(z, pin)| (z - pin).abs() < 1e-13), "{doubles:?}");
}

#[tokio::test]
async fn integers_follow_the_mapping() {
    async fn check<T: Integer>(ranges: &[(T, T)]) {
        for (&(low, high), position) in ranges.iter().zip(POSITIONS.into_iter().cycle()) {
            let found = drawn::<T>(LEN, |_, to| at(position).integers(to, low..=high)).await;
            let count = (high.into() - low.into() + 1) as u128;
            for (index, found) in found.into_iter().enumerate() {
                let offset = (0..u32::MAX).find_map(|attempt| {
                    let (word, bits) = word::<T>(position, index, attempt);
                    let product = u128::from(word) * count;
                    (product % (1 << bits) >= (1 << bits) % count).then_some(product >> bits)
                });
                assert_eq!(
                    found.into(),
                    low.into() + offset.unwrap() as i128,
                    "{low:?}..={high:?}"
                );
            }
        }
    }

    let _rig = Rig::new().await;
    check(&[(i8::MIN, i8::MAX), (-100, -3)]).await;
    check(&[(0, u8::MAX), (255, 255), (1, 6)]).await;
    check(&[(i16::MIN, i16::MAX), (-7, 30_000)]).await;
    check(&[(0, u16::MAX), (1, 60_000)]).await;
    check(&[(i32::MIN, i32::MAX), (i32::MIN, 5), (-127, 127), (i32::MIN, i32::MIN)]).await;
    check(&[(0, u32::MAX), (1, u32::MAX), (0, 1 << 31), (7, 10_000_000)]).await;
    check(&[(i64::MIN, i64::MAX), (i64::MIN, 5), (-3, 1 << 40)]).await;
    check(&[(0, u64::MAX), (1, u64::MAX), (0, 3 << 62), (u64::MAX, u64::MAX)]).await;
}

#[tokio::test]
async fn uniforms_follow_the_mapping_bit_for_bit() {
    async fn check<T: Real>() {
        let ranges = [(0.0, 1.0), (-0.1, 7.3), (-T::LIMIT, T::LIMIT), (-1000.0, -992.0)];
        for (range, position) in ranges.into_iter().zip(POSITIONS.into_iter().cycle()) {
            let (low, high, round) = (T::of(range.0), T::of(range.1), rounded::<T>);
            let found = drawn::<T>(LEN, |_, to| at(position).uniform(to, low..high)).await;
            let scale = if round(high.wide() - low.wide()).is_finite() { 1.0 } else { 2.0 };
            let span = round(high.wide() / scale - low.wide() / scale);
            for (index, found) in found.into_iter().enumerate() {
                let unit = match word::<T>(position, index, 0) {
                    (word, 32) => (word >> 8) as f64 / 2f64.powi(24),
                    (word, _) => (word >> 11) as f64 / 2f64.powi(53),
                };
                let value = round(low.wide() / scale + round(unit * span)) * scale;
                assert_eq!(found, T::of(value.min(high.below().wide())), "{low:?}..{high:?}");
            }
        }
    }

    let _rig = Rig::new().await;
    for_types!(check: f16, bf16, f32, f64);
}

#[tokio::test]
async fn normals_follow_the_mapping_within_the_tolerance() {
    async fn check<T: Real>() {
        let tolerance = if size_of::<T>() == 8 { 1e-13 } else { 1e-5 };
        for ((mean, std), position) in
            [(0.0, 1.0), (3.0, 4.0), (-2.5, 0.0)].into_iter().zip(POSITIONS)
        {
            let found = drawn::<T>(LEN, |_, to| at(position).normal(to, T::of(mean), T::of(std)));
            for (index, found) in found.await.into_iter().enumerate() {
                let [(first, bits), (second, _)] =
                    [index & !1, index | 1].map(|i| word::<T>(position, i, 0));
                let u = rounded::<T>(
                    rounded::<T>(first as f64) / 2f64.powi(bits) + 0.5f64.powi(bits + 1),
                );
                let (sin, cos) = (second as f64 / 2f64.powi(bits) * TAU).sin_cos();
                let z = (-2.0 * u.ln()).sqrt() * if index % 2 == 0 { cos } else { sin };
                let (found, exact) = (found.wide(), mean + z * std);
                let within = tolerance * std + exact.abs() * T::EPSILON;
                assert!((found - exact).abs() <= within, "{}: {found} is not {exact}", T::TYPE);
            }
        }
    }

    let _rig = Rig::new().await;
    for_types!(check: f16, bf16, f32, f64);
}
