//! Running work on the host's threads, which the CPU device and the emulator share.

pub(crate) mod limits;
#[cfg(feature = "ops")]
pub(crate) mod matmul;
mod queue;
pub(crate) mod work;
#[cfg_attr(not(feature = "parallel"), path = "one_worker.rs")]
pub(crate) mod workers;

pub(crate) use queue::{Executor, HostGraphs, HostQueue};

/// Elements in one worker's share of a job.
pub(crate) const CHUNK: usize = 1 << 16;
