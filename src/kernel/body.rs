//! Rust closures as the CPU bodies of kernels.

use std::fmt;

use bytemuck::AnyBitPattern;

use super::args::{ByValue, for_tuples};
use crate::backend::{Arg, ElementType, HostBody};
use crate::element::{self, Element};

pub(crate) mod sealed {
    use super::{Arg, ElementType, HostBody};

    /// What a parameter takes, or what an argument is.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Kind {
        Scalar(ElementType),
        Bytes(usize),
        Read(ElementType),
        Write(ElementType),
    }

    pub trait Parameter {
        type Item<'a>;
        const KIND: Kind;

        /// Returns `None` if `arg` is of another kind.
        ///
        /// # Safety
        ///
        /// A region in `arg` is host memory that may be used as `arg` says for `'a`.
        unsafe fn take(arg: &Arg) -> Option<Self::Item<'_>>;
    }

    pub trait Erase<Parameters> {
        fn erase(self) -> (HostBody, Vec<Kind>);
    }
}

use sealed::{Erase, Kind, Parameter};

/// A closure that runs a whole launch on the CPU. Its up to 16 parameters have the types that
/// [`Argument`](super::Argument) lists, and must be written out.
pub trait CpuBody<Parameters>: Erase<Parameters> {}

impl<Parameters, F: Erase<Parameters>> CpuBody<Parameters> for F {}

impl Kind {
    pub(crate) fn of(arg: &Arg) -> Self {
        match arg {
            Arg::Scalar(scalar) => Self::Scalar(scalar.element()),
            Arg::Bytes(bytes) => Self::Bytes(bytes.len()),
            Arg::Read(region) => Self::Read(region.element),
            Arg::Write(region) => Self::Write(region.element),
        }
    }

    pub(crate) fn accepts(self, given: Self) -> bool {
        self == given || matches!((self, given), (Self::Read(a), Self::Write(b)) if a == b)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Scalar(element) => element.fmt(f),
            Self::Bytes(bytes) => write!(f, "a value of {bytes} bytes"),
            Self::Read(element) => write!(f, "&[{element}]"),
            Self::Write(element) => write!(f, "&mut [{element}]"),
        }
    }
}

fn scalar<T: Element>(arg: &Arg) -> Option<T> {
    if let Arg::Scalar(scalar) = arg { scalar.get() } else { None }
}

impl<T: Element> Parameter for T {
    type Item<'a> = T;
    const KIND: Kind = Kind::Scalar(T::TYPE);

    unsafe fn take(arg: &Arg) -> Option<T> {
        scalar(arg)
    }
}

impl Parameter for usize {
    type Item<'a> = usize;
    const KIND: Kind = u64::KIND;

    unsafe fn take(arg: &Arg) -> Option<usize> {
        scalar::<u64>(arg)?.try_into().ok()
    }
}

impl Parameter for isize {
    type Item<'a> = isize;
    const KIND: Kind = i64::KIND;

    unsafe fn take(arg: &Arg) -> Option<isize> {
        scalar::<i64>(arg)?.try_into().ok()
    }
}

impl<T: AnyBitPattern> Parameter for ByValue<T> {
    type Item<'a> = Self;
    const KIND: Kind = Kind::Bytes(size_of::<T>());

    unsafe fn take(arg: &Arg) -> Option<Self> {
        bytemuck::try_pod_read_unaligned(arg.bytes()).ok().map(ByValue)
    }
}

impl<T: Element> Parameter for &[T] {
    type Item<'a> = &'a [T];
    const KIND: Kind = Kind::Read(T::TYPE);

    unsafe fn take(arg: &Arg) -> Option<&[T]> {
        let (Arg::Read(region) | Arg::Write(region)) = arg else { return None };
        // SAFETY: the caller's promise.
        element::checked(unsafe { region.slice() }).ok()
    }
}

impl<T: Element> Parameter for &mut [T] {
    type Item<'a> = &'a mut [T];
    const KIND: Kind = Kind::Write(T::TYPE);

    unsafe fn take(arg: &Arg) -> Option<&mut [T]> {
        let Arg::Write(region) = arg else { return None };
        // SAFETY: the caller's promise.
        bytemuck::checked::try_cast_slice_mut::<u8, T>(unsafe { region.slice_mut() }).ok()
    }
}

macro_rules! body {
    ($($name:ident)*) => {
        // The first bound infers the parameters, and the second keeps their borrows from escaping.
        impl<Body, $($name: Parameter),*> Erase<($($name,)*)> for Body
        where
            Body: Fn($($name),*) + for<'a> Fn($($name::Item<'a>),*) + Send + Sync + 'static,
        {
            #[allow(non_snake_case, clippy::too_many_arguments)]
            fn erase(self) -> (HostBody, Vec<Kind>) {
                fn call<$($name),*>(body: impl Fn($($name),*), $($name: $name),*) {
                    body($($name),*);
                }

                let body = HostBody::new(move |args| {
                    let mut _args = args.iter();
                    // SAFETY: the contract of `HostBody::call`.
                    $(let $name = _args.next().and_then(|arg| unsafe { $name::take(arg) });)*
                    call(&self, $($name.expect("an argument holds a value invalid for its type")),*);
                });
                (body, vec![$($name::KIND),*])
            }
        }
    };
}

for_tuples!(body);
