//! The types that can be passed as the arguments of a launch.

use std::convert::identity;
use std::sync::Arc;

use bytemuck::NoUninit;
use smallvec::SmallVec;

use crate::backend::{Arg, Region, Scalar};
use crate::device::allocation::Use;
use crate::element::Element;
use crate::error::Result;
use crate::memory::{Buffer, Loan, PinnedBuffer, Readable, View, ViewMut, Writable};

pub(crate) mod sealed {
    use super::{Arc, Arg, Loan, Region, Result, SmallVec, Use};

    /// The arguments of one launch, and the memory uses of the arguments that are buffers.
    #[derive(Debug, Default)]
    pub struct List<'a> {
        pub(crate) args: SmallVec<[Arg; 16]>,
        pub(crate) uses: SmallVec<[Use<'a>; 16]>,
        /// Memory that is borrowed from other libraries. A loan that failed has no entry in `args`.
        pub(crate) loans: Vec<Result<Arc<Loan>>>,
        /// The id of each `Parameter`, and its index in `args`.
        pub(crate) parameters: Vec<(u64, usize)>,
    }

    pub trait Push<'a> {
        fn push(self, list: &mut List<'a>);
    }

    /// An argument that is passed as an address.
    pub trait Pointer<'a>: Push<'a> {}

    /// Memory that is borrowed for reading.
    pub trait ConstPointer<'a> {
        fn locate(self) -> (Region, Use<'a>);
    }

    /// Memory that is borrowed for writing.
    pub trait MutPointer<'a> {
        fn locate(self) -> (Region, Use<'a>);
    }
}

use sealed::{ConstPointer, List, MutPointer, Pointer, Push};

/// One argument of a launch.
///
/// | Rust | CUDA C | CPU body |
/// |---|---|---|
/// | an [`Element`], `usize` or `isize` | the same type by value | the same type |
/// | `&` a [`Parameter`](crate::Parameter) | its type by value | its type |
/// | [`ByValue`] | a structure by value | `ByValue<T>` |
/// | `&` a buffer or view, or a [`View`] | `const T*` | `&[T]` |
/// | `&mut` a buffer or view, or a [`ViewMut`] | `T*` | `&mut [T]` |
/// | `&` or `&mut` one of cudarc's slices or views | `const T*`, `T*` | none: they are on a GPU |
/// | an `Option` of such a reference | the same, or null for `None` | `Option<&[T]>`, `Option<&mut [T]>` |
/// | [`Reads`](crate::Reads) | nothing | `Reads<Vec<&[T]>>` |
/// | [`Writes`](crate::Writes) | nothing | `Writes<Vec<&mut [T]>>` |
///
/// Nothing else can be passed, such as ordinary memory:
///
/// ```compile_fail,E0277
/// # fn f(kernel: gpu_futures::Kernel, config: gpu_futures::LaunchConfig, x: &[f32]) {
/// unsafe { kernel.launch(config, (x,)) };
/// # }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be passed to a kernel",
    label = "not a kernel argument",
    note = "pass a number, a `bool`, `ByValue(structure)`, `&` or `&mut` a `Buffer`, a \
            `PinnedBuffer` or a view, or an `Option` of such a reference",
    note = "`Reads` iterates over `&` buffers and `Writes` over `&mut` ones, as in `Reads([&x, &y])`",
    note = "copy ordinary memory to the device first, with `Buffer::from_slice`"
)]
pub trait Argument<'a>: Push<'a> {}

/// A tuple of up to 32 [`Argument`]s, or an [`ArgumentList`](crate::ArgumentList).
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not the arguments of a launch",
    label = "neither a tuple of up to 32 arguments nor an `ArgumentList`",
    note = "a tuple of one needs its comma, as in `(&mut x,)`",
    note = "for more than 32 arguments, pass an `ArgumentList` by value or as `&mut`"
)]
pub trait Arguments<'a>: Push<'a> {}

/// Passes a `#[repr(C)]` structure or an array to a kernel by value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ByValue<T>(pub T);

macro_rules! arguments {
    ($(impl[$($generics:tt)*] for $ty:ty, |$value:ident, $list:ident| $push:expr;)*) => {$(
        // Otherwise the compiler reports a missing `Element` instead of a missing `Argument`.
        #[diagnostic::do_not_recommend]
        impl<'a, $($generics)*> Argument<'a> for $ty {}
        impl<'a, $($generics)*> Push<'a> for $ty {
            #[inline(always)]
            fn push(self, $list: &mut List<'a>) {
                let $value = self;
                $push;
            }
        }
    )*};
}

arguments! {
    impl[T: Element] for T, |value, list| match Scalar::of(value) {
        Some(scalar) => list.args.push(Arg::Scalar(scalar)),
        None => ByValue(value).push(list),
    };
    impl[] for usize, |value, list| (value as u64).push(list);
    impl[] for isize, |value, list| (value as i64).push(list);
    impl[T: NoUninit] for ByValue<T>, |value, list| {
        list.args.push(Arg::Bytes(bytemuck::bytes_of(&value.0).into()))
    };
    impl[P: Pointer<'a>] for Option<P>, |pointer, list| match pointer {
        Some(pointer) => pointer.push(list),
        None => list.args.push(Arg::Null),
    };
}

macro_rules! pointers {
    ($kind:ident, $variant:ident, $view:ident, $access:ident: $($ty:ty => $to_view:expr,)*) => {$(
        impl<'a, T: Element> Pointer<'a> for $ty {}
        impl<'a, T: Element> $kind<'a> for $ty {
            #[inline]
            fn locate(self) -> (Region, Use<'a>) {
                let view: $view<'a, T> = $to_view(self);
                (view.region(), view.$access())
            }
        }
        arguments! {
            impl[T: Element] for $ty, |memory, list| {
                let (region, used) = memory.locate();
                list.args.push(Arg::$variant(region));
                list.uses.push(used)
            };
        }
    )*};
}

pointers! {
    ConstPointer, Read, View, read:
    View<'a, T> => identity,
    &'a Buffer<T> => Readable::as_view,
    &'a PinnedBuffer<T> => Readable::as_view,
    &'a View<'_, T> => Readable::as_view,
    &'a ViewMut<'_, T> => Readable::as_view,
}

pointers! {
    MutPointer, Write, ViewMut, update:
    ViewMut<'a, T> => identity,
    &'a mut Buffer<T> => Writable::as_view_mut,
    &'a mut PinnedBuffer<T> => Writable::as_view_mut,
    &'a mut ViewMut<'_, T> => Writable::as_view_mut,
}

/// Calls `$each!` with each list of up to 32 type names.
macro_rules! for_tuples {
    ($each:ident) => {
        for_tuples!($each:
            A1 B1 C1 D1 E1 F1 G1 H1 I1 J1 K1 L1 M1 N1 O1 P1 A B C D E F G H I J K L M N O P);
    };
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
