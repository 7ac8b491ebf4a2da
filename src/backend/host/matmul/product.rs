//! One matrix product on one thread, through the `gemm` crate.

use half::slice::HalfFloatSliceExt;

use crate::backend::MatMulShape;

/// How much of the inner dimension is converted from half precision at a time, so that the converted
/// blocks stay in the processor's cache.
const BLOCK_DEPTH: usize = 128;

/// The elements of a matrix in memory. The matrix's size is kept elsewhere.
pub(super) struct Matrix<T> {
    pub(super) start: *mut T,
    pub(super) leading: usize,
    pub(super) is_transposed: bool,
}

impl<T> Matrix<T> {
    /// Returns the distances in elements to the next row and to the next column.
    fn strides(&self) -> [usize; 2] {
        if self.is_transposed { [1, self.leading] } else { [self.leading, 1] }
    }

    /// Returns the part of the matrix that starts at the given element.
    pub(super) fn starting_at(&self, row: usize, column: usize) -> Self {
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
pub(super) struct Product<T> {
    pub(super) to: Matrix<T>,
    pub(super) left: Matrix<T>,
    pub(super) right: Matrix<T>,
    pub(super) shape: MatMulShape,
}

impl<T: From<u8> + PartialEq + 'static> Product<T> {
    /// Computes the product in `T`, which is `f32` or `f64`.
    ///
    /// # Safety
    ///
    /// `left` and `right` are readable, and nothing else accesses `to`.
    pub(super) unsafe fn run(&self, alpha: T, beta: T) {
        let Self { to, left, right, shape } = self;
        let [[to_down, to_across], [left_down, left_across], [right_down, right_across]] =
            [to, left, right].map(|matrix| matrix.strides().map(usize::cast_signed));
        let reads_target = beta != T::from(0);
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
    pub(super) unsafe fn run_in_f32(&self, alpha: f64, beta: f64) {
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
