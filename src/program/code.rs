//! From a plan's code to kernels: compiling for a target, and loading on a device. Both block.

use std::sync::Arc;

use rayon::ThreadPoolBuilder;
use rayon::prelude::*;

use super::cuda;
use super::host::Routine;
use super::ir::Ir;
use super::plan::{Code, Fused, Plan};
use crate::backend::Target;
use crate::backend::cpu::Cpu;
use crate::device::Device;
use crate::error::Result;
use crate::kernel::{Kernel, KernelBuilder};

pub(super) enum Artifact {
    Routine(Arc<Routine>),
    /// A kernel that needs no more compiling.
    Kernel(KernelBuilder),
}

pub(super) fn compile(ir: &Ir, plan: &Plan, target: Target) -> Result<Vec<Artifact>> {
    let compile = |code: &Code| match (code, target) {
        (Code::Fused(fused), Target::Host) => Ok(Artifact::Routine(Arc::new(Routine::new(fused)))),
        (Code::Fused(fused), _) => cuda::definition(fused).compiled(target).map(Artifact::Kernel),
        (Code::Call(call), _) => {
            ir.calls[*call].definition.0.compiled(target).map(Artifact::Kernel)
        }
    };
    // NVRTC takes tens of milliseconds for each. The threads are our own, since they block.
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(plan.codes.len());
    let pool = || ThreadPoolBuilder::new().num_threads(threads).build().ok();
    match (threads > 1 && target != Target::Host).then(pool).flatten() {
        Some(pool) => pool.install(|| plan.codes.par_iter().map(compile).collect()),
        None => plan.codes.iter().map(compile).collect(),
    }
}

pub(super) fn load(artifacts: &[Artifact], device: &Device) -> Result<Vec<Kernel>> {
    let workers = device.backend::<Cpu>().map_or_else(Arc::default, Cpu::workers);
    let load = |artifact: &Artifact| match artifact {
        Artifact::Routine(routine) => {
            let body = Arc::clone(routine).into_body(Arc::clone(&workers));
            Kernel::from_body(device, Fused::NAME, &body)
        }
        Artifact::Kernel(definition) => definition.load_blocking(device),
    };
    artifacts.iter().map(load).collect()
}
