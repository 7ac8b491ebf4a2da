//! Running a loaded program, under each scheduler.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::bindings::{Bindings, Bound, Resolved};
use super::builder::{Key, Program};
use super::forks::Forks;
use super::ir::Pass;
use super::plan::{Action, Plan, Slot, Stage, Temporary};
use super::replays::Replays;
use crate::backend::{Arg, ElementType, Node, Region, Scalar, Work};
use crate::capture;
use crate::completion::Completion;
use crate::device::Device;
use crate::device::allocation::{Allocation, Use};
use crate::error::Result;
use crate::graph::Replay;
use crate::kernel::Kernel;
use crate::stream::Stream;
use crate::submit;

/// How a run's launches reach the device. All give the same results, bit for bit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Scheduler {
    /// One by one, on the current stream.
    #[default]
    Sequential,
    /// Independent branches run on up to four streams, which fork from the current one and join it
    /// again.
    Parallel,
    /// As one graph, which is made at the first run with these buffers and parameters. The latest
    /// eight are kept. They keep no buffer alive.
    Replay,
}

/// A program, loaded on one device. This is a cheap handle, and may be dropped while runs of it
/// are queued.
#[derive(Clone)]
pub struct Executable(Arc<Loaded>);

/// What the executables of one compiler share.
#[derive(Default)]
pub(super) struct Common {
    pub(super) forks: Forks,
    pub(super) graphs: AtomicU64,
}

struct Loaded {
    program: Program,
    plan: Arc<Plan>,
    /// One for each of the plan's codes.
    kernels: Vec<Kernel>,
    replays: Replays,
    common: Arc<Common>,
    device: Device,
}

type Args = SmallVec<[Arg; 8]>;
type Uses<'a> = SmallVec<[Use<'a>; 8]>;

impl Executable {
    pub(super) fn new(
        program: Program,
        plan: Arc<Plan>,
        kernels: Vec<Kernel>,
        device: Device,
        common: Arc<Common>,
    ) -> Result<Self> {
        let loaded = Loaded { program, plan, kernels, replays: Replays::default(), common, device };
        loaded.plan.stages.iter().try_for_each(|stage| loaded.check(stage))?;
        Ok(Self(Arc::new(loaded)))
    }

    /// The program's key.
    pub fn key(&self) -> Key {
        self.0.program.key()
    }

    /// The device that the program is loaded on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// How many launches and fills one run makes, which shows how much was fused.
    pub fn launches(&self) -> usize {
        self.0.plan.stages.len()
    }

    /// Queues a run on the current stream of the device. Inside a capture it is recorded.
    ///
    /// # Errors
    ///
    /// [`Error::Binding`](crate::Error::Binding),
    /// [`Error::LengthMismatch`](crate::Error::LengthMismatch) or
    /// [`Error::DeviceMismatch`](crate::Error::DeviceMismatch), with nothing queued. After
    /// [`Error::OutOfMemory`](crate::Error::OutOfMemory) some outputs may be written.
    pub fn run(&self, scheduler: Scheduler, bindings: &mut Bindings<'_>) -> Result<Completion> {
        let this = &*self.0;
        let bound = bindings.resolve(&this.program.ir, &this.device)?;
        let stream = this.device.current_stream();
        match scheduler {
            Scheduler::Parallel if this.plan.width > 1 => this.fork(&stream, bound),
            // A capture makes a graph of its own.
            Scheduler::Replay if !capture::claims(Some(stream.state()), &[]) => {
                this.replay(&stream, bound)
            }
            _ => this.queue(|_| &stream, bound),
        }
    }
}

impl Loaded {
    /// Checks a launch once, so that no run need do it, or fail half way.
    fn check(&self, stage: &Stage) -> Result<()> {
        let Action::Launch(code, config) = stage.action else { return Ok(()) };
        let ports = &self.program.ir.ports;
        let region = |slot| {
            let (element, len) = match slot {
                Slot::Port(port) => (ports[port].element, ports[port].len),
                Slot::Temporary(index) => {
                    let Temporary { element, len, .. } = self.plan.temporaries[index];
                    (element, len)
                }
            };
            Region { address: 0, len, element, on_host: false }
        };
        let args = stage.args.iter().map(|&arg| match arg {
            Pass::Read(slot) => Arg::Read(region(slot)),
            Pass::Write(slot) => Arg::Write(region(slot)),
            Pass::Parameter(port) => Arg::Scalar(Scalar::zero(ports[port].element)),
            Pass::Constant(value) => Arg::Scalar(value.0),
        });
        self.kernels[code].check(config, &args.collect::<Args>())
    }

