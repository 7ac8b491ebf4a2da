//! Defining a kernel, and loading it on a device.

use std::any::{Any, TypeId};
use std::collections::BTreeMap;
use std::hash::Hash;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::body::CpuBody;
use super::body::sealed::Kind;
use super::module::Module;
use super::{Kernel, Loaded, cache};
use crate::backend::fused::FusedLoop;
use crate::backend::{Code, HostBody, Source, Target, Toolchain};
use crate::device::{Device, registry};
use crate::error::{Error, Result};
use crate::offload;

#[derive(Clone, Debug, Hash)]
enum DeviceCode {
    Source(String),
    Image(Arc<[u8]>),
}

/// The definition of a kernel, which can be loaded on any number of devices. See [`Kernel`].
///
/// Of [`cuda`](Self::cuda), [`ptx`](Self::ptx) and [`cubin`](Self::cubin), the last one counts.
#[derive(Clone, Debug)]
#[must_use]
pub struct KernelBuilder {
    name: String,
    /// By language, in lower case.
    code: BTreeMap<String, DeviceCode>,
    /// The headers and options, with no text.
    settings: Source,
    cpu: Option<CpuCode>,
}

#[derive(Clone, Debug)]
struct CpuCode {
    body: HostBody,
    kinds: Vec<Kind>,
    /// The closure's type, and a serial number if it captures something.
    identity: (TypeId, Option<u64>),
}

/// Text as a Windows editor saves it compiles, and is cached, like any other.
pub(crate) fn clean(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n")
}

fn canonical(language: &str) -> String {
    language.trim().to_lowercase()
}

impl Kernel {
    /// Starts on the kernel whose entry point is `name`.
    pub fn builder(name: &str) -> KernelBuilder {
        KernelBuilder::new(name)
    }
}

impl KernelBuilder {
    fn new(name: &str) -> Self {
        let (code, settings, cpu) = Default::default();
        Self { name: name.trim().to_owned(), code, settings, cpu }
    }

    /// The kernel of a program's loop, with nothing left to compile. Blocks.
    pub(crate) fn of_loop(fused: &FusedLoop, toolchain: &dyn Toolchain) -> Result<Self> {
        let image = cache::image(toolchain, FusedLoop::NAME, &toolchain.generate(fused)?)?;
        Ok(Self::new(FusedLoop::NAME).with_image(toolchain.language(), image))
    }

    /// Source for the devices whose [toolchain](crate::backend::Toolchain) has this language, in
    /// any letter case. A kernel can have source in several languages.
    pub fn source(mut self, language: &str, source: impl AsRef<str>) -> Self {
        self.code.insert(canonical(language), DeviceCode::Source(clean(source.as_ref())));
        self
    }

    pub(crate) fn with_image(mut self, language: &str, image: Arc<[u8]>) -> Self {
        self.code.insert(canonical(language), DeviceCode::Image(image));
        self
    }

    /// A file that the source can `#include` by `name`.
    pub fn header(mut self, name: impl Into<String>, source: impl AsRef<str>) -> Self {
        self.settings.headers.push((name.into(), clean(source.as_ref())));
        self
    }

    /// One option for the compiler, such as NVRTC's `--use_fast_math` or `-DWIDTH=4`.
    pub fn option(mut self, option: impl AsRef<str>) -> Self {
        self.settings.options.push(option.as_ref().trim().to_owned());
        self
    }

    /// The body for the CPU device. It is called once for the whole launch, on the stream's
    /// thread, and may use rayon. A panic in it faults the stream.
    ///
    /// Its parameters are checked against the arguments on every device.
    pub fn cpu<Parameters>(mut self, body: impl CpuBody<Parameters> + 'static) -> Self {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let serial = (size_of_val(&body) > 0).then(|| SERIALS.fetch_add(1, Relaxed));
        let identity = (body.type_id(), serial);
        let (body, kinds) = body.erase();
        self.cpu = Some(CpuCode { body, kinds, identity });
        self
    }

