//! The parameters of the built-in operations.

use super::{ElementType, Region, Scalar};

/// The distribution that a random fill draws from. Each scalar has the same type as the elements
/// that are filled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Distribution {
    /// Floats in `low..high`.
    #[non_exhaustive]
    Uniform {
        /// The least value, which is finite.
        low: Scalar,
        /// The exclusive upper bound, which is finite and above `low`.
        high: Scalar,
    },
    /// Normally distributed floats.
    #[non_exhaustive]
    Normal {
        /// The mean, which is finite.
        mean: Scalar,
        /// The standard deviation, which is finite and not negative.
        std: Scalar,
    },
    /// Integers in `low..=high`.
    #[non_exhaustive]
    Integers {
        /// The least value.
        low: Scalar,
        /// The greatest value, which is not below `low`.
        high: Scalar,
    },
}

/// An elementwise operation on two numbers. Integers wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BinaryOp {
    /// `left + right`.
    Add,
    /// `left * right`.
    Multiply,
}

/// The dimensions of a matrix product: `rows × inner` times `inner × columns` gives
/// `rows × columns`. Each is at most `i32::MAX`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatMulShape {
    /// The rows of the left matrix, and of the product.
    pub rows: usize,
    /// The columns of the left matrix, and the rows of the right one.
    pub inner: usize,
    /// The columns of the right matrix, and of the product.
    pub columns: usize,
}

impl MatMulShape {
    /// Returns the number of rows and columns of an operand as it is stored in memory. `operand` is
    /// 0 for the product, 1 for the left matrix and 2 for the right matrix.
    pub(crate) fn stored_size(self, operand: usize, is_transposed: bool) -> [usize; 2] {
        let Self { rows, inner, columns } = self;
        let [down, across] = [[rows, columns], [rows, inner], [inner, columns]][operand];
        if is_transposed { [across, down] } else { [down, across] }
    }
}

/// A batch of `to = alpha × left × right + beta × to`. The batch size and each dimension are
/// between 1 and `i32::MAX`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Gemm {
    /// The dimensions of one product, after any transposes.
    pub shape: MatMulShape,
    /// The factor of the product.
    pub alpha: f64,
    /// The factor of the target. If it is 0, the target is not read.
    pub beta: f64,
    /// The number of products.
    pub batch: usize,
    /// The layout of the targets, which are not transposed and share no element.
    pub to: MatrixLayout,
    /// The layout of the left matrices.
    pub left: MatrixLayout,
    /// The layout of the right matrices.
    pub right: MatrixLayout,
}

/// Where the row-major matrices of a batch lie in their region, counted in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct MatrixLayout {
    /// Whether each stored row is a column of the matrix.
    pub is_transposed: bool,
    /// The distance from the start of one stored row to the start of the next. It is at least a
    /// row's length, and at most `i32::MAX`.
    pub leading: usize,
    /// The distance from the start of one matrix to the start of the next.
    pub stride: usize,
}

impl Gemm {
    /// Returns the layout and the stored `[rows, columns]` of `to`, `left` and `right`, in that
    /// order.
    pub fn stored(&self) -> [(MatrixLayout, [usize; 2]); 3] {
        let layouts = [self.to, self.left, self.right];
        std::array::from_fn(|at| {
            (layouts[at], self.shape.stored_size(at, layouts[at].is_transposed))
        })
    }
}

/// The shape of a strided copy of rows, counted in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Copy2d {
    /// How many rows are copied.
    pub rows: usize,
    /// The length of each row.
    pub columns: usize,
    /// The distance between the starts of two consecutive rows of the target. It is at least
    /// `columns`.
    pub to_pitch: usize,
    /// The distance between the starts of two consecutive rows of the source. If it is 0, the same
    /// source row is copied to every target row.
    pub from_pitch: usize,
}

/// One range of a [`Work::CopyRanges`](super::Work::CopyRanges), counted in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CopyRange {
    /// The start of the range in the target.
    pub to: usize,
    /// The start of the range in the source.
    pub from: usize,
    /// The length of the range, which is not zero.
    pub len: usize,
}

impl CopyRange {
    /// The maximum number of ranges in one piece of work. This many ranges fit into the 4 KiB of a
    /// kernel's parameters.
    pub const MAX_COUNT: usize = 128;
}

/// Returns the number of partial sums that a sum of `len` elements produces.
///
/// The number depends only on the length, which makes a sum repeatable. The cap of 1024 is about as
/// many blocks as a large GPU runs at once. The number exceeds the cap only where the 64-bit words
/// of an integer partial sum could otherwise overflow.
fn partial_sums(len: usize) -> usize {
    len.div_ceil(1 << 14).clamp(1, 1024).max(len.div_ceil(1 << 30))
}

/// The type and length of the region that a sum of `from` writes.
pub(crate) fn sum_target(from: &Region) -> (ElementType, usize) {
    match from.element.float_limit() {
        Some(_) => (ElementType::F64, partial_sums(from.len)),
        None => (ElementType::I64, 2 * partial_sums(from.len)),
    }
}
