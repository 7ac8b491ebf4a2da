//! Why a launch stops.

use std::fmt;

use crate::checks::Check;

pub(super) type Result<T> = std::result::Result<T, Box<Fault>>;

pub(super) struct Fault {
    pub(super) cause: Cause,
    /// The thread's index within its block.
    pub(super) thread: usize,
    /// The index of the instruction.
    pub(super) at: usize,
    pub(super) message: String,
    /// The check that found the mistake, if a user can turn it off.
    pub(super) check: Option<Check>,
}

/// The kind of mistake that stopped a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// An access was outside the memory that its pointer may touch.
    IllegalAddress,
    /// An address was not a multiple of the size of its access.
    Misaligned,
    /// The condition of an `assert` was false.
    Assertion,
    /// A value of unwritten memory was used. A missing barrier may be the root cause.
    Unwritten,
    /// Two accesses to the same memory had nothing to order them.
    Race,
    /// The block ran out of instructions, perhaps while waiting for a block that has faulted.
    Budget,
    /// Any other mistake, such as a trap or a barrier that not all threads reach.
    Other,
}

/// The error for a launch that stopped, or a warning. Its text is worded to follow the kernel's name and a colon.
#[derive(Clone, Debug)]
pub struct Report {
    /// The kind of mistake.
    pub cause: Cause,
    pub(super) text: String,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl std::error::Error for Report {}

impl Fault {
    #[cold]
    pub(super) fn new(cause: Cause, thread: usize, at: usize, message: String) -> Box<Self> {
        Box::new(Self { cause, thread, at, message, check: None })
    }
}

pub(super) fn bytes(count: u64) -> String {
    if count == 1 { "1 byte".to_owned() } else { format!("{count} bytes") }
}
