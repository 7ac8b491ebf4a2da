//! Queueing a program as ordinary launches and fills.
//!
//! A run needs no ordering or memory management of its own. Each buffer's record of uses orders the
//! launches on different streams, and the device's pool reuses the memory of temporaries. A capture
//! records a run like any other work.

use std::borrow::Cow;
use std::sync::Arc;

use smallvec::SmallVec;

use super::bindings::{Binding, Bound};
use super::ir::Argument;
use super::plan::{Action, Plan, Slot, Stage, Temporary};
use crate::backend::{Arg, Scalar, Work};
use crate::completion::{Completion, Place};
use crate::device::allocation::{Allocation, Use};
use crate::error::Result;
use crate::kernel::{Kernel, List};
use crate::stream::{Forks, Stream};
use crate::{capture, submit};

/// A plan whose launches have been checked against their kernels.
pub(super) struct Launches {
    pub(super) plan: Arc<Plan>,
    /// One kernel for each of the plan's codes.
    pub(super) kernels: Vec<Kernel>,
}

/// A run that is being queued.
pub(super) struct Run<'a> {
    launches: &'a Launches,
    ports: &'a [Binding<'a>],
    /// Whether a capture records each port as a parameter, whose id is the port's index.
    ports_are_parameters: bool,
    streams: Forks<'a>,
    /// The stages that are not queued yet.
    stages: std::slice::Iter<'a, Stage>,
    temporaries: SmallVec<[Option<Arc<Allocation>>; 4]>,
}

impl<'a> Run<'a> {
    /// Starts a run on `root`, and forks the other streams if `is_parallel`. `ports` must have been
    /// checked against the program by `Bindings::resolve`.
    pub(super) fn start(
        launches: &'a Launches,
        root: &'a Stream,
        ports: &'a [Binding<'a>],
        is_parallel: bool,
    ) -> Result<Self> {
        let plan = &*launches.plan;
        Ok(Self {
            launches,
            ports,
            ports_are_parameters: false,
            streams: root.fork(if is_parallel { plan.width - 1 } else { 0 })?,
            stages: plan.stages.iter(),
            temporaries: smallvec::smallvec![None; plan.temporaries.len()],
        })
    }

    /// Makes a capture record each port as a parameter, whose id is the port's index.
    pub(super) fn with_ports_as_parameters(self) -> Self {
        Self { ports_are_parameters: true, ..self }
    }

    /// Queues the remaining stages, and joins the forks.
    pub(super) fn finish(mut self) -> Result<Completion> {
        match self.queue(usize::MAX)? {
            Some(last) if self.streams.is_empty() => {
                Ok(self.streams.branch(0).state().completion(last))
            }
            _ => {
                self.streams.join()?;
                Ok(self.streams.branch(0).completed())
            }
        }
    }

    /// How many stages are queued between two waits for room. It is a small part of the queue's
    /// depth, because a stage may take several queue entries for its allocations and its waits.
    pub(super) fn batch_size(stream: &Stream) -> usize {
        stream.state().depth().div_ceil(16)
    }

    /// Like [`finish`](Self::finish), but waits for room in the queues between batches of stages.
    pub(super) async fn finish_with_room(mut self) -> Result<Completion> {
        let batch = Self::batch_size(self.streams.branch(0));
        loop {
            for stream in self.streams.all() {
                stream.ready().await?;
            }
            // The run began outside any capture, so it goes on for real even if it is polled in one.
            if self.stages.len() <= batch {
                return capture::suspended(|| self.finish());
            }
            capture::suspended(|| self.queue(batch))?;
        }
    }

    /// Queues up to `count` stages, and returns the place of the last.
    fn queue(&mut self, count: usize) -> Result<Option<Place>> {
        let mut last = None;
        for _ in 0..count {
            let Some(stage) = self.stages.next() else { break };
            let stream = self.streams.branch(stage.branch);
            for &index in &stage.allocates {
                let bytes = self.launches.plan.temporaries[index].bytes();
                self.temporaries[index] = Some(Allocation::on_device(stream, bytes)?);
            }
            last = Some(self.submit(stage, stream)?);
            for &index in &stage.frees {
                self.temporaries[index] = None;
            }
        }
        Ok(last)
    }

    fn submit(&self, stage: &Stage, stream: &Stream) -> Result<Place> {
        let mut list = List::default();
        for &argument in &stage.args {
            self.push(&mut list, argument, stage.updates);
        }
        let work = match (&stage.action, &list.args[..]) {
            (&Action::Launch(code, config), args) => {
                let function = Cow::Borrowed(self.launches.kernels[code].function());
                Work::Launch { function, config, args: Cow::Borrowed(args) }
            }
            (Action::Zero, &[Arg::Write(to)]) => Work::Fill { to, value: Scalar::zero(to.element) },
            (Action::Zero, _) => unreachable!("the only argument of a fill is its target"),
        };
        // SAFETY: the bindings match the plan, the plan's launches were checked, and outputs are
        // borrowed mutably. The caller of `ProgramBuilder::kernel` has promised that the launch of
        // a user's kernel is sound.
        let submit = || unsafe { submit::submit(stream.state(), &work, &list.uses) };
        if list.parameters.is_empty() {
            submit()
        } else {
            capture::with_parameters(&list.parameters, submit)
        }
    }

    /// Adds one argument to `list`. `updates` says that the stage may also read the buffers that it
    /// writes.
    #[inline]
    fn push<'l>(&'l self, list: &mut List<'l>, argument: Argument<Slot>, updates: bool) {
        let value = match argument {
            Argument::Read(Slot::Port(port))
            | Argument::Write(Slot::Port(port))
            | Argument::Parameter(port) => {
                if self.ports_are_parameters {
                    list.parameters.push((port as u64, list.args.len()));
                } else if let Bound::Scalar(_, Some(id)) = self.ports[port].1 {
                    list.parameters.push((id, list.args.len()));
                }
                self.ports[port].1
            }
            Argument::Read(Slot::Temporary(index)) | Argument::Write(Slot::Temporary(index)) => {
                let Temporary { element, len, .. } = self.launches.plan.temporaries[index];
                let allocation =
                    self.temporaries[index].as_ref().expect("an earlier stage made it");
                Bound::Memory(allocation.region(element, 0, len), Use::overwrite(allocation))
            }
            Argument::Constant(value) => Bound::Scalar(value, None),
            Argument::Null => return list.args.push(Arg::Null),
        };
        match (value, argument) {
            (Bound::Scalar(value, _), _) => list.args.push(Arg::Scalar(value)),
            (Bound::Memory(region, used), Argument::Write(_)) => {
                list.args.push(Arg::Write(region));
                list.uses.push(if updates { Use::update(used.allocation) } else { used });
            }
            (Bound::Memory(region, used), _) => {
                list.args.push(Arg::Read(region));
                list.uses.push(Use::read(used.allocation));
            }
        }
    }
}
