//! Expressions, and the operators that combine them.

use std::marker::PhantomData;
use std::{fmt, ops};

use super::draft::Draft;
use super::ir::{Ir, NodeSource};
use crate::backend::Scalar;
use crate::backend::fused::{Binary, Operation, Unary};
use crate::element::Element;
use crate::error::Result;

/// A type that a program computes in: `bool`, or a [`Numeric`].
pub trait Value: Element {}

/// `i32`, `i64`, or a [`Real`]. Integer arithmetic wraps, and integer division by zero gives zero.
pub trait Numeric: Value {}

/// `f32` or `f64`.
pub trait Real: Numeric {}

impl Value for bool {}
impl Real for f32 {}
impl Real for f64 {}

/// An array within a program that is being built. An array of one element is a scalar, and
/// combines with an array of any length.
///
/// Numbers have `+`, `-`, `*` and `/`, and conditions have `&`, `|` and `!`. Types never mix:
///
/// ```compile_fail,E0277
/// let builder = gpu_futures::program::Program::builder();
/// builder.input::<f32>("x", 4) + builder.input::<f64>("y", 4);
/// ```
#[derive(Clone, Copy)]
#[must_use]
pub struct Expr<'p, T> {
    pub(super) draft: &'p Draft,
    pub(super) node: usize,
    element: PhantomData<T>,
}

mod sealed {
    pub trait Lower<T> {
        fn lower(self, draft: &super::Draft) -> usize;
    }
}

/// An [`Expr`] of `T`, or a plain `T` as a constant.
pub trait Operand<T>: sealed::Lower<T> {}

impl<T: Value> Operand<T> for T {}
impl<T: Value> sealed::Lower<T> for T {
    fn lower(self, draft: &Draft) -> usize {
        Expr::constant(draft, self).node
    }
}

impl<T: Value> Operand<T> for Expr<'_, T> {}
impl<T: Value> sealed::Lower<T> for Expr<'_, T> {
    fn lower(self, draft: &Draft) -> usize {
        draft.own(self.draft, self.node)
    }
}

impl<'p, T: Value> Expr<'p, T> {
    pub(super) fn constant(draft: &'p Draft, value: T) -> Self {
        Self::new(draft, |ir| ir.push(NodeSource::Constant(Scalar::new(value)), T::TYPE, 1))
    }

    pub(super) fn new(draft: &'p Draft, add: impl FnOnce(&mut Ir) -> Result<usize>) -> Self {
        Self { draft, node: draft.edit(add), element: PhantomData }
    }

    fn apply<U: Value>(self, operation: Operation) -> Expr<'p, U> {
        Expr::new(self.draft, |ir| ir.apply(operation, U::TYPE))
    }

    fn unary<U: Value>(self, op: Unary) -> Expr<'p, U> {
        self.apply(Operation::Unary(op, self.node))
    }

    fn binary<U: Value>(self, op: Binary, other: impl Operand<T>) -> Expr<'p, U> {
        self.apply(Operation::Binary(op, [self.node, other.lower(self.draft)]))
    }

    fn reversed<U: Value>(self, op: Binary, other: impl Operand<T>) -> Expr<'p, U> {
        self.apply(Operation::Binary(op, [other.lower(self.draft), self.node]))
    }

    /// Converts each element as Rust's `as` does. In a cast to `bool`, every number but zero is
    /// `true`.
    pub fn cast<U: Value>(self) -> Expr<'p, U> {
        self.unary(Unary::Cast)
    }
}

impl<'p, T: Numeric> Expr<'p, T> {
    /// The absolute values.
    pub fn abs(self) -> Self {
        self.unary(Unary::Abs)
    }

    /// The lesser of each pair of elements. If one element is NaN, the result is the other element.
    pub fn min(self, other: impl Operand<T>) -> Self {
        self.binary(Binary::Min, other)
    }

    /// The greater of each pair of elements. If one element is NaN, the result is the other
    /// element.
    pub fn max(self, other: impl Operand<T>) -> Self {
        self.binary(Binary::Max, other)
    }

