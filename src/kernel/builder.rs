//! Defining a kernel, and loading it on a device.

use std::sync::Arc;

use super::Kernel;
use super::body::CpuBody;
use super::body::sealed::Kind;
use crate::backend::cuda::nvrtc::{self, Source};
use crate::backend::{Code, Function, HostBody, Target};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::offload;

#[derive(Clone, Debug)]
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
    cpu: Option<(HostBody, Vec<Kind>)>,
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

    /// A cubin or fat binary with code for the device's architecture. The driver trusts its
    /// headers, so it must be whole.
    pub fn cubin(mut self, cubin: impl AsRef<[u8]>) -> Self {
        self.gpu = Some(GpuCode::Image(cubin.as_ref().into()));
        self
    }

    /// The body for the CPU device. It is called once for the whole launch, on the stream's
    /// thread, and may use rayon. A panic in it faults the stream.
    ///
    /// Its parameters are checked against the arguments on every device.
    pub fn cpu<Parameters>(mut self, body: impl CpuBody<Parameters>) -> Self {
        self.cpu = Some(body.erase());
        self
    }

    /// Compiles the kernel if need be, and loads it on `device`. That happens on a helper thread,
    /// but on CUDA loading stalls all launches until running kernels end, so load kernels early.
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
        let function = offload::run(move || this.load_blocking(&on)).await?;
        Ok(Kernel::new(device, function, self.cpu.as_ref().map(|(_, kinds)| kinds.clone())))
    }

    fn load_blocking(&self, device: &Device) -> Result<Function> {
        let _span = tracing::debug_span!("load", kernel = self.name, %device).entered();
        tracing::debug!("loading");
        let inner = device.inner();
        let load = |code| inner.roster.note(inner.backend.load(&self.name, code));
        let lacks = |needs| Error::NoBody { kernel: self.name.clone(), needs };
        inner.roster.check()?;
        match (inner.backend.target(), &self.gpu) {
            (None, _) => load(Code::Named),
            (Some(Target::Host), _) => {
                load(Code::Host(&self.cpu.as_ref().ok_or_else(|| lacks("a `cpu` body"))?.0))
            }
            (Some(_), None) => Err(lacks("`cuda` source, `ptx` or a `cubin`")),
            (Some(_), Some(GpuCode::Image(image))) => load(Code::Cuda(image)),
            (Some(target), Some(GpuCode::Cuda)) => {
                let cubin = nvrtc::compile(&self.name, &self.source, target)?;
                inner.roster.note(inner.backend.load(&self.name, Code::Cuda(&cubin)))
            }
        }
    }
}
