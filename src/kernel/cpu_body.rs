//! Rust closures as the CPU bodies of kernels.

use std::fmt;

use bytemuck::AnyBitPattern;

use super::argument::{ByValue, for_tuples};
use super::reads_writes::{Reads, Writes};
use crate::backend::{Arg, ElementType, HostBody, Region};
use crate::element::{self, Element};

pub(crate) mod sealed {
    use super::{Arg, ElementType, HostBody};

    /// The type of a CPU body's parameter, or of a launch's argument.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum ArgumentType {
        Scalar(ElementType),
        Bytes(usize),
        Read(ElementType),
        Write(ElementType),
        OptionalRead(ElementType),
        OptionalWrite(ElementType),
        Null,
        /// An argument that declares no buffers has no element type.
        Reads(Option<ElementType>),
        Writes(Option<ElementType>),
    }

    pub trait Parameter {
        type Item<'a>;
        const ARGUMENT_TYPE: ArgumentType;

        /// Returns `None` if `arg` is of another kind.
        ///
        /// # Safety
        ///
        /// Each region in `arg` is host memory that stays valid for the access that `arg` names, a
        /// read or a write, for as long as the result lives.
        unsafe fn take(arg: &Arg) -> Option<Self::Item<'_>>;
    }

    pub trait Erase<Parameters> {
        fn erase(self) -> (HostBody, Vec<ArgumentType>);
    }
}

use sealed::{ArgumentType, Erase, Parameter};

/// A closure that runs a whole launch on the CPU. The closure has up to 32 parameters, of the types
/// that [`Argument`](super::Argument) lists, and each needs a type annotation.
///
/// A parameter that is an `Option` also takes a plain buffer. Any other parameter rejects `None`.
///
/// The slices last only for the call:
///
/// ```compile_fail,E0521
/// # use gpu_futures::{Kernel, Reads};
/// static KEPT: std::sync::Mutex<Vec<&[u8]>> = std::sync::Mutex::new(Vec::new());
/// Kernel::builder("keep").cpu(|pages: Reads<Vec<&[u8]>>| *KEPT.lock().unwrap() = pages.0);
/// ```
#[diagnostic::on_unimplemented(
    message = "this is not the CPU body of a kernel",
    label = "not a CPU body",
    note = "a CPU body is a closure that is `Fn + Send + Sync + 'static`, returns `()`, and has \
            up to 32 parameters whose types are written out",
    note = "a parameter is a number, a `bool`, `ByValue<T>`, `&[T]`, `&mut [T]`, an `Option` of \
            such a slice, `Reads<Vec<&[T]>>` or `Writes<Vec<&mut [T]>>`"
)]
pub trait CpuBody<Parameters>: Erase<Parameters> {}

#[diagnostic::do_not_recommend]
impl<Parameters, F: Erase<Parameters>> CpuBody<Parameters> for F {}

impl ArgumentType {
    pub(crate) fn of(arg: &Arg) -> Self {
        let element = |regions: &[Region]| regions.first().map(|region| region.element);
        match arg {
            Arg::Scalar(scalar) => Self::Scalar(scalar.element()),
            Arg::Bytes(bytes) => Self::Bytes(bytes.len()),
            Arg::Read(region) => Self::Read(region.element),
            Arg::Write(region) => Self::Write(region.element),
            Arg::Null => Self::Null,
            Arg::Reads(regions) => Self::Reads(element(regions)),
            Arg::Writes(regions) => Self::Writes(element(regions)),
        }
    }

    #[inline]
    pub(crate) fn accepts(self, arg: &Arg) -> bool {
        match (self, arg) {
            (Self::Scalar(element), Arg::Scalar(scalar)) => element == scalar.element(),
            (
                Self::Read(element) | Self::OptionalRead(element),
                Arg::Read(region) | Arg::Write(region),
            )
            | (Self::Write(element) | Self::OptionalWrite(element), Arg::Write(region)) => {
                element == region.element
            }
            (Self::Bytes(len), Arg::Bytes(bytes)) => len == bytes.len(),
            (Self::OptionalRead(_) | Self::OptionalWrite(_), Arg::Null) => true,
            (Self::Reads(element), Arg::Reads(regions) | Arg::Writes(regions))
            | (Self::Writes(element), Arg::Writes(regions)) => {
                regions.first().is_none_or(|region| element == Some(region.element))
            }
            _ => false,
        }
    }

