//! The CPU device, whose streams run asynchronously on helper threads.

mod arithmetic;
pub(crate) mod fused;
mod loops;
mod random;
mod real;
mod work;

use std::sync::Arc;

use super::host::workers::Workers;
use super::host::{Executor, HostQueue, limits};
use super::{
    Backend, Changes, Code, Function, KernelAttributes, LaunchConfig, Memory, Node, Occupancy,
    Opaque, Progress, Queue, QueueOptions, Target, Work,
};
use crate::error::{Error, Result};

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

    fn has_strided_copies(&self) -> bool {
        true
    }

    fn target(&self) -> Option<Target> {
        Some(Target::Host)
    }

    fn load(&self, name: &str, code: Code<'_>) -> Result<Function> {
        let Code::Host(body) = code else { return Err(Error::unsupported("device code")) };
        Ok(Function::new(name, None, limits::limits(), body.clone()))
    }

    fn attributes(&self, _: &Function) -> Result<KernelAttributes> {
        Ok(KernelAttributes::default())
    }

    fn occupancy(&self, _: &Function, config: LaunchConfig) -> Result<Occupancy> {
        Ok(limits::occupancy(config, limits::MULTIPROCESSORS))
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

impl Executor for Workers {
    unsafe fn run(&self, work: &Work<'_>) -> Result<(), String> {
        // SAFETY: the caller's promise.
        unsafe { work::run(work, self) };
        Ok(())
    }
}
