//! Defining a kernel, and loading it on a device.

use std::any::{Any, TypeId};
use std::hash::Hash;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tracing::Instrument;

use super::code::{DeviceCode, code_methods};
use super::cpu_body::CpuBody;
use super::cpu_body::sealed::ArgumentType;
use super::image::Image;
use super::{Kernel, Loaded};
use crate::backend::fused::FusedLoop;
use crate::backend::{Code, HostBody, Target, Toolchain};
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
    name: String,
    pub(crate) code: DeviceCode,
    cpu: Option<CpuCode>,
}

#[derive(Clone, Debug)]
struct CpuCode {
    body: HostBody,
    signature: Vec<ArgumentType>,
    /// The closure's type, and a serial number if it captures something.
    identity: (TypeId, Option<u64>),
}

impl Kernel {
    /// Starts on the kernel of this name, such as `add`, `ns::scale` or `twice<float>`. An
    /// overloaded one also needs its parameters, as in `fill(float*, int)`.
    pub fn builder(name: &str) -> KernelBuilder {
        let mut builder = KernelBuilder::new(name);
        // Brackets in the parameters do not make it a template.
        if name.split('(').next().is_some_and(|name| name.contains('<')) {
            builder.code.add_instance(name);
        }
        builder
    }
}

impl KernelBuilder {
    fn new(name: &str) -> Self {
        Self { name: name.trim().to_owned(), code: DeviceCode::default(), cpu: None }
    }

    /// The kernel of a program's loop, with nothing left to compile.
    pub(crate) async fn of_loop(fused: &FusedLoop, toolchain: &Arc<dyn Toolchain>) -> Result<Self> {
        let (fused, generator) = (fused.clone(), Arc::clone(toolchain));
        let source = offload::LOOKUPS.run(move || generator.generate(&fused)).await?;
        let image = kernel_cache::image(toolchain, FusedLoop::NAME, source).await?;
        Ok(Self::new(FusedLoop::NAME).with_image(toolchain.language(), image))
    }

    fn with_image(mut self, language: &str, image: Arc<[u8]>) -> Self {
        self.code.set_image(language, image);
        self
    }

    code_methods!();

    /// The body for the CPU device. It is called once for the whole launch, on the stream's
    /// thread, and may use rayon. A panic in it faults the stream.
    ///
    /// Its parameters are checked against the arguments on every device.
    pub fn cpu<Parameters>(mut self, body: impl CpuBody<Parameters> + 'static) -> Self {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let serial = (size_of_val(&body) > 0).then(|| SERIALS.fetch_add(1, Relaxed));
        let identity = (body.type_id(), serial);
        let (body, signature) = body.erase();
        self.cpu = Some(CpuCode { body, signature, identity });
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
        let steps = async {
            tracing::debug!("loading");
            device.inner().state.check()?;
            let (name, cpu) = (self.name.clone(), self.cpu.clone());
            let (function, _module) = match device.toolchain() {
                Some(toolchain) => {
                    let image = self.code.image(&toolchain, &name).await?;
                    let load = move |device: &Device| {
                        let module = Image::shared(device, &name, &image)?;
                        Ok((module.function(device, &name)?, Some(module)))
                    };
                    device.load(load).await?
                }
                None => {
                    let body = device.runs_on_host().then(|| self.body().cloned()).transpose()?;
                    let load = move |device: &Device| {
                        let code = body.as_ref().map_or(Code::Named, Code::Host);
                        device.call(|backend| backend.load(&name, code))
                    };
                    (device.load(load).await?, None)
                }
            };
            let (device, signature, variables) =
                (device.clone(), cpu.map(|cpu| cpu.signature), None);
            Ok(Kernel(Arc::new(Loaded { device, function, signature, variables, _module })))
        };
        steps.instrument(tracing::debug_span!("load", kernel = self.name, %device)).await
    }

    /// The same kernel, with nothing left for `toolchain` to compile. With none, it is for the host.
    pub(crate) async fn compiled(&self, toolchain: Option<&Arc<dyn Toolchain>>) -> Result<Self> {
        let bare = Self { cpu: self.cpu.clone(), ..Self::new(&self.name) };
        let Some(toolchain) = toolchain else { return self.body().map(|_| bare) };
        Ok(bare.with_image(toolchain.language(), self.code.image(toolchain, &self.name).await?))
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// All that decides what the kernel does.
    pub(crate) fn identity(&self) -> impl Hash {
        (&self.name, &self.code, self.cpu.as_ref().map(|cpu| cpu.identity))
    }

    fn body(&self) -> Result<&HostBody> {
        let none = || Error::NoBody { kernel: self.name.clone(), needs: "a `cpu` body" };
        self.cpu.as_ref().map(|cpu| &cpu.body).ok_or_else(none)
    }
}
