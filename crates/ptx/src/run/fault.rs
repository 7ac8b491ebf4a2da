//! Why a launch stops.

pub(super) type Result<T> = std::result::Result<T, Box<Fault>>;

pub(super) struct Fault {
    pub(super) cause: Cause,
    /// The thread's index within its block.
    pub(super) thread: usize,
    /// The index of the instruction.
    pub(super) at: usize,
    pub(super) message: String,
}

/// Distinguishes the faults that may be mere symptoms from the faults that explain them, so that
/// the root cause is reported.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Cause {
    /// A missing barrier may be why the memory has not been written yet.
    Unwritten,
    Race,
    /// The block ran out of instructions, perhaps while waiting for a block that has faulted.
    Budget,
    Other,
}

impl Fault {
    #[cold]
    pub(super) fn new(cause: Cause, thread: usize, at: usize, message: String) -> Box<Self> {
        Box::new(Self { cause, thread, at, message })
    }
}

/// A read of shared memory that no thread had written.
#[derive(Clone, Copy)]
pub(super) struct Unwritten {
    pub(super) at: u32,
    /// The index of the first byte in the block's shared memory.
    pub(super) index: u32,
    pub(super) thread: u16,
    pub(super) bytes: u8,
}

pub(super) fn bytes(count: u64) -> String {
    if count == 1 { "1 byte".to_owned() } else { format!("{count} bytes") }
}
