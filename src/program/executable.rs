//! Running a loaded program, under each scheduler.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::bindings::{Bindings, Bound, Resolved};
use super::builder::{Key, Program};
use super::forks::{Forks, Streams};
use super::ir::Argument;
use super::plan::{Action, Plan, Slot, Stage, Temporary};
use super::replays::Replays;
use crate::backend::{Arg, ElementType, Node, Region, Scalar, Work};
use crate::capture;
use crate::completion::{Completion, Place};
use crate::device::Device;
use crate::device::allocation::{Allocation, Use};
use crate::error::Result;
use crate::graph::Replay;
use crate::kernel::Kernel;
use crate::stream::Stream;
use crate::submit;

/// How many launches are queued between two waits for room. Each may take several queue entries.
const BATCH: usize = 64;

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
        let loaded = Loaded { program, plan, kernels, replays: Replays::new(), common, device };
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

    /// Queues a run on the current stream of the device. Inside a capture it is recorded whole or,
    /// after an error, not at all. Like any launch, it blocks while a CUDA queue is full.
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
        capture::all_or_nothing(stream.state(), || {
            match this.replay(scheduler, &stream, bound)? {
                Some(completion) => Ok(completion),
                None => Run::new(this, scheduler, &stream, bound)?.finish(),
            }
        })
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
        let this = &*self.0;
        let bound = bindings.resolve(&this.program.ir, &this.device)?;
        let stream = this.device.current_stream();
        stream.ready().await?;
        if let Some(completion) = this.replay(scheduler, &stream, bound)? {
            return Ok(completion);
        }
        let mut run = Run::new(this, scheduler, &stream, bound)?;
        while run.stages.len() > BATCH {
            run.queue(BATCH)?;
            for stream in run.forks.iter().chain([&stream]) {
                stream.ready().await?;
            }
        }
        run.finish()
    }
}

/// A run that is being queued launch by launch. The tracking of buffers adds the waits between
/// its streams, and the pool reuses its temporaries.
struct Run<'a> {
    loaded: &'a Loaded,
    bound: Resolved<'a>,
    root: &'a Stream,
    /// Empty unless the run is parallel.
    forks: Streams,
    /// The stages that are not queued yet.
    stages: std::slice::Iter<'a, Stage>,
    temporaries: Vec<Option<Arc<Allocation>>>,
}

impl<'a> Run<'a> {
    fn new(
        loaded: &'a Loaded,
        scheduler: Scheduler,
        root: &'a Stream,
        bound: Resolved<'a>,
    ) -> Result<Self> {
        let (plan, mut forks) = (&*loaded.plan, Streams::new());
        if scheduler == Scheduler::Parallel && plan.width > 1 {
            forks = loaded.common.forks.of(root, plan.width - 1)?;
            let start = submit::end(root.state())?;
            forks.iter().try_for_each(|fork| fork.wait_place(&start))?;
        }
        let (stages, temporaries) = (plan.stages.iter(), vec![None; plan.temporaries.len()]);
        Ok(Self { loaded, bound, root, forks, stages, temporaries })
    }

    /// Queues up to `count` stages, and returns the place of the last.
    fn queue(&mut self, count: usize) -> Result<Option<Place>> {
        let (loaded, temporaries, mut last) = (self.loaded, &mut self.temporaries, None);
        for stage in self.stages.by_ref().take(count) {
            let fork = stage.branch.checked_sub(1).and_then(|fork| self.forks.get(fork));
            let stream = fork.unwrap_or(self.root);
            for &index in &stage.makes {
                let bytes = loaded.plan.temporaries[index].bytes();
                temporaries[index] = Some(Allocation::on_device(stream, bytes)?);
            }
            let temporary =
                |index: usize| (temporaries[index].as_ref().expect("the plan made it"), 0);
            let (mut args, mut uses) = (Args::new(), Uses::new());
            loaded.bind(stage, self.bound, temporary, (&mut args, &mut uses));
            // SAFETY: the bindings fit the plan, whose launches were checked, and outputs are
            // borrowed mutably. Whoever added a user's kernel vouched for it.
            last =
                Some(unsafe { submit::submit(stream.state(), &loaded.work(stage, &args), &uses) }?);
            drop(uses);
            stage.drops.iter().for_each(|&index| temporaries[index] = None);
        }
        Ok(last)
    }

    /// Queues the remaining stages, and joins the forks.
    fn finish(mut self) -> Result<Completion> {
        match self.queue(usize::MAX)?.filter(|_| self.forks.is_empty()) {
            Some(last) => Ok(self.root.state().completion(last)),
            None => self.join().map(|()| self.root.completed()),
        }
    }

    fn join(&mut self) -> Result<()> {
        self.forks.drain(..).try_for_each(|fork| self.root.wait_stream(&fork))
    }
}

impl Drop for Run<'_> {
    /// The root must cover the launches of a run that failed or was cancelled, too.
    fn drop(&mut self) {
        let _ = self.join();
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
            Region::new(0, len, element)
        };
        let args = stage.args.iter().map(|&arg| match arg {
            Argument::Read(slot) => Arg::Read(region(slot)),
            Argument::Write(slot) => Arg::Write(region(slot)),
            Argument::Parameter(port) => Arg::Scalar(Scalar::zero(ports[port].element)),
            Argument::Constant(value) => Arg::Scalar(value),
            Argument::Null => Arg::Null,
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
                Argument::Read(Slot::Port(port))
                | Argument::Write(Slot::Port(port))
                | Argument::Parameter(port) => bound.at(port),
                Argument::Read(Slot::Temporary(index))
                | Argument::Write(Slot::Temporary(index)) => {
                    let Temporary { element, len, .. } = self.plan.temporaries[index];
                    let (allocation, offset) = temporary(index);
                    let region = allocation.region(element, offset / element.size(), len);
                    Bound::Memory(region, Use::overwrite(allocation))
                }
                Argument::Constant(value) => Bound::Scalar(value),
                Argument::Null => {
                    args.push(Arg::Null);
                    continue;
                }
            };
            match value {
                Bound::Scalar(value) => args.push(Arg::Scalar(value)),
                Bound::Memory(region, used) => {
                    let writes = matches!(arg, Argument::Write(_));
                    args.push(if writes { Arg::Write(region) } else { Arg::Read(region) });
                    uses.push(if !writes {
                        Use::read(used.allocation)
                    } else if stage.updates {
                        Use::update(used.allocation)
                    } else {
                        used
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

    /// Queues the run as one graph, or returns `None` if it is to be queued launch by launch.
    ///
    /// A graph knows only addresses, so it serves whatever buffers have them now. So it owns no
    /// memory, not even its temporaries: the pool gives a stream the same block again.
    fn replay(
        &self,
        scheduler: Scheduler,
        stream: &Stream,
        bound: Resolved<'_>,
    ) -> Result<Option<Completion>> {
        // A capture makes a graph of its own.
        if scheduler != Scheduler::Replay || capture::is_active() {
            return Ok(None);
        }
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
            Replay::new(&self.device, plan.stages.iter().map(node).collect(), Vec::new())
        };
        let replay = self.replays.find(&key, make)?;
        // SAFETY: as in `Run::queue`, and `uses` are at the addresses that the graph was made for.
        replay.map(|replay| unsafe { replay.launch(stream, &uses) }).transpose()
    }
}

impl fmt::Debug for Executable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Executable({:.16} on {})", self.key(), self.device())
    }
}
