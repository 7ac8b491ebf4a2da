//! Matrix products with transposes, leading dimensions, factors and batches.

use gpu_futures::ops::{self, MatMulOptions, MatMulShape};
use gpu_futures::{Buffer, Error, Result, bf16, f16};

use crate::real::{Real, for_types};
use crate::support::{Rig, can_multiply};

const LEN: usize = 400;

/// Each array is for the product, the left matrix and the right one.
#[derive(Clone, Copy, Debug)]
struct Case {
    shape: MatMulShape,
    transposes: [bool; 3],
    leading: [usize; 3],
    strides: [usize; 3],
    batch: usize,
    beta: f64,
}

impl Case {
    fn options(self) -> MatMulOptions {
        let (leading, strides) = (self.leading, self.strides);
        let mut options = MatMulOptions::new().alpha(-0.5).beta(self.beta).batch(self.batch);
        options = if self.transposes[1] { options.transpose_left() } else { options };
        options = if self.transposes[2] { options.transpose_right() } else { options };
        let options = options.leading_dimensions(leading[0], leading[1], leading[2]);
        options.batch_strides(strides[0], strides[1], strides[2])
    }

    fn reference(self, [mut to, left, right]: [Vec<f64>; 3]) -> Vec<f64> {
        let MatMulShape { rows, inner, columns } = self.shape;
        for (nth, index) in (0..self.batch).flat_map(|n| (0..rows * columns).map(move |i| (n, i))) {
            let at = |matrix: usize, row, column| {
                let (down, across) =
                    if self.transposes[matrix] { (column, row) } else { (row, column) };
                nth * self.strides[matrix] + down * self.leading[matrix] + across
            };
            let (row, column) = (index / columns, index % columns);
            let sum: f64 = (0..inner).map(|k| left[at(1, row, k)] * right[at(2, k, column)]).sum();
            to[at(0, row, column)] = -0.5 * sum + self.beta * to[at(0, row, column)];
        }
        to
    }
}

#[tokio::test]
async fn every_layout_matches_the_reference_and_leaves_the_gaps() {
    async fn check<T: Real>() {
        // Small integers, so that every type holds every result exactly.
        let values =
            [3, 5, 7].map(|m| Vec::from_iter((0..LEN).map(|i| (i * i % 11 % m) as f64 - 2.0)));
        let upload = |at: usize| Buffer::from_vec(values[at].iter().map(|&x| T::of(x)).collect());
        let (left, right) = (upload(1).await.unwrap(), upload(2).await.unwrap());
        for bits in 0..8 {
            let (transposes, beta) = ([false, bits & 1 > 0, bits & 2 > 0], f64::from(bits & 4));
            for (inner, batch, leading, strides) in [
                (4, 1, [5, 6, 7], [0; 3]),
                (4, 3, [7, 4, 5], [23, 30, 0]),
                (4, 3, [16, 12, 15], [5, 4, 5]),
                (0, 2, [6, 4, 5], [20, 0, 0]),
                (4, 0, [5, 4, 5], [0; 3]),
            ] {
                let shape = MatMulShape { rows: 3, inner, columns: 5 };
                let case = Case { shape, transposes, leading, strides, batch, beta };
                let mut to = upload(0).await.unwrap();
                ops::matmul_with(&mut to, &left, &right, shape, case.options()).unwrap();
                let got = Vec::from_iter(to.to_vec().await.unwrap().into_iter().map(T::wide));
                assert!(got == case.reference(values.clone()), "{case:?}");
            }
        }
    }
    let rig = Rig::new().await;
    if can_multiply(&rig).await {
        for_types!(check: f16, bf16, f32, f64);
    }
}

#[tokio::test]
async fn a_dense_batch_needs_no_strides_and_does_not_read_its_target() -> Result<()> {
    let rig = Rig::new().await;
    if !can_multiply(&rig).await {
        return Ok(());
    }
    let from = Buffer::from_slice(&[1.0f32, 2.0, 3.0, 4.0]).await?;
    let mut to = Buffer::full(2, f32::NAN)?;
    let shape = MatMulShape { rows: 1, inner: 2, columns: 1 };
    let options = MatMulOptions::new().batch(2);
    let multiply = || ops::matmul_with(&mut to, &from, &from, shape, options).map(drop);
    rig.stream().capture(multiply)?.launch()?;
    assert_eq!(to.to_vec().await?, [5.0, 25.0]);
    Ok(())
}

#[tokio::test]
async fn a_layout_that_does_not_fit_is_refused() -> Result<()> {
    let _rig = Rig::new().await;
    let (from, mut to) = (Buffer::full(12, 1.0f32)?, Buffer::full(12, 7.0f32)?);
    let (shape, new) = (MatMulShape { rows: 2, inner: 2, columns: 2 }, MatMulOptions::new());
    for (options, text) in [
        (new.leading_dimensions(2, 1, 2), "the left matrix has 1"),
        (new.leading_dimensions(2, 2, usize::MAX), "the right matrix has"),
        (new.batch(2).batch_strides(3, 0, 0), "batch stride"),
        (new.batch(usize::MAX), "batch"),
    ] {
        let error = ops::matmul_with(&mut to, &from, &from, shape, options).unwrap_err();
        assert!(
            matches!(error, Error::Invalid { .. }) && error.to_string().contains(text),
            "{error}"
        );
    }
    for options in [new.batch(4), new.batch(3).batch_strides(4, usize::MAX, 0)] {
        let outcome = ops::matmul_with(&mut to, &from, &from, shape, options);
        assert!(matches!(outcome, Err(Error::LengthMismatch { .. })), "{outcome:?}");
    }
    assert_eq!(to.to_vec().await?, [7.0; 12]);
    Ok(())
}

/// The CPU device splits a product into tiles, and takes other paths for one row or one column.
#[tokio::test]
async fn one_row_one_column_and_several_tiles_match_the_reference() {
    async fn check<T: Real>() {
        for (rows, inner, columns) in [(1, 131, 390), (260, 131, 1), (1, 131, 1), (258, 3, 386)] {
            for bits in 0..8 {
                let transposes = [false, bits & 1 > 0, bits & 2 > 0];
                let sizes = [[rows, columns], [rows, inner], [inner, columns]];
                let stored = |at: usize, side: usize| sizes[at][side ^ usize::from(transposes[at])];
                let leading = [0, 1, 2].map(|at| stored(at, 1) + at % 2);
                // The values are small, so that every type holds every result exactly.
                let values = [0, 1, 2].map(|at| {
                    let len = stored(at, 0) * leading[at];
                    Vec::from_iter((0..len).map(|i| ((i * i + at) % 11 % 3) as f64 - 1.0))
                });
                let upload =
                    |at: usize| Buffer::from_vec(values[at].iter().map(|&x| T::of(x)).collect());
                let (mut to, left, right) =
                    tokio::try_join!(upload(0), upload(1), upload(2)).unwrap();
                let shape = MatMulShape { rows, inner, columns };
                let beta = f64::from(bits & 4);
                let case = Case { shape, transposes, leading, strides: [0; 3], batch: 1, beta };
                ops::matmul_with(&mut to, &left, &right, shape, case.options()).unwrap();
                let got = Vec::from_iter(to.to_vec().await.unwrap().into_iter().map(T::wide));
                assert!(got == case.reference(values), "{case:?}");
            }
        }
    }
    let rig = Rig::new().await;
    if can_multiply(&rig).await {
        for_types!(check: f16, bf16, f32, f64);
    }
}
