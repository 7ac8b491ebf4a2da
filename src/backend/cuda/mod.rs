//! NVIDIA GPUs, through the driver and cudarc's raw types for it.
//!
//! cudarc's safe types are not used here: they take other callers' deferred errors, block in
//! their destructors, and track only one reader of a buffer.

mod api;
mod blas;
mod builtins;
mod capture;
pub(crate) mod context;
pub(crate) mod driver;
pub(crate) mod event;
mod graph;
mod hold;
mod library;
mod markers;
mod memory;
mod module;
pub(crate) mod nvrtc;
pub(crate) mod queue;
mod streams;
mod work;

use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use blas::Blas;
use builtins::Builtins;
use context::Context;
use cudarc::driver::CudaContext;
use cudarc::driver::sys::CUdevice;
use cudarc::driver::sys::CUdevice_attribute::{self, *};
use driver::{Raw, check, cu};
use event::OwnedEvent;
use graph::Executable;
use memory::Allocator;
use module::{Module, Retired};
use parking_lot::Mutex;
use queue::CudaQueue;
use streams::StreamPool;

use super::{
    Backend, Code, Function, LaunchLimits, Memory, Node, Opaque, Priority, Progress, Queue,
    QueueOptions, Target,
};
use crate::error::{Error, Result};

/// One context of one GPU. Once open it stays open, as tearing it down would stall.
pub(crate) struct Gpu {
    pub(crate) context: Context,
    ordinal: usize,
    device: CUdevice,
    target: Target,
    capacity: usize,
    limits: LaunchLimits,
    streams: StreamPool,
    /// The markers of dropped streams.
    spare_events: Mutex<Vec<Arc<OwnedEvent>>>,
    allocator: Allocator,
    builtins: Builtins,
    blas: Blas,
    retired: Retired,
    cudarc: OnceLock<Arc<CudaContext>>,
}

/// The targets of the GPUs that are open.
static OPEN: Mutex<Vec<Target>> = Mutex::new(Vec::new());

fn is_open(target: Target) -> bool {
    OPEN.lock().contains(&target)
}

/// The number in a name such as `sm_90`.
fn architecture(target: Target) -> u32 {
    match target {
        Target::Cuda { major, minor } => major.saturating_mul(10).saturating_add(minor),
        Target::Host => 0,
    }
}

