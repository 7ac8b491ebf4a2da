//! Following the values that a kernel must not rely on, such as those of unwritten memory.
//!
//! Correct kernels get such a *suspect* value and discard it, as in the last tile of a block-wide scan. So
//! the value is reported only once it has an [`Effect`].

use std::collections::HashMap;
use std::num::NonZero;

use super::fault::{Result, bytes};
use super::place::{Memory, Place};
use super::races::{Action, Harm, Hazard};
use super::turn::Turn;
use crate::checks::Check;
use crate::code::{Control, Flow, Instruction, Op, Operand};
use crate::lanes::{Mask, lanes};

/// A block that has this many sources uses one for all further values of each instruction. A report then
/// has the right lines, but may name an earlier thread and offset.
const MOST_SOURCES: usize = 1 << 16;

/// What makes a value suspect. Every value that is computed from that one has the same source.
#[derive(Clone, Copy)]
pub(super) struct Suspect {
    /// The number of a [`Source`], from 1.
    source: NonZero<u32>,
    form: Form,
}

/// What has been done with a value since its source.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Copied,
    /// Some bits have been cleared, which is how an assignment to a bit-field starts.
    Masked,
    Computed,
}

/// Why a value is suspect.
#[derive(Clone, Copy)]
pub(super) enum Reason {
    Unwritten(Place),
    /// An element is unwritten, but another element of the same vector is not. The compiler copies a
    /// structure in that way, with its padding.
    UnwrittenPart(Place),
    Unordered(Place, Hazard),
    /// A shuffle read this lane, which took no part in it.
    AbsentLane {
        lane: usize,
        has_exited: bool,
    },
}

impl Reason {
    fn check(self) -> Check {
        match self {
            Self::Unwritten(_) | Self::UnwrittenPart(_) => Check::Unwritten,
            Self::Unordered(_, hazard) => hazard.check,
            Self::AbsentLane { .. } => Check::WarpMasks,
        }
    }
}

/// The instruction at which a thread got a suspect value.
#[derive(Clone, Copy)]
struct Source {
    at: usize,
    thread: usize,
    reason: Reason,
}

/// The sources of a block's suspect values.
#[derive(Default)]
pub(super) struct Sources {
    all: Vec<Source>,
    /// The source for each instruction and check, once `all` is full.
    overflow: HashMap<(usize, Check), Suspect>,
}

impl Sources {
    pub(super) fn clear(&mut self) {
        self.all.clear();
        self.overflow.clear();
    }

    fn add(&mut self, source: Source) -> Suspect {
        let is_full = self.all.len() >= MOST_SOURCES;
        let mut push = || {
            self.all.push(source);
            let source = NonZero::new(self.all.len() as u32).expect("the list has a source");
            Suspect { source, form: Form::Copied }
        };
        if is_full {
            *self.overflow.entry((source.at, source.reason.check())).or_insert_with(push)
        } else {
            push()
        }
    }

    fn get(&self, suspect: Suspect) -> Source {
        self.all[suspect.source.get() as usize - 1]
    }
}

/// What a kernel does with a value.
#[derive(Clone, Copy)]
pub(super) enum Effect {
    Branch,
    Address,
    Atomic,
    Mbarrier,
    WarpMask,
    GlobalStore,
    Print,
}

impl Effect {
    fn describe(self) -> &'static str {
        match self {
            Self::Branch => "decides a branch",
            Self::Address => "is an address",
            Self::Atomic => "goes into an atomic operation",
            Self::Mbarrier => "goes into an `mbarrier`",
            Self::WarpMask => "is a warp's mask",
            Self::GlobalStore => "is stored to global memory",
            Self::Print => "is printed",
        }
    }
}

