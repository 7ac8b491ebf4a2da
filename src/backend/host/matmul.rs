//! Matrix products on the CPU, through the `gemm` crate.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::workers::Workers;
use crate::backend::{ElementType, Gemm, MatMulShape, MatrixLayout, Region};

/// The size of the tiles of a product that the workers share. `gemm` picks its order of additions by
/// a tile's shape, so the size is fixed to keep results independent of the number of workers.
const TILE_ROWS: usize = 256;
const TILE_COLUMNS: usize = 384;
/// How much of the inner dimension is converted from half precision at a time, so that the converted
/// blocks stay in the processor's cache.
const BLOCK_DEPTH: usize = 128;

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

/// The elements of a matrix in memory. The matrix's size is kept elsewhere.
struct Matrix<T> {
    start: *mut T,
    leading: usize,
    is_transposed: bool,
}

impl<T> Matrix<T> {
    /// Returns the distances in elements to the next row and to the next column.
    fn strides(&self) -> [usize; 2] {
        if self.is_transposed { [1, self.leading] } else { [self.leading, 1] }
    }

    /// Returns the part of the matrix that starts at the given element.
    fn starting_at(&self, row: usize, column: usize) -> Self {
        let [down, across] = self.strides();
        Self { start: self.start.wrapping_add(row * down + column * across), ..*self }
    }

    /// Converts the first `rows` by `columns` elements into `wide`, and returns the copy.
    ///
    /// # Safety
    ///
    /// Those elements are readable.
    unsafe fn widen(&self, rows: usize, columns: usize, wide: &mut [f32]) -> Matrix<f32>
    where
        [T]: HalfFloatSliceExt,
    {
        let leading = if self.is_transposed { rows } else { columns };
        for (index, wide) in wide[..rows * columns].chunks_mut(leading).enumerate() {
            let start = self.start.wrapping_add(index * self.leading);
            // SAFETY: the caller's promise.
            unsafe { std::slice::from_raw_parts(start, leading) }.convert_to_f32_slice(wide);
        }
        Matrix { start: wide.as_mut_ptr(), leading, is_transposed: self.is_transposed }
    }
}

/// The operands of `to = alpha × left × right + beta × to`. The product is never transposed.
struct Product<T> {
    to: Matrix<T>,
    left: Matrix<T>,
    right: Matrix<T>,
    shape: MatMulShape,
}

impl<T: Default + PartialEq + 'static> Product<T> {
    /// Computes the product in `T`, which is `f32` or `f64`.
    ///
    /// # Safety
    ///
    /// `left` and `right` are readable, and nothing else accesses `to`.
    unsafe fn run(&self, alpha: T, beta: T) {
        let Self { to, left, right, shape } = self;
        let [[to_down, to_across], [left_down, left_across], [right_down, right_across]] =
            [to, left, right].map(|matrix| matrix.strides().map(usize::cast_signed));
        let reads_target = beta != T::default();
        // SAFETY: the caller's promise. `gemm` takes the target's factor first.
        unsafe {
            gemm::gemm(
                shape.rows,
                shape.columns,
                shape.inner,
                to.start,
                to_across,
                to_down,
                reads_target,
                left.start,
                left_across,
                left_down,
                right.start,
                right_across,
                right_down,
                beta,
                alpha,
                false,
                false,
                false,
                gemm::Parallelism::None,
            );
        }
    }
}

impl<T> Product<T>
where
    [T]: HalfFloatSliceExt,
{
    /// Computes a half-precision product in `f32`, so that each result is rounded to half precision
    /// only once.
    ///
    /// # Safety
    ///
    /// The conditions of [`run`](Self::run) hold.
    unsafe fn run_in_f32(&self, alpha: f64, beta: f64) {
        let MatMulShape { rows, inner, columns } = self.shape;
        let depth = inner.min(BLOCK_DEPTH);
        let mut sums = vec![0.0; rows * columns];
        let mut left = vec![0.0; rows * depth];
        let mut right = vec![0.0; depth * columns];
        if beta != 0.0 {
            // SAFETY: the caller's promise.
            unsafe { self.to.widen(rows, columns, &mut sums) };
        }
        for start in (0..inner).step_by(depth) {
            let inner = depth.min(inner - start);
            let block = Product {
                to: Matrix { start: sums.as_mut_ptr(), leading: columns, is_transposed: false },
                // SAFETY: the caller's promise.
                left: unsafe { self.left.starting_at(0, start).widen(rows, inner, &mut left) },
                // SAFETY: the caller's promise.
                right: unsafe {
                    self.right.starting_at(start, 0).widen(inner, columns, &mut right)
                },
                shape: MatMulShape { rows, inner, columns },
            };
            // SAFETY: the three matrices lie in the three vectors.
            unsafe { block.run(alpha as f32, if start == 0 { beta as f32 } else { 1.0 }) };
        }
        for (row, sums) in sums.chunks(columns).enumerate() {
            let start = self.to.starting_at(row, 0).start;
            // SAFETY: the caller's promise.
            unsafe { std::slice::from_raw_parts_mut(start, columns) }.convert_from_f32_slice(sums);
        }
    }
}
