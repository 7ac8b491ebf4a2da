//! Random fills and operations. Each has a check of its own, since a device may have only some.

use half::{bf16, f16};

use super::{assert_same, checks, cpu_stream};
use crate::backend::MatMulShape;
use crate::{Buffer, Completion, Device, Element, Event, Generator, Result, ops};

checks! {
    required: [],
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
        operations_take_time,
    ],
}

/// What two fills in a row give on the current device, and on the CPU.
async fn drawn<T: Element>(
    fill: impl Fn(&mut Generator, &mut Buffer<T>) -> Result<Completion>,
) -> Result<(Vec<T>, Vec<T>)> {
    let draw = async || {
        let (mut generator, mut values) = (Generator::new(0x0123_4567_89ab_cdef), Vec::new());
        for len in [7, 20_001] {
            let mut buffer = Buffer::zeros(len)?;
            fill(&mut generator, &mut buffer)?;
            values.extend(buffer.to_vec().await?);
        }
        Result::<_>::Ok(values)
    };
    Ok((draw().await?, cpu_stream()?.scope(draw()).await?))
}

async fn uniform_floats_match_the_cpu(_: &Device) -> Result<()> {
    let (found, expected) = drawn(|generator, to| generator.uniform(to, -1.0..3.0f32)).await?;
    assert_same(&found, &expected);
    Ok(())
}

async fn normal_floats_match_the_cpu(_: &Device) -> Result<()> {
    let (found, expected) = drawn(|generator, to| generator.normal(to, 3.0f32, 4.0)).await?;
    // Logarithms and sines may round differently.
    for (found, expected) in found.into_iter().zip(expected) {
        assert!((found - expected).abs() < 1e-3, "{found} should be {expected}");
    }
    Ok(())
}

async fn integers_match_the_cpu(_: &Device) -> Result<()> {
    let (found, expected) = drawn(|generator, to| generator.integers(to, -127..128i32)).await?;
    assert_same(&found, &expected);
    Ok(())
}

async fn nonzero_fills_match_the_cpu_in_every_type(_: &Device) -> Result<()> {
    async fn fill<T: Element>() -> Result<()> {
        let (found, expected) = drawn::<T>(|generator, to| generator.fill_nonzero(to)).await?;
        assert!(!found.contains(&T::default()), "a zero was drawn in {}", T::TYPE);
        assert_same(&found, &expected);
        Ok(())
    }

    macro_rules! each {
        ($($element:ty),*) => { $(fill::<$element>().await?;)* };
    }
    each!(bool, i8, u8, i16, u16, i32, u32, i64, u64, f16, bf16, f32, f64);
    Ok(())
}

/// Small whole numbers, whose sums and products are exact in any order.
fn whole(len: usize) -> Vec<f32> {
    (0..len).map(|index| (index % 13) as f32 - 5.0).collect()
}

async fn floats_add_multiply_and_scale(_: &Device) -> Result<()> {
    let values = whole(1001);
    let x = Buffer::from_slice(&values).await?;
    let (mut a, mut b) = (Buffer::zeros(1000)?, Buffer::zeros(1000)?);
    ops::add(&mut a, &x.view(1..)?, &x.view(..1000)?)?;
    ops::multiply(&mut b, &a, &x.view(1..)?)?;
    ops::scale(&mut a, &b, 0.5)?;
    let expected = values.windows(2).map(|x| (x[1] + x[0]) * x[1] * 0.5);
    assert_same(&a.to_vec().await?, &Vec::from_iter(expected));
    Ok(())
}

async fn integer_arithmetic_wraps(_: &Device) -> Result<()> {
    let (x, mut to) = (Buffer::from_slice(&[i32::MAX, -3]).await?, Buffer::zeros(2)?);
    ops::add(&mut to, &x, &x)?;
    assert_eq!(to.to_vec().await?, [-2, -6]);
    ops::multiply(&mut to, &x, &x)?;
    assert_eq!(to.to_vec().await?, [1, 9]);
    Ok(())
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
    let (left, right) = (whole(rows * inner), whole(inner * columns));
    let (a, b) = (Buffer::from_slice(&left).await?, Buffer::from_slice(&right).await?);
    let mut product = Buffer::full(rows * columns, f32::NAN)?;
    ops::matmul(&mut product, &a, &b, shape)?;
    let expected = (0..rows * columns).map(|at| {
        (0..inner).map(|k| left[at / columns * inner + k] * right[k * columns + at % columns]).sum()
    });
    assert_same(&product.to_vec().await?, &Vec::from_iter(expected));
    Ok(())
}

async fn operations_take_time(_: &Device) -> Result<()> {
    const SIDE: usize = 128;
    let (mut x, mut product) = (Buffer::zeros(SIDE * SIDE)?, Buffer::zeros(SIDE * SIDE)?);
    let (start, stop) = (Event::timed(), Event::timed());
    start.record()?;
    Generator::new(1).normal(&mut x, 0.0f32, 1.0)?;
    ops::matmul(&mut product, &x, &x, MatMulShape { rows: SIDE, inner: SIDE, columns: SIDE })?;
    let mean = ops::mean(&product)?;
    stop.record()?;
    assert!(mean.await?.abs() < 1.0);
    assert!(start.await_elapsed_ms(&stop).await? > 0.0);
    Ok(())
}
