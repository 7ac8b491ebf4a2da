//! The arguments of a launch, as back ends see them.

use super::{Region, Scalar};

/// One argument of a launch.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Arg {
    /// A number, passed by value.
    Scalar(Scalar),
    /// A structure, passed by value.
    Bytes(Box<[u8]>),
    /// Elements that the kernel reads, passed as their address.
    Read(Region),
    /// Elements that the kernel may also write, passed as their address.
    Write(Region),
    /// A null pointer.
    Null,
    /// Regions of one element type that the kernel reads through addresses that it gets elsewhere,
    /// such as from a table of pointers. Device code has no parameter for this argument. See
    /// [`LaunchLimits::declared_memory`](super::LaunchLimits::declared_memory).
    Reads(Box<[Region]>),
    /// Like [`Reads`](Self::Reads), for regions that the kernel may also write.
    Writes(Box<[Region]>),
}

impl Arg {
    /// The bytes that device code receives. The slice is empty for `Reads` and `Writes`.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Scalar(scalar) => scalar.bytes(),
            Self::Bytes(bytes) => bytes,
            Self::Read(region) | Self::Write(region) => bytemuck::bytes_of(&region.address),
            Self::Null => bytemuck::bytes_of(&0u64),
            Self::Reads(_) | Self::Writes(_) => &[],
        }
    }

    pub(super) fn regions_mut(&mut self) -> &mut [Region] {
        match self {
            Self::Read(region) | Self::Write(region) => std::slice::from_mut(region),
            Self::Reads(regions) | Self::Writes(regions) => regions,
            Self::Scalar(_) | Self::Bytes(_) | Self::Null => &mut [],
        }
    }

    /// Whether device code has a parameter for this argument.
    #[inline]
    pub fn is_parameter(&self) -> bool {
        !matches!(self, Self::Reads(_) | Self::Writes(_))
    }
}
