//! Matrix products on the CPU. Operands are the aligned bytes of checked work.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::real::Real;
use super::workers::Workers;
use crate::backend::{ElementType, MatMulShape};

type Operands<'a, T> = (&'a mut [T], &'a [T], &'a [T]);

/// The dimensions, alpha, two matrices with their strides, beta, and the product with its strides.
#[rustfmt::skip]
type Gemm<T> = unsafe fn(
    usize, usize, usize, T, *const T, isize, isize, *const T, isize, isize, T, *mut T, isize, isize,
);

pub(super) fn multiply(
    element: ElementType,
    operands: Operands<'_, u8>,
    shape: MatMulShape,
    workers: &Workers,
) {
    match element {
        _ if operands.0.is_empty() || shape.inner == 0 => operands.0.fill(0),
        ElementType::F16 => halves::<f16>(cast(operands), shape, workers),
        ElementType::Bf16 => halves::<bf16>(cast(operands), shape, workers),
        ElementType::F32 => bands(matrixmultiply::sgemm, cast(operands), shape, workers),
        ElementType::F64 => bands(matrixmultiply::dgemm, cast(operands), shape, workers),
        _ => unreachable!("checked work multiplies only floats"),
    }
}

fn cast<T: Pod>((to, left, right): Operands<'_, u8>) -> Operands<'_, T> {
    (cast_slice_mut(to), cast_slice(left), cast_slice(right))
}

/// Gives each worker a band of rows. An element's sum runs in the same order in any band.
fn bands<T: Real>(gemm: Gemm<T>, operands: Operands<'_, T>, shape: MatMulShape, workers: &Workers) {
    let ((to, left, right), MatMulShape { rows, inner, columns }) = (operands, shape);
    assert_eq!(right.len(), inner * columns);
    // A core does several multiplications in the time that it takes to stream a byte.
    let cost = to.len().saturating_mul(inner) / 4;
    // Each band packs the right matrix again, so there are no more bands than workers.
    let band = rows.div_ceil(workers.count_for(cost)).next_multiple_of(8);
    workers.for_chunks_costing(cost, to, band * columns, |at, to| {
        let rows = to.len() / columns;
        let left = &left[at / columns * inner..][..rows * inner];
        let (a, b, c) = (left.as_ptr(), right.as_ptr(), to.as_mut_ptr());
        let (k, n, one, zero) = (inner as isize, columns as isize, T::from_f64(1.0), T::zeroed());
        // SAFETY: each slice is a row-major matrix of the given dimensions.
        unsafe { gemm(rows, inner, columns, one, a, k, 1, b, n, 1, zero, c, n, 1) }
    });
}

/// Multiplies copies in `f32`, and rounds once.
fn halves<H>((to, left, right): Operands<'_, H>, shape: MatMulShape, workers: &Workers)
where
    [H]: HalfFloatSliceExt,
{
    // Allocate fallibly: a panic faults the stream, but a failed allocation aborts the process.
    let zeros = |len| bytemuck::try_zeroed_vec::<f32>(len).expect("no memory to widen a matrix");
    let [mut product, mut a, mut b] = [to.len(), left.len(), right.len()].map(zeros);
    left.convert_to_f32_slice(&mut a);
    right.convert_to_f32_slice(&mut b);
    bands(matrixmultiply::sgemm, (&mut product, &a, &b), shape, workers);
    to.convert_from_f32_slice(&product);
}
