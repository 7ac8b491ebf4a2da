//! Sums and means. The device computes a few partial sums, and the host adds them up.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;

use crate::backend::{Region, Work, sum_target};
use crate::capture;
use crate::device::allocation::{Allocation, Use};
use crate::device::pool::FirstUse;
use crate::error::{Error, Result};
use crate::memory::{PinnedBuffer, Readable, View};
use crate::number::{Number, Total};

/// The value of a [`sum`] or [`mean`], as a future.
///
/// The call that returned this future has already queued the work. The future borrows nothing, so
/// the operand can be written or dropped in the meantime without changing the value.
///
/// # Cancel safety
///
/// Dropping or leaking the future ends the wait, not the work.
#[must_use = "the work is queued, but only awaiting gives its value"]
pub struct Reduction<T>(BoxFuture<'static, Result<T>>);

impl<T> Future for Reduction<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        self.0.as_mut().poll(cx)
    }
}

impl<T> fmt::Debug for Reduction<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reduction").finish_non_exhaustive()
    }
}

/// Queues the sum of the elements. Integers give an exact `i128`. Floats are added as `f64`, and
/// give an `f64`. The sum of no elements is zero.
///
/// # Errors
///
/// [`Error::OutOfMemory`] if the few KiB of partial sums do not fit, and [`Error::Capture`] during
/// a graph's capture.
pub fn sum<T: Number>(from: &impl Readable<Element = T>) -> Result<Reduction<T::Sum>> {
    reduce(from.as_view(), |sum| sum)
}

/// Queues the mean of the elements, which is their [`sum`] divided by their number.
///
/// # Errors
///
/// [`Error::Invalid`] if there are no elements, or as [`sum`].
pub fn mean<T: Number>(from: &impl Readable<Element = T>) -> Result<Reduction<f64>> {
    match from.as_view().len() {
        0 => Err(Error::invalid("operand", "it is empty, and so has no mean")),
        len => reduce(from.as_view(), move |sum| sum.approximate() / len as f64),
    }
}

fn reduce<T: Number, U>(
    from: View<'_, T>,
    finish: impl FnOnce(T::Sum) -> U + Send + 'static,
) -> Result<Reduction<U>> {
    let stream = from.device().current_stream();
    capture::refuse("capture a sum, whose value is awaited")?;
    let (element, len) = sum_target(&from.region());
    let bytes = len * element.size();
    let scratch = Allocation::on_device(&stream, bytes)?;
    let host = Allocation::pinned_now(stream.device(), bytes, FirstUse::Stream(stream.state()))?;
    let [partials, copy]: [Region; 2] = [&scratch, &host].map(|at| at.region(element, 0, len));

    let sum = Work::Sum { to: partials, from: from.region() };
    // SAFETY: the target has the type and length that the sum needs, and no one else uses it.
    unsafe { stream.submit(&sum, &[Use::overwrite(&scratch), from.read()]) }?;
    let download = Work::Copy { to: copy, from: partials };
    // SAFETY: the operands have the same type and length, and no one else uses the target.
    unsafe { stream.submit(&download, &[Use::overwrite(&host), Use::read(&scratch)]) }?;

    let host = PinnedBuffer::<u64>::from_allocation(host, len);
    Ok(Reduction(Box::pin(async move { Ok(finish(Total::from_partials(&host.read().await?))) })))
}
