//! The kinds of code that the crate knows.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result};

/// The kind of code that a device runs. It is displayed as, and parsed from, a name such as `host`, `sm_90`
/// or `gfx942`.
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
    /// HIP code for one of AMD's architectures.
    Hip {
        /// The major version, such as 9 for `gfx90a` and 11 for `gfx1100`.
        major: u32,
        /// The minor version, such as 4 for `gfx942`.
        minor: u32,
        /// The stepping, such as 10 for `gfx90a`.
        stepping: u32,
    },
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("host"),
            Self::Cuda { major, minor } => write!(f, "sm_{major}{minor}"),
            Self::Hip { major, minor, stepping } => write!(f, "gfx{major}{minor:x}{stepping:x}"),
        }
    }
}

impl FromStr for Target {
    type Err = Error;

    /// Ignores letter case, surrounding spaces, and AMD's features, as in `gfx90a:xnack-`. Code that names no
    /// feature runs with each of them on or off.
    fn from_str(name: &str) -> Result<Self> {
        /// Splits the last digit off `digits`.
        fn last(digits: &str, radix: u32) -> Option<(&str, u32)> {
            let mut chars = digits.chars();
            let last = chars.next_back()?.to_digit(radix)?;
            Some((chars.as_str(), last))
        }
        let major = |digits: &str| digits.parse().ok().filter(|_| !digits.starts_with(['+', '0']));
        let parse = |name: &str| {
            if let Some(digits) = name.strip_prefix("gfx") {
                let (rest, stepping) = last(digits.split(':').next()?, 16)?;
                let (rest, minor) = last(rest, 16)?;
                Some(Self::Hip { major: major(rest)?, minor, stepping })
            } else if let Some(digits) = name.strip_prefix("sm_") {
                let (rest, minor) = last(digits, 10)?;
                Some(Self::Cuda { major: major(rest)?, minor })
            } else {
                (name == "host").then_some(Self::Host)
            }
        };
        parse(&name.trim().to_ascii_lowercase()).ok_or_else(|| {
            Error::invalid(
                "target",
                format!("{name:?} is not a name like `sm_90`, `gfx942` or `host`"),
            )
        })
    }
}
