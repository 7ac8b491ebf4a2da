//! The back end for NVIDIA GPUs. It calls the driver directly, with cudarc's raw types. The back end for AMD
//! GPUs is in `hip`, and shares most of this code.
//!
//! cudarc's safe types are not used here: they take other callers' deferred errors, block in
//! their destructors, and track only one reader of a buffer.

mod blas;
pub(crate) mod context;
mod cuda_graph;
mod device;
pub(crate) mod event;
#[cfg(feature = "hip")]
pub(crate) mod hip;
mod hold;
mod launch;
pub(crate) mod markers;
mod memory;
mod module;
mod named;
mod occupancy;
mod peer;
mod printf;
pub(crate) mod queue;
mod shared;
pub(crate) mod streams;
mod turns;
pub(crate) mod vendor;
mod work;

use std::any::Any;
use std::collections::HashMap;
use std::ptr::null_mut;
use std::sync::Arc;

use cuda_graph::Version;
pub(crate) use device::{Gpu, count};
use module::{Entry, Unloading};
use named::NamedModule;
use queue::GpuQueue;

use super::nvidia::CudaToolchain;
use super::nvidia::image::inspect;
use super::{
    Backend, Function, GraphExec, Graphs, ImageLoader, KernelAttributes, LaunchConfig,
    LoadedModule, Loader, Memory, Node, Occupancy, OccupancyQueries, Opaque, PeerAccess,
    PinnedMemory, Progress, Queue, QueueOptions, Reclaim, Target, Toolchain,
};
use crate::error::{Error, Result};

// SAFETY: pinned memory is zeroed and page-aligned. When the driver reports a sticky error, the
// context has stopped running work.
unsafe impl Backend for &'static Gpu {
    fn queue(&self, options: QueueOptions, progress: Progress) -> Result<Box<dyn Queue>> {
        Ok(Box::new(if options.is_default {
            // SAFETY: the null stream lives as long as its context.
            unsafe { GpuQueue::adopt(self, null_mut(), None, &progress) }
        } else {
            GpuQueue::pooled(self, options.priority, &progress)?
        }))
    }

    fn capacity(&self) -> usize {
        self.capacity
    }

    fn check(&self) -> Result<()> {
        self.check_context()
    }

    fn loader(&self) -> Option<Loader<'_>> {
        Some(Loader::Images(*self))
    }

    fn occupancy_queries(&self) -> Option<&dyn OccupancyQueries> {
        Some(*self)
    }

    fn graphs(&self) -> Option<&dyn Graphs> {
        Some(self)
    }

    fn pinned_memory(&self) -> Option<&dyn PinnedMemory> {
        Some(*self)
    }

    fn reclaim(&self) -> Option<&dyn Reclaim> {
        Some(self)
    }

    fn peer_access(&self) -> Option<&dyn PeerAccess> {
        Some(*self)
    }
}

impl ImageLoader for Gpu {
    fn target(&self) -> Option<Target> {
        Some(self.target)
    }

    fn toolchain(&self) -> Arc<dyn Toolchain> {
        Arc::new(CudaToolchain::new(self.target))
    }

    fn load(&self, label: &str, image: &[u8]) -> Result<Arc<dyn LoadedModule>> {
        // The driver's own error names neither the image's architecture nor the GPU's.
        let explain = |error| match error {
            Error::DeviceLost { .. } => error,
            _ => inspect::foreign_architecture(image, self.target).unwrap_or(error),
        };
        Ok(Arc::new(NamedModule::load(self, label, image, HashMap::new()).map_err(explain)?))
    }
}

impl OccupancyQueries for Gpu {
    fn warp_size(&self) -> u32 {
        self.warp_size
    }

    fn attributes(&self, function: &Function) -> Result<KernelAttributes> {
        Ok(Entry::of(function)?.attributes)
    }

    fn occupancy(&self, function: &Function, config: LaunchConfig) -> Result<Occupancy> {
        let _entered = self.context.enter()?;
        let kernel = (self.context.vendor(), Entry::of(function)?.raw());
        occupancy::occupancy(kernel, config, self.multiprocessors)
    }
}

impl Graphs for &'static Gpu {
    fn instantiate(&self, nodes: &Arc<[Node]>) -> Result<Arc<dyn GraphExec>> {
        Ok(Arc::new(Version::new(self, nodes)?))
    }
}

impl PinnedMemory for Gpu {
    fn alloc(&self, bytes: usize) -> Result<Memory> {
        memory::alloc_pinned(self.context, bytes)
    }
}

impl Reclaim for &'static Gpu {
    fn free_spare(&self, memory: Vec<Memory>) {
        let _pending = self.allocator.begin_free();
        let workspaces = std::mem::take(&mut *self.blas.spare_workspaces.lock());
        drop((memory, workspaces));
        self.context.clean_up(|| self.allocator.flush_frees());
    }

    fn stalls_to_free(&self) -> bool {
        !self.allocator.has_pool()
    }

    fn take_dropped_modules(&self) -> Option<Opaque> {
        Some(Arc::new(Unloading::take(self.context, &self.retired)?))
    }

    fn trim(&self) -> Result<()> {
        let _entered = self.context.enter()?;
        let events = std::mem::take(&mut *self.spare_events.lock());
        let workspaces = std::mem::take(&mut *self.blas.spare_workspaces.lock());
        drop((events, workspaces));
        self.allocator.trim(self.device)
    }
}

impl PeerAccess for Gpu {
    fn enable(&self, peer: &dyn Backend) -> bool {
        (peer as &dyn Any).downcast_ref::<&Self>().is_some_and(|peer| self.has_peer(peer))
    }
}
