//! Queries the driver for a kernel's resources, cluster sizes and occupancy.
//!
//! For everything in this module, the `CUfunction` must be live and its context must be entered.

use std::ptr::null_mut;

use cudarc::driver::sys::CUfunction;

use super::launch::{HOPPER, cluster_attribute};
use super::vendor::{Vendor, call};
use crate::backend::nvidia::api::Launch;
use crate::backend::nvidia::driver::INVALID_CLUSTER_SIZE;
use crate::backend::{KernelAttributes, LaunchConfig, LaunchLimits, Occupancy};
use crate::error::{Error, Result};

/// A kernel's handle, with the driver that it belongs to.
type Kernel = (Vendor, CUfunction);

// Values of `CUfunction_attribute`, of which HIP has the first ones too. cudarc lacks the later ones when it is built for an older
// toolkit.
const MAX_THREADS_PER_BLOCK: u32 = 0;
const SHARED_SIZE_BYTES: u32 = 1;
const LOCAL_SIZE_BYTES: u32 = 3;
const NUM_REGS: u32 = 4;
const PTX_VERSION: u32 = 5;
const MAX_DYNAMIC_SHARED_SIZE_BYTES: u32 = 8;
const CLUSTER_SIZE_MUST_BE_SET: u32 = 10;
const REQUIRED_CLUSTER: [u32; 3] = [11, 12, 13];
const NON_PORTABLE_CLUSTER_SIZE_ALLOWED: u32 = 14;

/// The most blocks in a cluster on any GPU. Before a launch, the driver is asked whether the
/// cluster fits this GPU.
const LARGEST_CLUSTER: u32 = 16;

fn attribute(function: Kernel, which: u32) -> Result<u32> {
    let mut value = 0;
    // SAFETY: the function is live, and the pointer is to a local.
    unsafe { call!(function.0, cuFuncGetAttribute(&mut value, which, function.1)) }
        .map(|()| value as u32)
}

fn set_attribute(function: Kernel, which: u32, value: u32) -> Result<()> {
    // SAFETY: the function is live.
    unsafe { call!(function.0, cuFuncSetAttribute(function.1, which, value as i32)) }
}

pub(super) fn attributes(function: Kernel) -> Result<KernelAttributes> {
    Ok(KernelAttributes {
        registers: attribute(function, NUM_REGS)?,
        shared_bytes: attribute(function, SHARED_SIZE_BYTES)?,
        local_bytes: attribute(function, LOCAL_SIZE_BYTES)?,
    })
}

/// Narrows the device's limits to those of the kernel. Also allows the kernel to use all of the
/// device's shared memory and its largest clusters.
pub(super) fn limits(function: Kernel, mut limits: LaunchLimits) -> Result<LaunchLimits> {
    let get = |which| attribute(function, which);
    limits.threads = get(MAX_THREADS_PER_BLOCK)?;
    limits.shared_bytes = limits.shared_bytes.saturating_sub(get(SHARED_SIZE_BYTES)?);
    set_attribute(function, MAX_DYNAMIC_SHARED_SIZE_BYTES, limits.shared_bytes)?;
    // Code for an older architecture runs on this GPU too, but its wait for the previous kernel has
    // been compiled out, so it must not start early.
    limits.programmatic = limits.programmatic && get(PTX_VERSION)? >= HOPPER;
    if limits.cluster_blocks > 0 {
        let [x, y, z] = REQUIRED_CLUSTER.map(get);
        limits.required_cluster = Some([x?, y?, z?]).filter(|size| !size.contains(&0));
        limits.needs_cluster =
            limits.required_cluster.is_some() || get(CLUSTER_SIZE_MUST_BE_SET)? != 0;
        match set_attribute(function, NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1) {
            Ok(()) => limits.cluster_blocks = LARGEST_CLUSTER,
            Err(Error::Driver { .. }) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(limits)
}

pub(super) fn occupancy(
    function: Kernel,
    config: LaunchConfig,
    multiprocessors: u32,
) -> Result<Occupancy> {
    let mut blocks = 0;
    let threads = config.block.iter().product::<u32>() as i32;
    let shared = config.shared_bytes as usize;
    // SAFETY: the function is live, and the pointer is to a local.
    unsafe {
        call!(
            function.0,
            cuOccupancyMaxActiveBlocksPerMultiprocessor(&mut blocks, function.1, threads, shared)
        )
    }?;
    let clusters = |size| active_clusters(function, config, size).map(|count| (count, size));
    Ok(Occupancy::new(blocks as u32, multiprocessors, config.cluster.map(clusters).transpose()?))
}

fn active_clusters(function: Kernel, config: LaunchConfig, size: [u32; 3]) -> Result<u32> {
    let mut count = 0;
    let attributes = [cluster_attribute(size)];
    let launch = Launch::new(&LaunchConfig { grid: size, ..config }, null_mut(), &attributes);
    // SAFETY: the function is live, and both pointers are to locals.
    match unsafe {
        call!(function.0, cuOccupancyMaxActiveClusters(&mut count, function.1, &launch))
    } {
        Err(error) if error.code() == Some(INVALID_CLUSTER_SIZE) => Ok(0),
        answer => answer.map(|()| count as u32),
    }
}
