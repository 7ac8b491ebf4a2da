//! What a launch can be given.

use bytemuck::NoUninit;
use smallvec::SmallVec;

use crate::backend::{Arg, Scalar};
use crate::device::allocation::Use;
use crate::element::Element;
use crate::memory::{Buffer, PinnedBuffer, Readable, View, ViewMut, Writable};

pub(crate) mod sealed {
    use super::{Arg, SmallVec, Use};

    /// The arguments of one launch, and the memory behind those that are buffers.
    #[derive(Debug, Default)]
    pub struct List<'a> {
        pub(crate) args: SmallVec<[Arg; 16]>,
        pub(crate) uses: SmallVec<[Use<'a>; 16]>,
    }

    pub trait Push<'a> {
        fn push(self, list: &mut List<'a>);
    }
}

use sealed::{List, Push};

/// One argument of a launch.
///
/// | Rust | CUDA C | CPU body |
/// |---|---|---|
/// | an [`Element`], `usize` or `isize` | the same type by value | the same type |
/// | [`ByValue`] | a structure by value | `ByValue<T>` |
/// | `&` a buffer or view, or a [`View`] | `const T*` | `&[T]` |
/// | `&mut` a buffer or view, or a [`ViewMut`] | `T*` | `&mut [T]` |
pub trait Argument<'a>: Push<'a> {}

/// A tuple of up to 16 [`Argument`]s.
pub trait Arguments<'a>: Push<'a> {}

/// Passes a `#[repr(C)]` structure or an array to a kernel by value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ByValue<T>(pub T);

macro_rules! arguments {
    ($(impl[$($generics:tt)*] for $ty:ty, |$value:ident, $list:ident| $push:expr;)*) => {$(
        impl<'a, $($generics)*> Argument<'a> for $ty {}
        impl<'a, $($generics)*> Push<'a> for $ty {
            #[inline]
            fn push(self, $list: &mut List<'a>) {
                let $value = self;
                $push;
            }
        }
    )*};
}

arguments! {
    impl[T: Element] for T, |value, list| list.args.push(Arg::Scalar(Scalar::new(value)));
    impl[] for usize, |value, list| (value as u64).push(list);
    impl[] for isize, |value, list| (value as i64).push(list);
    impl[T: NoUninit] for ByValue<T>, |value, list| {
        list.args.push(Arg::Bytes(bytemuck::bytes_of(&value.0).into()))
    };
    impl[T: Element] for View<'a, T>, |view, list| {
        list.args.push(Arg::Read(view.region()));
        list.uses.push(view.read())
    };
    impl[T: Element] for ViewMut<'a, T>, |view, list| {
        list.args.push(Arg::Write(view.region()));
        list.uses.push(view.update())
    };
    impl[T: Element] for &'a Buffer<T>, |memory, list| memory.as_view().push(list);
    impl[T: Element] for &'a PinnedBuffer<T>, |memory, list| memory.as_view().push(list);
    impl[T: Element] for &'a View<'_, T>, |memory, list| memory.as_view().push(list);
    impl[T: Element] for &'a ViewMut<'_, T>, |memory, list| memory.as_view().push(list);
    impl[T: Element] for &'a mut Buffer<T>, |memory, list| memory.as_view_mut().push(list);
    impl[T: Element] for &'a mut PinnedBuffer<T>, |memory, list| memory.as_view_mut().push(list);
    impl[T: Element] for &'a mut ViewMut<'_, T>, |memory, list| memory.as_view_mut().push(list);
}

/// Calls `$each!` with each list of up to 16 type names.
macro_rules! for_tuples {
    ($each:ident) => { for_tuples!($each: A B C D E F G H I J K L M N O P); };
    ($each:ident:) => { $each!(); };
    ($each:ident: $first:ident $($rest:ident)*) => {
        $each!($first $($rest)*);
        for_tuples!($each: $($rest)*);
    };
}
pub(super) use for_tuples;

macro_rules! tuple {
    ($($name:ident)*) => {
        impl<'a, $($name: Argument<'a>),*> Arguments<'a> for ($($name,)*) {}
        impl<'a, $($name: Argument<'a>),*> Push<'a> for ($($name,)*) {
            #[inline]
            #[allow(non_snake_case)]
            fn push(self, _list: &mut List<'a>) {
                let ($($name,)*) = self;
                $($name.push(_list);)*
            }
        }
    };
}

for_tuples!(tuple);
