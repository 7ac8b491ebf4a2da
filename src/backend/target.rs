//! The kinds of code that the crate knows.

use std::fmt;

/// The kind of code that a device runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Target {
    /// Rust closures, on host memory.
    Host,
    /// CUDA code for one compute capability.
    Cuda {
        /// The major version, such as 9 for `sm_90`.
        major: u32,
        /// The minor version, such as 0 for `sm_90`.
        minor: u32,
    },
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("host"),
            Self::Cuda { major, minor } => write!(f, "sm_{major}{minor}"),
        }
    }
}
