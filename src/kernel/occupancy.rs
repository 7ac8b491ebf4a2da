//! Queries of a kernel's limits and occupancy, for choosing the shape of a launch.

use super::Kernel;
use crate::backend::{KernelAttributes, LaunchConfig, LaunchLimits, Occupancy, OccupancyQueries};
use crate::error::{Error, Result};

impl Kernel {
    /// The largest launch of this kernel on its device, and the kinds of launch that the kernel
    /// supports.
    pub fn limits(&self) -> LaunchLimits {
        *self.0.function.limits()
    }

    /// The registers and the memory that the kernel was compiled to use. They are all 0 for a CPU
    /// body.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] if the device does not support the query.
    pub fn attributes(&self) -> Result<KernelAttributes> {
        let queries = self.queries("queries of a kernel's attributes")?;
        self.device().call(|_| queries.attributes(&self.0.function))
    }

    /// How many blocks and clusters of a launch can run at once. The grid of `config` is ignored.
    /// This queues nothing, and does not wait for the device.
    ///
    /// ```
    /// # use gpu_futures::{Kernel, LaunchConfig, Result};
    /// fn largest_cooperative_launch(kernel: &Kernel) -> Result<LaunchConfig> {
    ///     let mut config = LaunchConfig::new([1; 3], [256, 1, 1]).cooperative();
    ///     config.grid[0] = kernel.occupancy(config)?.blocks;
    ///     Ok(config)
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::LaunchShape`] for a block or a cluster that exceeds the [limits](Self::limits), or
    /// [`Error::Unsupported`] if the device does not support the query.
    pub fn occupancy(&self, mut config: LaunchConfig) -> Result<Occupancy> {
        config.grid = [1; 3];
        self.check_shape(config).map_err(|reason| self.bad_shape(reason))?;
        self.query_occupancy(config, self.check_cluster(config)?)
    }

    /// Returns the block size, in threads, that keeps the most threads active. If several sizes are
    /// equally good, the largest is returned. `shared_bytes` maps a block size to that block's
    /// dynamic shared memory, and is `|_| 0` for a kernel that has none.
    ///
    /// # Errors
    ///
    /// [`Error::LaunchShape`] if no size fits, or [`Error::Unsupported`] if the device does not
    /// support the query.
    pub fn suggested_block_size(&self, mut shared_bytes: impl FnMut(u32) -> u32) -> Result<u32> {
        // The CUDA driver's own search is not used, because its callback takes no user data and it
        // does not cover other kinds of device.
        let limits = self.limits();
        let mut best = (0, 0);
        let most = limits.threads.min(limits.block[0]);
        let warp = self.queries("occupancy queries")?.warp_size().max(1);
        for threads in (1..=most.div_ceil(warp)).map(|warps| most.min(warps * warp)) {
            let config = LaunchConfig::new([1; 3], [threads, 1, 1]);
            let config = config.shared_bytes(shared_bytes(threads));
            if config.shared_bytes <= limits.shared_bytes {
                let blocks = self.occupancy(config)?.blocks;
                best = best.max((u64::from(blocks) * u64::from(threads), threads));
            }
        }
        let (1.., threads) = best else {
            let most = limits.shared_bytes;
            let reason = format!("no block size fits; a block may have {most} shared bytes");
            return Err(self.bad_shape(reason));
        };
        Ok(threads)
    }

    fn queries(&self, what: &str) -> Result<&dyn OccupancyQueries> {
        self.device()
            .inner()
            .state
            .backend
            .occupancy_queries()
            .ok_or_else(|| Error::unsupported(what))
    }

    /// Queries the back end for the occupancy, unless the previous query was the same. The caller
    /// has checked that the block and `cluster` are within the limits.
    pub(super) fn query_occupancy(
        &self,
        config: LaunchConfig,
        cluster: Option<[u32; 3]>,
    ) -> Result<Occupancy> {
        let function = &self.0.function;
        let config = LaunchConfig { grid: cluster.unwrap_or([1; 3]), cluster, ..config };
        let last = *self.0.last_occupancy.lock();
        if let Some((_, answer)) = last.filter(|(asked, _)| *asked == config) {
            return Ok(answer);
        }
        let queries = self.queries("occupancy queries")?;
        let answer = self.device().call(|_| queries.occupancy(function, config))?;
        *self.0.last_occupancy.lock() = Some((config, answer));
        Ok(answer)
    }
}
