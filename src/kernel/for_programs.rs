//! The `KernelBuilder` methods that only programs use.

use std::hash::Hash;
use std::sync::Arc;

use super::KernelBuilder;
use super::code::DeviceCode;
use super::cpu_body::sealed::ArgumentType;
use crate::backend::fused::{FusedLoop, Origin, Step};
use crate::backend::{ElementType, Toolchain};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::kernel_cache;
use crate::util::offload;

impl KernelBuilder {
    /// Generates and compiles the kernel of a program's fused loop.
    pub(crate) async fn of_loop(fused: &FusedLoop, toolchain: &Arc<dyn Toolchain>) -> Result<Self> {
        let fused = fused.clone();
        let owner = Arc::clone(toolchain);
        let generate = move || {
            owner.loop_generator().ok_or_else(|| Error::unsupported("programs"))?.generate(&fused)
        };
        let source = offload::LOOKUPS.run(generate).await?;
        let image = kernel_cache::image(toolchain, FusedLoop::NAME, source).await?;
        let mut builder = Self::new(FusedLoop::NAME);
        builder.code_mut().set_image(toolchain.language(), image);
        Ok(builder)
    }

    /// Returns the kernel of a program's fused loop, for a device that runs closures.
    pub(crate) fn of_host_loop(fused: &FusedLoop, device: &Device) -> Self {
        // The steps name the kernel's arguments in order, and the count of indices comes last.
        let parameter = |step: &Step| match step.origin {
            Origin::Load(_) | Origin::Broadcast(_) => Some(ArgumentType::Read(step.element)),
            Origin::Parameter(_) => Some(ArgumentType::Scalar(step.element)),
            _ => step.store.map(|_| ArgumentType::Write(step.element)),
        };
        let count = ArgumentType::Scalar(ElementType::U64);
        let signature = fused.steps.iter().filter_map(parameter).chain([count]).collect();
        let mut builder = Self::new(FusedLoop::NAME);
        builder.module.host.add_body(FusedLoop::NAME, &[], (device.host_body(fused), signature));
        builder
    }

    /// Returns a copy of this builder whose code is already compiled by `toolchain`. If `toolchain`
    /// is `None`, the copy has only the CPU body.
    pub(crate) async fn compiled(&self, toolchain: Option<&Arc<dyn Toolchain>>) -> Result<Self> {
        let mut code = DeviceCode::default();
        match toolchain {
            Some(toolchain) => {
                let image = self.code().image(toolchain, self.name()).await?;
                code.set_image(toolchain.language(), image);
            }
            None if self.module.host.has_bodies() => {}
            None => {
                return Err(Error::NoBody {
                    kernel: self.name().to_owned(),
                    needs: "a `cpu` body",
                });
            }
        }
        let mut compiled = self.clone();
        compiled.module.code = code;
        Ok(compiled)
    }

    /// Returns a hashable value that covers everything that determines the kernel's behaviour.
    pub(crate) fn identity(&self) -> impl Hash {
        (self.name(), self.code(), self.body_identity)
    }
}
