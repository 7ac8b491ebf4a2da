//! The values of special registers.

use std::sync::LazyLock;
use std::time::Instant;

use super::launch::Launch;
use crate::code::Special;
use crate::lanes::{Lanes, Mask, WARP};

/// Where a warp is in its launch.
pub(super) struct Position<'a> {
    pub(super) launch: &'a Launch<'a>,
    pub(super) block: [u32; 3],
    pub(super) warp: usize,
    pub(super) threads: &'a [Lanes; 3],
}

impl Position<'_> {
    pub(super) fn read(&self, special: Special, to: &mut Lanes) {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);

        let shape = &self.launch.shape;
        let kernel = self.launch.kernel;
        let explicit = || shape.cluster.or(kernel.entry.required_cluster);
        let cluster = || explicit().unwrap_or([1; 3]);
        let within = |axis: usize| self.block[axis] % cluster()[axis];
        let same = |value: u32| [value.into(); WARP];
        *to = match special {
            Special::Thread(axis) => self.threads[axis],
            Special::BlockSize(axis) => same(shape.block[axis]),
            Special::Block(axis) => same(self.block[axis]),
            Special::GridSize(axis) => same(shape.grid[axis]),
            Special::Cluster(axis) => same(self.block[axis] / cluster()[axis]),
            Special::Clusters(axis) => same(shape.grid[axis] / cluster()[axis]),
            Special::BlockInCluster(axis) => same(within(axis)),
            Special::ClusterSize(axis) => same(cluster()[axis]),
            Special::RankInCluster => {
                same(within(0) + cluster()[0] * (within(1) + cluster()[1] * within(2)))
            }
            Special::BlocksInCluster => same(cluster().into_iter().product()),
            Special::HasClusters => same(explicit().is_some().into()),
            Special::Lane => std::array::from_fn(|lane| lane as u64),
            Special::LaneMask(wanted) => std::array::from_fn(|lane| {
                let own: Mask = 1 << lane;
                let parts = [own - 1, own, !(own | (own - 1))].into_iter().zip(wanted);
                parts.map(|(part, is_wanted)| if is_wanted { part.into() } else { 0u64 }).sum()
            }),
            Special::Warp => same(self.warp as u32),
            Special::DynamicShared => same(shape.shared_bytes),
            Special::TotalShared => same(shape.shared_bytes + kernel.shared_bytes),
            Special::Clock(shift) => [START.elapsed().as_nanos() as u64 >> shift; WARP],
            Special::GridBarrier(shift) => same((self.launch.grid_barrier() >> shift) as u32),
        };
    }
}
