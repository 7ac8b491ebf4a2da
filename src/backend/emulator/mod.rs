//! The emulator, which runs PTX on the host and detects errors that a GPU does not report.
//!
//! The interpreter is the crate `gpu-futures-ptx`. The queues come from `host`, and the compiler
//! and the built-in kernels from `nvidia`.

mod limits;
mod module;
mod unwritten;
mod work;

use std::sync::Arc;

use module::PtxModule;
pub(crate) use work::Machine;

use super::host::{HostGraphs, HostQueue};
use super::nvidia::CudaToolchain;
use super::{
    Backend, Function, Graphs, ImageLoader, KernelAttributes, LaunchConfig, LoadedModule, Loader,
    Memory, Occupancy, OccupancyQueries, Progress, Queue, QueueOptions, Target, Toolchain, host,
};
use crate::error::Result;

/// How many emulator devices there are. Each has settings of its own.
pub(crate) const COUNT: usize = 8;

const TARGET: Target = Target::Cuda { major: 9, minor: 0 };

pub(crate) struct Emulator {
    pub(crate) machine: Arc<Machine>,
}

impl Emulator {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self { machine: Arc::new(Machine::new()?) })
    }
}

// SAFETY: all memory is zeroed host memory, or belongs to a module. This device is never lost.
unsafe impl Backend for Emulator {
    fn queue(&self, _: QueueOptions, progress: Progress) -> Result<Box<dyn Queue>> {
        Ok(Box::new(HostQueue::new(progress, self.machine.clone())))
    }

    fn capacity(&self) -> usize {
        Memory::physical()
    }

    fn loader(&self) -> Option<Loader<'_>> {
        Some(Loader::Images(self))
    }

    fn occupancy_queries(&self) -> Option<&dyn OccupancyQueries> {
        Some(self)
    }

    fn graphs(&self) -> Option<&dyn Graphs> {
        Some(&HostGraphs)
    }
}

impl ImageLoader for Emulator {
    fn target(&self) -> Option<Target> {
        Some(TARGET)
    }

    fn toolchain(&self) -> Arc<dyn Toolchain> {
        Arc::new(CudaToolchain::for_ptx(TARGET))
    }

    fn load(&self, label: &str, image: &[u8]) -> Result<Arc<dyn LoadedModule>> {
        Ok(Arc::new(PtxModule::load(label, image)?))
    }
}

impl OccupancyQueries for Emulator {
    fn warp_size(&self) -> u32 {
        host::limits::WARP
    }

    fn attributes(&self, function: &Function) -> Result<KernelAttributes> {
        module::kernel_of(function).map(limits::attributes)
    }

    fn occupancy(&self, function: &Function, config: LaunchConfig) -> Result<Occupancy> {
        module::kernel_of(function).map(|kernel| limits::occupancy(kernel, config))
    }
}
