//! Several kernels that are compiled and loaded together, and share variables.

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use tracing::Instrument;

use super::code::{DeviceCode, code_methods};
use super::cpu_body::CpuBody;
use super::cpu_module::{BoundBody, HostCode, HostModule};
use super::image::Image;
use super::variable::{Storage, UsedVariables, Variable, VariableTracker};
use super::{Kernel, Loaded};
use crate::backend::{Loader, Target};
use crate::device::Device;
use crate::element::Element;
use crate::error::{Error, Result};
use crate::util::nvtx;
use crate::util::offload;

/// Device code, loaded on one device: its kernels, and the variables that they share.
///
/// This is a cheap handle. The code stays loaded while a kernel, a variable, a graph or queued work
/// refers to it. Each load has variables of its own.
///
#[cfg_attr(feature = "compile", doc = "```")]
#[cfg_attr(not(feature = "compile"), doc = "```ignore")]
/// # use gpu_futures::{Device, LaunchConfig, Module, Result};
/// # #[tokio::main] async fn main() -> Result<()> {
/// let module = Module::builder()
///     .cuda(r#"__device__ int total = 40; extern "C" __global__ void add(int n) { total += n; }"#)
///     .cpu_variable("total", &[40])
///     .cpu_using("add", &["total"], |n: i32, total: &mut [i32]| total[0] += n)
///     .load(&Device::best()?)
///     .await?;
///
/// // SAFETY: the kernel takes an `int`, and its one thread touches only `total`.
/// unsafe { module.kernel("add")?.launch(LaunchConfig::new([1; 3], [1; 3]), (2,)) }?;
/// assert_eq!(module.variable::<i32>("total")?.to_vec().await?, [42]);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Module(Arc<Inner>);

struct Inner {
    device: Device,
    /// The CPU bodies and variables. The bodies' parameters are checked on every device.
    host: HostModule,
    form: Form,
}

enum Form {
    Image {
        image: Arc<Image>,
        /// `None` if the image has no variables, or was loaded for a lone kernel.
        tracker: Option<Arc<VariableTracker>>,
    },
    Host,
    /// The device provides its own kernels, as a remote device does, so nothing is loaded.
    Preloaded,
}

/// The definition of a [`Module`], which can be loaded on any number of devices.
///
/// Of [`cuda`](Self::cuda), [`ptx`](Self::ptx) and [`cubin`](Self::cubin), only the one that is
/// called last takes effect.
#[derive(Clone, Debug)]
#[must_use]
pub struct ModuleBuilder {
    pub(super) code: DeviceCode,
    pub(super) host: HostCode,
    /// The name of the only kernel that will be taken from the module, if a `KernelBuilder` owns
    /// this builder. The host cannot then access the variables, so launches need no ordering
    /// against copies, and loads can be shared.
    pub(super) lone_kernel: Option<String>,
}

impl ModuleBuilder {
    code_methods!();

    /// Compiles an instance of a kernel or variable template, such as `twice<float>`. The instance
    /// can then be looked up in the module under this name.
    #[cfg(feature = "compile")]
    pub fn instantiate(mut self, name: &str) -> Self {
        self.code.add_instance(name);
        self
    }

    /// Sets the body of kernel `name` for the CPU device, as in
    /// [`KernelBuilder::cpu`](crate::KernelBuilder::cpu).
    pub fn cpu<Parameters>(self, name: &str, body: impl CpuBody<Parameters>) -> Self {
        self.cpu_using(name, &[], body)
    }

    /// Like [`cpu`](Self::cpu), for a body that uses [variables](Self::cpu_variable). After the
    /// kernel's own parameters, the body has a `&[T]` or a `&mut [T]` for each of `variables`.
    pub fn cpu_using<Parameters>(
        mut self,
        name: &str,
        variables: &[&str],
        body: impl CpuBody<Parameters>,
    ) -> Self {
        self.host.add_body(name, variables, body.erase());
        self
    }

    /// Defines the CPU device's counterpart of a `__device__` or `__constant__` variable. In each
    /// load, the variable starts with `values`.
    pub fn cpu_variable<T: Element>(mut self, name: &str, values: &[T]) -> Self {
        self.host.add_variable(name, values);
        self
    }

    /// Compiles the code unless it is [cached](crate::kernel_cache), and loads it on `device`. Both
    /// steps run on a helper thread, but on CUDA loading stalls all launches until running kernels
    /// end, so load modules early.
    ///
    /// # Errors
    ///
    /// The errors of [`compile`](Self::compile). [`Error::VariableNotFound`] or
    /// [`Error::Arguments`] if a CPU body's parameters do not match its variables.
    ///
    /// # Cancel safety
    ///
    /// Starts at the first poll. If the future is dropped, the load still finishes, and the module
    /// is then dropped.
    pub async fn load(&self, device: &Device) -> Result<Module> {
        offload::run_task(self.clone().compile_and_load(device.clone(), Ok)).await
    }