    /// The size of the corresponding parameter in device code, or `None` if there is no such
    /// parameter.
    #[cfg(feature = "remote")]
    pub(super) fn parameter_size(self) -> Option<usize> {
        match self {
            Self::Scalar(element) => Some(element.size()),
            Self::Bytes(bytes) => Some(bytes),
            Self::Reads(_) | Self::Writes(_) => None,
            _ => Some(size_of::<u64>()),
        }
    }
}

impl fmt::Display for ArgumentType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Scalar(element) => element.fmt(f),
            Self::Bytes(bytes) => write!(f, "a value of {bytes} bytes"),
            Self::Read(element) => write!(f, "&[{element}]"),
            Self::Write(element) => write!(f, "&mut [{element}]"),
            Self::OptionalRead(element) => write!(f, "Option<&[{element}]>"),
            Self::OptionalWrite(element) => write!(f, "Option<&mut [{element}]>"),
            Self::Null => f.write_str("None"),
            Self::Reads(Some(element)) => write!(f, "Reads of {element}"),
            Self::Writes(Some(element)) => write!(f, "Writes of {element}"),
            Self::Reads(None) => f.write_str("an empty Reads"),
            Self::Writes(None) => f.write_str("an empty Writes"),
        }
    }
}

fn scalar<T: Element>(arg: &Arg) -> Option<T> {
    match arg {
        Arg::Scalar(scalar) => scalar.get(),
        Arg::Bytes(bytes) => bytemuck::checked::try_pod_read_unaligned(bytes).ok(),
        _ => None,
    }
}

/// # Safety
///
/// The requirements of [`Region::slice`] apply.
unsafe fn slice<T: Element>(region: &Region) -> Option<&[T]> {
    // SAFETY: the caller's promise.
    element::checked(unsafe { region.slice() }).ok()
}

/// # Safety
///
/// The requirements of [`Region::slice_mut`] apply.
unsafe fn slice_mut<'a, T: Element>(region: &Region) -> Option<&'a mut [T]> {
    // SAFETY: the caller's promise.
    bytemuck::checked::try_cast_slice_mut::<u8, T>(unsafe { region.slice_mut() }).ok()
}

impl<T: Element> Parameter for T {
    type Item<'a> = T;
    const ARGUMENT_TYPE: ArgumentType = if T::TYPE.is_structure() {
        ArgumentType::Bytes(size_of::<T>())
    } else {
        ArgumentType::Scalar(T::TYPE)
    };

    unsafe fn take(arg: &Arg) -> Option<T> {
        scalar(arg)
    }
}

impl Parameter for usize {
    type Item<'a> = usize;
    const ARGUMENT_TYPE: ArgumentType = u64::ARGUMENT_TYPE;

    unsafe fn take(arg: &Arg) -> Option<usize> {
        scalar::<u64>(arg)?.try_into().ok()
    }
}

impl Parameter for isize {
    type Item<'a> = isize;
    const ARGUMENT_TYPE: ArgumentType = i64::ARGUMENT_TYPE;

    unsafe fn take(arg: &Arg) -> Option<isize> {
        scalar::<i64>(arg)?.try_into().ok()
    }
}

impl<T: AnyBitPattern> Parameter for ByValue<T> {
    type Item<'a> = Self;
    const ARGUMENT_TYPE: ArgumentType = ArgumentType::Bytes(size_of::<T>());

    unsafe fn take(arg: &Arg) -> Option<Self> {
        bytemuck::try_pod_read_unaligned(arg.bytes()).ok().map(ByValue)
    }
}

