//! The few built-in operations that real work needs.
//!
//! Each operation is queued at the call, on the current stream of its operands' device. Operands
//! are buffers, pinned buffers or views, all on one device. Integer arithmetic wraps.
//!
//! ```
//! # use gpu_futures::{Buffer, Result, ops};
//! # #[tokio::main] async fn main() -> Result<()> {
//! let x = Buffer::from_slice(&[1.0f32, 2.0, 3.0]).await?;
//! let mut squares = Buffer::zeros(3)?;
//! ops::multiply(&mut squares, &x, &x)?;
//! assert_eq!(ops::sum(&squares)?.await?, 14.0);
//! # Ok(()) }
//! ```

mod matmul;
mod reduction;

pub use matmul::{MatMulOptions, matmul, matmul_with, prepare_matmul};
pub use reduction::{Reduction, mean, sum};
use smallvec::SmallVec;

pub use crate::backend::MatMulShape;
use crate::backend::{BinaryOp, Scalar, Work};
use crate::completion::Completion;
use crate::device::allocation::Use;
use crate::error::Result;
use crate::memory::{Readable, Writable};
use crate::number::Number;

/// Queues `to[i] = left[i] + right[i]`.
///
/// # Errors
///
/// [`Error::LengthMismatch`](crate::Error::LengthMismatch) or
/// [`Error::DeviceMismatch`](crate::Error::DeviceMismatch).
pub fn add<T: Number>(
    to: &mut impl Writable<Element = T>,
    left: &impl Readable<Element = T>,
    right: &impl Readable<Element = T>,
) -> Result<Completion> {
    binary(BinaryOp::Add, to, left, right)
}

/// Queues `to[i] = left[i] * right[i]`.
///
/// # Errors
///
/// As [`add`].
pub fn multiply<T: Number>(
    to: &mut impl Writable<Element = T>,
    left: &impl Readable<Element = T>,
    right: &impl Readable<Element = T>,
) -> Result<Completion> {
    binary(BinaryOp::Multiply, to, left, right)
}

/// Queues `to[i] = from[i] * factor`.
///
/// # Errors
///
/// As [`add`].
pub fn scale<T: Number>(
    to: &mut impl Writable<Element = T>,
    from: &impl Readable<Element = T>,
    factor: T,
) -> Result<Completion> {
    let to = to.as_view_mut();
    let from = from.as_view();
    let work = Work::Scale { to: to.region(), from: from.region(), factor: Scalar::new(factor) };
    // SAFETY: these are the work's regions, and the target is borrowed mutably.
    unsafe { submit(&work, to.write(), &[from.read()]) }
}

fn binary<T: Number>(
    op: BinaryOp,
    to: &mut impl Writable<Element = T>,
    left: &impl Readable<Element = T>,
    right: &impl Readable<Element = T>,
) -> Result<Completion> {
    let to = to.as_view_mut();
    let left = left.as_view();
    let right = right.as_view();
    let work = Work::Binary { op, to: to.region(), left: left.region(), right: right.region() };
    // SAFETY: these are the work's regions, and the target is borrowed mutably.
    unsafe { submit(&work, to.write(), &[left.read(), right.read()]) }
}

/// Checks built-in work, and queues it on the current stream of its target's device.
///
/// # Safety
///
/// `to` and `operands` must cover the work's regions, and no one else may use the target during the
/// call.
unsafe fn submit(work: &Work<'_>, to: Use<'_>, operands: &[Use<'_>]) -> Result<Completion> {
    check(work, to, operands)?;
    let uses: SmallVec<[_; 3]> = operands.iter().copied().chain([to]).collect();
    // SAFETY: the caller's promise, and the check above.
    unsafe { to.allocation.device.current_stream().submit(work, &uses) }
}

fn check(work: &Work<'_>, to: Use<'_>, operands: &[Use<'_>]) -> Result<()> {
    for operand in operands {
        to.allocation.device.check_same(
            &operand.allocation.device,
            format_args!("an operand of {}", work.name()),
        )?;
    }
    work.check()
}
