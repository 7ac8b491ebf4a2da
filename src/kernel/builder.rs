//! Defining a kernel, and loading it on a device.

use std::any::{Any, TypeId};
use std::hash::Hash;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::code::{DeviceCode, code_methods};
use super::cpu_body::CpuBody;
use super::cpu_body::sealed::ArgumentType;
use super::{Kernel, Module, ModuleBuilder};
use crate::backend::fused::{FusedLoop, Origin, Step};
use crate::backend::{ElementType, Target, Toolchain};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::kernel_cache;
use crate::util::offload;

/// The definition of a kernel, which can be loaded on any number of devices. See [`Kernel`].
///
/// Of [`cuda`](Self::cuda), [`ptx`](Self::ptx) and [`cubin`](Self::cubin), the last one counts.
#[derive(Clone, Debug)]
#[must_use]
pub struct KernelBuilder {
    /// A lone kernel is a module of one.
    module: ModuleBuilder,
    /// The type of the CPU body, and a serial number if that closure captures something.
    body_identity: Option<(TypeId, Option<u64>)>,
}

impl Kernel {
    /// Starts on the kernel of this name, such as `add`, `ns::scale` or `twice<float>`. An
    /// overloaded one also needs its parameters, as in `fill(float*, int)`.
    pub fn builder(name: &str) -> KernelBuilder {
        let mut builder = KernelBuilder::new(name);
        // Brackets in the parameters do not make it a template.
        if name.split('(').next().is_some_and(|name| name.contains('<')) {
            builder.code_mut().add_instance(name);
        }
        builder
    }
}

impl KernelBuilder {
    fn new(name: &str) -> Self {
        let module =
            ModuleBuilder { lone_kernel: Some(name.trim().to_owned()), ..Module::builder() };
        Self { module, body_identity: None }
    }

    pub(crate) fn name(&self) -> &str {
        self.module.name()
    }

    fn code(&self) -> &DeviceCode {
        &self.module.code
    }

    pub(crate) fn code_mut(&mut self) -> &mut DeviceCode {
        &mut self.module.code
    }

    code_methods!();

    /// The body for the CPU device. It is called once for the whole launch, on the stream's
    /// thread, and may use rayon. A panic in it faults the stream.
    ///
    /// Its parameters are checked against the arguments on every device.
    pub fn cpu<Parameters>(mut self, body: impl CpuBody<Parameters> + 'static) -> Self {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let serial = (size_of_val(&body) > 0).then(|| SERIALS.fetch_add(1, Relaxed));
        self.body_identity = Some((body.type_id(), serial));
        let name = self.name().to_owned();
        self.module = self.module.cpu(&name, body);
        self
    }

    /// Compiles the kernel unless it is [cached](crate::kernel_cache), and loads it on `device`.
    /// That happens on a helper thread, but on CUDA loading stalls all launches until running
    /// kernels end, so load kernels early.
    ///
    /// Each load has `__device__` variables of its own, which start at their initial values. Kernels
    /// that share variables need a [`Module`](crate::Module). Code without such variables is not
    /// loaded again while a kernel from it is alive.
    ///
    /// # Errors
    ///
    /// [`Error::NoBody`], [`Error::Compile`], [`Error::EntryNotFound`], [`Error::Ambiguous`], or
    /// [`Error::LibraryMissing`] without NVRTC.
    ///
    /// # Cancel safety
    ///
    /// Starts at the first poll. If it is dropped, the kernel is still loaded, and then dropped.
    pub async fn load(&self, device: &Device) -> Result<Kernel> {
        let (this, device) = (self.clone(), device.clone());
        offload::run_task(async move { this.compile_and_load(&device).await }).await
    }

    /// Unlike [`load`](Self::load), this stops between its steps if it is dropped.
    pub(crate) async fn compile_and_load(&self, device: &Device) -> Result<Kernel> {
        let name = self.name().to_owned();
        self.module
            .clone()
            .compile_and_load(device.clone(), move |module| module.kernel(&name))
            .await
    }
}

/// What programs need of their kernels.
impl KernelBuilder {
    /// The kernel of a program's loop, with nothing left to compile.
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

    /// The kernel of a program's loop, for a device that runs closures.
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

    /// The same kernel, with nothing left for `toolchain` to compile. With none, it is for the host.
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

    /// Everything that decides what the kernel does.
    pub(crate) fn identity(&self) -> impl Hash {
        (self.name(), self.code(), self.body_identity)
    }
}
