//! The parameters of the built-in operations.

use super::{ElementType, Region, Scalar};

/// What a random fill draws. Each scalar has the type of the elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Distribution {
    /// Floats in `low..high`.
    #[non_exhaustive]
    Uniform {
        /// The least value, which is finite.
        low: Scalar,
        /// The bound that is never drawn, which is finite and above `low`.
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

/// How many partial sums a sum of `len` elements makes.
///
/// It follows from the length alone, which makes a sum repeatable. The cap is about as many blocks
/// as a large GPU runs at once; it rises only to keep the words of integer sums from overflowing.
pub(crate) fn partial_sums(len: usize) -> usize {
    len.div_ceil(1 << 14).clamp(1, 1024).max(len.div_ceil(1 << 30))
}

/// The type and length of the region that a sum of `from` writes.
pub(crate) fn sum_target(from: &Region) -> (ElementType, usize) {
    match from.element.float_limit() {
        Some(_) => (ElementType::F64, partial_sums(from.len)),
        None => (ElementType::I64, 2 * partial_sums(from.len)),
    }
}
