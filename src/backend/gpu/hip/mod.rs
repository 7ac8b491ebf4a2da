//! The back end for AMD GPUs. It has the streams, events, memory and modules of the CUDA back end, which
//! reach HIP through [`Vendor`]. It has holds of its own, and no graphs, peers or matrix products.

pub(crate) mod queue;

use std::sync::Arc;

use queue::HipQueue;

use super::context::Context;
use super::device::Gpu;
use super::named::NamedModule;
use super::vendor::{Vendor, call};
use crate::backend::amd::{HipToolchain, code_object, runtime};
use crate::backend::nvidia::builtins::{FILES, File};
use crate::backend::{
    Backend, ImageLoader, LoadedModule, Loader, OccupancyQueries, PinnedMemory, Progress, Queue,
    QueueOptions, Reclaim, Source, Target, Toolchain,
};
use crate::error::{Error, Result};

pub(crate) struct HipGpu(pub(crate) &'static Gpu);

impl HipGpu {
    /// `compile` gives the image of each source. AMD has no portable code like PTX, so the built-in
    /// kernels are compiled here.
    pub(crate) fn open(
        ordinal: usize,
        compile: impl FnOnce(Arc<dyn Toolchain>, Vec<Source>) -> Result<Vec<Arc<[u8]>>>,
    ) -> Result<Self> {
        let count = runtime::count()?;
        if ordinal >= count {
            let reason = format!("this machine has {count} HIP device(s)");
            return Err(Error::DeviceUnavailable { device: format!("hip:{ordinal}"), reason });
        }
        let mut device = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(Vendor::Amd, cuDeviceGet(&mut device, ordinal as i32)) }?;
        let (target, warp_size) = runtime::describe(device)?;
        let images =
            compile(Arc::new(HipToolchain(target)), FILES.iter().map(File::source).collect())?;
        let images = Vec::from_iter(images.iter().map(|image| &image[..]));
        Gpu::start(context_of(device), (ordinal, device), (target, warp_size), &images).map(Self)
    }
}

/// The runtime must have been loaded.
pub(crate) fn context_of(device: i32) -> Context {
    // SAFETY: the handle is only a number, and the runtime refuses one that is no device's.
    unsafe { Context::of(Vendor::Amd, runtime::context_of(device)) }
}

// SAFETY: pinned memory is zeroed and page-aligned. After a sticky error the runtime starts no more work, and
// frees no memory.
unsafe impl Backend for HipGpu {
    fn queue(&self, options: QueueOptions, progress: Progress) -> Result<Box<dyn Queue>> {
        Ok(Box::new(HipQueue::new(self.0, options.priority, progress)?))
    }

    fn capacity(&self) -> usize {
        self.0.capacity
    }

    fn check(&self) -> Result<()> {
        self.0.check_context()
    }

    fn loader(&self) -> Option<Loader<'_>> {
        Some(Loader::Images(self))
    }

    fn occupancy_queries(&self) -> Option<&dyn OccupancyQueries> {
        Some(self.0)
    }

    fn pinned_memory(&self) -> Option<&dyn PinnedMemory> {
        Some(self.0)
    }

    fn reclaim(&self) -> Option<&dyn Reclaim> {
        Some(&self.0)
    }
}

impl ImageLoader for HipGpu {
    fn target(&self) -> Option<Target> {
        Some(self.0.target)
    }

    fn toolchain(&self) -> Arc<dyn Toolchain> {
        Arc::new(HipToolchain(self.0.target))
    }

    fn load(&self, label: &str, image: &[u8]) -> Result<Arc<dyn LoadedModule>> {
        let parameters = code_object::parameters(label, image)?;
        Ok(Arc::new(NamedModule::load(self.0, label, image, parameters)?))
    }
}