    /// The kernel's GPU code for `target`, by way of the [kernel cache](crate::kernel_cache). This
    /// needs no device, and the result can be given to [`cubin`](Self::cubin). It is PTX if `target`
    /// is newer than NVRTC.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] for [`Target::Host`], [`Error::NoBody`], [`Error::Compile`], or
    /// [`Error::LibraryMissing`] without an NVRTC that fits.
    ///
    /// # Cancel safety
    ///
    /// Starts at the first poll. Once started, it finishes even if the future is dropped.
    pub async fn compile(&self, target: Target) -> Result<Arc<[u8]>> {
        let host = || Error::unsupported("GPU code; name a CUDA target");
        let toolchain = registry::toolchain(target).ok_or_else(host)?;
        let this = self.clone();
        offload::run(move || this.image(&*toolchain)).await
    }

    /// Compiles the kernel unless it is [cached](crate::kernel_cache), and loads it on `device`.
    /// That happens on a helper thread, but on CUDA loading stalls all launches until running
    /// kernels end, so load kernels early. Code that a live kernel has loaded is not loaded again:
    /// kernels from the same source share one module, and its `__device__` variables.
    ///
    /// # Errors
    ///
    /// [`Error::NoBody`], [`Error::Compile`], [`Error::EntryNotFound`], or
    /// [`Error::LibraryMissing`] without NVRTC.
    ///
    /// # Cancel safety
    ///
    /// Starts at the first poll. If it is dropped, the kernel is still loaded, and then dropped.
    pub async fn load(&self, device: &Device) -> Result<Kernel> {
        let (this, on) = (self.clone(), device.clone());
        offload::run(move || this.load_blocking(&on)).await
    }

    pub(crate) fn load_blocking(&self, device: &Device) -> Result<Kernel> {
        let _span = tracing::debug_span!("load", kernel = self.name, %device).entered();
        tracing::debug!("loading");
        let load = |code| device.call(|backend| backend.load(&self.name, code));
        device.inner().state.check()?;
        let (function, _module) = match device.toolchain() {
            Some(toolchain) => {
                let module = Module::load(device, &self.name, &self.image(&*toolchain)?)?;
                (module.function(device, &self.name)?, Some(module))
            }
            None if device.runs_on_host() => (load(Code::Host(self.body()?))?, None),
            None => (load(Code::Named)?, None),
        };
        let kinds = self.cpu.as_ref().map(|cpu| cpu.kinds.clone());
        Ok(Kernel(Arc::new(Loaded { device: device.clone(), function, kinds, _module })))
    }

    /// The same kernel, with nothing left for `toolchain` to compile. With none, it is for the
    /// host. Blocks.
    pub(crate) fn compiled(&self, toolchain: Option<&dyn Toolchain>) -> Result<Self> {
        let bare = Self { cpu: self.cpu.clone(), ..Self::new(&self.name) };
        match toolchain {
            Some(toolchain) => Ok(bare.with_image(toolchain.language(), self.image(toolchain)?)),
            None => self.body().map(|_| bare),
        }
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// All that decides what the kernel does.
    pub(crate) fn identity(&self) -> impl Hash {
        (&self.name, &self.code, &self.settings, self.cpu.as_ref().map(|cpu| cpu.identity))
    }

    fn body(&self) -> Result<&HostBody> {
        self.cpu.as_ref().map(|cpu| &cpu.body).ok_or_else(|| self.lacks("a `cpu` body"))
    }

    fn image(&self, toolchain: &dyn Toolchain) -> Result<Arc<[u8]>> {
        match self.code.get(&canonical(toolchain.language())) {
            None => Err(self.lacks(toolchain.needs())),
            Some(DeviceCode::Image(image)) => Ok(Arc::clone(image)),
            Some(DeviceCode::Source(text)) => {
                let source = Source { text: text.clone(), ..self.settings.clone() };
                cache::image(toolchain, &self.name, &source)
            }
        }
    }

    fn lacks(&self, needs: &'static str) -> Error {
        Error::NoBody { kernel: self.name.clone(), needs }
    }
}