    /// `self < other`.
    pub fn lt(self, other: impl Operand<T>) -> Expr<'p, bool> {
        self.binary(Binary::Less, other)
    }

    /// `self <= other`.
    pub fn le(self, other: impl Operand<T>) -> Expr<'p, bool> {
        self.binary(Binary::LessOrEqual, other)
    }

    /// `self > other`.
    pub fn gt(self, other: impl Operand<T>) -> Expr<'p, bool> {
        self.reversed(Binary::Less, other)
    }

    /// `self >= other`.
    pub fn ge(self, other: impl Operand<T>) -> Expr<'p, bool> {
        self.reversed(Binary::LessOrEqual, other)
    }

    /// `self == other`.
    pub fn eq(self, other: impl Operand<T>) -> Expr<'p, bool> {
        self.binary(Binary::Equal, other)
    }

    /// `self != other`.
    pub fn ne(self, other: impl Operand<T>) -> Expr<'p, bool> {
        !self.eq(other)
    }

    /// The sum of all elements, as a scalar. Floats are added up as `f64`.
    pub fn sum(self) -> Self {
        Self::new(self.draft, |ir| ir.sum(self.node))
    }
}

impl<T: Real> Expr<'_, T> {
    /// e to the power of each element.
    pub fn exp(self) -> Self {
        self.unary(Unary::Exp)
    }

    /// The natural logarithms.
    pub fn log(self) -> Self {
        self.unary(Unary::Log)
    }

    /// The square roots.
    pub fn sqrt(self) -> Self {
        self.unary(Unary::Sqrt)
    }

    /// The hyperbolic tangents.
    pub fn tanh(self) -> Self {
        self.unary(Unary::Tanh)
    }
}

impl<'p> Expr<'p, bool> {
    /// Returns `yes` where this condition is true, and `no` elsewhere. Both operands are computed.
    pub fn select<T: Value>(self, yes: impl Operand<T>, no: impl Operand<T>) -> Expr<'p, T> {
        self.apply(Operation::Select([self.node, yes.lower(self.draft), no.lower(self.draft)]))
    }
}

macro_rules! arithmetic {
    ($($op:ident $method:ident),*) => {$(
        impl<T: Numeric, Other: Operand<T>> ops::$op<Other> for Expr<'_, T> {
            type Output = Self;

            fn $method(self, other: Other) -> Self {
                self.binary(Binary::$op, other)
            }
        }
        arithmetic!($op $method for i32 i64 f32 f64);
    )*};
    ($op:ident $method:ident for $($ty:ty)*) => {$(
        impl<'p> ops::$op<Expr<'p, $ty>> for $ty {
            type Output = Expr<'p, $ty>;

            fn $method(self, other: Self::Output) -> Self::Output {
                other.reversed(Binary::$op, self)
            }
        }
    )*};
}

macro_rules! numbers {
    ($($ty:ty)*) => {$(
        impl Value for $ty {}
        impl Numeric for $ty {}
    )*};
}

arithmetic!(Add add, Sub sub, Mul mul, Div div);
numbers!(i32 i64 f32 f64);

impl<T: Numeric> ops::Neg for Expr<'_, T> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(Unary::Neg)
    }
}

impl ops::Not for Expr<'_, bool> {
    type Output = Self;

    fn not(self) -> Self {
        self.select(false, true)
    }
}

impl<Other: Operand<bool>> ops::BitAnd<Other> for Expr<'_, bool> {
    type Output = Self;

    fn bitand(self, other: Other) -> Self {
        self.select(other, false)
    }
}

impl<Other: Operand<bool>> ops::BitOr<Other> for Expr<'_, bool> {
    type Output = Self;

    fn bitor(self, other: Other) -> Self {
        self.select(true, other)
    }
}

impl<T: Value> fmt::Debug for Expr<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Expr<{}>(node {})", T::TYPE, self.node)
    }
}