    /// Loads the module, and passes it to `finish` on the same thread. Unlike [`load`](Self::load),
    /// this stops before its next step if the future is dropped.
    pub(super) async fn compile_and_load<T: Send + 'static>(
        self,
        device: Device,
        finish: impl FnOnce(Module) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let span = tracing::debug_span!("load", kernel = self.name(), %device);
        let steps = async move {
            tracing::debug!("loading");
            let _range = nvtx::Range::start(|| format!("load {} on {device}", self.name()));
            device.inner().state.check()?;
            let image = match device.toolchain() {
                Some(toolchain) => Some(self.code.image(&toolchain, self.name()).await?),
                None => None,
            };
            device.load(move |device| finish(self.load_blocking(device, image)?)).await
        };
        steps.instrument(span).await
    }

    /// `image` is the compiled code, if the device takes such code.
    fn load_blocking(&self, device: &Device, image: Option<Arc<[u8]>>) -> Result<Module> {
        let host = self.host.load(device.runs_on_host().then_some(device))?;
        let form = match (image, &self.lone_kernel) {
            (Some(image), Some(kernel)) => {
                Form::Image { image: Image::shared(device, kernel, &image)?, tracker: None }
            }
            (Some(image), None) => {
                let image = Image::load(device, self.name(), &image)?;
                let tracker = image.variables().map(|variables| {
                    VariableTracker::new(device, Arc::clone(&image.module), variables.writable())
                });
                Form::Image { image, tracker }
            }
            (None, _) if device.runs_on_host() => Form::Host,
            (None, _) => Form::Preloaded,
        };
        Ok(Module(Arc::new(Inner { device: device.clone(), host, form })))
    }

    /// The name of the code in error and log messages.
    pub(super) fn name(&self) -> &str {
        self.lone_kernel.as_deref().unwrap_or("module")
    }

    fn code(&self) -> &DeviceCode {
        &self.code
    }

    pub(crate) fn code_mut(&mut self) -> &mut DeviceCode {
        &mut self.code
    }
}

impl Module {
    /// Returns a builder for a module.
    pub fn builder() -> ModuleBuilder {
        ModuleBuilder { code: DeviceCode::default(), host: HostCode::default(), lone_kernel: None }
    }

    /// The device that the module is loaded on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Returns the kernel with this name, such as `add`, `ns::scale` or `twice<float>`. The name of
    /// an overloaded kernel must include its parameter types, as in `fill(float*, int)`. This
    /// compiles and loads nothing.
    ///
    /// # Errors
    ///
    /// [`Error::EntryNotFound`] or [`Error::Ambiguous`], which list the names to choose from.
    /// [`Error::Unsupported`] if a remote device's server does not offer the kernel.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        let Inner { device, host, form } = &*self.0;
        let name = name.trim();
        device.inner().state.check()?;
        let (function, variables, _image) = match (form, device.loader()) {
            (Form::Image { image, tracker }, _) => {
                let variables = tracker.clone().map(UsedVariables::InImage);
                (image.function(device, name)?, variables, Some(Arc::clone(image)))
            }
            (_, Some(Loader::Closures(loader))) => {
                let BoundBody { body, variables } = host.body(name)?;
                let variables =
                    (!variables.is_empty()).then(|| UsedVariables::Own(variables.clone()));
                (device.call(|_| loader.function(name, body))?, variables, None)
            }
            (_, Some(Loader::Preloaded(module))) => {
                (device.call(|_| module.function(name))?, None, None)
            }
            _ => return Err(Error::unsupported("kernels")),
        };
        Ok(Kernel(Arc::new(Loaded {
            device: device.clone(),
            function,
            signature: host.signature(name),
            variables,
            last_occupancy: Mutex::new(None),
            _image,
        })))
    }

    /// The `__device__` or `__constant__` variable of this name, as elements of `T`. Use `u8` for
    /// a structure of mixed types.
    ///
    /// # Errors
    ///
    /// [`Error::VariableNotFound`], [`Error::VariableSize`] if the variable's size is not a
    /// multiple of the size of `T`, or [`Error::Unsupported`] on a device without variables, such
    /// as a remote one.
    pub fn variable<T: Element>(&self, name: &str) -> Result<Variable<T>> {
        let Inner { device, host, form } = &*self.0;
        let name = name.trim();
        device.inner().state.check()?;
        let storage = match form {
            Form::Image { image, tracker } => {
                let variables = image.module.variables();
                let variables = variables.ok_or_else(|| Error::unsupported("module variables"))?;
                let addresses = device.call(|_| variables.find(name))?;
                let none = || Error::VariableNotFound { name: name.to_owned(), known: Vec::new() };
                tracker.as_ref().ok_or_else(none)?.storage(addresses)
            }
            Form::Host => Storage::Own(Arc::clone(host.variable(name)?)),
            Form::Preloaded => {
                let what = format!("module variables: {device} offers only kernels");
                return Err(Error::unsupported(what));
            }
        };
        Variable::new(name, storage)
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Module(on {})", self.device())
    }
}
