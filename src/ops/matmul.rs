//! Matrix products.

use super::{check, submit};
use crate::backend::{Gemm, MatMulShape, MatrixLayout, Scalar, Work};
use crate::completion::Completion;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::memory::{Buffer, Readable, Writable};
use crate::number::Float;
use crate::stream::Stream;
use crate::util::offload;

/// The layout of the matrices of [`matmul_with`], and the scaling of their product. All distances
/// are in elements.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct MatMulOptions {
    /// This array and the next two have one entry each for the target, the left matrix and the
    /// right matrix, in that order.
    transposes: [bool; 3],
    leading: Option<[usize; 3]>,
    strides: Option<[usize; 3]>,
    alpha: f64,
    beta: f64,
    batch: usize,
}

impl Default for MatMulOptions {
    fn default() -> Self {
        Self::new()
    }
}

impl MatMulOptions {
    /// Returns the options for a single plain product, as in [`matmul`].
    pub const fn new() -> Self {
        let transposes = [false; 3];
        Self { transposes, leading: None, strides: None, alpha: 1.0, beta: 0.0, batch: 1 }
    }

    /// The left matrix is stored as `inner × rows`.
    pub const fn transpose_left(mut self) -> Self {
        self.transposes[1] = true;
        self
    }

    /// The right matrix is stored as `columns × inner`.
    pub const fn transpose_right(mut self) -> Self {
        self.transposes[2] = true;
        self
    }

    /// Sets the distance from the start of each stored row to the start of the next. The default is
    /// the row's length.
    pub const fn leading_dimensions(self, to: usize, left: usize, right: usize) -> Self {
        Self { leading: Some([to, left, right]), ..self }
    }

    /// Multiplies the product by `alpha`, which is rounded to `f32` unless the elements are `f64`.
    pub const fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Adds `beta` times the target's previous contents. With 0, the default, the target is not
    /// read.
    pub const fn beta(self, beta: f64) -> Self {
        Self { beta, ..self }
    }

    /// Computes a batch of `count` products.
    pub const fn batch(self, count: usize) -> Self {
        Self { batch: count, ..self }
    }

    /// Sets the distance from the start of each matrix of a batch to the start of the next. The
    /// default is the number of stored rows times the leading dimension. An operand with a stride
    /// of 0 is shared by all products.
    pub const fn batch_strides(self, to: usize, left: usize, right: usize) -> Self {
        Self { strides: Some([to, left, right]), ..self }
    }

    fn resolve(self, shape: MatMulShape) -> Gemm {
        let Self { alpha, beta, batch, .. } = self;
        let [to, left, right] = std::array::from_fn(|index| {
            let is_transposed = self.transposes[index];
            let [rows, columns] = shape.stored_size(index, is_transposed);
            let leading = self.leading.map_or(columns, |all| all[index]);
            let stride = self.strides.map_or(rows.saturating_mul(leading), |all| all[index]);
            MatrixLayout { is_transposed, leading, stride: if batch > 1 { stride } else { 0 } }
        });
        Gemm { shape, alpha, beta, batch, to, left, right }
    }
}

/// Queues the product of two row-major matrices. Half-precision products are accumulated in `f32`.
///
/// On CUDA the first product loads cuBLAS, which blocks the calling thread. To avoid that, await
/// [`prepare_matmul`] first.
///
/// # Errors
///
/// - [`Error::LengthMismatch`] if an operand does not fit `shape`.
/// - [`Error::Invalid`] if a dimension is above `i32::MAX`.
/// - [`Error::DeviceMismatch`].
/// - [`Error::LibraryMissing`] on CUDA without cuBLAS.
pub fn matmul<T: Float>(
    to: &mut impl Writable<Element = T>,
    left: &impl Readable<Element = T>,
    right: &impl Readable<Element = T>,
    shape: MatMulShape,
) -> Result<Completion> {
    let MatMulShape { rows, inner, columns } = shape;
    shape.check_dimensions()?;
    Error::check_len("the product", rows.saturating_mul(columns), to.as_view().len())?;
    Error::check_len("the left matrix", rows.saturating_mul(inner), left.as_view().len())?;
    Error::check_len("the right matrix", inner.saturating_mul(columns), right.as_view().len())?;
    matmul_with(to, left, right, shape, MatMulOptions::new())
}

