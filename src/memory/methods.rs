//! The methods that all kinds of memory share. Macros generate them as inherent methods, so that
//! users need not import a trait.

use std::fmt;
use std::ops::{Range, RangeBounds};
use std::sync::atomic::Ordering::Relaxed;

use tokio::io::AsyncWrite;

use super::view::sealed::Sealed;
use super::{
    Buffer, PinnedBuffer, Readable, View, ViewMut, Writable, copy, fill, io, ranges, staging,
};
use crate::backend::Copy2d;
use crate::completion::Completion;
use crate::current::in_callers_context;
use crate::device::Device;
use crate::element::Element;
use crate::error::Result;

macro_rules! readable {
    ($($name:ident $(<$life:lifetime>)?),*) => {$(
        impl<T: Element> Sealed for $name<$($life,)? T> {}

        impl<T: Element> fmt::Debug for $name<$($life,)? T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.as_view().describe(stringify!($name), f)
            }
        }

        impl<T: Element> $name<$($life,)? T> {
            /// The number of elements.
            pub fn len(&self) -> usize {
                self.as_view().len
            }

            /// Whether there are no elements.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// The device that the memory belongs to. Work on the memory is queued on that device's
            /// current stream.
            pub fn device(&self) -> &Device {
                &self.as_view().allocation.device
            }

            /// The address of the first element as a kernel sees it, for a pointer inside a
            /// structure or a table. It stays the same for as long as the buffer lives.
            ///
            /// A launch that uses the address must declare the memory, with [`Reads`](crate::Reads)
            /// or [`Writes`](crate::Writes).
            pub fn address(&self) -> u64 {
                let view = self.as_view();
                view.allocation.is_temporary.store(false, Relaxed);
                view.region().address
            }

            /// Copies the elements to ordinary memory, after the work that writes them.
            ///
            /// # Cancel safety
            ///
            /// Starts at the first poll. If the future is dropped or leaked, the chunks already
            /// queued finish and are discarded.
            pub fn to_vec(&self) -> impl Future<Output = Result<Vec<T>>> {
                in_callers_context(staging::download(self.as_view()))
            }

            /// Writes the elements to `writer`, in the machine's byte order, and flushes the writer.
            ///
            /// The writer reads straight from pinned memory, a chunk at a time, while the device copies
            /// later chunks.
            ///
            /// # Errors
            ///
            /// The fault of the work that writes the elements, in which case nothing is written, or
            /// [`Error::System`](crate::Error::System) with the writer's error.
            ///
            /// # Cancel safety
            ///
            /// Starts at the first poll. If the future is dropped, a prefix has been written.
            pub fn write_to(&self, writer: impl AsyncWrite) -> impl Future<Output = Result<()>> {
                in_callers_context(io::write(self.as_view(), writer))
            }
        }
    )*};
}

/// Generates `view` for every type but [`View`], whose own `view` returns a longer lifetime.
macro_rules! viewable {
    ($($name:ident $(<$life:lifetime>)?),*) => {$(
        impl<T: Element> $name<$($life,)? T> {
            /// A view of `range`.
            ///
            /// # Errors
            ///
            /// [`Error::OutOfRange`](crate::Error::OutOfRange).
            pub fn view(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T>> {
                self.as_view().narrow(range)
            }
        }
    )*};
}

macro_rules! writable {
    ($($name:ident $(<$life:lifetime>)?),*) => {$(
        impl<T: Element> $name<$($life,)? T> {
            /// A mutable view of `range`.
            ///
            /// # Errors
            ///
            /// [`Error::OutOfRange`](crate::Error::OutOfRange).
            pub fn view_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
                self.as_view().narrow(range).map(ViewMut)
            }

            /// Queues setting every element to `value`.
            pub fn fill(&mut self, value: T) -> Result<Completion> {
                let stream = self.device().current_stream();
                fill::fill(&stream, self.as_view_mut(), value)
            }

            /// Queues a copy from a buffer, a pinned buffer or a view, on any device.
            ///
            /// # Errors
            ///
            /// [`Error::LengthMismatch`](crate::Error::LengthMismatch).
            pub fn copy_from(&mut self, from: &impl Readable<Element = T>) -> Result<Completion> {
                copy::copy(self.as_view_mut(), from.as_view())
            }

            /// Queues a copy of the elements in `from_range` to the range that begins at
            /// `to_start`. The two ranges may overlap, as in [`slice::copy_within`].
            ///
            /// # Errors
            ///
            /// [`Error::OutOfRange`](crate::Error::OutOfRange), or
            /// [`Error::OutOfMemory`](crate::Error::OutOfMemory). Moving a range by less than 1/32
            /// of its length needs a temporary block. The block has 1/32 of the range's size or 1
            /// MiB, whichever is more, but is never larger than the range.
            pub fn copy_within(
                &mut self,
                from_range: impl RangeBounds<usize>,
                to_start: usize,
            ) -> Result<Completion> {
                ranges::copy_within(self.as_view_mut(), from_range, to_start)
            }

            /// Queues copies of up to 65,536 ranges of `from` as one submission. Each range comes
            /// with the index that it is copied to.
            ///
            /// # Errors
            ///
            /// [`Error::OutOfRange`](crate::Error::OutOfRange),
            /// [`Error::Invalid`](crate::Error::Invalid) for too many ranges or targets that
            /// overlap, or [`Error::DeviceMismatch`](crate::Error::DeviceMismatch) if no single
            /// device can access both the source and the target. In these cases nothing is queued.
            pub fn copy_ranges(
                &mut self,
                from: &impl Readable<Element = T>,
                ranges: impl IntoIterator<Item = (Range<usize>, usize)>,
            ) -> Result<Completion> {
                ranges::copy_ranges(self.as_view_mut(), from.as_view(), ranges.into_iter())
            }

            /// Queues a strided copy of rows. The first row is at the start of both the source and
            /// the target, so use views to start elsewhere.
            ///
            /// # Errors
            ///
            /// As [`copy_ranges`](Self::copy_ranges). A device that copies each row separately,
            /// such as a remote device, returns [`Error::Unsupported`](crate::Error::Unsupported)
            /// for more than 65,536 rows.
            pub fn copy_2d(
                &mut self,
                from: &impl Readable<Element = T>,
                shape: Copy2d,
            ) -> Result<Completion> {
                ranges::copy_2d(self.as_view_mut(), from.as_view(), shape)
            }

            /// Copies from ordinary memory. The future is ready once `from` has been read and the
            /// last chunk is queued, so later work sees the values.
            ///
            /// # Errors
            ///
            /// [`Error::LengthMismatch`](crate::Error::LengthMismatch).
            ///
            /// # Cancel safety
            ///
            /// Starts at the first poll. A dropped or leaked future copies only a prefix.
            pub fn copy_from_slice(&mut self, from: &[T]) -> impl Future<Output = Result<()>> {
                in_callers_context(async move {
                    let stream = self.device().current_stream();
                    staging::upload_slice(&stream, self.as_view_mut(), from).await
                })
            }
        }
    )*};
}

readable!(Buffer, PinnedBuffer, View<'_>, ViewMut<'_>);
viewable!(Buffer, PinnedBuffer, ViewMut<'_>);
writable!(Buffer, PinnedBuffer, ViewMut<'_>);
