//! Matrix products on the CPU.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::workers::Workers;
use crate::backend::{ElementType, Gemm, MatMulShape, MatrixLayout, Region};

/// The signature of `matrixmultiply`'s routines. The parameters are the three dimensions, alpha,
/// the two input matrices with their strides, beta, and the product with its strides.
#[rustfmt::skip]
type Routine<T> = unsafe fn(
    usize, usize, usize, T, *const T, isize, isize, *const T, isize, isize, T, *mut T, isize, isize,
);

/// Computes a batch of matrix products. `operands` are the products, the left matrices and the
/// right matrices.
///
/// # Safety
///
/// The operands are host memory, and belong to work that has been checked and whose turn to run has
/// come.
pub(crate) unsafe fn multiply(operands: [Region; 3], gemm: &Gemm, workers: &Workers) {
    let [to, ..] = operands;
    let run = match to.element {
        ElementType::F16 => halves::<f16>,
        ElementType::Bf16 => halves::<bf16>,
        ElementType::F32 => singles,
        ElementType::F64 => doubles,
        _ => unreachable!("checked work multiplies only floats"),
    };
    // SAFETY: the caller's promise.
    unsafe { run(operands, gemm, workers) }
}

unsafe fn singles(operands: [Region; 3], gemm: &Gemm, workers: &Workers) {
    // SAFETY: the promise of `multiply`.
    unsafe {
        bands(matrixmultiply::sgemm, [gemm.alpha as f32, gemm.beta as f32], operands, gemm, workers)
    }
}

unsafe fn doubles(operands: [Region; 3], gemm: &Gemm, workers: &Workers) {
    // SAFETY: the promise of `multiply`.
    unsafe { bands(matrixmultiply::dgemm, [gemm.alpha, gemm.beta], operands, gemm, workers) }
}

/// Splits each product into bands of rows or columns, and divides the bands among the workers. The
/// terms of each element are added in the same order however the product is split.
///
/// # Safety
///
/// The contract of [`multiply`] holds, and the regions have elements of type `T`.
unsafe fn bands<T: Copy + Sync>(
    routine: Routine<T>,
    [alpha, beta]: [T; 2],
    all: [Region; 3],
    gemm: &Gemm,
    workers: &Workers,
) {
    let Gemm { shape: MatMulShape { rows, inner, columns }, batch, .. } = *gemm;
    // `Workers` measures cost in bytes copied, and a core does several multiplications in the time
    // that it takes to copy one byte.
    let cost = (batch * rows * columns).saturating_mul(inner) / 4;
    // Every band packs the whole of the operand that is not split. To keep that cheap, split the
    // larger operand and use few bands.
    let splits_rows = rows >= columns;
    let side = rows.max(columns);
    let band = side.div_ceil(workers.count_for(cost).div_ceil(batch)).next_multiple_of(16);
    let count = side.div_ceil(band);
    workers.for_each(batch * count, cost, |index| {
        let matrix = index / count;
        let start = index % count * band;
        let len = band.min(side - start);
        let (row, m, column, n) =
            if splits_rows { (start, len, 0, columns) } else { (0, rows, start, len) };
        let locate = |region: Region, layout: MatrixLayout, row: usize, column: usize| {
            let [down, right] =
                if layout.is_transposed { [1, layout.leading] } else { [layout.leading, 1] };
            let at = matrix * layout.stride + row * down + column * right;
            (region.pointer::<T>().wrapping_add(at), down as isize, right as isize)
        };
        let (c, rsc, csc) = locate(all[0], gemm.to, row, column);
        let (a, rsa, csa) = locate(all[1], gemm.left, row, 0);
        let (b, rsb, csb) = locate(all[2], gemm.right, 0, column);
        // SAFETY: each matrix lies within its region, and no two bands share an element of `c`.
        unsafe { routine(m, inner, n, alpha, a, rsa, csa, b, rsb, csb, beta, c, rsc, csc) }
    });
}

/// Multiplies half-precision matrices, one product at a time. The operands are converted to `f32`
/// copies, so each result is rounded to half precision only once.
unsafe fn halves<H: bytemuck::Pod>(all: [Region; 3], gemm: &Gemm, workers: &Workers)
where
    [H]: HalfFloatSliceExt,
{
    let stored = gemm.stored();
    // Allocate fallibly: a panic faults the stream, but a failed allocation aborts the process.
    let zeros = |len| bytemuck::try_zeroed_vec::<f32>(len).expect("no memory to widen a matrix");
    let mut wide = stored.map(|(_, [rows, columns])| zeros(rows * columns));
    let [to, left, right] = stored.map(|(layout, [_, leading])| MatrixLayout { leading, ..layout });
    let dense = Gemm { batch: 1, to, left, right, ..*gemm };
    for matrix in 0..gemm.batch {
        let row = |operand: usize, row: usize| {
            let (layout, [_, columns]) = stored[operand];
            all[operand].narrow(matrix * layout.stride + row * layout.leading, columns)
        };
        for (operand, wide) in wide.iter_mut().enumerate().skip(usize::from(gemm.beta == 0.0)) {
            for (index, wide) in wide.chunks_mut(stored[operand].1[1]).enumerate() {
                // SAFETY: the promise of `multiply`.
                unsafe { row(operand, index).slice::<H>() }.convert_to_f32_slice(wide);
            }
        }
        let regions = wide.each_mut().map(|wide| {
            Region::new(wide.as_mut_ptr().expose_provenance() as u64, wide.len(), ElementType::F32)
        });
        // SAFETY: each vector holds one matrix with no gaps, as `dense` says.
        unsafe { singles(regions, &dense, workers) };
        for (index, wide) in wide[0].chunks(gemm.shape.columns).enumerate() {
            // SAFETY: the promise of `multiply`.
            unsafe { row(0, index).slice_mut::<H>() }.convert_from_f32_slice(wide);
        }
    }
}
