//! The built-in operations, against references in `f64` and `i128`.

use gpu_futures::ops::{self, MatMulShape, Reduction};
use gpu_futures::testing::{self, Gate};
use gpu_futures::{Buffer, Error, Event, Generator, Integer, Number, Result, bf16, f16};

use crate::real::{Real, for_types};
use crate::support::{Rig, can_multiply, cpu_stream, poll_once};

const LEN: usize = 300_007;

/// Starts and lengths: empty, shorter than a vector, unaligned, and shared among workers.
const VIEWS: [(usize, usize); 7] =
    [(0, 0), (0, 1), (1, 3), (16, 67), (3, 1000), (0, LEN), (1, LEN - 2)];

fn floats<T: Real>(seed: u64, len: usize) -> Buffer<T> {
    let mut buffer = Buffer::zeros(len).unwrap();
    Generator::new(seed).uniform(&mut buffer, T::of(-1.0)..T::of(2.0)).unwrap();
    buffer
}

fn integers<T: Integer>(seed: u64) -> Buffer<T> {
    let mut buffer = Buffer::zeros(LEN).unwrap();
    Generator::new(seed).integers(&mut buffer, ..).unwrap();
    buffer
}

#[tokio::test]
async fn elementwise_results_are_exact_and_stay_within_their_views() {
    async fn check<T: Number>(
        a: Buffer<T>,
        b: Buffer<T>,
        plus: fn(T, T) -> T,
        times: fn(T, T) -> T,
    ) {
        let (x, y) = (a.to_vec().await.unwrap(), b.to_vec().await.unwrap());
        for ((start, len), op) in VIEWS.into_iter().flat_map(|view| [0, 1, 2].map(|op| (view, op)))
        {
            let (range, total) = (start..start + len, start + len + 20);
            let (mut buffer, mut expected) =
                (Buffer::zeros(total).unwrap(), vec![T::default(); total]);
            let mut to = buffer.view_mut(range.clone()).unwrap();
            let (left, right) = (a.view(range.clone()).unwrap(), b.view(..len).unwrap());
            let (queued, reference): (_, &dyn Fn(usize) -> T) = match op {
                0 => (ops::add(&mut to, &left, &right), &|i| plus(x[i], y[i - start])),
                1 => (ops::multiply(&mut to, &left, &right), &|i| times(x[i], y[i - start])),
                _ => (ops::scale(&mut to, &left, y[5]), &|i| times(x[i], y[5])),
            };
            queued.unwrap();
            range.for_each(|i| expected[i] = reference(i));
            assert!(buffer.to_vec().await.unwrap() == expected, "{op}: {len} of {}", T::TYPE);
        }
    }
    async fn float<T: Real>() {
        let plus = |a: T, b: T| T::of(a.wide() + b.wide());
        check(floats(1, LEN), floats(2, LEN), plus, |a, b| T::of(a.wide() * b.wide())).await;
    }

    let _rig = Rig::new().await;
    for_types!(float: f16, bf16, f32, f64);
    macro_rules! wrapping {
        ($($ty:ty),*) => {
            $(check(integers(1), integers(2), <$ty>::wrapping_add, <$ty>::wrapping_mul).await;)*
        };
    }
    wrapping!(i8, u8, i16, u16, i32, u32, i64, u64);
}

#[tokio::test]
async fn infinities_and_nans_pass_through() {
    async fn check<T: Real>() {
        let values = [f64::NAN, f64::INFINITY, T::LIMIT].map(T::of);
        let (from, mut to) =
            (Buffer::from_slice(&values).await.unwrap(), Buffer::zeros(3).unwrap());
        ops::scale(&mut to, &from, T::of(-2.0)).unwrap();
        let found = to.to_vec().await.unwrap();
        assert!(found[0].wide().is_nan() && found[1..] == [T::of(f64::NEG_INFINITY); 2]);
        assert!(ops::sum(&from).unwrap().await.unwrap().is_nan());
        assert_eq!(ops::mean(&from.view(1..).unwrap()).unwrap().await, Ok(f64::INFINITY));
    }

    let _rig = Rig::new().await;
    for_types!(check: f16, bf16, f32, f64);
}

