//! Running work on the host's threads, which the CPU device and the emulator share.

pub(crate) mod limits;
pub(crate) mod matmul;
mod queue;
pub(crate) mod work;
pub(crate) mod workers;

pub(crate) use queue::{Executor, HostGraphs, HostQueue};
