//! Opening a GPU, and the state that its streams share.

use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use cudarc::driver::CudaContext;
use cudarc::driver::sys::CUdevice;
use cudarc::driver::sys::CUdevice_attribute::{self, *};
use parking_lot::Mutex;

use super::blas::{Blas, Workspace};
use super::context::Context;
use super::event::OwnedEvent;
use super::memory::{self, Allocator};
use super::module::{Entry, Module, Retired, Unloading};
use super::streams::StreamPool;
use super::turns::Turns;
use super::vendor::{Vendor, call};
use super::{hold, launch, streams};
use crate::backend::nvidia::builtins::{self, Builtins};
use crate::backend::nvidia::driver::{check, cu};
use crate::backend::nvidia::{driver, exit};
use crate::backend::{LaunchLimits, Memory, Priority, Target};
use crate::error::{Error, Result};
use crate::util::threads;

/// One context of one GPU. It is never closed, because tearing a context down would stall.
pub(crate) struct Gpu {
    pub(crate) context: Context,
    pub(crate) ordinal: usize,
    pub(super) device: CUdevice,
    pub(super) target: Target,
    pub(super) warp_size: u32,
    pub(super) capacity: usize,
    pub(super) limits: LaunchLimits,
    pub(super) multiprocessors: u32,
    pub(super) streams: StreamPool,
    /// The events of dropped streams, for reuse.
    pub(super) spare_events: Mutex<Vec<Arc<OwnedEvent>>>,
    pub(super) turns: Turns,
    pub(super) allocator: Allocator,
    pub(super) builtins: Builtins<Entry>,
    pub(super) blas: Blas,
    pub(super) retired: Retired,
    /// Each context for which peer access has been requested, and whether this GPU can read its
    /// memory.
    pub(super) peers: Mutex<Vec<(Context, bool)>>,
    cudarc: OnceLock<Arc<CudaContext>>,
}

/// Returns the number of GPUs.
pub(crate) fn count() -> Result<usize> {
    driver::start()?;
    let mut count = 0;
    // SAFETY: the driver has started, and the pointer is to a local.
    unsafe { cu!(cuDeviceGetCount(&mut count)) }?;
    Ok(count as usize)
}

fn attribute(vendor: Vendor, device: CUdevice, which: CUdevice_attribute) -> Result<u32> {
    let mut value = 0;
    // SAFETY: the pointer is to a local.
    unsafe { call!(vendor, cuDeviceGetAttribute(&mut value, which, device)) }.map(|()| value as u32)
}

