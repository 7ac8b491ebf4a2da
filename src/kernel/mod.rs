//! Users' kernels: defining, loading and launching them.

mod args;
mod body;
mod builder;
pub mod cache;
mod module;

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

pub(crate) use args::sealed::List;
pub use args::{Argument, Arguments, ByValue};
pub use body::CpuBody;
pub(crate) use body::sealed::Kind;
pub use builder::KernelBuilder;
pub(crate) use builder::clean;

use crate::backend::{Arg, Code, Function, HostBody, LaunchConfig, Work};
use crate::completion::Completion;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::stream::Stream;

/// A kernel, loaded on one device. This is a cheap handle, and may be dropped while launches of
/// it are queued.
///
/// ```
/// # use gpu_futures::{Buffer, Device, Kernel, LaunchConfig, Result};
/// # #[tokio::main] async fn main() -> Result<()> {
/// let saxpy = Kernel::builder("saxpy")
///     .cuda(
///         r#"extern "C" __global__ void saxpy(float a, const float* x, float* y, unsigned n) {
///             unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
///             if (i < n) y[i] += a * x[i];
///         }"#,
///     )
///     .cpu(|a: f32, x: &[f32], y: &mut [f32], _n: u32| {
///         y.iter_mut().zip(x).for_each(|(y, x)| *y += a * x);
///     })
///     .load(&Device::best()?)
///     .await?;
///
/// let (x, mut y) = (Buffer::full(1000, 3.0f32)?, Buffer::full(1000, 1.0f32)?);
/// // SAFETY: the kernel stays within the first 1000 elements of both buffers.
/// unsafe { saxpy.launch(LaunchConfig::for_len(1000), (2.0f32, &x, &mut y, 1000u32)) }?.await?;
/// assert_eq!(y.to_vec().await?, [7.0; 1000]);
/// # Ok(()) }
/// ```
///
/// A buffer that is written cannot be another argument too:
///
/// ```compile_fail,E0502
/// # use gpu_futures::{Buffer, Kernel, LaunchConfig};
/// # fn f(kernel: Kernel, mut x: Buffer<f32>) {
/// unsafe { kernel.launch(LaunchConfig::for_len(1), (&x, &mut x)) };
/// # }
/// ```
#[derive(Clone)]
pub struct Kernel(Arc<Loaded>);

struct Loaded {
    device: Device,
    function: Function,
    /// The parameters of the CPU body, if there is one.
    kinds: Option<Vec<Kind>>,
    _module: Option<Arc<module::Module>>,
}

impl Kernel {
    /// A kernel of the crate's own for a host target, which checks no arguments. Blocks.
    pub(crate) fn from_body(device: &Device, name: &str, body: &HostBody) -> Result<Self> {
        let function = device.call(|backend| backend.load(name, Code::Host(body)))?;
        Ok(Self(Arc::new(Loaded { device: device.clone(), function, kinds: None, _module: None })))
    }

    pub(crate) fn function(&self) -> &Function {
        &self.0.function
    }

    /// The name of the entry point.
    pub fn name(&self) -> &str {
        self.0.function.name()
    }