/// Queues `to = alpha × left × right + beta × to`, for each product of a batch. `shape` is the
/// shape of one product, after any transposes.
///
/// Each operand starts with its first matrix, and may be longer than necessary. Elements between
/// the target's rows and between its matrices are left unchanged.
///
/// ```
/// # use gpu_futures::{Buffer, Result, ops::{self, MatMulOptions, MatMulShape}};
/// # #[tokio::main] async fn main() -> Result<()> {
/// // Two heads lie side by side in one query, and in each of three keys.
/// let query = Buffer::from_slice(&[1.0f32, 2.0, 3.0, 4.0]).await?;
/// let (keys, mut scores) = (Buffer::full(3 * 4, 1.0)?, Buffer::zeros(2 * 3)?);
/// let options = MatMulOptions::new().transpose_right().leading_dimensions(3, 4, 4).alpha(0.5);
/// let shape = MatMulShape { rows: 1, inner: 2, columns: 3 };
/// ops::matmul_with(&mut scores, &query, &keys, shape, options.batch(2).batch_strides(3, 2, 2))?;
/// assert_eq!(scores.to_vec().await?, [1.5, 1.5, 1.5, 3.5, 3.5, 3.5]);
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// As [`matmul`]. [`Error::Invalid`] is also returned if a leading dimension is less than its row's
/// length, or if the target matrices of a batch are stored neither one after another nor side by
/// side.
pub fn matmul_with<T: Float>(
    to: &mut impl Writable<Element = T>,
    left: &impl Readable<Element = T>,
    right: &impl Readable<Element = T>,
    shape: MatMulShape,
    options: MatMulOptions,
) -> Result<Completion> {
    let to = to.as_view_mut();
    let left = left.as_view();
    let right = right.as_view();
    let gemm = options.resolve(shape);
    let work = Work::Gemm { to: to.region(), left: left.region(), right: right.region(), gemm };
    let count = [shape.rows, shape.columns].into_iter().fold(gemm.batch, usize::saturating_mul);
    let operands = [left.read(), right.read()];
    // The target matrices do not overlap. So they have no gaps exactly if the distance from their
    // first element through their last equals their number of elements.
    let steps = [(gemm.batch, gemm.to.stride), (shape.rows, gemm.to.leading)];
    let steps = steps.map(|(count, step)| count.saturating_sub(1).saturating_mul(step));
    let has_gaps = steps.into_iter().fold(shape.columns, usize::saturating_add) != count;
    let target = if gemm.beta != 0.0 {
        to.update()
    } else {
        to.write_in(0..if has_gaps { 0 } else { count.min(to.len()) })
    };
    if count > 0 && shape.inner > 0 {
        // SAFETY: these are the work's regions, and the target is borrowed mutably.
        return unsafe { submit(&work, target, &operands) };
    }
    // A back end is never given a dimension of zero, because cuBLAS does not document that case.
    check(&work, target, &operands)?;
    if count == 0 || (gemm.beta == 0.0 && !has_gaps) {
        let zeros = Work::Fill { to: to.region().narrow(0, count), value: Scalar::zero(T::TYPE) };
        // SAFETY: the region lies within the target, which is borrowed mutably.
        return unsafe { submit(&zeros, target, &[]) };
    }
    let longest = shape.rows.max(shape.columns);
    let zeros = to.device().current_stream().in_scope(|| Buffer::<T>::zeros(longest))?;
    let options = MatMulOptions::new()
        .leading_dimensions(gemm.to.leading, 1, shape.columns)
        .batch_strides(gemm.to.stride, 0, 0);
    let gemm = options.batch(gemm.batch).beta(gemm.beta).resolve(MatMulShape { inner: 1, ..shape });
    let (zeros, region) = (zeros.as_view(), zeros.as_view().region());
    let work = Work::Gemm { to: to.region(), left: region, right: region, gemm };
    // SAFETY: these are the work's regions, and the target is borrowed mutably.
    unsafe { submit(&work, target, &[zeros.read()]) }
}

/// Loads cuBLAS by running a small matrix product from a helper thread, so that no runtime worker
/// blocks on the load.
///
/// Like loading a kernel, this stalls every thread's launches until running kernels end. cuBLAS
/// loads further kernels as new types and shapes need them, unless `CUDA_MODULE_LOADING=EAGER`.
///
/// # Errors
///
/// [`Error::LibraryMissing`] on CUDA without cuBLAS.
///
/// # Cancel safety
///
/// Starts at the first poll. Once started, it finishes even if the future is dropped.
pub async fn prepare_matmul(device: &Device) -> Result<()> {
    const SIDE: usize = 64;
    let device = device.clone();
    let product = move || {
        Stream::new(&device)?.in_scope(|| {
            let mut to = Buffer::<f32>::zeros(SIDE * SIDE)?;
            let from = Buffer::zeros(SIDE * SIDE)?;
            matmul(&mut to, &from, &from, MatMulShape { rows: SIDE, inner: SIDE, columns: SIDE })
        })
    };
    offload::run(product).await?.await
}
