//! Borrowed ranges of buffers. Every operation on memory is implemented on views.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use bytemuck::Pod;

use crate::backend::{ElementType, Region};
use crate::device::allocation::{Allocation, Use};
use crate::device::uses::Access;
use crate::element::{self, Element};
use crate::error::{Error, Result};

pub(super) mod sealed {
    pub trait Sealed {}
}

/// Memory that work can read: a buffer, a pinned buffer, or a view of one.
pub trait Readable: sealed::Sealed {
    /// The type of the elements.
    type Element: Element;

    /// A view of all the elements.
    fn as_view(&self) -> View<'_, Self::Element>;
}

/// Memory that work can write: a buffer, a pinned buffer, or a mutable view of one.
pub trait Writable: Readable {
    /// A mutable view of all the elements.
    fn as_view_mut(&mut self) -> ViewMut<'_, Self::Element>;
}

/// A range of a buffer that work can read.
///
/// Uses are tracked per buffer, so work on a view also waits for writes to other ranges of the
/// buffer. See [`Buffer::into_chunks`](crate::Buffer::into_chunks) for ranges that are tracked
/// independently.
#[derive(Clone, Copy)]
pub struct View<'a, T> {
    pub(crate) allocation: &'a Arc<Allocation>,
    /// The view's offset in the allocation, in bytes.
    start: usize,
    pub(crate) len: usize,
    element: PhantomData<&'a [T]>,
}

/// A range of a buffer that work can write.
pub struct ViewMut<'a, T>(pub(crate) View<'a, T>);

impl<'a, T: Element> View<'a, T> {
    /// The first `len` elements of `allocation`, which has room for them.
    pub(crate) fn new(allocation: &'a Arc<Allocation>, len: usize) -> Self {
        Self { allocation, start: 0, len, element: PhantomData }
    }

    #[inline]
    pub(crate) fn region(&self) -> Region {
        let bytes = self.allocation.region(ElementType::U8, self.start, self.len * size_of::<T>());
        Region { len: self.len, element: T::TYPE, ..bytes }
    }

    pub(crate) fn read(&self) -> Use<'a> {
        Use::read(self.allocation)
    }

    pub(crate) fn narrow(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        if start > end || end > self.len {
            return Err(Error::OutOfRange { start, end, len: self.len });
        }
        Ok(Self { start: self.start + start * size_of::<T>(), len: end - start, ..self })
    }

    /// A view of `range`, which borrows from the buffer and so may outlive this view.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`].
    pub fn view(&self, range: impl RangeBounds<usize>) -> Result<View<'a, T>> {
        self.narrow(range)
    }

    /// Reinterprets the bytes as elements of `U`, such as `u8`. `U` cannot be `bool`, because not
    /// every byte is a valid `bool`:
    ///
    /// ```compile_fail,E0277
    /// # fn f(bytes: gpu_futures::View<'_, u8>) {
    /// bytes.cast::<bool>();
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Misaligned`] or [`Error::CastSize`].
    pub fn cast<U: Element + Pod>(self) -> Result<View<'a, U>> {
        let bytes = self.len * size_of::<T>();
        let element_size = size_of::<U>();
        element::check_aligned::<U>(self.region().address)?;
        if !bytes.is_multiple_of(element_size) {
            return Err(Error::CastSize { bytes, element_size });
        }
        let Self { allocation, start, .. } = self;
        Ok(View { allocation, start, len: bytes / element_size, element: PhantomData })
    }

    pub(super) fn describe(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{name}<{}>({} on {})", T::TYPE, self.len, self.allocation.device)
    }
}

impl<'a, T: Element> ViewMut<'a, T> {
    /// See [`View::cast`]. Neither type can be `bool`:
    ///
    /// ```compile_fail,E0277
    /// # fn f(flags: gpu_futures::ViewMut<'_, bool>) {
    /// flags.cast::<u8>();
    /// # }
    /// ```
    pub fn cast<U: Element + Pod>(self) -> Result<ViewMut<'a, U>>
    where
        T: Pod,
    {
        self.0.cast().map(ViewMut)
    }

    pub(crate) fn region(&self) -> Region {
        self.0.region()
    }

    /// Returns the `Use` for work that writes every element, and reads none.
    pub(crate) fn write(&self) -> Use<'a> {
        self.write_in(0..self.0.len)
    }

    /// Returns the `Use` for work that reads no element, and writes at least the elements in
    /// `range`.
    pub(crate) fn write_in(&self, range: Range<usize>) -> Use<'a> {
        let [start, end] = [range.start, range.end].map(|at| self.0.start + at * size_of::<T>());
        Use { allocation: self.0.allocation, access: Access::Overwrite { start, end } }
    }

    /// Returns the `Use` for work that may read as well as write, such as a user's kernel.
    pub(crate) fn update(&self) -> Use<'a> {
        Use::update(self.0.allocation)
    }
}

impl<T: Element> Readable for View<'_, T> {
    type Element = T;

    fn as_view(&self) -> View<'_, T> {
        *self
    }
}

impl<T: Element> Readable for ViewMut<'_, T> {
    type Element = T;

    fn as_view(&self) -> View<'_, T> {
        self.0
    }
}

impl<T: Element> Writable for ViewMut<'_, T> {
    fn as_view_mut(&mut self) -> ViewMut<'_, T> {
        ViewMut(self.0)
    }
}
