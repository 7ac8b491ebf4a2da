//! How many blocks and clusters of a function fit on the device at once.

use super::function::Function;
use super::launch::{Config, Shape};
use crate::code::*;
use crate::device::*;
use crate::machine::Machine;
use crate::world::{Handle, Locked};

type SharedOfBlock = Option<extern "C" fn(i32) -> usize>;

impl Function {
    /// Returns how many blocks fit on one multiprocessor.
    fn active_blocks(&self, threads: u32, shared: usize) -> Result<u32> {
        require(threads > 0, INVALID_VALUE)?;
        let resources = &self.kernel.resources;
        if threads > resources.most_threads || shared > self.most_shared() as usize {
            return Ok(0);
        }
        let by_shared =
            (MOST_SHARED + RESERVED_SHARED) / (resources.shared + shared as u32 + RESERVED_SHARED);
        Ok(by_shared
            .min(MOST_RESIDENT_THREADS / threads.next_multiple_of(32))
            .min(MOST_RESIDENT_BLOCKS))
    }

    /// Gives `shape` the kernel's own cluster. Returns how many clusters fit, if the launch has any.
    fn active_clusters(&self, shape: &mut Shape, machine: Machine) -> Result<Option<u32>> {
        let resources = &self.kernel.resources;
        shape.cluster = shape.cluster.or(resources.cluster);
        let Some(cluster) = shape.cluster else {
            return require(!resources.needs_cluster, INVALID_CLUSTER_SIZE).map(|()| None);
        };
        require(machine.architecture >= 90, NOT_SUPPORTED)?;
        let size = cluster.into_iter().fold(1, u32::saturating_mul);
        let divides = (0..3).all(|axis| shape.grid[axis].is_multiple_of(cluster[axis]));
        let agrees = resources.cluster.is_none_or(|required| required == cluster);
        require(divides && agrees && size <= self.most_cluster(), INVALID_CLUSTER_SIZE)?;
        Ok(Some(self.blocks_in_clusters(*shape)? / size))
    }

    /// As on a GPU, some multiprocessors are left over when the others are grouped for clusters.
    fn blocks_in_clusters(&self, shape: Shape) -> Result<u32> {
        Ok(self.active_blocks(shape.threads(), shape.shared as usize)? * (MULTIPROCESSORS - 1))
    }

    /// Checks the attributes of a launch that need its blocks to run at once.
    pub fn check_residency(&self, shape: &mut Shape, machine: Machine) -> Result {
        let clusters = self.active_clusters(shape, machine)?;
        require(clusters != Some(0), INVALID_CLUSTER_SIZE)?;
        require(!shape.is_programmatic || machine.architecture >= 90, NOT_SUPPORTED)?;
        if !shape.is_cooperative {
            return Ok(());
        }
        require(machine.is_cooperative && !shape.is_programmatic, NOT_SUPPORTED)?;
        let most = match clusters.zip(shape.cluster) {
            Some((count, cluster)) => count * cluster.iter().product::<u32>(),
            None => self.active_blocks(shape.threads(), shape.shared as usize)? * MULTIPROCESSORS,
        };
        let blocks: u128 = shape.grid.into_iter().map(u128::from).product();
        require(blocks <= most.into(), COOPERATIVE_LAUNCH_TOO_LARGE)
    }
}

impl Locked {
    fn current_function(&mut self, function: Handle) -> Result<Function> {
        self.current()?;
        self.functions.get(function).cloned()
    }
}

// Each function with flags is the function without them, since the one flag concerns the caches.
export! {
    fn cuOccupancyMaxActiveBlocksPerMultiprocessor | cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
        world,
        out: *mut u32,
        function: Handle,
        threads: u32,
        shared: usize,
    ) {
        *out = world.current_function(function)?.active_blocks(threads, shared)?;
    }

    fn cuOccupancyMaxPotentialBlockSize | cuOccupancyMaxPotentialBlockSizeWithFlags(
        world,
        grid: *mut u32,
        block: *mut u32,
        function: Handle,
        shared_of: SharedOfBlock,
        shared: usize,
        limit: u32,
    ) {
        let function = world.current_function(function)?;
        let most = function.kernel.resources.most_threads.min(if limit == 0 { u32::MAX } else { limit });
        (*grid, *block) = (0, 0);
        for threads in (32..most).step_by(32).chain([most]) {
            let shared = shared_of.map_or(shared, |of| world.unlocked(|| of(threads as i32)));
            let blocks = function.active_blocks(threads, shared)? * MULTIPROCESSORS;
            if blocks > 0 && blocks * threads >= *grid * *block {
                (*grid, *block) = (blocks, threads);
            }
        }
    }

    fn cuOccupancyAvailableDynamicSMemPerBlock(
        world,
        out: *mut usize,
        function: Handle,
        blocks: u32,
        threads: u32,
    ) {
        let function = world.current_function(function)?;
        require((1..=function.active_blocks(threads, 0)?).contains(&blocks), INVALID_VALUE)?;
        let each = (MOST_SHARED + RESERVED_SHARED) / blocks - RESERVED_SHARED;
        *out = (each - function.kernel.resources.shared).min(function.most_shared()) as usize;
    }

    fn cuOccupancyMaxActiveClusters(world, out: *mut u32, function: Handle, config: &Config) {
        let function = world.current_function(function)?;
        let clusters = function.active_clusters(&mut config.shape()?, world.machine)?;
        *out = clusters.ok_or(INVALID_CLUSTER_SIZE)?;
    }

    fn cuOccupancyMaxPotentialClusterSize(world, out: *mut u32, function: Handle, config: &Config) {
        let function = world.current_function(function)?;
        let most = function.blocks_in_clusters(config.shape()?)?.min(function.most_cluster());
        *out = function.kernel.resources.cluster.map_or(most, |required| required.iter().product());
    }
}
