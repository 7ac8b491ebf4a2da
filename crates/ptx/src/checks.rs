//! The checks that a user can turn off or down.

use std::fmt;
use std::str::FromStr;

/// A kind of mistake that the emulator looks for, although the kernel could go on running.
///
/// Each has a name, such as `warp-races`, which it displays and is parsed from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Check {
    /// Threads of different warps use the same memory, one of them writes it, and nothing orders them.
    Races,
    /// Lanes of one warp race.
    WarpRaces,
    /// Lanes of one warp rely on `volatile` or on a shuffle, in place of `__syncwarp`.
    WarpSynchronous,
    /// The target of an asynchronous copy, or the source of a bulk copy, is used before the copy's wait.
    AsyncCopies,
    /// Global, shared or local memory is used before anything has written it.
    Unwritten,
    /// A lane is missing from its own mask, or uses a value from a lane that took no part in a shuffle.
    WarpMasks,
    /// An access leaves its local array, but stays within the thread's local memory.
    LocalArrays,
    /// A thread exits, and the rest of its block then passes a barrier without it.
    SkippedBarriers,
}

/// What happens when a [`Check`] finds its mistake.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CheckLevel {
    /// The check is off.
    Allow,
    /// The kernel goes on, and its first such mistake is written to standard error.
    Warn,
    /// The launch fails.
    Deny,
}

impl Check {
    /// Every check.
    pub const ALL: &[Self] = &[
        Self::Races,
        Self::WarpRaces,
        Self::WarpSynchronous,
        Self::AsyncCopies,
        Self::Unwritten,
        Self::WarpMasks,
        Self::LocalArrays,
        Self::SkippedBarriers,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Races => "races",
            Self::WarpRaces => "warp-races",
            Self::WarpSynchronous => "warp-synchronous",
            Self::AsyncCopies => "async-copies",
            Self::Unwritten => "unwritten",
            Self::WarpMasks => "warp-masks",
            Self::LocalArrays => "local-arrays",
            Self::SkippedBarriers => "skipped-barriers",
        }
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Check {
    type Err = ParseCheckError;

    /// Ignores letter case and the characters between words, so `WarpRaces` is a name too.
    fn from_str(text: &str) -> Result<Self, ParseCheckError> {
        let letters = |text: &str| text.trim().replace(['-', '_', ' '], "").to_ascii_lowercase();
        let found = Self::ALL.iter().find(|check| letters(check.name()) == letters(text));
        found.copied().ok_or_else(|| ParseCheckError(text.to_owned()))
    }
}

/// The error for a name that no [`Check`] has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParseCheckError(String);

impl fmt::Display for ParseCheckError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = Vec::from_iter(Check::ALL.iter().map(|check| check.name())).join(", ");
        write!(f, "there is no check named {:?}. The checks are {names}", self.0)
    }
}

impl std::error::Error for ParseCheckError {}

/// The level of each check.
#[derive(Clone, Copy, Debug)]
pub struct Checks([CheckLevel; Check::ALL.len()]);

impl Checks {
    /// Returns the level of one check.
    #[inline]
    pub fn level(&self, check: Check) -> CheckLevel {
        self.0[check as usize]
    }

    /// Changes the level of one check.
    pub fn set(&mut self, check: Check, level: CheckLevel) {
        self.0[check as usize] = level;
    }

    #[inline]
    pub(crate) fn is_on(&self, check: Check) -> bool {
        self.level(check) != CheckLevel::Allow
    }
}

impl Default for Checks {
    /// Two kinds of mistake are not denied, because published kernels make them and work on a GPU.
    fn default() -> Self {
        let mut checks = Self([CheckLevel::Deny; Check::ALL.len()]);
        checks.set(Check::WarpSynchronous, CheckLevel::Warn);
        checks.set(Check::SkippedBarriers, CheckLevel::Allow);
        checks
    }
}