impl<T: Element> Parameter for &[T] {
    type Item<'a> = &'a [T];
    const ARGUMENT_TYPE: ArgumentType = ArgumentType::Read(T::TYPE);

    unsafe fn take(arg: &Arg) -> Option<&[T]> {
        let (Arg::Read(region) | Arg::Write(region)) = arg else { return None };
        // SAFETY: the caller's promise.
        unsafe { slice(region) }
    }
}

impl<T: Element> Parameter for &mut [T] {
    type Item<'a> = &'a mut [T];
    const ARGUMENT_TYPE: ArgumentType = ArgumentType::Write(T::TYPE);

    unsafe fn take(arg: &Arg) -> Option<&mut [T]> {
        let Arg::Write(region) = arg else { return None };
        // SAFETY: the caller's promise.
        unsafe { slice_mut(region) }
    }
}

impl<T: Element> Parameter for Option<&[T]> {
    type Item<'a> = Option<&'a [T]>;
    const ARGUMENT_TYPE: ArgumentType = ArgumentType::OptionalRead(T::TYPE);

    unsafe fn take(arg: &Arg) -> Option<Self::Item<'_>> {
        // SAFETY: the caller's promise.
        if let Arg::Null = arg { Some(None) } else { unsafe { <&[T]>::take(arg) }.map(Some) }
    }
}

impl<T: Element> Parameter for Option<&mut [T]> {
    type Item<'a> = Option<&'a mut [T]>;
    const ARGUMENT_TYPE: ArgumentType = ArgumentType::OptionalWrite(T::TYPE);

    unsafe fn take(arg: &Arg) -> Option<Self::Item<'_>> {
        // SAFETY: the caller's promise.
        if let Arg::Null = arg { Some(None) } else { unsafe { <&mut [T]>::take(arg) }.map(Some) }
    }
}

impl<T: Element> Parameter for Reads<Vec<&[T]>> {
    type Item<'a> = Reads<Vec<&'a [T]>>;
    const ARGUMENT_TYPE: ArgumentType = ArgumentType::Reads(Some(T::TYPE));

    unsafe fn take(arg: &Arg) -> Option<Self::Item<'_>> {
        let (Arg::Reads(regions) | Arg::Writes(regions)) = arg else { return None };
        // SAFETY: the caller's promise.
        regions.iter().map(|region| unsafe { slice(region) }).collect::<Option<_>>().map(Reads)
    }
}

impl<T: Element> Parameter for Writes<Vec<&mut [T]>> {
    type Item<'a> = Writes<Vec<&'a mut [T]>>;
    const ARGUMENT_TYPE: ArgumentType = ArgumentType::Writes(Some(T::TYPE));

    unsafe fn take(arg: &Arg) -> Option<Self::Item<'_>> {
        let Arg::Writes(regions) = arg else { return None };
        // SAFETY: the caller's promise.
        regions.iter().map(|region| unsafe { slice_mut(region) }).collect::<Option<_>>().map(Writes)
    }
}

macro_rules! body {
    ($($name:ident)*) => {
        // The first `Fn` bound lets the compiler infer the parameter types. The second keeps the
        // borrowed arguments from outliving the call.
        impl<Body, $($name: Parameter),*> Erase<($($name,)*)> for Body
        where
            Body: Fn($($name),*) + for<'a> Fn($($name::Item<'a>),*) + Send + Sync + 'static,
        {
            #[allow(non_snake_case, clippy::too_many_arguments)]
            fn erase(self) -> (HostBody, Vec<ArgumentType>) {
                fn call<$($name),*>(body: impl Fn($($name),*), $($name: $name),*) {
                    body($($name),*);
                }

                let body = HostBody::new(move |args| {
                    let mut _args = args.iter();
                    // SAFETY: the contract of `HostBody::call`.
                    $(let $name = _args.next().and_then(|arg| unsafe { $name::take(arg) });)*
                    call(&self, $($name.expect("an argument holds a value invalid for its type")),*);
                });
                (body, vec![$($name::ARGUMENT_TYPE),*])
            }
        }
    };
}

for_tuples!(body);
