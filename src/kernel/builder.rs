//! Defining a kernel, and loading it on a device.

use std::any::{Any, TypeId};
use std::hash::Hash;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::body::CpuBody;
use super::body::sealed::Kind;
use super::{Kernel, Loaded, cache, live};
use crate::backend::cuda::nvrtc::Source;
use crate::backend::{Code, HostBody, Target};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::offload;

#[derive(Clone, Debug, Hash)]
enum GpuCode {
    /// The text is in the builder's `source`.
    Cuda,
    Image(Arc<[u8]>),
}

/// The definition of a kernel, which can be loaded on any number of devices. See [`Kernel`].
///
/// Of [`cuda`](Self::cuda), [`ptx`](Self::ptx) and [`cubin`](Self::cubin), the last one counts.
#[derive(Clone, Debug)]
#[must_use]
pub struct KernelBuilder {
    name: String,
    gpu: Option<GpuCode>,
    source: Source,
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
fn clean(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n")
}

impl KernelBuilder {
    pub(super) fn new(name: &str) -> Self {
        Self { name: name.trim().to_owned(), gpu: None, source: Source::default(), cpu: None }
    }

    /// CUDA C in which the kernel is `extern "C" __global__`. Loading it on a GPU needs NVRTC.
    pub fn cuda(mut self, source: impl AsRef<str>) -> Self {
        self.source.text = clean(source.as_ref());
        self.gpu = Some(GpuCode::Cuda);
        self
    }

    /// A file that the CUDA C can `#include` by `name`.
    pub fn header(mut self, name: impl Into<String>, source: impl AsRef<str>) -> Self {
        self.source.headers.push((name.into(), clean(source.as_ref())));
        self
    }

    /// One option for NVRTC, such as `--use_fast_math` or `-DWIDTH=4`.
    pub fn option(mut self, option: impl AsRef<str>) -> Self {
        self.source.options.push(option.as_ref().trim().to_owned());
        self
    }

    /// PTX, which needs only a driver that is at least as new as the compiler that made it.
    pub fn ptx(self, ptx: impl AsRef<str>) -> Self {
        self.cubin(clean(ptx.as_ref()))
    }

    /// A cubin or fat binary with code for the device's architecture. One that is cut short
    /// is refused; beyond that the driver trusts it, as the system trusts a shared library.
    pub fn cubin(mut self, cubin: impl AsRef<[u8]>) -> Self {
        self.gpu = Some(GpuCode::Image(cubin.as_ref().into()));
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
        if target == Target::Host {
            return Err(Error::unsupported("GPU code; name a CUDA target"));
        }
        let this = self.clone();
        offload::run(move || this.image(target)).await
    }

    /// Compiles the kernel unless it is [cached](crate::kernel_cache), and loads it on `device`.
    /// That happens on a helper thread, but on CUDA loading stalls all launches until running
    /// kernels end, so load kernels early. A kernel that is identical to a live one is not loaded
    /// again, and shares its `__device__` variables.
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
        let inner = device.inner();
        let load = |code| inner.state.note(inner.state.backend.load(&self.name, code));
        inner.state.check()?;
        let (function, _lease) = match inner.state.backend.target() {
            None => (load(Code::Named)?, None),
            Some(Target::Host) => (load(Code::Host(self.body()?))?, None),
            Some(target) => {
                let (function, lease) = live::load(device, &self.name, &self.image(target)?)?;
                (function, Some(lease))
            }
        };
        let kinds = self.cpu.as_ref().map(|cpu| cpu.kinds.clone());
        Ok(Kernel(Arc::new(Loaded { device: device.clone(), function, kinds, _lease })))
    }

    /// The same kernel, with nothing left to compile for `target`. Blocks.
    pub(crate) fn compiled(&self, target: Target) -> Result<Self> {
        let gpu = match target {
            Target::Host => self.body().map(|_| None)?,
            _ => Some(GpuCode::Image(self.image(target)?)),
        };
        Ok(Self { name: self.name.clone(), gpu, source: Source::default(), cpu: self.cpu.clone() })
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// All that decides what the kernel does.
    pub(crate) fn identity(&self) -> impl Hash {
        (&self.name, &self.gpu, &self.source, self.cpu.as_ref().map(|cpu| cpu.identity))
    }

    fn body(&self) -> Result<&HostBody> {
        self.cpu.as_ref().map(|cpu| &cpu.body).ok_or_else(|| self.lacks("a `cpu` body"))
    }

    fn image(&self, target: Target) -> Result<Arc<[u8]>> {
        match &self.gpu {
            None => Err(self.lacks("`cuda` source, `ptx` or a `cubin`")),
            Some(GpuCode::Image(image)) => Ok(Arc::clone(image)),
            Some(GpuCode::Cuda) => cache::cubin(&self.name, &self.source, target),
        }
    }

    fn lacks(&self, needs: &'static str) -> Error {
        Error::NoBody { kernel: self.name.clone(), needs }
    }
}