    /// Lists a stage's arguments. `temporary` gives the allocation and the offset of one.
    #[inline]
    fn bind<'a>(
        &self,
        stage: &Stage,
        bound: Resolved<'a>,
        temporary: impl Fn(usize) -> (&'a Arc<Allocation>, usize),
        (args, uses): (&mut Args, &mut Uses<'a>),
    ) {
        for arg in &stage.args {
            let value = match *arg {
                Pass::Read(Slot::Port(port))
                | Pass::Write(Slot::Port(port))
                | Pass::Parameter(port) => bound.at(port),
                Pass::Read(Slot::Temporary(index)) | Pass::Write(Slot::Temporary(index)) => {
                    let Temporary { element, len, .. } = self.plan.temporaries[index];
                    let (allocation, offset) = temporary(index);
                    let region = allocation.region(element, offset / element.size(), len);
                    Bound::Memory(region, Use::overwrite(allocation))
                }
                Pass::Constant(value) => Bound::Scalar(value.0),
            };
            match value {
                Bound::Scalar(value) => args.push(Arg::Scalar(value)),
                Bound::Memory(region, used) => {
                    let writes = matches!(arg, Pass::Write(_));
                    args.push(if writes { Arg::Write(region) } else { Arg::Read(region) });
                    uses.push(match writes {
                        false => Use::read(used.allocation),
                        true if stage.updates => Use::update(used.allocation),
                        true => used,
                    });
                }
            }
        }
    }

    fn work<'a>(&'a self, stage: &Stage, args: &'a [Arg]) -> Work<'a> {
        match (&stage.action, args) {
            (&Action::Launch(code, config), _) => {
                let function = Cow::Borrowed(self.kernels[code].function());
                Work::Launch { function, config, args: Cow::Borrowed(args) }
            }
            (Action::Zero, &[Arg::Write(to)]) => Work::Fill { to, value: Scalar::zero(to.element) },
            (Action::Zero, _) => unreachable!("it has one argument, a write"),
        }
    }

    /// Queues each stage on its branch's stream. The tracking of buffers adds the waits between
    /// streams, and the pool reuses the temporaries. Returns the last stage's completion.
    fn queue<'a>(
        &self,
        stream_of: impl Fn(usize) -> &'a Stream,
        bound: Resolved<'_>,
    ) -> Result<Completion> {
        let Plan { stages, temporaries, .. } = &*self.plan;
        let (mut live, mut last) = (Vec::new(), None);
        live.resize_with(temporaries.len(), || None);
        for stage in stages {
            let stream = stream_of(stage.branch);
            for &index in &stage.makes {
                live[index] = Some(Allocation::on_device(stream, temporaries[index].bytes())?);
            }
            let temporary = |index: usize| (live[index].as_ref().expect("the plan made it"), 0);
            let (mut args, mut uses) = (Args::new(), Uses::new());
            self.bind(stage, bound, temporary, (&mut args, &mut uses));
            // SAFETY: the bindings fit the plan, whose launches were checked, and outputs are
            // borrowed mutably. Whoever added a user's kernel vouched for it.
            let place =
                unsafe { crate::submit::submit(stream.state(), &self.work(stage, &args), &uses) }?;
            last = Some((stream, place));
            drop(uses);
            stage.drops.iter().for_each(|&index| live[index] = None);
        }
        let (stream, place) = last.expect("a program has an output");
        Ok(stream.state().completion(place))
    }

    fn fork(&self, root: &Stream, bound: Resolved<'_>) -> Result<Completion> {
        let forks = self.common.forks.of(root, self.plan.width - 1)?;
        let start = submit::end(root.state())?;
        forks.iter().try_for_each(|fork| fork.wait_place(&start))?;
        let queued = self.queue(|branch| branch.checked_sub(1).map_or(root, |n| &forks[n]), bound);
        let joined = forks.iter().try_for_each(|fork| root.wait_stream(fork));
        queued.and(joined).map(|()| root.completed())
    }

    /// A graph knows only addresses, so it serves whatever buffers have them now. That is why it
    /// need own none, not even its temporaries: the pool gives a stream the same block again.
    fn replay(&self, stream: &Stream, bound: Resolved<'_>) -> Result<Completion> {
        let plan = &*self.plan;
        let arena = || Allocation::on_device(stream, plan.arena_bytes);
        let arena = (!plan.temporaries.is_empty()).then(arena).transpose()?;

        let (mut key, mut uses) = (SmallVec::<[u8; 128]>::new(), Uses::new());
        let whole = arena.as_ref().map(|allocation| {
            let start = allocation.region(ElementType::U8, 0, 0);
            Bound::Memory(start, Use::overwrite(allocation))
        });
        for value in bound.iter().chain(whole) {
            match value {
                Bound::Scalar(value) => key.extend_from_slice(value.bytes()),
                Bound::Memory(region, used) => {
                    key.extend_from_slice(&region.address.to_ne_bytes());
                    uses.push(used);
                }
            }
        }
        let make = || {
            let arena = || arena.as_ref().expect("there are temporaries");
            let node = |stage: &Stage| {
                let temporary = |index: usize| (arena(), plan.temporaries[index].offset);
                let mut args = Args::new();
                self.bind(stage, bound, temporary, (&mut args, &mut Uses::new()));
                Node { work: self.work(stage, &args).to_static(), after: stage.after.clone() }
            };
            self.common.graphs.fetch_add(1, Relaxed);
            Replay::new(&self.device, plan.stages.iter().map(node).collect())
        };
        match self.replays.find(&key, make)? {
            // SAFETY: as in `queue`, and `uses` are now at the addresses that it was made for.
            Some(replay) => unsafe { replay.launch(stream, &uses) },
            None => {
                drop(uses);
                drop(arena);
                self.queue(|_| stream, bound)
            }
        }
    }
}

impl fmt::Debug for Executable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Executable({:.16} on {})", self.key(), self.device())
    }
}
