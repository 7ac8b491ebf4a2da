//! Kernels as back ends see them.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use smol_str::SmolStr;

use super::occupancy::Occupancy;
use super::{Region, Scalar};

/// The kind of code that a device runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Target {
    /// Rust closures, on host memory.
    Host,
    /// CUDA code for one compute capability.
    Cuda {
        /// The 9 of `sm_90`.
        major: u32,
        /// The 0 of `sm_90`.
        minor: u32,
    },
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("host"),
            Self::Cuda { major, minor } => write!(f, "sm_{major}{minor}"),
        }
    }
}

/// A kernel's code, in the form that suits the device's [`Target`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Code<'a> {
    /// A closure, for [`Target::Host`].
    Host(&'a HostBody),
    /// PTX or a cubin, for [`Target::Cuda`].
    Cuda(&'a [u8]),
    /// Nothing but the name, for a device without a target.
    Named,
}

type Closure = dyn Fn(&[Arg]) + Send + Sync;

/// The CPU body of a kernel.
#[derive(Clone)]
pub struct HostBody(Arc<Closure>);

impl HostBody {
    /// `body` may rely on the contract of [`call`](Self::call).
    pub(crate) fn new(body: impl Fn(&[Arg]) + Send + Sync + 'static) -> Self {
        Self(Arc::new(body))
    }

    /// Runs the whole launch. A panic is the kernel's fault.
    ///
    /// # Safety
    ///
    /// `args` are those of a [`Work::Launch`](super::Work::Launch) of this kernel that is due
    /// to run, on a device whose target is [`Target::Host`].
    pub unsafe fn call(&self, args: &[Arg]) {
        (self.0)(args);
    }
}

impl fmt::Debug for HostBody {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("HostBody")
    }
}

/// A loaded kernel. The crate may drop it while launches of it are still queued.
#[derive(Clone, Debug)]
pub struct Function(Arc<Loaded>);

#[derive(Debug)]
struct Loaded {
    name: SmolStr,
    parameter_sizes: Option<Vec<usize>>,
    limits: LaunchLimits,
    handle: Box<dyn Any + Send + Sync>,
    /// The latest answer of the back end, which spares repeated launches a driver call each.
    occupancy: Mutex<Option<(LaunchConfig, Occupancy)>>,
}

impl Function {
    /// Describes a kernel. The crate checks each launch against `limits` and, where they are
    /// known, against the sizes of the parameters in bytes.
    pub fn new(
        name: &str,
        parameter_sizes: Option<Vec<usize>>,
        limits: LaunchLimits,
        handle: impl Any + Send + Sync,
    ) -> Self {
        let (name, handle, occupancy) = (name.into(), Box::new(handle), Mutex::new(None));
        Self(Arc::new(Loaded { name, parameter_sizes, limits, handle, occupancy }))
    }

    /// The kernel's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The name, copied without an allocation.
    #[inline]
    pub(crate) fn shared_name(&self) -> SmolStr {
        self.0.name.clone()
    }

    /// Tells this function from all other live ones.
    #[inline]
    pub(crate) fn address(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// The handle that this was made with, if it is a `T`.
    pub fn handle<T: Any>(&self) -> Option<&T> {
        self.0.handle.downcast_ref()
    }

    pub(crate) fn parameter_sizes(&self) -> Option<&[usize]> {
        self.0.parameter_sizes.as_deref()
    }

    pub(crate) fn limits(&self) -> &LaunchLimits {
        &self.0.limits
    }

    pub(crate) fn last_occupancy(&self) -> &Mutex<Option<(LaunchConfig, Occupancy)>> {
        &self.0.occupancy
    }
}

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
    /// `None` leaves it to the back end, which looks at the kernel's code.
    pub(crate) flush_printf: Option<bool>,
}

impl LaunchConfig {
    /// A grid of `grid` blocks of `block` threads each.
    pub const fn new(grid: [u32; 3], block: [u32; 3]) -> Self {
        let (cluster, cooperative, programmatic, flush_printf) = (None, false, false, None);
        Self { grid, block, shared_bytes: 0, cluster, cooperative, programmatic, flush_printf }
    }

