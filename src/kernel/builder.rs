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
use crate::error::Result;
use crate::util::offload;

/// The definition of a kernel, which can be loaded on any number of devices. See [`Kernel`].
///
/// Of [`cuda`](Self::cuda), [`ptx`](Self::ptx) and [`cubin`](Self::cubin), the last one counts.
#[derive(Clone, Debug)]
#[must_use]
pub struct KernelBuilder {
    /// A lone kernel is a module of one.
    pub(super) module: ModuleBuilder,
    /// The type of the CPU body, and a serial number if that closure captures something.
    pub(super) body_identity: Option<(TypeId, Option<u64>)>,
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
        let this = self.clone();
        let device = device.clone();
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
