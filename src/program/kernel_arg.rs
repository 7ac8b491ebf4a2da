//! The arguments of a user's kernel in a program.

use super::draft::Draft;
use super::expr::{Expr, Value};
use crate::backend::Scalar;
use crate::element::Element;

/// An argument of a user's kernel in a program. See
/// [`ProgramBuilder::kernel`](super::ProgramBuilder::kernel).
#[derive(Clone, Copy, Debug)]
pub struct KernelArg<'p>(pub(super) Given<'p>);

#[derive(Clone, Copy, Debug)]
pub(super) enum Given<'p> {
    Read(&'p Draft, usize),
    Write(usize),
    Value(&'p Draft, usize),
    Scalar(Scalar),
    Null,
}

impl<'p> KernelArg<'p> {
    /// The elements of an expression, as a `const T*` or a `&[T]`.
    pub fn read<T: Value>(value: Expr<'p, T>) -> Self {
        Self(Given::Read(value.draft, value.node))
    }

    /// An output buffer of `len` elements that starts as zeros, as a `T*` or a `&mut [T]`.
    pub fn write(len: usize) -> Self {
        Self(Given::Write(len))
    }

    /// One of the program's [parameters](super::ProgramBuilder::parameter), by value.
    pub fn parameter<T: Value>(parameter: Expr<'p, T>) -> Self {
        Self(Given::Value(parameter.draft, parameter.node))
    }

    /// A number that is the same in every run, by value.
    pub fn constant(value: impl Element) -> Self {
        Self(Given::Scalar(Scalar::new(value)))
    }

    /// A null pointer, or `None` for an `Option` of a slice.
    pub fn null() -> Self {
        Self(Given::Null)
    }
}
