//! The few built-in operations that real work needs.
//!
//! Each is queued at the call, on the current stream of its operands' device. Operands are
//! buffers, pinned buffers or views, all on one device. Integers wrap.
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

mod reduction;

pub use reduction::{Reduction, mean, sum};
use smallvec::SmallVec;

pub use crate::backend::MatMulShape;
use crate::backend::{BinaryOp, Scalar, Work};
use crate::completion::Completion;
use crate::device::Device;
use crate::device::allocation::Use;
use crate::error::Result;
use crate::memory::{Buffer, Readable, Writable};
use crate::number::{Float, Number};
use crate::offload;
use crate::stream::Stream;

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
    let (to, from) = (to.as_view_mut(), from.as_view());
    let work = Work::Scale { to: to.region(), from: from.region(), factor: Scalar::new(factor) };
    // SAFETY: these are the work's regions, and the target is borrowed mutably.
    unsafe { submit(&work, to.write(), &[from.read()]) }
}

/// Queues the product of two row-major matrices. Half-precision ones are summed in `f32`.
///
/// On CUDA the first product loads cuBLAS, which blocks: await [`prepare_matmul`] first.
///
/// # Errors
///
/// - [`Error::LengthMismatch`](crate::Error::LengthMismatch) if an operand does not fit `shape`.
/// - [`Error::Invalid`](crate::Error::Invalid) if a dimension is above `i32::MAX`.
/// - [`Error::DeviceMismatch`](crate::Error::DeviceMismatch).
/// - [`Error::LibraryMissing`](crate::Error::LibraryMissing) on CUDA without cuBLAS.
pub fn matmul<T: Float>(
    to: &mut impl Writable<Element = T>,
    left: &impl Readable<Element = T>,
    right: &impl Readable<Element = T>,
    shape: MatMulShape,
) -> Result<Completion> {
    let (to, left, right) = (to.as_view_mut(), left.as_view(), right.as_view());
    let work = Work::MatMul { to: to.region(), left: left.region(), right: right.region(), shape };
    // SAFETY: these are the work's regions, and the target is borrowed mutably.
    unsafe { submit(&work, to.write(), &[left.read(), right.read()]) }
}

/// Runs a small matrix product from a helper thread, so that it is not a worker that waits for
/// cuBLAS to load.
///
/// Like loading a kernel, this stalls every thread's launches until running kernels end. cuBLAS
/// loads further kernels as new types and shapes need them, unless `CUDA_MODULE_LOADING=EAGER`.
///
/// # Errors
///
/// [`Error::LibraryMissing`](crate::Error::LibraryMissing) on CUDA without cuBLAS.
///
/// # Cancel safety
///
/// Starts at the first poll. Once started, it finishes even if the future is dropped.
pub async fn prepare_matmul(device: &Device) -> Result<()> {
    const SIDE: usize = 64;
    let device = device.clone();
    let product = move || {
        Stream::new(&device)?.in_scope(|| {
            let (mut to, from) = (Buffer::<f32>::zeros(SIDE * SIDE)?, Buffer::zeros(SIDE * SIDE)?);
            matmul(&mut to, &from, &from, MatMulShape { rows: SIDE, inner: SIDE, columns: SIDE })
        })
    };
    offload::run(product).await?.await
}

fn binary<T: Number>(
    op: BinaryOp,
    to: &mut impl Writable<Element = T>,
    left: &impl Readable<Element = T>,
    right: &impl Readable<Element = T>,
) -> Result<Completion> {
    let (to, left, right) = (to.as_view_mut(), left.as_view(), right.as_view());
    let work = Work::Binary { op, to: to.region(), left: left.region(), right: right.region() };
    // SAFETY: these are the work's regions, and the target is borrowed mutably.
    unsafe { submit(&work, to.write(), &[left.read(), right.read()]) }
}

/// Checks built-in work, and queues it on the current stream of its target's device.
///
/// # Safety
///
/// The uses cover the work's regions, and nobody else uses the target during the call.
unsafe fn submit(work: &Work<'_>, to: Use<'_>, operands: &[Use<'_>]) -> Result<Completion> {
    let device = &to.allocation.device;
    for operand in operands {
        let what = format_args!("an operand of {}", work.name());
        device.check_same(&operand.allocation.device, what)?;
    }
    work.check()?;
    let uses: SmallVec<[_; 3]> = operands.iter().copied().chain([to]).collect();
    // SAFETY: the caller's promise, and the checks above.
    unsafe { device.current_stream().submit(work, &uses) }
}
