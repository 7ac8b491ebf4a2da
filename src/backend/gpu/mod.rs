//! NVIDIA GPUs, through the driver and cudarc's raw types for it.
//!
//! cudarc's safe types are not used here: they take other callers' deferred errors, block in
//! their destructors, and track only one reader of a buffer.

mod blas;
pub(crate) mod context;
mod cuda_graph;
mod device;
pub(crate) mod event;
mod hold;
mod launch;
mod markers;
mod memory;
mod module;
mod named;
mod occupancy;
mod peer;
mod printf;
pub(crate) mod queue;
mod shared;
pub(crate) mod streams;
mod work;

use std::any::Any;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Arc;

use cuda_graph::Version;
pub(crate) use device::{Gpu, count};
use event::OwnedEvent;
use module::{Entry, Unloading};
use named::NamedModule;
use queue::CudaQueue;

use super::nvidia::image::inspect;
use super::{
    Backend, Changes, Function, KernelAttributes, LaunchConfig, Memory, Node, Occupancy, Opaque,
    Progress, Queue, QueueOptions, Target,
};
use crate::error::{Error, Result};

fn named(module: &Opaque) -> &NamedModule {
    module.downcast_ref().expect("a module of this device")
}

// SAFETY: pinned memory is zeroed, and page-aligned. A sticky error has stopped the context.
unsafe impl Backend for &'static Gpu {
    fn queue(&self, options: QueueOptions, progress: Progress) -> Result<Box<dyn Queue>> {
        Ok(Box::new(if options.is_default {
            // SAFETY: the null stream lives as long as its context.
            unsafe { CudaQueue::adopt(self, null_mut(), None, &progress) }
        } else {
            CudaQueue::pooled(self, options.priority, &progress)?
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

    fn free_spare(&self, memory: Vec<Memory>) {
        let _leaving = self.allocator.leaving();
        let workspaces = std::mem::take(&mut *self.blas.spare_workspaces.lock());
        drop((memory, workspaces));
        self.context.clean_up(|| self.allocator.flush_frees());
    }

    fn stalls_to_free(&self) -> bool {
        !self.allocator.has_pool()
    }

    fn enable_peer(&self, peer: &dyn Backend) -> bool {
        (peer as &dyn Any).downcast_ref::<Self>().is_some_and(|peer| self.has_peer(peer))
    }

    fn has_strided_copies(&self) -> bool {
        true
    }

    fn target(&self) -> Option<Target> {
        Some(self.target)
    }

    fn load_module(&self, kernel: &str, image: &[u8]) -> Result<Opaque> {
        let _entered = self.context.enter()?;
        // The driver's own refusal names neither architecture.
        let explain = |error| match error {
            Error::DeviceLost { .. } => error,
            _ => inspect::foreign_architecture(image, self.target).unwrap_or(error),
        };
        Ok(Arc::new(NamedModule::load(kernel, image, &self.retired).map_err(explain)?))
    }

    fn take_dropped_modules(&self) -> Option<Opaque> {
        Some(Arc::new(Unloading::take(self.context, &self.retired)?))
    }

    fn function(&self, module: &Opaque, name: &str) -> Result<Function> {
        let _entered = self.context.enter()?;
        named(module).entry(name)?.into_function(name, self.limits)
    }

    fn has_variables(&self, module: &Opaque) -> bool {
        named(module).symbols.may_have_variables()
    }

    fn writable_variables(&self, module: &Opaque) -> Option<Vec<u64>> {
        let _entered = self.context.enter().ok()?;
        named(module).writable_variables()
    }

    fn variable(&self, module: &Opaque, name: &str) -> Result<Range<u64>> {
        let _entered = self.context.enter()?;
        named(module).variable(name)
    }

    fn attributes(&self, function: &Function) -> Result<KernelAttributes> {
        Ok(Entry::of(function)?.attributes)
    }

    fn occupancy(&self, function: &Function, config: LaunchConfig) -> Result<Occupancy> {
        let _entered = self.context.enter()?;
        occupancy::occupancy(Entry::of(function)?.raw(), config, self.multiprocessors)
    }

    fn elapsed_ms(&self, start: &Opaque, end: &Opaque) -> Result<f32> {
        let events = start.downcast_ref::<OwnedEvent>().zip(end.downcast_ref());
        let (start, end) = events.ok_or(Error::TimingDisabled)?;
        let _entered = self.context.enter()?;
        start.elapsed_ms(end)
    }

    fn graph(&self, nodes: &Arc<[Node]>) -> Result<Option<Opaque>> {
        Ok(Version::new(self, nodes)?.map(|graph| Arc::new(graph) as Opaque))
    }

    fn update_graph(&self, graph: &Opaque, changes: &Arc<Changes>) -> Result<Option<Opaque>> {
        Ok(Version::of(graph).with(changes)?.map(|graph| Arc::new(graph) as Opaque))
    }

    fn trim(&self) -> Box<dyn FnOnce() -> Result<()> + Send> {
        let gpu = *self;
        Box::new(move || {
            let _entered = gpu.context.enter()?;
            let events = std::mem::take(&mut *gpu.spare_events.lock());
            let workspaces = std::mem::take(&mut *gpu.blas.spare_workspaces.lock());
            drop((events, workspaces));
            gpu.allocator.trim(gpu.device)
        })
    }
}
