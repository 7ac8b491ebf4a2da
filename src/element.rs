//! The types that a buffer can hold.

use std::fmt;

use bytemuck::{CheckedBitPattern, NoUninit, Pod};
use half::{bf16, f16};

use crate::error::{Error, Result};

mod sealed {
    pub trait Sealed {}
}

/// A type that a [`Buffer`](crate::Buffer) can hold: `bool`, the integers of 8 to 64 bits,
/// [`f16`](struct@f16), [`bf16`], `f32`, `f64`, and structures that are [`PlainData`].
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
    /// The run-time description of this type.
    const TYPE: ElementType;
}

/// Makes a `#[repr(C)]` structure an [`Element`]. The structure may have a size of up to 64 KiB,
/// and an alignment of up to 16 bytes. bytemuck's `Pod` checks that it has no padding, and that
/// every bit pattern is valid.
///
/// ```
/// # use gpu_futures::{Buffer, PlainData, Result};
/// #[derive(Clone, Copy, Debug, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
/// #[repr(C)]
/// struct Slot { page: u32, weight: f32 }
/// impl PlainData for Slot {}
///
/// # #[tokio::main] async fn main() -> Result<()> {
/// let slot = Slot { page: 7, weight: 0.5 };
/// assert_eq!(Buffer::full(3, slot)?.to_vec().await?, [slot; 3]);
/// # Ok(()) }
/// ```
///
/// A structure that needs more alignment than device memory guarantees does not compile:
///
/// ```compile_fail,E0080
/// #[derive(Clone, Copy, Debug, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
/// #[repr(C, align(32))]
/// struct Wide([u8; 32]);
/// impl gpu_futures::PlainData for Wide {}
/// gpu_futures::Buffer::<Wide>::zeros(1);
/// ```
pub trait PlainData: Pod + Default + PartialEq + fmt::Debug + Send + Sync {}

#[diagnostic::do_not_recommend]
impl<T: PlainData> sealed::Sealed for T {}

impl<T: PlainData> Element for T {
    const TYPE: ElementType = {
        assert!(size_of::<T>() > 0, "a `PlainData` structure cannot be empty");
        assert!(size_of::<T>() <= 64 << 10, "a `PlainData` structure has at most 64 KiB");
        assert!(align_of::<T>() <= 16, "a `PlainData` structure is aligned to at most 16 bytes");
        ElementType::Structure { size: size_of::<T>() as u32, align: align_of::<T>() as u8 }
    };
}

macro_rules! elements {
    ($($variant:ident $ty:ident),*) => {
        /// The run-time description of an [`Element`] type.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum ElementType {
            $(#[doc = concat!("`", stringify!($ty), "`")] $variant,)*
            /// A [`PlainData`] structure. Its fields are not known.
            Structure {
                /// The structure's size in bytes, which is not zero.
                size: u32,
                /// The structure's alignment in bytes: 1, 2, 4, 8 or 16.
                align: u8,
            },
        }

        impl ElementType {
            /// The types that a [`Scalar`] can have: all but structures.
            pub const SCALARS: &[Self] = &[$(Self::$variant),*];

            /// The size of one element in bytes.
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$ty>(),)*
                    Self::Structure { size, .. } => size as usize,
                }
            }

            /// The alignment of an element in bytes. A device needs each number to be aligned to
            /// its size, even where the host does not.
            pub const fn align(self) -> usize {
                match self {
                    Self::Structure { align, .. } => align as usize,
                    _ => self.size(),
                }
            }

            /// Whether this is a [`PlainData`] structure.
            pub const fn is_structure(self) -> bool {
                matches!(self, Self::Structure { .. })
            }
        }

        impl fmt::Display for ElementType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$variant => f.write_str(stringify!($ty)),)*
                    Self::Structure { size, align } => {
                        write!(f, "structure of {size} bytes aligned to {align}")
                    }
                }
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

/// One value of any [`Element`] type but a structure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scalar {
    element: ElementType,
    bytes: [u8; 8],
}

impl Scalar {
    /// Wraps `value`. A call with a [`PlainData`] structure does not compile.
    pub fn new<T: Element>(value: T) -> Self {
        const { assert!(!T::TYPE.is_structure(), "a structure is not a scalar") };
        Self::of(value).expect("it is no structure")
    }

    /// Wraps `value`, or returns `None` if it is a structure.
    #[inline]
    pub(crate) fn of<T: Element>(value: T) -> Option<Self> {
        (!T::TYPE.is_structure()).then(|| {
            let mut bytes = [0; 8];
            bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
            Self { element: T::TYPE, bytes }
        })
    }

    pub(crate) fn zero(element: ElementType) -> Self {
        Self { element, bytes: [0; 8] }
    }

    /// The value's type.
    pub fn element(&self) -> ElementType {
        self.element
    }

    /// The value's bytes, as they are stored in memory.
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

pub(crate) fn check_aligned<T: Element>(address: u64) -> Result<()> {
    let align = T::TYPE.align();
    if address.is_multiple_of(align as u64) {
        Ok(())
    } else {
        Err(Error::Misaligned { address, align })
    }
}