#[tokio::test]
async fn sums_and_means_match_in_every_type() {
    async fn exact<T: Integer>() {
        let buffer = integers::<T>(3);
        let values = buffer.to_vec().await.unwrap();
        for (start, len) in VIEWS {
            let expected: i128 = values[start..][..len].iter().map(|&value| value.into()).sum();
            let view = buffer.view(start..start + len).unwrap();
            assert_eq!(ops::sum(&view).unwrap().await, Ok(expected), "{len} of {}", T::TYPE);
            if len > 0 {
                assert_eq!(ops::mean(&view).unwrap().await, Ok(expected as f64 / len as f64));
            }
        }
    }
    async fn close<T: Real>() {
        let buffer = floats::<T>(3, LEN);
        let values = buffer.to_vec().await.unwrap();
        for (start, len) in VIEWS {
            let expected: f64 = values[start..][..len].iter().map(|value| value.wide()).sum();
            let found = ops::sum(&buffer.view(start..start + len).unwrap()).unwrap().await.unwrap();
            assert!((found - expected).abs() <= 1e-13 * len as f64, "{found} is not {expected}");
        }
    }

    let _rig = Rig::new().await;
    for_types!(exact: i8, u8, i16, u16, i32, u32, i64, u64);
    for_types!(close: f16, bf16, f32, f64);
}

#[tokio::test]
async fn a_sum_is_accurate_at_full_size() -> Result<()> {
    const FULL: usize = 10240 * 10240;
    let rig = Rig::new().await;
    // In `f32`, a running sum of these would stop growing at a fifth of the way.
    let mut buffer = Buffer::full(rig.size(FULL), 0.1f32)?;
    assert!((ops::mean(&buffer)?.await? - f64::from(0.1f32)).abs() < 1e-13);

    // Each is a multiple of 2⁻²⁴, so all their sums are exact in `f64`, in any order.
    Generator::new(1).uniform(&mut buffer, 0.0..1.0)?;
    let expected: f64 = buffer.to_vec().await?.into_iter().map(f64::from).sum();
    assert_eq!(ops::sum(&buffer)?.await?, expected);
    Ok(())
}

