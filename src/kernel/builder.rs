//! Defining a kernel, and loading it on a device.

use std::any::{Any, TypeId};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::code::{DeviceCode, code_methods};
use super::cpu_body::CpuBody;
use super::{Kernel, Module, ModuleBuilder};
use crate::backend::Target;
use crate::device::Device;
#[cfg(doc)]
use crate::error::Error;
use crate::error::Result;
use crate::util::offload;

/// The definition of a kernel, which can be loaded on any number of devices. See [`Kernel`].
///
/// Of [`cuda`](Self::cuda), [`ptx`](Self::ptx) and [`cubin`](Self::cubin), only the one that is
/// called last takes effect.
#[derive(Clone, Debug)]
#[must_use]
pub struct KernelBuilder {
    /// The kernel is built as a module that has only this kernel.
    pub(super) module: ModuleBuilder,
    /// The type of the CPU body, and a serial number if that closure captures something.
    pub(super) body_identity: Option<(TypeId, Option<u64>)>,
}

impl Kernel {
    /// Returns a builder for the kernel with this name, such as `add`, `ns::scale` or
    /// `twice<float>`. The name of an overloaded kernel must include its parameter types, as in
    /// `fill(float*, int)`.
    pub fn builder(name: &str) -> KernelBuilder {
        let mut builder = KernelBuilder::new(name);
        // Angle brackets in the parameter list do not make the kernel a template.
        if name.split('(').next().is_some_and(|name| name.contains('<')) {
            builder.code_mut().add_instance(name);
        }
        builder
    }
}

impl KernelBuilder {
    pub(super) fn new(name: &str) -> Self {
        let module =
            ModuleBuilder { lone_kernel: Some(name.trim().to_owned()), ..Module::builder() };
        Self { module, body_identity: None }
    }

    pub(crate) fn name(&self) -> &str {
        self.module.name()
    }

    pub(super) fn code(&self) -> &DeviceCode {
        &self.module.code
    }

    pub(crate) fn code_mut(&mut self) -> &mut DeviceCode {
        &mut self.module.code
    }

    code_methods!();

    /// Sets the body for the CPU device. The body is called once for the whole launch, on the
    /// stream's thread, and may use rayon. A panic in it faults the stream.
    ///
    /// The body's parameters are checked against a launch's arguments on every device.
    pub fn cpu<Parameters>(mut self, body: impl CpuBody<Parameters> + 'static) -> Self {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let serial = (size_of_val(&body) > 0).then(|| SERIALS.fetch_add(1, Relaxed));
        self.body_identity = Some((body.type_id(), serial));
        let name = self.name().to_owned();
        self.module = self.module.cpu(&name, body);
        self
    }

    /// Compiles the kernel unless it is [cached](crate::kernel_cache), and loads it on `device`.
    /// Both steps run on a helper thread, but on CUDA loading stalls all launches until running
    /// kernels end, so load kernels early.
    ///
    /// Each load has `__device__` variables of its own, which start at their initial values.
    /// Kernels that share variables need a [`Module`](crate::Module). Code without such variables
    /// is not loaded again while a kernel from it is alive.
    ///
    /// # Errors
    ///
    /// [`Error::NoBody`], [`Error::Compile`], [`Error::EntryNotFound`], [`Error::Ambiguous`], or
    /// [`Error::LibraryMissing`] without NVRTC.
    ///
    /// # Cancel safety
    ///
    /// Starts at the first poll. If the future is dropped, the load still finishes, and the kernel
    /// is then dropped.
    pub async fn load(&self, device: &Device) -> Result<Kernel> {
        let this = self.clone();
        let device = device.clone();
        offload::run_task(async move { this.compile_and_load(&device).await }).await
    }

    /// Unlike [`load`](Self::load), this stops before its next step if the future is dropped.
    pub(crate) async fn compile_and_load(&self, device: &Device) -> Result<Kernel> {
        let name = self.name().to_owned();
        self.module
            .clone()
            .compile_and_load(device.clone(), move |module| module.kernel(&name))
            .await
    }
}
