//! The launch limits and occupancy of the CPU device. The emulator derives its own from these.
//!
//! A CPU body is called once for the whole grid, so the kind of launch makes no difference to it.
//! The CPU device reports the limits of a GPU that is larger than any real one. So code that sizes
//! its launches runs unchanged on the CPU device, and a launch that fits no GPU is rejected there
//! too.

use crate::backend::{LaunchConfig, LaunchLimits, Occupancy};

pub(crate) const MULTIPROCESSORS: u32 = 256;
pub(crate) const WARP: u32 = 32;

// These are the limits of one multiprocessor.
const BLOCKS: u32 = 32;
const THREADS: u32 = 2048;
const SHARED_BYTES: u32 = 228 * 1024;

pub(crate) fn limits() -> LaunchLimits {
    LaunchLimits {
        cluster_blocks: 16,
        cooperative: true,
        programmatic: true,
        declared_memory: true,
        ..LaunchLimits::default()
    }
}

pub(crate) fn occupancy(config: LaunchConfig, multiprocessors: u32) -> Occupancy {
    let by_threads = THREADS / config.block.iter().product::<u32>().next_multiple_of(WARP);
    let blocks = BLOCKS.min(by_threads).min(SHARED_BYTES / config.shared_bytes.max(1));
    let clusters = |size: [u32; 3]| (blocks * multiprocessors / size.iter().product::<u32>(), size);
    Occupancy::new(blocks, multiprocessors, config.cluster.map(clusters))
}