#[tokio::test]
async fn a_sum_is_queued_at_the_call_and_outlives_its_operand() -> Result<()> {
    fn is_handy(_: &(impl Future + Send + Unpin + std::fmt::Debug + 'static)) {}

    let rig = Rig::new().await;
    let stream = rig.stream();
    let _guard = stream.enter();
    let mut buffer = Buffer::full(1000, 2u8)?;
    ops::sum(&buffer)?.await?;

    let gate = Gate::hold(&stream)?;
    let (mut before, abandoned): (Reduction<i128>, _) = (ops::sum(&buffer)?, ops::sum(&buffer)?);
    is_handy(&before);
    assert!(poll_once(&mut before).is_pending());
    buffer.fill(3)?;
    drop(abandoned);
    let after = ops::sum(&buffer)?;
    drop(buffer);
    gate.open();
    assert_eq!((after.await?, before.await?), (3000, 2000));
    Ok(())
}

#[tokio::test]
async fn a_fault_reaches_a_sum() -> Result<()> {
    let stream = cpu_stream(0);
    let _guard = stream.enter();
    let buffer = Buffer::full(10, 1.0f32)?;
    testing::fault(&stream)?;
    assert!(matches!(ops::sum(&buffer)?.await, Err(Error::Fault { .. })));
    Ok(())
}

#[tokio::test]
async fn results_do_not_depend_on_the_worker_count() -> Result<()> {
    let stream = cpu_stream(5);
    let _guard = stream.enter();
    let shape = MatMulShape { rows: 303, inner: 101, columns: 477 };
    let (long, a, b) =
        (floats::<f64>(1, 1 << 20), floats::<f32>(2, 303 * 101), floats(3, 101 * 477));
    let mut results = Vec::new();
    for workers in [1, 2, 7] {
        stream.device().set_workers(workers)?;
        let mut product = Buffer::zeros(303 * 477)?;
        ops::matmul(&mut product, &a, &b, shape)?;
        let mut row = Buffer::zeros(512)?;
        let wide = MatMulShape { rows: 1, inner: 2048, columns: 512 };
        ops::matmul(&mut row, &long.view(..2048)?, &long, wide)?;
        results.push((ops::sum(&long)?.await?, product.to_vec().await?, row.to_vec().await?));
    }
    assert!(results.iter().all(|result| *result == results[0]));
    Ok(())
}

#[tokio::test]
async fn matrix_products_match_the_reference() {
    async fn check<T: Real>() {
        let shapes =
            [(1, 1, 1), (2, 3, 4), (131, 300, 67), (1, 70, 9), (3, 0, 2), (0, 3, 2), (2, 3, 0)];
        for (rows, inner, columns) in shapes {
            let (a, b) = (floats::<T>(1, rows * inner), floats::<T>(2, inner * columns));
            let mut padded = Buffer::full(rows * columns + 2, T::of(f64::NAN)).unwrap();
            let mut to = padded.view_mut(1..rows * columns + 1).unwrap();
            ops::matmul(&mut to, &a, &b, MatMulShape { rows, inner, columns }).unwrap();

            let (a, b, c) = tokio::try_join!(a.to_vec(), b.to_vec(), padded.to_vec()).unwrap();
            assert!(c[0].wide().is_nan() && c[c.len() - 1].wide().is_nan());
            for (at, found) in c[1..c.len() - 1].iter().enumerate() {
                let term = |k: usize| {
                    a[at / columns * inner + k].wide() * b[k * columns + at % columns].wide()
                };
                let exact: f64 = (0..inner).map(term).sum();
                let summing = T::EPSILON.min(f32::EPSILON.into()) * 16.0 * inner as f64;
                let error = (found.wide() - exact).abs();
                assert!(error <= summing + T::EPSILON * exact.abs(), "{found:?} is not {exact}");
            }
        }
    }

    let rig = Rig::new().await;
    if can_multiply(&rig).await {
        for_types!(check: f16, bf16, f32, f64);
    }
}

#[tokio::test]
async fn a8_timed_events_around_real_work_give_a_time() -> Result<()> {
    let rig = Rig::new().await;
    if !can_multiply(&rig).await {
        return Ok(());
    }
    let _guard = rig.stream().enter();
    for side in [1000, 2048] {
        let [mut a, mut b, mut c] = [(); 3].map(|()| Buffer::<f32>::zeros(side * side).unwrap());
        let (start, end, mut rng) = (Event::timed(), Event::timed(), Generator::new(8));
        start.record()?;
        rng.normal(&mut a, 1.0, 1.0)?;
        rng.normal(&mut b, 2.0, 1.0)?;
        ops::matmul(&mut c, &a, &b, MatMulShape { rows: side, inner: side, columns: side })?;
        let mean = ops::mean(&c)?;
        end.record()?;
        end.completed().await?;
        assert!(start.elapsed_ms(&end)? > 0.0);
        assert!((mean.await? / side as f64 - 2.0).abs() < 0.02);
    }
    Ok(())
}

#[tokio::test]
async fn operations_replay_in_a_graph_but_a_sum_is_refused() -> Result<()> {
    let rig = Rig::new().await;
    if !can_multiply(&rig).await {
        return Ok(());
    }
    let [mut x, mut doubled, mut product] = [(); 3].map(|()| Buffer::<f32>::zeros(4).unwrap());
    let graph = rig.stream().capture(|| {
        ops::add(&mut doubled, &x, &x)?;
        assert!(matches!(ops::sum(&doubled), Err(Error::Capture { .. })));
        let shape = MatMulShape { rows: 2, inner: 2, columns: 2 };
        ops::matmul(&mut product, &doubled, &x, shape).map(drop)
    })?;
    for (value, expected) in [(1.0, 4.0), (3.0, 36.0)] {
        x.fill(value)?;
        graph.launch()?;
        assert_eq!(product.to_vec().await?, [expected; 4]);
    }
    Ok(())
}

#[tokio::test]
async fn operands_that_disagree_are_refused_and_change_nothing() -> Result<()> {
    let _rig = Rig::new().await;
    let (mut to, four, six) = (Buffer::full(4, 9.0f32)?, Buffer::zeros(4)?, Buffer::zeros(6)?);
    let elsewhere = cpu_stream(7).in_scope(|| Buffer::zeros(4))?;
    let shape = |rows, inner, columns| MatMulShape { rows, inner, columns };
    let cases = [
        (ops::add(&mut to, &six, &four), "the left operand has 6 elements, but must have 4"),
        (ops::multiply(&mut to, &four, &six), "the right operand has 6 elements"),
        (ops::scale(&mut to, &six, 1.0), "the operand has 6 elements"),
        (ops::add(&mut to, &four, &elsewhere), "an operand of add is on cpu:7"),
        (ops::matmul(&mut to, &elsewhere, &four, shape(2, 2, 2)), "is on cpu:7"),
        (ops::matmul(&mut to, &four, &six, shape(2, 3, 2)), "the left matrix has 4 elements"),
        (ops::matmul(&mut to, &six, &four, shape(2, 3, 2)), "the right matrix has 4 elements"),
        (ops::matmul(&mut to, &four, &six, shape(2, 2, 3)), "the product has 4 elements"),
        (ops::matmul(&mut to, &four, &four, shape(2, (1 << 63) + 2, 2)), "a dimension above"),
    ];
    for (result, cause) in cases {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    assert!(matches!(ops::mean(&four.view(0..0)?), Err(Error::Invalid { .. })));
    assert_eq!(to.to_vec().await?, [9.0; 4]);
    Ok(())
}
