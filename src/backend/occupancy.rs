//! What a kernel needs of its device, and how many of its blocks fit there.

use super::{Function, LaunchConfig};
use crate::error::Result;

/// A device that can report its kernels' resource use and occupancy.
pub trait OccupancyQueries {
    /// The number of threads that execute together. Suggested block sizes are multiples of it.
    fn warp_size(&self) -> u32;

    /// The resources that one of this device's kernels uses. This must not block.
    fn attributes(&self, function: &Function) -> Result<KernelAttributes>;

    /// Returns how much of a launch can run at once. `config` is within the function's limits, and
    /// its grid must be ignored. The crate rejects a launch whose cluster or cooperative grid does
    /// not fit within the result.
    fn occupancy(&self, function: &Function, config: LaunchConfig) -> Result<Occupancy>;
}

/// The resources that a kernel was compiled to use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct KernelAttributes {
    /// Registers for each thread.
    pub registers: u32,
    /// Static shared memory for each block, in bytes.
    pub shared_bytes: u32,
    /// Local memory for each thread, in bytes. Spilled registers go there.
    pub local_bytes: u32,
}

/// How much of a launch can run at once on an idle device. The counts are 0 if nothing fits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Occupancy {
    /// Active blocks on one multiprocessor.
    pub blocks_per_multiprocessor: u32,
    /// Active blocks on the whole device, which is the size of the largest cooperative grid.
    pub blocks: u32,
    /// Active clusters on the whole device, or `None` for a launch without clusters.
    pub clusters: Option<u32>,
}

impl Occupancy {
    /// Derives the counts for the whole device. For a launch with clusters, `clusters` is the
    /// number of active clusters and the size of one cluster in blocks.
    pub fn new(
        blocks_per_multiprocessor: u32,
        multiprocessors: u32,
        clusters: Option<(u32, [u32; 3])>,
    ) -> Self {
        let unclustered = blocks_per_multiprocessor * multiprocessors;
        let blocks = clusters.map_or(unclustered, |(count, [x, y, z])| count * x * y * z);
        let blocks = blocks.min(unclustered);
        let clusters = clusters.map(|(count, _)| count);
        Self { blocks_per_multiprocessor, blocks, clusters }
    }
}
