//! Running one piece of work on the emulator.

use std::io::Write;
use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use gpu_futures_ptx::{self as ptx, Argument, Kernel, Launch, Name, Shape};

use super::limits::MULTIPROCESSORS;
use super::module::{PtxModule, kernel_of};
use crate::backend::host::Executor;
use crate::backend::host::workers::Workers;
use crate::backend::nvidia::builtins::Builtins;
use crate::backend::{Arg, ElementType, LaunchConfig, Region, Work, host};
use crate::error::{Error, Result};

/// The default limit on the number of instructions that one block may execute.
const BUDGET: u64 = 1 << 28;

static BUILTINS: LazyLock<Result<Builtins<Kernel>>> = LazyLock::new(|| {
    let load = |ptx: &[u8]| PtxModule::load("built-in kernels", ptx);
    Builtins::load(MULTIPROCESSORS, load, PtxModule::kernel)
});

/// The state that all queues of one emulator device share.
pub(crate) struct Machine {
    builtins: &'static Builtins<Kernel>,
    pub(crate) workers: Workers,
    budget: AtomicU64,
}

impl Machine {
    pub(super) fn new() -> Result<Self> {
        let builtins = BUILTINS.as_ref().map_err(Clone::clone)?;
        Ok(Self { builtins, workers: Workers::default(), budget: AtomicU64::new(BUDGET) })
    }

    pub(crate) fn set_budget(&self, instructions: u64) -> Result<()> {
        if instructions == 0 {
            return Err(Error::invalid("instruction budget", "it must be at least 1"));
        }
        self.budget.store(instructions, Relaxed);
        Ok(())
    }

    /// # Safety
    ///
    /// The contract of [`Executor::run`] holds for the regions in `args`.
    unsafe fn launch(
        &self,
        kernel: &Kernel,
        config: LaunchConfig,
        args: &[Arg],
        budget: u64,
    ) -> Result<(), String> {
        let LaunchConfig { grid, block, shared_bytes, cluster, cooperative, .. } = config;
        let shape = Shape { grid, block, shared_bytes, cluster, cooperative };
        let launch = Launch::new(kernel, shape, arguments(args), budget, &print);
        // Each launch starts its own threads, so that a long launch does not delay other streams.
        // SAFETY: the caller's promise. Copies to and from a module's variables never overlap the
        // module's launches.
        unsafe { launch.run(self.workers.count_for(usize::MAX)) }.map_err(|it| it.to_string())
    }
}

impl Executor for Machine {
    unsafe fn run(&self, work: &Work<'_>) -> Result<(), String> {
        let builtin = self.builtins.lower(work).map_err(|error| error.to_string())?;
        let (kernel, config, args, budget) = match (&builtin, work) {
            // A built-in kernel has no instruction limit, because its blocks loop over a buffer of
            // any size.
            (Some(builtin), _) => (builtin.kernel, builtin.config, &builtin.args[..], u64::MAX),
            (None, Work::Launch { function, config, args }) => {
                let kernel = kernel_of(function).map_err(|error| error.to_string())?;
                (kernel, *config, &args[..], self.budget.load(Relaxed))
            }
            // On a GPU the driver or cuBLAS does this work, so there is no kernel to emulate.
            // SAFETY: the caller's promise.
            (None, _) => unsafe {
                host::work::run(work, &self.workers);
                return Ok(());
            },
        };
        // SAFETY: the caller's promise.
        let ended = unsafe { self.launch(kernel, config, args, budget) };
        ended.map_err(|fault| format!("kernel {:?}: {fault}", work.name()))
    }
}

fn arguments(args: &[Arg]) -> Vec<Argument<'_>> {
    let mut all = Vec::with_capacity(args.len());
    for (argument, arg) in (1..).zip(args) {
        let is_writable = matches!(arg, Arg::Write(_) | Arg::Writes(_));
        let of = |name, &Region { address: start, is_part, len, element, .. }: &Region| {
            ptx::Region { name, start, len: (len * element.size()) as u64, is_writable, is_part }
        };
        match arg {
            Arg::Scalar(_) | Arg::Bytes(_) => all.push(Argument::Value(arg.bytes())),
            Arg::Read(it) | Arg::Write(it) => {
                all.push(Argument::Pointer(of(Name::Argument(argument), it)))
            }
            Arg::Null => all.push(Argument::Pointer(of(
                Name::Argument(argument),
                &Region::new(0, 0, ElementType::U8),
            ))),
            Arg::Reads(regions) | Arg::Writes(regions) => {
                let declare =
                    |(buffer, it)| Argument::Declared(of(Name::Declared { argument, buffer }, it));
                all.extend((1..).zip(regions).map(declare));
            }
        }
    }
    all
}

/// Writes a kernel's `printf` output to stdout. This avoids `print!`, which would write to the
/// captured output of whichever test started this thread.
fn print(text: &[u8]) {
    let mut stdout = std::io::stdout().lock();
    // Errors are ignored, because a GPU's `printf` does not fail on a closed pipe either.
    let _ = stdout.write_all(text).and_then(|()| stdout.flush());
}
