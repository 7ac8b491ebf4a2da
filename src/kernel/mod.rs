//! Users' kernels: defining, loading and launching them.

mod argument;
mod argument_list;
mod builder;
mod check;
mod code;
mod cpu_body;
mod cpu_module;
#[cfg(feature = "programs")]
mod for_programs;
mod image;
mod module;
mod occupancy;
mod reads_writes;
mod variable;

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

pub(crate) use argument::sealed::{List, Pointer, Push};
pub use argument::{Argument, Arguments, ByValue};
pub use argument_list::ArgumentList;
pub use builder::KernelBuilder;
#[cfg(feature = "programs")]
pub(crate) use code::toolchain_for;
pub use cpu_body::CpuBody;
pub(crate) use cpu_body::sealed::ArgumentType;
pub use module::{Module, ModuleBuilder};
use parking_lot::Mutex;
pub use reads_writes::{Reads, Writes};
use smallvec::SmallVec;
pub use variable::Variable;

use crate::backend::{Arg, Function, LaunchConfig, Occupancy, Work};
use crate::capture;
use crate::completion::{Completion, Place};
use crate::device::Device;
use crate::device::allocation::Use;
use crate::error::Result;
use crate::memory::Loan;
use crate::stream::Stream;
use crate::submit::submit;

/// A kernel, loaded on one device. This is a cheap handle, and may be dropped while launches of
/// it are queued.
///
#[cfg_attr(feature = "compile", doc = "```")]
#[cfg_attr(not(feature = "compile"), doc = "```ignore")]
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
    signature: Option<Vec<ArgumentType>>,
    /// The variables of the kernel's [`Module`] that its launches use.
    variables: Option<variable::UsedVariables>,
    /// The latest occupancy query and its result, cached so that repeated launches do not each make
    /// a driver call.
    last_occupancy: Mutex<Option<(LaunchConfig, Occupancy)>>,
    _image: Option<Arc<image::Image>>,
}

impl Kernel {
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
    /// [`Argument`]s or an [`ArgumentList`], in which `&` is a read and `&mut` a write.
    ///
    /// # Safety
    ///
    /// With this shape and these arguments, the device code must take parameters of the arguments'
    /// types, stay within the arguments' buffers and the buffers that [`Reads`] and [`Writes`]
    /// declare, and write only the buffers passed as `&mut`. A CPU body is safe Rust, and has no
    /// safety requirements.
    ///
    /// If the stream [is capturing](Stream::is_capturing), these conditions must hold for every
    /// replay. Before a replay, safe code can write any values to the buffers, and set each
    /// [`Parameter`](crate::Parameter) to any value. It can also [rebind](crate::Graph::rebind) the
    /// buffers to others of the same type and length, which preserves alignment only up to 16
    /// bytes. A launch that relies on a buffer's contents must check `is_capturing` first.
    ///
    /// Launches on different streams may overlap, and the code must not race with such launches on
    /// its module's variables.
    ///
    /// In a [programmatic](LaunchConfig::programmatic()) launch, the code must also execute
    /// `griddepcontrol.wait` before it ends, and each thread must do so before it touches a buffer.
    /// The exception is that a thread may read a buffer earlier if the buffer's last write had
    /// finished when the launch, or the launch of its graph, was queued.
    ///
    /// # Errors
    ///
    /// [`Arguments`](crate::Error::Arguments), [`LaunchShape`](crate::Error::LaunchShape),
    /// [`DeviceMismatch`](crate::Error::DeviceMismatch) for a buffer on another device, or
    /// [`Unsupported`](crate::Error::Unsupported) for a kind of launch or argument that the device
    /// lacks. After an error, nothing is queued.
    pub unsafe fn launch<'a>(
        &self,
        config: LaunchConfig,
        args: impl Arguments<'a>,
    ) -> Result<Completion> {
        let mut list = List::default();
        args.push(&mut list);
        let stream = self.device().current_stream();
        // SAFETY: the caller's promise.
        let launch = || unsafe { self.launch_list(&stream, config, &list) };
        let place = if list.parameters.is_empty() {
            launch()
        } else {
            capture::with_parameters(&list.parameters, launch)
        }?;
        Ok(stream.state().completion(place))
    }

    /// # Safety
    ///
    /// The requirements of [`launch`](Self::launch) apply. `stream` is on the kernel's device. No
    /// memory that `list` writes is in use elsewhere during the call, or overlaps another argument.
    pub(crate) unsafe fn launch_list(
        &self,
        stream: &Stream,
        config: LaunchConfig,
        list: &List<'_>,
    ) -> Result<Place> {
        if list.loans.is_empty() {
            // SAFETY: the caller's promise.
            return unsafe { self.submit(stream, config, &list.args, &list.uses) };
        }
        let loans = list.loans.iter().cloned().collect::<Result<Vec<_>>>()?;
        let uses = list.uses.iter().copied().chain(loans.iter().map(|loan| loan.as_use()));
        // SAFETY: the caller's promise.
        Loan::during(&loans, || unsafe {
            self.submit(stream, config, &list.args, &Vec::from_iter(uses))
        })
    }

    /// # Safety
    ///
    /// The requirements of [`launch_list`](Self::launch_list) apply. `uses` covers all the memory
    /// that `args` refers to.
    #[inline]
    unsafe fn submit(
        &self,
        stream: &Stream,
        config: LaunchConfig,
        args: &[Arg],
        uses: &[Use<'_>],
    ) -> Result<Place> {
        self.check(config, args)?;
        if let Some(index) = uses.iter().position(|used| used.allocation.device != *self.device()) {
            let what = format!("buffer {} of the launch", index + 1);
            return Err(self.device().mismatch(&uses[index].allocation.device, &what));
        }
        let function = Cow::Borrowed(&self.0.function);
        let args = Cow::Borrowed(args);
        let work = Work::Launch { function, config, args };
        // SAFETY: the caller's promise, and the checks above.
        let submit_with = |uses: &[Use<'_>]| unsafe { submit(stream.state(), &work, uses) };
        let Some(variables) = &self.0.variables else { return submit_with(uses) };
        let variables = variables.accesses();
        let more = variables.iter().map(|(allocation, access)| Use { allocation, access: *access });
        submit_with(&uses.iter().copied().chain(more).collect::<SmallVec<[_; 16]>>())
    }

    /// The sizes of the parameters as device code receives them, if they are known.
    #[cfg(feature = "remote")]
    pub(crate) fn parameter_sizes(&self) -> Option<Vec<usize>> {
        let sizes = |signature: &[ArgumentType]| {
            signature.iter().filter_map(|kind| kind.parameter_size()).collect()
        };
        let of_body = || self.0.signature.as_deref().map(sizes);
        self.0.function.parameter_sizes().map(<[_]>::to_vec).or_else(of_body)
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({:?} on {})", self.name(), self.device())
    }
}
