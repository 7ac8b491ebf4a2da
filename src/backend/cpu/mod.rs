//! The CPU device, whose streams run asynchronously on helper threads.

#[cfg(feature = "ops")]
mod arithmetic;
#[cfg(feature = "programs")]
pub(crate) mod fused;
#[cfg(feature = "programs")]
mod loops;
#[cfg(feature = "ops")]
mod ops;
#[cfg(feature = "ops")]
mod random;
#[cfg(feature = "ops")]
mod real;

use std::sync::Arc;

use super::host::workers::Workers;
use super::host::{Executor, HostGraphs, HostQueue, limits};
use super::{
    Backend, ClosureLoader, Function, Graphs, HostBody, KernelAttributes, LaunchConfig, Loader,
    Memory, Occupancy, OccupancyQueries, Progress, Queue, QueueOptions, Work,
};
use crate::error::Result;

/// How many CPU devices there are. They share the machine, and stand in for several GPUs.
pub(crate) const COUNT: usize = 8;

#[derive(Default)]
pub(crate) struct Cpu {
    pub(crate) workers: Arc<Workers>,
}

// SAFETY: all memory is zeroed host memory, and this device is never lost.
unsafe impl Backend for Cpu {
    fn queue(&self, _: QueueOptions, progress: Progress) -> Result<Box<dyn Queue>> {
        Ok(Box::new(HostQueue::new(progress, self.workers.clone())))
    }

    fn capacity(&self) -> usize {
        Memory::physical()
    }

    fn loader(&self) -> Option<Loader<'_>> {
        Some(Loader::Closures(self))
    }

    fn occupancy_queries(&self) -> Option<&dyn OccupancyQueries> {
        Some(self)
    }

    fn graphs(&self) -> Option<&dyn Graphs> {
        Some(&HostGraphs)
    }
}

impl ClosureLoader for Cpu {
    fn function(&self, name: &str, body: &HostBody) -> Result<Function> {
        Ok(Function::new(name, None, limits::limits(), body.clone()))
    }
}

impl OccupancyQueries for Cpu {
    fn warp_size(&self) -> u32 {
        limits::WARP
    }

    fn attributes(&self, _: &Function) -> Result<KernelAttributes> {
        Ok(KernelAttributes::default())
    }

    fn occupancy(&self, _: &Function, config: LaunchConfig) -> Result<Occupancy> {
        Ok(limits::occupancy(config, limits::MULTIPROCESSORS))
    }
}

impl Executor for Workers {
    unsafe fn run(&self, work: &Work<'_>) -> Result<(), String> {
        match work {
            Work::Launch { function, args, .. } => {
                let body = function.handle::<HostBody>().expect("this device loaded the function");
                // SAFETY: the caller's promise.
                unsafe { body.call(args) }
            }
            #[cfg(feature = "ops")]
            // SAFETY: the caller's promise.
            _ => unsafe { ops::run(work, self) },
            #[cfg(not(feature = "ops"))]
            // SAFETY: the caller's promise.
            _ => unsafe { super::host::work::run(work, self) },
        }
        Ok(())
    }
}
