//! The types that a buffer can hold.

use std::fmt;

use bytemuck::{CheckedBitPattern, NoUninit};
use half::{bf16, f16};

use crate::error::{Error, Result};

mod sealed {
    pub trait Sealed {}
}

/// A type that a [`Buffer`](crate::Buffer) can hold: `bool`, the integers of 8 to 64 bits,
/// [`f16`](struct@f16), [`bf16`], `f32` and `f64`.
///
/// The trait is sealed, so anything else, such as a type of four bits, is refused at compile time:
///
/// ```compile_fail,E0277
/// #[derive(Clone, Copy)]
/// struct Int4(u8);
/// gpu_futures::Buffer::full(16, Int4(1));
/// ```
pub trait Element:
    sealed::Sealed + NoUninit + CheckedBitPattern + Default + PartialEq + fmt::Debug + Send + Sync
{
    /// This type as a value.
    const TYPE: ElementType;
}

macro_rules! elements {
    ($($variant:ident $ty:ident),*) => {
        /// An [`Element`] type as a value.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum ElementType {
            $(#[doc = concat!("`", stringify!($ty), "`")] $variant,)*
        }

        impl ElementType {
            pub(crate) const ALL: &[Self] = &[$(Self::$variant),*];

            /// The size of one element in bytes.
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$ty>(),)*
                }
            }
        }

        impl fmt::Display for ElementType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self {
                    $(Self::$variant => stringify!($ty),)*
                })
            }
        }

        $(
            impl sealed::Sealed for $ty {}
            impl Element for $ty {
                const TYPE: ElementType = ElementType::$variant;
            }
        )*
    };
}

elements!(
    Bool bool, I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64,
    F16 f16, Bf16 bf16, F32 f32, F64 f64
);

/// One value of any [`Element`] type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scalar {
    element: ElementType,
    bytes: [u8; 8],
}

impl Scalar {
    /// Wraps `value`.
    pub fn new<T: Element>(value: T) -> Self {
        let mut bytes = [0; 8];
        bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
        Self { element: T::TYPE, bytes }
    }

    pub(crate) fn zero(element: ElementType) -> Self {
        Self { element, bytes: [0; 8] }
    }

    /// The value's type.
    pub fn element(&self) -> ElementType {
        self.element
    }

    /// The value as it lies in memory.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.element.size()]
    }

    /// The value, if it is a `T`.
    pub fn get<T: Element>(&self) -> Option<T> {
        (self.element == T::TYPE).then(|| bytemuck::checked::pod_read_unaligned(self.bytes()))
    }
}

/// Reads aligned device bytes as elements.
///
/// Kernels and remote peers can store any byte in a `bool`, so every path from device memory to a
/// Rust value comes through here. The check is free for the other types.
pub(crate) fn checked<T: Element>(bytes: &[u8]) -> Result<&[T]> {
    bytemuck::checked::try_cast_slice(bytes)
        .map_err(|_| Error::invalid("buffer contents", "a `bool` is neither 0 nor 1"))
}

/// The size of `len` elements in bytes.
pub(crate) fn byte_len<T: Element>(len: usize) -> Result<usize> {
    std::alloc::Layout::array::<T>(len)
        .map(|layout| layout.size())
        .map_err(|_| Error::SizeOverflow { len, element_size: size_of::<T>() })
}
