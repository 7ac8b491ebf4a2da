//! A warp, and the state that the warp can access during its turn.

use std::rc::Rc;

use super::fault::{Cause, Fault, Result};
use super::footprint::Recorder;
use super::in_flight::InFlight;
use super::launch::{Launch, coordinates};
use super::local::Local;
use super::paths::{Frame, Path, Paths, State};
use super::races::{Hazard, KnownPages, Order};
use super::registers::{Registers, Value};
use super::shared::Shared;
use super::special::Position;
use super::suspects::Sources;
use crate::checks::Check;
use crate::code::{LOCAL_START, Operand, Register};
use crate::lanes::{Lanes, Mask, WARP, lanes, select};
use crate::regions::Origin;

/// Room for the operands of one instruction.
pub(super) type Scratch = [Lanes; 4];

pub(super) struct Warp {
    /// The warp's index within its block.
    pub(super) index: usize,
    /// `%tid`, for each axis.
    threads: [Lanes; 3],
    /// The lanes that have not exited.
    pub(super) live: Mask,
    pub(super) paths: Paths,
    pub(super) registers: Registers,
    pub(super) local: Local,
    kernel: Rc<Frame>,
}

impl Warp {
    pub(super) fn new(launch: &Launch<'_>, index: usize) -> Self {
        let thread = |lane| coordinates((index * WARP + lane) as u64, launch.shape.block);
        let threads: [_; WARP] = std::array::from_fn(thread);
        let threads = std::array::from_fn(|axis| threads.map(|it| it[axis].into()));
        let kernel = Rc::new(Frame::new(launch.kernel.function, launch.kernel.routine(), None));
        let mut registers = Registers::default();
        registers.reserve(kernel.registers_end);
        Self {
            index,
            threads,
            live: 0,
            paths: Paths::default(),
            registers,
            local: Local::default(),
            kernel,
        }
    }

    pub(super) fn start(&mut self, launch: &Launch<'_>) {
        self.live = Mask::MAX >> (WARP - (launch.threads() - self.index * WARP).min(WARP));
        let at = launch.kernel.routine().start;
        let frame = Rc::clone(&self.kernel);
        self.paths.push(Path { lanes: self.live, at, frame, state: State::Ready });
        self.registers.start();
        self.local.start();
        self.local.open_frame(0..self.kernel.local_end, self.live);
    }

    /// Moves all lanes past their barrier, which gives them `result` if it is a reduction.
    pub(super) fn pass_barrier(&mut self, launch: &Launch<'_>, result: u64) {
        for path in &mut self.paths.0 {
            for &output in &launch.code()[path.at].outputs {
                let register = path.frame.registers + output as usize;
                let value = Value { bits: result, ..Value::default() };
                lanes(path.lanes).for_each(|lane| self.registers.set(register, lane, value));
            }
            (path.at, path.state) = (path.at + 1, State::Ready);
        }
    }
}

/// What the warps of a block share.
pub(super) struct Common {
    pub(super) coordinates: [u32; 3],
    pub(super) shared: Shared,
    pub(super) order: Order,
    pub(super) pages: KnownPages,
    pub(super) sources: Sources,
    pub(super) in_flight: InFlight,
    /// What all the blocks that ran here have accessed, if the launch records that.
    pub(super) recorder: Option<Recorder>,
}

pub(super) struct Turn<'a> {
    pub(super) launch: &'a Launch<'a>,
    pub(super) block: [u32; 3],
    pub(super) shared: &'a mut Shared,
    pub(super) order: &'a mut Order,
    pub(super) pages: &'a mut KnownPages,
    pub(super) sources: &'a mut Sources,
    pub(super) in_flight: &'a mut InFlight,
    pub(super) warp: &'a mut Warp,
    pub(super) recorder: Option<&'a mut Recorder>,
    /// The current frame, in which operands are resolved.
    pub(super) frame: Rc<Frame>,
    /// The index of the instruction that is executing.
    pub(super) at: usize,
    /// How many times the running path has acted as if polling for another thread: by a volatile or
    /// atomic load, an atomic operation that changed nothing, or a sleep.
    pub(super) polls: u32,
    /// The hazards of the current access, with their lanes.
    pub(super) hazards: Vec<(usize, Hazard)>,
}

impl<'a> Turn<'a> {
    pub(super) fn new(launch: &'a Launch<'a>, common: &'a mut Common, warp: &'a mut Warp) -> Self {
        let Common { coordinates, shared, order, pages, sources, in_flight, recorder } = common;
        Self {
            launch,
            block: *coordinates,
            shared,
            order,
            pages,
            sources,
            in_flight,
            recorder: recorder.as_mut(),
            frame: Rc::clone(&warp.kernel),
            warp,
            at: 0,
            polls: 0,
            hazards: Vec::new(),
        }
    }

    /// Makes `path`'s instruction and call the current ones.
    #[inline]
    pub(super) fn enter(&mut self, path: &Path) {
        (self.at, self.frame) = (path.at, Rc::clone(&path.frame));
    }

