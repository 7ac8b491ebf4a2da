//! Divides matrix products among the CPU's workers.

mod product;

use half::{bf16, f16};
use product::{Matrix, Product};

use super::workers::Workers;
use crate::backend::{ElementType, Gemm, MatMulShape, MatrixLayout, Region};

/// The size of the tiles of a product that the workers share. `gemm` picks its order of additions by
/// a tile's shape, so the size is fixed to keep results independent of the number of workers.
const TILE_ROWS: usize = 256;
const TILE_COLUMNS: usize = 384;
/// The fewest rows in a band of weights, and the most bands. See [`one_row`].
const MIN_BAND: usize = 64;
const MAX_BANDS: usize = 32;

/// Computes a batch of matrix products. `operands` are the products, the left matrices and the
/// right matrices.
///
/// # Safety
///
/// The operands are host memory, and belong to work that has been checked and whose turn to run has
/// come.
pub(crate) unsafe fn multiply(operands: [Region; 3], gemm: &Gemm, workers: &Workers) {
    let Gemm { shape: MatMulShape { rows, inner, columns }, batch, alpha, beta, .. } = *gemm;
    let element = operands[0].element;
    // `Workers` measures cost in bytes copied. A core does several multiplications in the time that
    // it takes to copy one byte, but a product with few rows is limited by reading its operands.
    let multiplications = (batch * rows * columns).saturating_mul(inner);
    let cost = (multiplications / 4).max(operands[1].byte_len().max(operands[2].byte_len()));
    let has_bands = rows == 1 && batch == 1 && inner > MIN_BAND && !gemm.right.is_transposed;
    let whole = Tile { operands, gemm, matrix: 0, row: 0, column: 0, shape: gemm.shape };
    match element {
        ElementType::F32 if has_bands => {
            // SAFETY: the caller's promise.
            return unsafe { one_row(&whole, alpha as f32, beta as f32, workers) };
        }
        // SAFETY: the caller's promise.
        ElementType::F64 if has_bands => return unsafe { one_row(&whole, alpha, beta, workers) },
        _ => {}
    }

    let down = rows.div_ceil(TILE_ROWS);
    let across = columns.div_ceil(TILE_COLUMNS);
    workers.for_each(batch * down * across, cost, |index| {
        let row = index / across % down * TILE_ROWS;
        let column = index % across * TILE_COLUMNS;
        let shape = MatMulShape {
            rows: TILE_ROWS.min(rows - row),
            inner,
            columns: TILE_COLUMNS.min(columns - column),
        };
        let tile = Tile { operands, gemm, matrix: index / (down * across), row, column, shape };
        match element {
            // SAFETY: the caller's promise, and no two tiles share an element of the product.
            ElementType::F16 => unsafe { tile.product::<f16>().run_in_f32(alpha, beta) },
            // SAFETY: as above.
            ElementType::Bf16 => unsafe { tile.product::<bf16>().run_in_f32(alpha, beta) },
            // SAFETY: as above.
            ElementType::F32 => unsafe { tile.product().run(alpha as f32, beta as f32) },
            // SAFETY: as above.
            ElementType::F64 => unsafe { tile.product().run(alpha, beta) },
            _ => unreachable!("checked work multiplies only floats"),
        }
    });
}

/// Multiplies one row by row-major weights. Each worker takes a band of whole rows of the weights,
/// which is much faster to read than a tile's columns. The bands' results are then added.
///
/// # Safety
///
/// The contract of [`multiply`] holds, and the operands have elements of type `T`.
unsafe fn one_row<T>(whole: &Tile<'_>, alpha: T, beta: T, workers: &Workers)
where
    T: Copy + From<u8> + PartialEq + Send + 'static,
{
    let MatMulShape { inner, columns, .. } = whole.shape;
    let band = inner.div_ceil(MAX_BANDS).max(MIN_BAND);
    let count = inner.div_ceil(band);
    let dense = |start, leading| Matrix { start, leading, is_transposed: false };
    let mut parts = vec![T::from(0); count * columns];
    let cost = whole.operands[2].byte_len();
    workers.for_chunks_costing(cost, &mut parts, columns, |offset, part| {
        let start = offset / columns * band;
        let Product { left, right, .. } = whole.product();
        let product = Product {
            to: dense(part.as_mut_ptr(), columns),
            left: left.starting_at(0, start),
            right: right.starting_at(start, 0),
            shape: MatMulShape { rows: 1, inner: band.min(inner - start), columns },
        };
        // SAFETY: the caller's promise, and `part` is this worker's own.
        unsafe { product.run(T::from(1), T::from(0)) };
    });
    let mut ones = [T::from(1); MAX_BANDS];
    let sum = Product {
        to: whole.product().to,
        left: dense(ones.as_mut_ptr(), count),
        right: dense(parts.as_mut_ptr(), columns),
        shape: MatMulShape { rows: 1, inner: count, columns },
    };
    // SAFETY: the caller's promise covers the target, and the other two matrices are locals.
    unsafe { sum.run(alpha, beta) };
}

/// A rectangle of one product of a batch.
struct Tile<'a> {
    operands: [Region; 3],
    gemm: &'a Gemm,
    /// The index of the product in the batch.
    matrix: usize,
    row: usize,
    column: usize,
    shape: MatMulShape,
}

impl Tile<'_> {
    fn product<T>(&self) -> Product<T> {
        let matrix = |region: Region, layout: MatrixLayout| Matrix {
            start: region.pointer::<T>().wrapping_add(self.matrix * layout.stride),
            leading: layout.leading,
            is_transposed: layout.is_transposed,
        };
        let [to, left, right] = self.operands;
        Product {
            to: matrix(to, self.gemm.to).starting_at(self.row, self.column),
            left: matrix(left, self.gemm.left).starting_at(self.row, 0),
            right: matrix(right, self.gemm.right).starting_at(0, self.column),
            shape: self.shape,
        }
    }
}
