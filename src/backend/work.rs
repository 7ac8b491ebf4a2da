//! What a queue can be asked to do.

use std::borrow::Cow;

use super::{Function, LaunchConfig, Region};
use crate::element::Scalar;

/// One piece of work. A region named `to` is written, and overlaps no other.
///
/// Answer [`Error::Unsupported`](crate::Error::Unsupported) to the variants that you do not know.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Work<'a> {
    /// Sets every element.
    #[non_exhaustive]
    Fill {
        /// The elements.
        to: Region,
        /// Their value, which has their type.
        value: Scalar,
    },
    /// Copies elements. Either side, or both, may be host memory.
    #[non_exhaustive]
    Copy {
        /// The target.
        to: Region,
        /// The source, of the same type and length.
        from: Region,
    },
    /// Runs a kernel.
    #[non_exhaustive]
    Launch {
        /// The kernel, as this device loaded it.
        function: Cow<'a, Function>,
        /// Its shape, which is within the function's limits.
        config: LaunchConfig,
        /// Its arguments.
        args: Cow<'a, [Arg]>,
    },
}

impl Work<'_> {
    /// A copy that borrows nothing, for a queue that runs it later.
    pub fn to_static(&self) -> Work<'static> {
        match *self {
            Self::Fill { to, value } => Work::Fill { to, value },
            Self::Copy { to, from } => Work::Copy { to, from },
            Self::Launch { ref function, config, ref args } => Work::Launch {
                function: Cow::Owned(function.as_ref().clone()),
                config,
                args: Cow::Owned(args.to_vec()),
            },
        }
    }

    /// The kernel's name, or a word for what is done.
    pub fn name(&self) -> &str {
        match self {
            Self::Fill { .. } => "fill",
            Self::Copy { to, from } => match (from.on_host, to.on_host) {
                (true, false) => "upload",
                (false, true) => "download",
                _ => "copy",
            },
            Self::Launch { function, .. } => function.name(),
        }
    }
}

/// One argument of a launch.
#[derive(Clone, Debug)]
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
}

impl Arg {
    /// The bytes that device code receives.
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Scalar(scalar) => scalar.bytes(),
            Self::Bytes(bytes) => bytes,
            Self::Read(region) | Self::Write(region) => bytemuck::bytes_of(&region.address),
        }
    }
}
