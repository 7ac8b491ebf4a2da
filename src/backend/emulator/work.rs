//! Running one piece of work on the emulator.

use std::io::Write;
use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use gpu_futures_ptx::{
    self as ptx, Argument, Check, CheckLevel, Checks, Kernel, Launch, Name, Settings, Shape,
};
use parking_lot::Mutex;

use super::limits::MULTIPROCESSORS;
use super::module::{PtxModule, kernel_of};
use super::unwritten::Unwritten;
use crate::backend::host::workers::Workers;
use crate::backend::host::{Executor, WriteRecord};
use crate::backend::nvidia::builtins::{self, Builtins};
use crate::backend::{Arg, ElementType, LaunchConfig, Region, Work, host};
use crate::error::{Error, Result};

/// The default limit on the number of instructions that one block may execute.
const BUDGET: u64 = 1 << 28;

static BUILTINS: LazyLock<Result<Builtins<Kernel>>> = LazyLock::new(|| {
    let load = |ptx: &[u8]| PtxModule::load("built-in kernels", ptx);
    Builtins::load(MULTIPROCESSORS, &builtins::ptx(), load, PtxModule::kernel)
});

/// The state that all queues of one emulator device share.
pub(crate) struct Machine {
    builtins: &'static Builtins<Kernel>,
    pub(crate) workers: Workers,
    budget: AtomicU64,
    pub(crate) checks: Mutex<Checks>,
    unwritten: Unwritten,
}

impl Machine {
    pub(super) fn new() -> Result<Self> {
        let builtins = BUILTINS.as_ref().map_err(Clone::clone)?;
        Ok(Self {
            builtins,
            workers: Workers::default(),
            budget: AtomicU64::new(BUDGET),
            checks: Mutex::default(),
            unwritten: Unwritten::default(),
        })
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
        (name, kernel): (&str, &Kernel),
        config: LaunchConfig,
        args: &[Arg],
        budget: u64,
    ) -> Result<(), String> {
        let LaunchConfig { grid, block, shared_bytes, cluster, cooperative, .. } = config;
        let shape = Shape { grid, block, shared_bytes, cluster, cooperative };
        let describe = |report| format!("kernel {name:?}: {report}");
        let warn = &|report| warn(&describe(report));
        let settings = Settings { budget, checks: *self.checks.lock(), print: &print, warn };
        let launch = Launch::new(kernel, shape, arguments(args, &self.unwritten), settings);
        // Each launch starts its own threads, so that a long launch does not delay other streams.
        // SAFETY: the caller's promise. Copies to and from a module's variables never overlap the
        // module's launches.
        unsafe { launch.run(self.workers.count_for(usize::MAX)) }.map_err(describe)
    }

    /// Checks that work which is not a kernel uses no unwritten memory.
    fn check_written(&self, work: &Work<'_>) -> Result<(), String> {
        let Some(mistake) = self.unwritten.note(work) else { return Ok(()) };
        let message =
            format!("{}: {mistake}\n  found by the check `{}`", work.name(), Check::Unwritten);
        match self.checks.lock().level(Check::Unwritten) {
            CheckLevel::Allow => {}
            CheckLevel::Warn => warn(&message),
            CheckLevel::Deny => return Err(message),
        }
        Ok(())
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
            (None, _) => {
                self.check_written(work)?;
                // SAFETY: the caller's promise.
                unsafe { host::work::run(work, &self.workers) };
                return Ok(());
            }
        };
        // SAFETY: the caller's promise.
        unsafe { self.launch((work.name(), kernel), config, args, budget) }
    }

    fn write_record(&self) -> Option<&dyn WriteRecord> {
        Some(&self.unwritten)
    }
}

fn arguments<'a>(args: &'a [Arg], unwritten: &Unwritten) -> Vec<Argument<'a>> {
    let mut all = Vec::with_capacity(args.len());
    for (argument, arg) in (1..).zip(args) {
        let is_writable = matches!(arg, Arg::Write(_) | Arg::Writes(_));
        let of = |name, region: &Region| ptx::Region {
            name,
            start: region.address,
            len: region.byte_len() as u64,
            is_writable,
            is_part: region.is_part,
            written: unwritten.record_of(region),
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

/// Writes a warning to stderr, where a test shows it whether or not the program has a `tracing` subscriber.
fn warn(message: &str) {
    // The work goes on if the warning cannot be written.
    let _ = writeln!(std::io::stderr().lock(), "gpu-futures: warning: {message}");
}
