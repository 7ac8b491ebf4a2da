//! The code that runs work on the host's threads. The CPU device and the emulator both use it.

pub(crate) mod limits;
#[cfg(feature = "ops")]
pub(crate) mod matmul;
mod queue;
pub(crate) mod work;
#[cfg_attr(not(feature = "parallel"), path = "one_worker.rs")]
pub(crate) mod workers;

#[cfg(feature = "emulator")]
pub(crate) use queue::WriteRecord;
pub(crate) use queue::{Executor, HostGraphs, HostQueue};

/// The number of elements that a worker processes at a time.
pub(crate) const CHUNK: usize = 1 << 16;
