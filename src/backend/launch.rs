//! The shape of a launch, and its limits.

/// The shape of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct LaunchConfig {
    /// Blocks in the grid, along x, y and z.
    pub grid: [u32; 3],
    /// Threads in a block, along x, y and z.
    pub block: [u32; 3],
    /// Dynamic shared memory for each block, in bytes.
    pub shared_bytes: u32,
    /// Blocks in a thread-block cluster, along x, y and z.
    pub cluster: Option<[u32; 3]>,
    /// Whether all blocks run at once.
    pub cooperative: bool,
    /// Whether the kernel may start before the previous one has ended.
    pub programmatic: bool,
    /// Whether the output of `printf` is flushed. With `None` the back end decides from the
    /// kernel's code.
    pub flush_printf: Option<bool>,
}

impl LaunchConfig {
    /// A grid of `grid` blocks of `block` threads each.
    pub const fn new(grid: [u32; 3], block: [u32; 3]) -> Self {
        Self {
            grid,
            block,
            shared_bytes: 0,
            cluster: None,
            cooperative: false,
            programmatic: false,
            flush_printf: None,
        }
    }

    /// Returns a shape with at least one thread for each of `len` elements, in one or more blocks
    /// of 256 threads along x.
    pub fn for_len(len: usize) -> Self {
        let blocks = u32::try_from(len.div_ceil(256)).unwrap_or(u32::MAX);
        Self::new([blocks.max(1), 1, 1], [256, 1, 1])
    }

    /// Sets the dynamic shared memory of each block.
    #[must_use]
    pub const fn shared_bytes(mut self, bytes: u32) -> Self {
        self.shared_bytes = bytes;
        self
    }

    /// Groups the blocks into thread-block clusters of this size, which must divide the grid.
    #[must_use]
    pub const fn cluster(mut self, blocks: [u32; 3]) -> Self {
        self.cluster = Some(blocks);
        self
    }

    /// Makes this a cooperative launch: all blocks run at once, and so can wait for each other.
    /// The grid may have at most [`Occupancy::blocks`](super::Occupancy::blocks) blocks.
    #[must_use]
    pub const fn cooperative(mut self) -> Self {
        self.cooperative = true;
        self
    }

    /// Makes this a programmatic dependent launch: the kernel may start before the previous one on
    /// its stream has ended, and must wait for it with `griddepcontrol.wait`. See the safety
    /// contract of [`Kernel::launch`](crate::Kernel::launch).
    ///
    /// Count on the overlap only within a [`Graph`](crate::Graph). Outside one, a launch that
    /// anyone can still wait for is followed by an event, which the driver may treat as a full
    /// dependency.
    #[must_use]
    pub const fn programmatic(mut self) -> Self {
        self.programmatic = true;
        self
    }

    /// Sets whether CUDA's `printf` buffer is flushed before the launch counts as finished. A flush
    /// takes about 50 µs of the stream's time. By default the buffer is flushed if the kernel can
    /// call `printf`.
    #[must_use]
    pub const fn flush_printf(mut self, flush: bool) -> Self {
        self.flush_printf = Some(flush);
        self
    }

    /// Whether the launch uses clusters, is cooperative, or is programmatic.
    #[inline]
    pub fn has_attributes(&self) -> bool {
        self.cluster.is_some() | self.cooperative | self.programmatic
    }
}

/// The size limits of a kernel's launches, and the kinds of launch and argument that the kernel
/// supports.
///
/// The default sizes are what the largest CUDA devices allow, so that a shape which no GPU would
/// accept is rejected on other devices too. Each kind of launch or argument is disabled by default,
/// and the crate gives a back end only the kinds that the back end has enabled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LaunchLimits {
    /// Blocks along each axis.
    pub grid: [u32; 3],
    /// Threads along each axis.
    pub block: [u32; 3],
    /// Threads in a whole block.
    pub threads: u32,
    /// Dynamic shared memory in bytes.
    pub shared_bytes: u32,
    /// Blocks in a [cluster](LaunchConfig::cluster()), or 0 if clusters are not supported.
    pub cluster_blocks: u32,
    /// Whether a launch may be [cooperative](LaunchConfig::cooperative()).
    pub cooperative: bool,
    /// Whether a launch may be [programmatic](LaunchConfig::programmatic()).
    pub programmatic: bool,
    /// Whether an argument may be [`Arg::Reads`](super::Arg::Reads) or
    /// [`Arg::Writes`](super::Arg::Writes). If so, the kernel must be able to access each such
    /// [`Region`](super::Region) at its address, however the kernel obtains that address.
    pub declared_memory: bool,
    /// Whether the kernel was compiled with `__cluster_dims__`, and so runs only in clusters.
    pub needs_cluster: bool,
    /// The size that `__cluster_dims__` gives, if it gives one.
    pub required_cluster: Option<[u32; 3]>,
}

impl Default for LaunchLimits {
    fn default() -> Self {
        Self {
            grid: [i32::MAX as u32, 65_535, 65_535],
            block: [1024, 1024, 64],
            threads: 1024,
            shared_bytes: 227 * 1024,
            cluster_blocks: 0,
            cooperative: false,
            programmatic: false,
            declared_memory: false,
            needs_cluster: false,
            required_cluster: None,
        }
    }
}
