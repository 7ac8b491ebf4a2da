//! From a plan's code to kernels: compiling for a target, and loading on a device.

use std::sync::Arc;

use futures_util::future::join_all;

use super::ir::Ir;
use super::plan::{Code, Plan};
use crate::backend::Toolchain;
use crate::backend::fused::FusedLoop;
use crate::device::Device;
use crate::error::Result;
use crate::kernel::{Kernel, KernelBuilder};

pub(super) enum Artifact {
    /// A loop for a device that runs on the host, where there is nothing to compile.
    Loop(FusedLoop),
    /// A kernel that needs no more compiling.
    Kernel(Box<KernelBuilder>),
}

/// Compiles all of the plan's codes concurrently. If `toolchain` is `None`, they are prepared for
/// the host.
pub(super) async fn compile(
    ir: &Ir,
    plan: &Plan,
    toolchain: Option<&Arc<dyn Toolchain>>,
) -> Result<Arc<[Artifact]>> {
    let compiles = Vec::from_iter(plan.codes.iter().map(|code| compile_one(ir, code, toolchain)));
    join_all(compiles).await.into_iter().collect()
}

async fn compile_one(
    ir: &Ir,
    code: &Code,
    toolchain: Option<&Arc<dyn Toolchain>>,
) -> Result<Artifact> {
    let kernel = match (code, toolchain) {
        (Code::Fused(fused), None) => return Ok(Artifact::Loop(fused.clone())),
        (Code::Fused(fused), Some(toolchain)) => KernelBuilder::of_loop(fused, toolchain).await?,
        (Code::Call(call), _) => ir.calls[*call].definition.0.compiled(toolchain).await?,
    };
    Ok(Artifact::Kernel(Box::new(kernel)))
}

pub(super) async fn load(artifacts: &[Artifact], device: &Device) -> Result<Vec<Kernel>> {
    let mut kernels = Vec::with_capacity(artifacts.len());
    for artifact in artifacts {
        kernels.push(match artifact {
            Artifact::Loop(fused) => {
                KernelBuilder::of_host_loop(fused, device).compile_and_load(device).await?
            }
            Artifact::Kernel(definition) => definition.compile_and_load(device).await?,
        });
    }
    Ok(kernels)
}