    /// At least one thread for each of `len` elements, in one or more blocks of 256 along x.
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
    /// The grid may have at most [`Occupancy::blocks`] blocks.
    #[must_use]
    pub const fn cooperative(mut self) -> Self {
        self.cooperative = true;
        self
    }

    /// Makes this a programmatic dependent launch: the kernel may start before the previous one on
    /// its stream has ended, and must wait for it with `griddepcontrol.wait`. See the safety
    /// contract of [`Kernel::launch`](crate::Kernel::launch).
    ///
    /// Count on the overlap only within a [`Graph`](crate::Graph). Outside one, each launch is
    /// followed by an event, which the driver may treat as a full dependency.
    #[must_use]
    pub const fn programmatic(mut self) -> Self {
        self.programmatic = true;
        self
    }

    /// Sets whether CUDA's `printf` buffer is flushed before the launch counts as finished, which
    /// takes about 50 µs of the stream's time. By default it is if the kernel can call `printf`.
    #[must_use]
    pub const fn flush_printf(mut self, flush: bool) -> Self {
        self.flush_printf = Some(flush);
        self
    }

    /// Whether the launch is anything but a grid of independent blocks in stream order.
    #[inline]
    pub(crate) fn has_attributes(&self) -> bool {
        self.cluster.is_some() | self.cooperative | self.programmatic
    }
}

/// The largest launch of a kernel, and the kinds of launch and argument that it takes.
///
/// The default sizes are what the largest CUDA devices allow, so that a shape which no GPU would
/// accept is refused on other devices too. Each kind is off by default, and the crate gives a back
/// end only the kinds that it has turned on.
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
    /// Blocks in a [cluster](LaunchConfig::cluster()), or 0 if there are no clusters.
    pub cluster_blocks: u32,
    /// Whether a launch may be [cooperative](LaunchConfig::cooperative()).
    pub cooperative: bool,
    /// Whether a launch may be [programmatic](LaunchConfig::programmatic()).
    pub programmatic: bool,
    /// Whether an argument may be [`Arg::Null`].
    pub null_pointers: bool,
    /// Whether an argument may be [`Arg::Reads`] or [`Arg::Writes`]. The kernel must be able to
    /// reach each [`Region`] at its address, wherever it finds that address.
    pub declared_memory: bool,
    /// Whether the kernel was compiled with `__cluster_dims__`, and so runs only in clusters.
    pub(crate) needs_cluster: bool,
    /// The size that `__cluster_dims__` gives, if it gives one.
    pub(crate) required_cluster: Option<[u32; 3]>,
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
            null_pointers: false,
            declared_memory: false,
            needs_cluster: false,
            required_cluster: None,
        }
    }
}

/// One argument of a launch.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Arg {
    /// A number, passed by value.
    Scalar(Scalar),
    /// A structure, passed by value.
    Bytes(Box<[u8]>),
    /// Elements that the kernel reads, passed as their address.
    Read(Region),
    /// Elements that the kernel may also write, passed as their address.
    Write(Region),
    /// A null pointer. See [`LaunchLimits::null_pointers`].
    Null,
    /// Regions of one element type that the kernel reads through addresses which it finds
    /// elsewhere. Device code has no parameter for this. See [`LaunchLimits::declared_memory`].
    Reads(Box<[Region]>),
    /// Like [`Reads`](Self::Reads), for regions that the kernel may also write.
    Writes(Box<[Region]>),
}

impl Arg {
    /// The bytes that device code receives, which are none for `Reads` and `Writes`.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Scalar(scalar) => scalar.bytes(),
            Self::Bytes(bytes) => bytes,
            Self::Read(region) | Self::Write(region) => bytemuck::bytes_of(&region.address),
            Self::Null => bytemuck::bytes_of(&0u64),
            Self::Reads(_) | Self::Writes(_) => &[],
        }
    }

    pub(super) fn regions_mut(&mut self) -> &mut [Region] {
        match self {
            Self::Read(region) | Self::Write(region) => std::slice::from_mut(region),
            Self::Reads(regions) | Self::Writes(regions) => regions,
            Self::Scalar(_) | Self::Bytes(_) | Self::Null => &mut [],
        }
    }

    /// Whether device code has a parameter for this argument.
    #[inline]
    pub(crate) fn is_parameter(&self) -> bool {
        !matches!(self, Self::Reads(_) | Self::Writes(_))
    }
}
