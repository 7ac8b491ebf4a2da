//! A program that is loaded on a device.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::bindings::{Binding, Bindings};
use super::ir::{Argument, Ir};
use super::plan::{Action, Plan, Slot, Stage, Temporary};
use super::replay::Replays;
use super::run::{Launches, Run};
use super::{Key, Program, Scheduler};
use crate::backend::{Arg, Region, Scalar};
use crate::capture;
use crate::completion::Completion;
use crate::device::Device;
use crate::error::Result;
use crate::kernel::Kernel;
use crate::stream::Stream;

/// A program, loaded on one device. This is a cheap handle, and may be dropped while runs of it
/// are queued.
#[derive(Clone)]
pub struct Executable(Arc<Loaded>);

struct Loaded {
    program: Program,
    device: Device,
    launches: Launches,
    replays: Replays,
}

impl Executable {
    /// `kernels` has one kernel for each of the plan's codes. `graph_count` counts the captures of
    /// [`Scheduler::Replay`].
    pub(super) fn new(
        program: Program,
        plan: Arc<Plan>,
        kernels: Vec<Kernel>,
        device: Device,
        graph_count: Arc<AtomicU64>,
    ) -> Result<Self> {
        plan.stages.iter().try_for_each(|stage| check(&program.ir, &plan, &kernels, stage))?;
        let launches = Launches { plan, kernels };
        Ok(Self(Arc::new(Loaded { program, device, launches, replays: Replays::new(graph_count) })))
    }

    /// The program's key.
    pub fn key(&self) -> Key {
        self.0.program.key()
    }

    /// The device that the program is loaded on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The number of launches and fills in one run. This shows how much was fused.
    pub fn launches(&self) -> usize {
        self.0.launches.plan.stages.len()
    }

    /// Queues a run on the current stream of the device, or records the run inside a capture. Like
    /// any launch, this blocks the calling thread while a CUDA queue is full.
    ///
    /// # Errors
    ///
    /// [`Error::Binding`](crate::Error::Binding),
    /// [`Error::LengthMismatch`](crate::Error::LengthMismatch) or
    /// [`Error::DeviceMismatch`](crate::Error::DeviceMismatch), with nothing queued. After any
    /// other error, such as [`Error::OutOfMemory`](crate::Error::OutOfMemory), some outputs may be
    /// written. Inside a capture, such an error also fails the whole capture, so that no graph
    /// contains part of a run.
    pub fn run(&self, scheduler: Scheduler, bindings: &mut Bindings<'_>) -> Result<Completion> {
        let ports = bindings.resolve(&self.0.program.ir, self.device())?;
        self.queue(scheduler, &self.device().current_stream(), ports)
    }

    fn queue(
        &self,
        scheduler: Scheduler,
        stream: &Stream,
        ports: &[Binding<'_>],
    ) -> Result<Completion> {
        let Loaded { launches, replays, .. } = &*self.0;
        if scheduler == Scheduler::Replay && !capture::is_active() {
            return replays.launch(launches, stream, ports);
        }
        let run = Run::start(launches, stream, ports, scheduler != Scheduler::Sequential);
        run.and_then(Run::finish).inspect_err(capture::fail)
    }

    /// Like [`run`](Self::run), but waits for room in the queues instead of blocking on them.
    pub(super) async fn run_with_room(
        &self,
        scheduler: Scheduler,
        bindings: &mut Bindings<'_>,
    ) -> Result<Completion> {
        if capture::is_active() {
            return self.run(scheduler, bindings);
        }
        let ports = bindings.resolve(&self.0.program.ir, self.device())?;
        let stream = self.device().current_stream();
        stream.ready().await?;
        let Launches { plan, .. } = &self.0.launches;
        let has_forks = scheduler == Scheduler::Parallel && plan.width > 1;
        let is_one_batch = !has_forks && plan.stages.len() <= Run::batch_size(&stream);
        // The run began outside any capture, so it is real even if it is polled in one.
        if scheduler == Scheduler::Replay || is_one_batch {
            return capture::suspended(|| self.queue(scheduler, &stream, ports));
        }
        let start = || Run::start(&self.0.launches, &stream, ports, has_forks);
        // The box keeps the future of the usual, short run small.
        Box::pin(async { capture::suspended(start)?.finish_with_room().await }).await
    }
}

/// Checks a stage's launch once, when the program is loaded. A run then need not repeat the check,
/// and cannot fail it half way through.
fn check(ir: &Ir, plan: &Plan, kernels: &[Kernel], stage: &Stage) -> Result<()> {
    let Action::Launch(code, config) = stage.action else { return Ok(()) };
    let ports = &ir.ports;
    let region = |slot| {
        let (element, len) = match slot {
            Slot::Port(port) => (ports[port].element, ports[port].len),
            Slot::Temporary(index) => {
                let Temporary { element, len, .. } = plan.temporaries[index];
                (element, len)
            }
        };
        Region::new(0, len, element)
    };
    let args = stage.args.iter().map(|&arg| match arg {
        Argument::Read(slot) => Arg::Read(region(slot)),
        Argument::Write(slot) => Arg::Write(region(slot)),
        Argument::Parameter(port) => Arg::Scalar(Scalar::zero(ports[port].element)),
        Argument::Constant(value) => Arg::Scalar(value),
        Argument::Null => Arg::Null,
    });
    kernels[code].check(config, &args.collect::<Vec<_>>())
}

impl fmt::Debug for Executable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Executable({:.16} on {})", self.key(), self.device())
    }
}