impl Turn<'_> {
    /// Notes that `lane` gets a suspect value at the current instruction. Returns `None` if no use of the
    /// value would be reported.
    pub(super) fn suspect(&mut self, lane: usize, reason: Reason) -> Option<Suspect> {
        let source = Source { at: self.at, thread: self.thread(lane), reason };
        self.launch.wants(reason.check()).then(|| self.sources.add(source))
    }

    /// Checks the inputs of `instruction` for suspect values, and passes those on to its outputs. This runs
    /// before the instruction. `path` is the path's lanes, and `mask` is the lanes that pass the guard.
    pub(super) fn track_suspects(
        &mut self,
        instruction: &Instruction,
        path: Mask,
        mask: Mask,
    ) -> Result<()> {
        let Instruction { op, guard, inputs, outputs, .. } = instruction;
        self.rely_on(guard.as_slice(), path, Effect::Branch)?;
        match op {
            Op::Load(_) | Op::Store(_) => self.rely_on(&inputs[..1], mask, Effect::Address)?,
            Op::Atomic(..) => self.rely_on(inputs, mask, Effect::Atomic)?,
            Op::Copy { .. } | Op::BulkCopy { .. } => self.rely_on(inputs, mask, Effect::Address)?,
            Op::Mbarrier(..) => self.rely_on(inputs, mask, Effect::Mbarrier)?,
            // These operations pass suspect values on by themselves, element by element.
            Op::Tensor(tensor) => {
                return self.rely_on(&inputs[..tensor.address_inputs()], mask, Effect::Address);
            }
            Op::Control(Control::Collective(_)) => {
                return self.rely_on(&inputs[..1], mask, Effect::WarpMask);
            }
            Op::Control(_) => return self.rely_on(inputs, mask, Effect::Branch),
            _ => {}
        }
        let (flow, derived) = match op {
            Op::Compute(_, flow) => (*flow, self.suspect_lanes(inputs) & mask),
            Op::Move | Op::ComputeEach(..) => (Flow::Opaque, self.suspect_lanes(inputs) & mask),
            _ => (Flow::Opaque, 0),
        };
        for lane in lanes(derived) {
            let suspect = match op {
                Op::Move => self.value(inputs[0], lane).suspect,
                _ => self.derive_suspect(flow, inputs, lane),
            };
            for &output in outputs {
                let register = self.register(output);
                self.warp.registers.set_suspect(register, lane, suspect);
            }
        }
        for &output in outputs {
            let register = self.register(output);
            self.warp.registers.clear_suspects(register, mask & !derived);
        }
        Ok(())
    }

    /// Returns the lanes in which any of `operands` is suspect.
    #[inline]
    pub(super) fn suspect_lanes(&self, operands: &[Operand]) -> Mask {
        let registers = operands.iter().filter_map(|operand| operand.register());
        registers.fold(0, |all, it| all | self.warp.registers.suspect_lanes(self.register(it)))
    }

    fn derive_suspect(&self, flow: Flow, inputs: &[Operand], lane: usize) -> Option<Suspect> {
        let of = |index: usize| self.value(inputs[index], lane);
        let has = |bits| [of(0), of(1)].iter().any(|it| it.suspect.is_none() && it.bits == bits);
        let suspects = || (0..inputs.len()).filter_map(|index| of(index).suspect);
        let (suspect, form) = match flow {
            Flow::Select => {
                (of(2).suspect.or(of(usize::from(of(2).bits & 1 == 0)).suspect), Form::Computed)
            }
            // One operand decides the result, as in `i < n && s[i] > 0`.
            Flow::And if has(0) => return None,
            Flow::Either if has(1) => return None,
            Flow::And if suspects().count() == 1 => (suspects().next(), Form::Masked),
            Flow::Or if suspects().map(|it| it.form).eq([Form::Masked]) => return None,
            _ => (suspects().next(), Form::Computed),
        };
        suspect.map(|suspect| Suspect { form, ..suspect })
    }

    /// Reports the suspect values among `operands`, in the lanes of `mask`.
    #[inline]
    pub(super) fn rely_on(
        &mut self,
        operands: &[Operand],
        mask: Mask,
        effect: Effect,
    ) -> Result<()> {
        for lane in lanes(self.suspect_lanes(operands) & mask) {
            for &operand in operands {
                self.rely_on_value(self.value(operand, lane).suspect, effect)?;
            }
        }
        Ok(())
    }

    pub(super) fn rely_on_value(&mut self, suspect: Option<Suspect>, effect: Effect) -> Result<()> {
        let Some(suspect) = suspect else { return Ok(()) };
        let Source { at, thread, reason } = self.sources.get(suspect);
        let is_harmless = match (reason, effect) {
            (Reason::Unordered(_, hazard), Effect::Branch | Effect::Address) => {
                hazard.harm == Harm::IfStored
            }
            (Reason::UnwrittenPart(_), Effect::GlobalStore) => suspect.form == Form::Copied,
            _ => false,
        };
        if is_harmless {
            return Ok(());
        }
        self.launch.raise(reason.check(), self.block, (thread, at), || {
            let (effect, line) = (effect.describe(), self.launch.describe(self.at));
            format!("{}; the value {effect} at {line}", self.describe_reason(reason, thread))
        })
    }

    fn describe_reason(&self, reason: Reason, thread: usize) -> String {
        match reason {
            Reason::Unwritten(place) | Reason::UnwrittenPart(place) => {
                let (size, at) = (bytes(place.bytes), self.describe_place(place));
                let writer = if place.memory == Memory::Shared { "no thread" } else { "nothing" };
                format!("read of {size} at {at}, which {writer} has written")
            }
            Reason::Unordered(place, hazard) => {
                self.describe_hazard(hazard, (thread, Action::Read), place)
            }
            Reason::AbsentLane { lane, has_exited } => {
                let why = if has_exited { "is not running" } else { "is not in the mask" };
                format!("shuffle from lane {lane}, which {why}")
            }
        }
    }
}
