//! Random fills and operations. Each has a check of its own, since a device may have only some.

use half::{bf16, f16};

use super::{assert_contents, assert_same, checks, cpu_stream};
use crate::backend::MatMulShape;
use crate::ops::MatMulOptions;
use crate::{Buffer, Completion, Device, Element, Event, Generator, Result, ops};

checks! {
    optional: [
        uniform_floats_match_the_cpu,
        normal_floats_match_the_cpu,
        integers_match_the_cpu,
        nonzero_fills_match_the_cpu_in_every_type,
        floats_add_multiply_and_scale,
        integer_arithmetic_wraps,
        floats_sum,
        integers_sum_exactly,
        matrices_multiply,
        products_follow_their_layouts_and_factors,
        operations_take_time,
    ],
}

type Fill<T> = fn(&mut Generator, &mut Buffer<T>) -> Result<Completion>;

/// Returns the values from two consecutive fills, first on the current device and then on the CPU.
async fn drawn<T: Element>(fill: Fill<T>) -> Result<(Vec<T>, Vec<T>)> {
    let draw = async || {
        let mut generator = Generator::new(0x0123_4567_89ab_cdef);
        let mut values = Vec::new();
        for len in [7, 20_001] {
            let mut buffer = Buffer::zeros(len)?;
            fill(&mut generator, &mut buffer)?;
            values.extend(buffer.to_vec().await?);
        }
        Result::<_>::Ok(values)
    };
    Ok((draw().await?, cpu_stream()?.scope(draw()).await?))
}

/// Checks the values against the CPU device's, and against `digest`. The first comparison proves
/// nothing when the CPU device itself is tested. So `digest`, like the known normal values below,
/// comes from a separate implementation of the mapping in `docs/random.md`.
async fn assert_draws<T: Element>(digest: u32, fill: Fill<T>) -> Result<Vec<T>> {
    let (found, on_cpu) = drawn(fill).await?;
    assert_same(&found, &on_cpu);
    let add = |sum: u32, &byte: &u8| sum.wrapping_mul(16_777_619).wrapping_add(byte.into());
    let sum = bytemuck::cast_slice(&found).iter().fold(0, add);
    assert_eq!(sum, digest, "the {} values are not those of the documented mapping", T::TYPE);
    Ok(found)
}

async fn uniform_floats_match_the_cpu(_: &Device) -> Result<()> {
    assert_draws(0xf4c8_32c3, |generator, to| generator.uniform(to, -1.0..3.0f32)).await.map(drop)
}

async fn normal_floats_match_the_cpu(_: &Device) -> Result<()> {
    let (found, on_cpu) = drawn(|generator, to| generator.normal(to, 3.0f32, 4.0)).await?;
    let known = [3.4403, 9.8919, 4.3148, -0.7388, 1.7011, 1.4954];
    // Logarithms and sines may round differently.
    for (found, expected) in found.iter().zip(on_cpu).chain(found.iter().step_by(4001).zip(known)) {
        assert!((found - expected).abs() < 1e-3, "{found} should be {expected}");
    }
    Ok(())
}

async fn integers_match_the_cpu(_: &Device) -> Result<()> {
    assert_draws(0xd640_739c, |generator, to| generator.integers(to, -127..128i32)).await.map(drop)
}

async fn nonzero_fills_match_the_cpu_in_every_type(_: &Device) -> Result<()> {
    macro_rules! each {
        ($($element:ty = $digest:literal),*) => {$(
            let found = assert_draws::<$element>($digest, Generator::fill_nonzero).await?;
            assert!(!found.contains(&Default::default()), "a zero in {}", <$element>::TYPE);
        )*};
    }
    each!(bool = 0x187f_8750);
    each!(i8 = 0x2c38_bc4b, i16 = 0xfdbe_95da, i32 = 0xbe58_43c6, i64 = 0xd9f9_34b0);
    each!(u8 = 0x99d0_c847, u16 = 0x79b7_8f9b, u32 = 0x6fbe_d290, u64 = 0xca88_c9e0);
    each!(f16 = 0x18d9_4661, bf16 = 0x8a00_7ce0, f32 = 0x3a6b_04f9, f64 = 0x8397_4f23);
    Ok(())
}