/// How many GPUs there are.
pub(crate) fn count() -> Result<usize> {
    driver::start()?;
    let mut count = 0;
    // SAFETY: the driver has started, and the pointer is to a local.
    unsafe { cu!(cuDeviceGetCount(&mut count)) }?;
    Ok(count as usize)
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
        let (mut device, mut context) = (0, null_mut());
        // SAFETY: the pointer is to a local.
        unsafe { cu!(cuDeviceGet(&mut device, ordinal as i32)) }?;
        // SAFETY: the pointer is to a local.
        unsafe { cu!(cuDevicePrimaryCtxRetain(&mut context, device)) }?;
        // SAFETY: the context is never released.
        Self::start(unsafe { Context::new(context) }, ordinal, device)
    }

    /// Opens a context that cudarc made, and keeps it alive for good.
    pub(crate) fn adopt(owner: &Arc<CudaContext>) -> Result<&'static Self> {
        driver::start()?;
        // SAFETY: the owner is stored in the device, which is never dropped.
        let context = unsafe { Context::new(owner.cu_ctx()) };
        let gpu = Self::start(context, owner.ordinal(), owner.cu_device())?;
        gpu.cudarc.get_or_init(|| Arc::clone(owner));
        Ok(gpu)
    }

    fn start(context: Context, ordinal: usize, device: CUdevice) -> Result<&'static Self> {
        let _entered = context.enter()?;
        let get = |which: CUdevice_attribute| {
            let mut value = 0;
            // SAFETY: the pointer is to a local.
            unsafe { cu!(cuDeviceGetAttribute(&mut value, which, device)) }.map(|()| value as u32)
        };
        let has_pools = get(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0;
        let target = Target::Cuda {
            major: get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            minor: get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        };
        let limits = LaunchLimits {
            grid: [
                get(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X)?,
                get(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y)?,
                get(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z)?,
            ],
            shared_bytes: get(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            ..LaunchLimits::default()
        };
        let mut capacity = 0;
        // SAFETY: the pointer is to a local.
        unsafe { cu!(cuDeviceTotalMem_v2(&mut capacity, device)) }?;
        hold::reserve()?;

        let (streams, retired) = (StreamPool::new()?, Retired::default());
        let stalling = || {
            let builtins =
                Builtins::load(get(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?, &retired)?;
            streams.stock()?;
            Ok((builtins, has_pools.then(|| streams.take(Priority::Normal)).transpose()?))
        };
        let (builtins, free_stream) = stalling().inspect_err(|_: &Error| {
            let _ = (streams.destroy(), unload(std::mem::take(&mut retired.lock())));
        })?;
        OPEN.lock().push(target);
        Ok(Box::leak(Box::new(Self {
            context,
            ordinal,
            device,
            target,
            capacity,
            limits,
            streams,
            allocator: Allocator::new(context, free_stream),
            builtins,
            blas: Blas::default(),
            retired,
            spare_events: Mutex::default(),
            cudarc: OnceLock::new(),
        })))
    }

    /// The context as cudarc's type.
    pub(crate) fn cudarc(&self) -> Result<&Arc<CudaContext>> {
        if let Some(context) = self.cudarc.get() {
            return Ok(context);
        }
        // cudarc makes the context current, which the guard undoes.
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

fn unload(modules: Vec<Raw<cudarc::driver::sys::CUmodule>>) -> Result<()> {
    // SAFETY: a retired module has no handle left, and its launches have passed.
    let results = modules.into_iter().map(|module| unsafe { cu!(cuModuleUnload(module.0)) });
    results.collect::<Vec<_>>().into_iter().collect()
}

// SAFETY: pinned memory is zeroed, and page-aligned. A sticky error has stopped the context.
unsafe impl Backend for &'static Gpu {
    fn queue(&self, options: QueueOptions, progress: Progress) -> Result<Box<dyn Queue>> {
        Ok(Box::new(match options.is_default {
            // SAFETY: the null stream lives as long as its context.
            true => unsafe { CudaQueue::adopt(self, null_mut(), None, &progress) }?,
            false => CudaQueue::pooled(self, options.priority, &progress)?,
        }))
    }

    fn capacity(&self) -> usize {
        self.capacity
    }

    fn is_polled(&self) -> bool {
        true
    }

    fn alloc_pinned(&self, bytes: usize) -> Result<Memory> {
        memory::alloc_pinned(self.context, bytes)
    }

    fn target(&self) -> Option<Target> {
        Some(self.target)
    }

    fn load(&self, name: &str, code: Code<'_>) -> Result<Function> {
        let Code::Cuda(image) = code else { return Err(Error::unsupported("host code")) };
        let _entered = self.context.enter()?;
        Module::load(name, image, &self.retired)?.entry(name)?.into_function(name, self.limits)
    }

    fn elapsed_ms(&self, start: &Opaque, end: &Opaque) -> Result<f32> {
        let events = start.downcast_ref::<OwnedEvent>().zip(end.downcast_ref());
        let (start, end) = events.ok_or(Error::TimingDisabled)?;
        let _entered = self.context.enter()?;
        start.elapsed_ms(end)
    }

    fn graph(&self, nodes: &Arc<[Node]>) -> Result<Option<Opaque>> {
        Ok(Executable::new(self, nodes)?.map(|graph| Arc::new(graph) as Opaque))
    }

    fn trim(&self) -> Box<dyn FnOnce() -> Result<()> + Send> {
        let (gpu, modules) = (*self, std::mem::take(&mut *self.retired.lock()));
        Box::new(move || {
            let _entered = gpu.context.enter()?;
            let events = std::mem::take(&mut *gpu.spare_events.lock());
            let workspaces = std::mem::take(&mut *gpu.blas.spare_workspaces.lock());
            drop((events, workspaces));
            unload(modules)?;
            gpu.allocator.trim(gpu.device)
        })
    }
}