    #[inline]
    pub(super) fn register(&self, register: Register) -> usize {
        self.frame.registers + register as usize
    }

    /// Returns registers that the lanes of `mask` can use during one instruction. They come after the
    /// frame's own, so none of those lanes' calls uses them.
    pub(super) fn spare<const N: usize>(&mut self, mask: Mask) -> [Register; N] {
        let first = self.frame.registers_end;
        self.warp.registers.reserve(first + N);
        (first..first + N).for_each(|register| self.warp.registers.clear_suspects(register, mask));
        std::array::from_fn(|index| (first + index - self.frame.registers) as Register)
    }

    #[inline]
    pub(super) fn set(&mut self, register: Register, lane: usize, value: Value) {
        let register = self.register(register);
        self.warp.registers.set(register, lane, value);
    }

    /// The bits of an operand in every lane.
    #[inline]
    pub(super) fn read(&self, operand: Operand, to: &mut Lanes) {
        let values = |register| &self.warp.registers.values[self.register(register)];
        match operand {
            Operand::Register(register) => *to = *values(register),
            Operand::Offset(register, by) => *to = values(register).map(|it| it.wrapping_add(by)),
            Operand::Not(register) => *to = values(register).map(|it| !it & 1),
            Operand::Constant(value, _) => *to = [value; WARP],
            Operand::Frame(offset, _) => *to = [self.frame_address(offset); WARP],
            Operand::Special(special) => self.position().read(special, to),
        }
    }

    fn frame_address(&self, offset: u64) -> u64 {
        (LOCAL_START + self.frame.local).wrapping_add(offset)
    }

    fn position(&self) -> Position<'_> {
        let Warp { index, threads, .. } = &*self.warp;
        Position { launch: self.launch, block: self.block, warp: *index, threads }
    }

    /// An operand in one lane.
    #[inline]
    pub(super) fn value(&self, operand: Operand, lane: usize) -> Value {
        let number = |bits| Value { bits, ..Value::default() };
        match operand {
            Operand::Register(register) => self.warp.registers.get(self.register(register), lane),
            Operand::Offset(register, by) => {
                let value = self.warp.registers.get(self.register(register), lane);
                Value { bits: value.bits.wrapping_add(by), ..value }
            }
            Operand::Not(register) => {
                let value = self.warp.registers.get(self.register(register), lane);
                Value { bits: !value.bits & 1, ..value }
            }
            Operand::Constant(bits, origin) => Value { origin, ..number(bits) },
            Operand::Frame(offset, origin) => {
                Value { origin, ..number(self.frame_address(offset)) }
            }
            Operand::Special(special) => {
                let mut all = [0; WARP];
                self.position().read(special, &mut all);
                number(all[lane])
            }
        }
    }

    /// The origin of an operand, if all lanes are known to have the same origin.
    #[inline]
    pub(super) fn common_origin(&self, operand: Operand) -> Option<Origin> {
        match operand {
            Operand::Register(it) | Operand::Offset(it, _) => {
                self.warp.registers.origins[self.register(it)].common()
            }
            Operand::Constant(_, origin) | Operand::Frame(_, origin) => Some(origin),
            _ => Some(Origin::NONE),
        }
    }

    #[inline]
    pub(super) fn origin(&self, operand: Operand, lane: usize) -> Origin {
        match operand {
            Operand::Register(it) | Operand::Offset(it, _) => {
                self.warp.registers.origins[self.register(it)].get(lane)
            }
            Operand::Constant(_, origin) | Operand::Frame(_, origin) => origin,
            _ => Origin::NONE,
        }
    }

    /// The lanes of `mask` in which a predicate is true.
    #[inline]
    pub(super) fn holds(&self, predicate: Operand, mask: Mask) -> Mask {
        let is_set = |register| {
            let values = &self.warp.registers.values[self.register(register)];
            select(mask, |lane| values[lane] & 1 != 0)
        };
        match predicate {
            Operand::Register(register) => is_set(register),
            Operand::Not(register) => mask & !is_set(register),
            other => select(mask, |lane| self.value(other, lane).bits & 1 != 0),
        }
    }

    pub(super) fn thread(&self, lane: usize) -> usize {
        self.warp.index * WARP + lane
    }

    /// Acts on a mistake of `lane` at the current instruction, which `check` has found.
    pub(super) fn raise(
        &self,
        check: Check,
        lane: usize,
        message: impl FnOnce() -> String,
    ) -> Result<()> {
        self.launch.raise(check, self.block, (self.thread(lane), self.at), message)
    }

    /// A fault of `lane` at the current instruction.
    #[cold]
    pub(super) fn fault(&self, lane: usize, message: impl Into<String>) -> Box<Fault> {
        self.fault_of(Cause::Other, lane, message.into())
    }

    #[cold]
    pub(super) fn fault_of(&self, cause: Cause, lane: usize, message: String) -> Box<Fault> {
        Fault::new(cause, self.thread(lane), self.at, message)
    }
}
