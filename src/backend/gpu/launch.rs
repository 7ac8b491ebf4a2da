//! Launches with attributes: cooperative, in clusters, or programmatic.

use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::driver::sys::{CUfunction, CUstream};
use smallvec::SmallVec;

use crate::backend::nvidia::api::{AttributeValue, Launch, LaunchAttribute};
use crate::backend::nvidia::driver;
use crate::backend::nvidia::driver::cu;
use crate::backend::{LaunchConfig, LaunchLimits};
use crate::error::Result;

// Values of `CUlaunchAttributeID`.
const COOPERATIVE: u32 = 2;
const CLUSTER_DIMENSION: u32 = 4;
const PROGRAMMATIC_STREAM_SERIALIZATION: u32 = 6;

/// The first architecture with clusters and with programmatic dependent launch.
pub(super) const HOPPER: u32 = 90;
/// Every GPU that has clusters supports this many blocks per cluster.
const PORTABLE_CLUSTER: u32 = 8;

/// Returns the default limits, with each kind of launch enabled that both the GPU and the driver
/// support.
pub(super) fn limits(architecture: u32, is_cooperative: bool) -> LaunchLimits {
    let is_hopper = architecture >= HOPPER;
    LaunchLimits {
        cluster_blocks: if is_hopper { PORTABLE_CLUSTER } else { 0 },
        cooperative: is_cooperative,
        // Only a graph is sure to overlap the kernels, and that needs typed edges, which drivers
        // have from CUDA 12.3 on.
        programmatic: is_hopper && driver::exports("cuGraphAddDependencies_v2"),
        declared_memory: true,
        ..LaunchLimits::default()
    }
}

/// Whether the kernel is allowed to start before the previous kernel ends. `cuda.h` does not say
/// that a cooperative kernel may do so, and starting late is always correct.
pub(super) fn starts_early(config: &LaunchConfig) -> bool {
    config.programmatic && !config.cooperative
}

fn attribute(id: u32, numbers: &[u32]) -> LaunchAttribute {
    let mut value = AttributeValue([0; 16]);
    value.0[..numbers.len()].copy_from_slice(numbers);
    LaunchAttribute { id, value }
}

pub(super) fn cluster_attribute(size: [u32; 3]) -> LaunchAttribute {
    attribute(CLUSTER_DIMENSION, &size)
}

/// Returns the launch attributes that also apply to a graph's kernel node.
pub(super) fn node_attributes(config: &LaunchConfig) -> impl Iterator<Item = LaunchAttribute> {
    let cooperative = config.cooperative.then(|| attribute(COOPERATIVE, &[1]));
    config.cluster.map(cluster_attribute).into_iter().chain(cooperative)
}

impl Launch {
    /// The result points to `attributes`, so it must not outlive them.
    pub(super) fn new(
        config: &LaunchConfig,
        stream: CUstream,
        attributes: &[LaunchAttribute],
    ) -> Self {
        let &LaunchConfig { grid, block, shared_bytes, .. } = config;
        let (attributes, count) = (attributes.as_ptr(), attributes.len() as u32);
        Self { grid, block, shared_bytes, stream, attributes, count }
    }
}

/// # Safety
///
/// The launch is sound, `function` and `stream` are live, and their context is entered.
#[inline(never)]
pub(super) unsafe fn with_attributes(
    function: CUfunction,
    config: &LaunchConfig,
    stream: CUstream,
    args: &mut [*mut c_void],
) -> Result<()> {
    let early = starts_early(config).then(|| attribute(PROGRAMMATIC_STREAM_SERIALIZATION, &[1]));
    let attributes: SmallVec<[_; 2]> = node_attributes(config).chain(early).collect();
    let launch = Launch::new(config, stream, &attributes);
    // SAFETY: the caller's promise. The driver copies the attributes and the arguments.
    unsafe { cu!(cuLaunchKernelEx(&launch, function, args.as_mut_ptr(), null_mut())) }
}