/// Small whole numbers, whose sums and products are exact in any order.
fn whole(len: usize) -> Vec<f32> {
    (0..len).map(|index| (index % 13) as f32 - 5.0).collect()
}

async fn floats_add_multiply_and_scale(_: &Device) -> Result<()> {
    let values = whole(1001);
    let x = Buffer::from_slice(&values).await?;
    let mut a = Buffer::zeros(1000)?;
    let mut b = Buffer::zeros(1000)?;
    ops::add(&mut a, &x.view(1..)?, &x.view(..1000)?)?;
    ops::multiply(&mut b, &a, &x.view(1..)?)?;
    ops::scale(&mut a, &b, 0.5)?;
    let expected = values.windows(2).map(|x| (x[1] + x[0]) * x[1] * 0.5);
    assert_contents(&a, &Vec::from_iter(expected)).await
}

async fn integer_arithmetic_wraps(_: &Device) -> Result<()> {
    let x = Buffer::from_slice(&[i32::MAX, -3]).await?;
    let mut to = Buffer::zeros(2)?;
    ops::add(&mut to, &x, &x)?;
    assert_eq!(to.to_vec().await?, [-2, -6]);
    ops::multiply(&mut to, &x, &x)?;
    assert_contents(&to, &[1, 9]).await
}

async fn floats_sum(_: &Device) -> Result<()> {
    for len in [0, 1, 100_003] {
        let values = whole(len);
        let expected: f64 = values.iter().copied().map(f64::from).sum();
        assert_eq!(ops::sum(&Buffer::from_vec(values).await?)?.await?, expected);
    }
    Ok(())
}

async fn integers_sum_exactly(_: &Device) -> Result<()> {
    assert_eq!(ops::sum(&Buffer::full(100_003, i64::MIN + 1)?)?.await?, 100_003 * (1 - (1 << 63)));
    Ok(())
}

async fn matrices_multiply(_: &Device) -> Result<()> {
    let shape @ MatMulShape { rows, inner, columns } =
        MatMulShape { rows: 17, inner: 33, columns: 9 };
    let left = whole(rows * inner);
    let right = whole(inner * columns);
    let a = Buffer::from_slice(&left).await?;
    let b = Buffer::from_slice(&right).await?;
    let mut product = Buffer::full(rows * columns, f32::NAN)?;
    ops::matmul(&mut product, &a, &b, shape)?;
    let expected = (0..rows * columns).map(|at| {
        (0..inner).map(|k| left[at / columns * inner + k] * right[k * columns + at % columns]).sum()
    });
    assert_contents(&product, &Vec::from_iter(expected)).await
}

async fn products_follow_their_layouts_and_factors(_: &Device) -> Result<()> {
    // Both products use [[1, 2], [3, 4]] on the left, which is stored transposed with a gap after
    // each row.
    let left = Buffer::from_slice(&[1.0f32, 3.0, f32::NAN, 2.0, 4.0]).await?;
    let right = Buffer::from_slice(&[1.0f32, 0.0, 5.0, 6.0]).await?;
    let mut products = Buffer::full(5, 1.0f32)?;
    let options = MatMulOptions::new().transpose_left().leading_dimensions(1, 3, 1);
    let options = options.alpha(2.0).beta(100.0).batch(2).batch_strides(3, 0, 2);
    let shape = MatMulShape { rows: 2, inner: 2, columns: 1 };
    ops::matmul_with(&mut products, &left, &right, shape, options)?;
    assert_contents(&products, &[102.0, 106.0, 1.0, 134.0, 178.0]).await
}

async fn operations_take_time(_: &Device) -> Result<()> {
    const SIDE: usize = 128;
    let mut x = Buffer::zeros(SIDE * SIDE)?;
    let mut product = Buffer::zeros(SIDE * SIDE)?;
    let start = Event::timed();
    let stop = Event::timed();
    start.record()?;
    Generator::new(1).normal(&mut x, 0.0f32, 1.0)?;
    ops::matmul(&mut product, &x, &x, MatMulShape { rows: SIDE, inner: SIDE, columns: SIDE })?;
    let mean = ops::mean(&product)?;
    stop.record()?;
    assert!((f64::MIN_POSITIVE..1.0).contains(&mean.await?.abs()));
    assert!(start.await_elapsed_ms(&stop).await? > 0.0);
    Ok(())
}
