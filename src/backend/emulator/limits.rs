//! The emulator's launch limits, which are those of a small GPU of compute capability 9.0.

use gpu_futures_ptx::Kernel;

use crate::backend::{KernelAttributes, LaunchConfig, LaunchLimits, Occupancy, host};

/// The number is small, because all blocks of a cooperative launch are in memory at once.
pub(super) const MULTIPROCESSORS: u32 = 4;

pub(super) fn limits(kernel: &Kernel) -> LaunchLimits {
    let device = host::limits::limits();
    LaunchLimits {
        threads: device.threads.min(kernel.entry.most_threads.unwrap_or(u32::MAX)),
        shared_bytes: device.shared_bytes.saturating_sub(kernel.shared_bytes),
        needs_cluster: kernel.entry.needs_cluster,
        required_cluster: kernel.entry.required_cluster,
        ..device
    }
}

pub(super) fn attributes(kernel: &Kernel) -> KernelAttributes {
    let &Kernel { registers, shared_bytes, local_bytes, .. } = kernel;
    let registers = registers.min(kernel.entry.most_registers.unwrap_or(255));
    KernelAttributes { registers, shared_bytes, local_bytes }
}

pub(super) fn occupancy(kernel: &Kernel, config: LaunchConfig) -> Occupancy {
    let config = config.shared_bytes(config.shared_bytes + kernel.shared_bytes);
    host::limits::occupancy(config, MULTIPROCESSORS)
}
