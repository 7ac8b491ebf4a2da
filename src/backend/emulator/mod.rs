//! The emulator, which runs PTX on the host and checks what a GPU lets pass.
//!
//! The interpreter is the crate `gpu-futures-ptx`. The queues come from `host`, and the compiler and
//! the built-in kernels from `nvidia`.

mod limits;
mod module;
mod work;

use std::ops::Range;
use std::sync::Arc;

use module::LoadedModule;
pub(crate) use work::Machine;

use super::host::HostQueue;
use super::nvidia::toolchain::CudaToolchain;
use super::{
    Backend, Changes, Function, KernelAttributes, LaunchConfig, Memory, Node, Occupancy, Opaque,
    Progress, Queue, QueueOptions, Target, Toolchain,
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

fn loaded(module: &Opaque) -> &LoadedModule {
    module.downcast_ref().expect("a module of this device")
}

// SAFETY: all memory is zeroed host memory, or belongs to a module. This device is never lost.
unsafe impl Backend for Emulator {
    fn queue(&self, _: QueueOptions, progress: Progress) -> Result<Box<dyn Queue>> {
        Ok(Box::new(HostQueue::new(progress, self.machine.clone())))
    }

    fn capacity(&self) -> usize {
        Memory::physical()
    }

    fn has_strided_copies(&self) -> bool {
        true
    }

    fn target(&self) -> Option<Target> {
        Some(TARGET)
    }

    fn toolchain(&self) -> Option<Arc<dyn Toolchain>> {
        Some(Arc::new(CudaToolchain::for_ptx(TARGET)))
    }

    fn load_module(&self, kernel: &str, image: &[u8]) -> Result<Opaque> {
        Ok(Arc::new(LoadedModule::load(kernel, image)?))
    }

    fn function(&self, module: &Opaque, name: &str) -> Result<Function> {
        loaded(module).function(name)
    }

    fn has_variables(&self, module: &Opaque) -> bool {
        loaded(module).has_variables()
    }

    fn writable_variables(&self, module: &Opaque) -> Option<Vec<u64>> {
        loaded(module).writable_variables()
    }

    fn variable(&self, module: &Opaque, name: &str) -> Result<Range<u64>> {
        loaded(module).variable(name)
    }

    fn attributes(&self, function: &Function) -> Result<KernelAttributes> {
        module::kernel_of(function).map(limits::attributes)
    }

    fn occupancy(&self, function: &Function, config: LaunchConfig) -> Result<Occupancy> {
        module::kernel_of(function).map(|kernel| limits::occupancy(kernel, config))
    }

    fn graph(&self, nodes: &Arc<[Node]>) -> Result<Option<Opaque>> {
        Ok(Some(HostQueue::graph(nodes)))
    }

    fn update_graph(&self, graph: &Opaque, changes: &Arc<Changes>) -> Result<Option<Opaque>> {
        Ok(Some(HostQueue::update_graph(graph, changes)))
    }

    fn elapsed_ms(&self, start: &Opaque, end: &Opaque) -> Result<f32> {
        HostQueue::elapsed_ms(start, end)
    }
}