impl Gpu {
    /// Opens the primary context of a GPU, which the CUDA runtime and cudarc use too.
    pub(crate) fn open(ordinal: usize) -> Result<&'static Self> {
        let unavailable =
            |reason| Error::DeviceUnavailable { device: format!("cuda:{ordinal}"), reason };
        let count = count()?;
        if ordinal >= count {
            return Err(unavailable(format!("this machine has {count} CUDA device(s)")));
        }
        let mut device = 0;
        let mut context = null_mut();
        // SAFETY: the pointer is to a local.
        unsafe { cu!(cuDeviceGet(&mut device, ordinal as i32)) }?;
        // A context starts its own threads, which must not inherit the caller's CPU affinity.
        // SAFETY: the pointer is to a local.
        threads::on_all_cores(|| unsafe { cu!(cuDevicePrimaryCtxRetain(&mut context, device)) })?;
        // SAFETY: the context is never released.
        Self::start_cuda(unsafe { Context::new(context) }, ordinal, device)
    }

    /// Opens a context that cudarc made, and keeps it alive for the rest of the process.
    pub(crate) fn adopt(owner: &Arc<CudaContext>) -> Result<&'static Self> {
        driver::start()?;
        // SAFETY: the owner is stored in the device, which is never dropped.
        let context = unsafe { Context::new(owner.cu_ctx()) };
        let gpu = Self::start_cuda(context, owner.ordinal(), owner.cu_device())?;
        gpu.cudarc.get_or_init(|| Arc::clone(owner));
        Ok(gpu)
    }

    fn start_cuda(context: Context, ordinal: usize, device: CUdevice) -> Result<&'static Self> {
        let _entered = context.enter()?;
        let target = Target::Cuda {
            major: attribute(Vendor::Nvidia, device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            minor: attribute(Vendor::Nvidia, device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        };
        hold::reserve()?;
        let gpu = Self::start(context, (ordinal, device), (target, 32), &builtins::ptx())?;
        driver::OPEN.lock().push(target);
        Ok(gpu)
    }

    /// Opens a GPU of either vendor. `images` has the code of the built-in kernels.
    pub(super) fn start(
        context: Context,
        (ordinal, device): (usize, CUdevice),
        (target, warp_size): (Target, u32),
        images: &[&[u8]],
    ) -> Result<&'static Self> {
        let _entered = context.enter()?;
        let vendor = context.vendor();
        let get = |which| attribute(vendor, device, which);
        let has_pools = get(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0;
        let multiprocessors = get(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let is_cooperative = get(CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH)? != 0;
        let limits = LaunchLimits {
            grid: [
                get(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X)?,
                get(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y)?,
                get(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z)?,
            ],
            shared_bytes: get(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            ..launch::limits(driver::architecture(target), is_cooperative)
        };
        let mut capacity = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(vendor, cuDeviceTotalMem_v2(&mut capacity, device)) }?;

        let streams = StreamPool::new(vendor)?;
        let retired = Retired::default();
        let stalling = || {
            let load = |image: &[u8]| Module::load(vendor, "built-in kernels", image, &retired);
            let builtins = Builtins::load(multiprocessors, images, load, Module::entry)?;
            streams.prefill()?;
            Ok((builtins, has_pools.then(|| streams.take(Priority::Normal)).transpose()?))
        };
        let (builtins, free_stream) = stalling().inspect_err(|_: &Error| {
            let _ = streams.destroy();
            drop(Unloading::take(context, &retired));
        })?;
        exit::run_first();
        Ok(Box::leak(Box::new(Self {
            context,
            ordinal,
            device,
            target,
            warp_size,
            capacity,
            limits,
            multiprocessors,
            streams,
            allocator: Allocator::new(context, free_stream),
            builtins,
            blas: Blas::new(target),
            retired,
            spare_events: Mutex::default(),
            turns: Turns::default(),
            peers: Mutex::default(),
            cudarc: OnceLock::new(),
        })))
    }

    /// Returns the context's fault, which the query of any of its streams gives.
    pub(super) fn check_context(&self) -> Result<()> {
        let _entered = self.context.enter()?;
        let stream = self.streams.take(Priority::Normal)?;
        // SAFETY: pooled streams are never destroyed.
        let queried = unsafe { streams::is_idle(self.context.vendor(), stream.0) };
        self.streams.put(stream, Priority::Normal, None);
        queried.map(drop)
    }

    pub(super) fn workspace(&'static self) -> Workspace {
        Workspace::new(&self.blas, &self.allocator)
    }

    /// Returns the context as cudarc's type.
    pub(crate) fn cudarc(&self) -> Result<&Arc<CudaContext>> {
        if let Some(context) = self.cudarc.get() {
            return Ok(context);
        }
        // `CudaContext::new` makes the context current. The guard restores the previous context.
        let _entered = self.context.enter()?;
        match CudaContext::new(self.ordinal) {
            Ok(context) => Ok(self.cudarc.get_or_init(|| context)),
            Err(error) => Err(check("CudaContext::new", error.0 as u32).unwrap_err()),
        }
    }

    /// # Safety
    ///
    /// `address` is device memory of this context that nothing else frees.
    pub(crate) unsafe fn own(&self, address: u64) -> Memory {
        // SAFETY: the caller's promise.
        unsafe { self.allocator.own(address) }
    }

    /// Gives up device memory without freeing it.
    pub(crate) fn disown(&self, memory: Memory) {
        memory::disown(memory);
    }
}