    /// The device that the kernel is loaded on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Queues a launch on the current stream of the kernel's device. `args` is a tuple of
    /// [`Argument`]s, in which `&` is a read and `&mut` a write.
    ///
    /// # Safety
    ///
    /// The device code, with this shape and these arguments, takes parameters of their types,
    /// stays within their buffers, and writes only those passed as `&mut`. A CPU body is safe
    /// Rust, and asks for no promise.
    ///
    /// # Errors
    ///
    /// [`Error::Arguments`], [`Error::LaunchShape`], or [`Error::DeviceMismatch`] for a buffer on
    /// another device. Nothing is queued then.
    pub unsafe fn launch<'a>(
        &self,
        config: LaunchConfig,
        args: impl Arguments<'a>,
    ) -> Result<Completion> {
        let mut list = List::default();
        args.push(&mut list);
        // SAFETY: the caller's promise.
        unsafe { self.launch_list(&self.device().current_stream(), config, &list) }
    }

    /// # Safety
    ///
    /// That of [`launch`](Self::launch). `stream` is on the kernel's device, and nothing that
    /// `list` writes is in use elsewhere during the call, or overlaps another argument.
    pub(crate) unsafe fn launch_list(
        &self,
        stream: &Stream,
        config: LaunchConfig,
        list: &List<'_>,
    ) -> Result<Completion> {
        self.check(config, &list.args)?;
        for (number, used) in (1..).zip(&list.uses) {
            let what = format_args!("buffer {number} of the launch");
            self.device().check_same(&used.allocation.device, what)?;
        }
        let (function, args) = (Cow::Borrowed(&self.0.function), Cow::Borrowed(&list.args[..]));
        // SAFETY: the caller's promise, and the checks above.
        unsafe { stream.submit(&Work::Launch { function, config, args }, &list.uses) }
    }

    /// The sizes of the parameters as device code receives them, if they are known.
    #[cfg(feature = "remote")]
    pub(crate) fn parameter_sizes(&self) -> Option<Vec<usize>> {
        let size = |kind: &Kind| match *kind {
            Kind::Scalar(element) => element.size(),
            Kind::Bytes(bytes) => bytes,
            Kind::Read(_) | Kind::Write(_) => size_of::<u64>(),
        };
        let of_body = || Some(self.0.kinds.as_ref()?.iter().map(size).collect());
        self.0.function.parameter_sizes().map(<[_]>::to_vec).or_else(of_body)
    }

    /// Refuses a shape or arguments that the kernel is known not to take.
    pub(crate) fn check(&self, config: LaunchConfig, args: &[Arg]) -> Result<()> {
        let kernel = || self.name().to_owned();
        self.check_shape(config)
            .map_err(|reason| Error::LaunchShape { kernel: kernel(), reason })?;
        self.check_args(args).map_err(|reason| Error::Arguments { kernel: kernel(), reason })
    }

    fn check_shape(&self, config: LaunchConfig) -> Result<(), String> {
        let limits = self.0.function.limits();
        for (name, sizes, most) in
            [("grid", config.grid, limits.grid), ("block", config.block, limits.block)]
        {
            if sizes.iter().zip(most).any(|(size, most)| !(1..=most).contains(size)) {
                return Err(format!(
                    "the {name} is {sizes:?}, but must be from [1, 1, 1] to {most:?}"
                ));
            }
        }
        let threads: u128 = config.block.iter().map(|&size| u128::from(size)).product();
        if threads > limits.threads.into() {
            return Err(format!(
                "a block has {threads} threads, and the limit is {}",
                limits.threads
            ));
        }
        if config.shared_bytes > limits.shared_bytes {
            let (asked, most) = (config.shared_bytes, limits.shared_bytes);
            return Err(format!(
                "a block has {asked} bytes of shared memory, and the limit is {most}"
            ));
        }
        Ok(())
    }

    fn check_args(&self, args: &[Arg]) -> Result<(), String> {
        let check_count = |count: usize| match count == args.len() {
            true => Ok(()),
            false => Err(format!("it takes {count} arguments, but was given {}", args.len())),
        };
        if let Some(kinds) = &self.0.kinds {
            check_count(kinds.len())?;
            for (number, (kind, given)) in (1..).zip(kinds.iter().zip(args.iter().map(Kind::of))) {
                if !kind.accepts(given) {
                    return Err(format!("argument {number} is {given}, but must be {kind}"));
                }
            }
        }
        if let Some(sizes) = self.0.function.parameter_sizes() {
            check_count(sizes.len())?;
            for (number, (&size, arg)) in (1..).zip(sizes.iter().zip(args)) {
                if arg.bytes().len() != size {
                    let (given, bytes) = (Kind::of(arg), arg.bytes().len());
                    return Err(format!(
                        "argument {number} ({given}) takes {bytes} bytes, but must take {size}"
                    ));
                }
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({:?} on {})", self.name(), self.device())
    }
}
