//! A warp's turn: choosing a path, and following it.

use super::barrier::{Arrival, BARRIERS};
use super::fault::{Cause, Fault, Result};
use super::paths::{Path, State};
use super::turn::{Scratch, Turn};
use crate::code::{Barrier, Control, Instruction, Op, Operand};
use crate::lanes::{Mask, WARP, first, lanes, select};

/// A turn ends after this many loop iterations, so that other warps and blocks make progress too.
const ROUNDS: u32 = 4096;
/// A loop that has polled memory this often lets the warp's other paths run.
const POLLS: u32 = 4;
/// The most threads in a block. A barrier that expects more would collect arrivals forever.
const MAX_THREADS: usize = 1024;

/// Why a turn has ended.
pub(super) enum Stop {
    /// The warp can go on.
    Paused,
    /// All of the warp's lanes are at a barrier.
    Arrived(Arrival),
    Exited,
}

impl Turn<'_> {
    /// Runs the warp for one turn. `allowance` counts down the instructions that the block may
    /// still execute.
    pub(super) fn run(&mut self, allowance: &mut u64, scratch: &mut Scratch) -> Result<Stop> {
        let mut rounds = 0;
        while let Some(path) = self.warp.paths.take_next(self.launch.code()) {
            self.follow(path, allowance, &mut rounds, scratch)?;
            if rounds >= ROUNDS {
                return Ok(Stop::Paused);
            }
        }
        if self.warp.paths.resume_polling() {
            Ok(Stop::Paused)
        } else if self.warp.live == 0 {
            Ok(Stop::Exited)
        } else {
            self.arrival().map(Stop::Arrived)
        }
    }

    /// Runs `path` until it diverges, waits, ends, or may reconverge with another path.
    fn follow(
        &mut self,
        path: Path,
        allowance: &mut u64,
        rounds: &mut u32,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let code = self.launch.code();
        let is_alone = !self.warp.paths.has_ready();
        self.enter(&path);
        loop {
            let instruction = &code[self.at];
            *allowance = allowance.checked_sub(1).ok_or_else(|| self.over_budget(path.lanes))?;
            let mask = instruction.guard.map_or(path.lanes, |guard| self.holds(guard, path.lanes));
            if self.warp.registers.has_suspects() {
                self.track_suspects(instruction, path.lanes, mask)?;
            }
            match &instruction.op {
                _ if mask == 0 => self.at += 1,
                &Op::Control(Control::Branch(target)) if mask == path.lanes => {
                    let state = self.jump(target, rounds);
                    if state != State::Ready || *rounds >= ROUNDS {
                        self.warp.paths.push(Path { at: target, state, ..path });
                        return Ok(());
                    }
                    self.at = target;
                }
                Op::Tensor(_) if mask != Mask::MAX => {
                    return self.await_whole_warp(Path { at: self.at, ..path }, mask);
                }
                Op::Control(control) => {
                    self.warp.paths.push(path.part(path.lanes & !mask, self.at + 1));
                    let path = Path { lanes: mask, at: self.at, ..path };
                    return self.control(control, &instruction.inputs, path, rounds);
                }
                _ => {
                    self.execute(instruction, mask, allowance, scratch)?;
                    self.at += 1;
                }
            }
            if !is_alone && code[self.at].starts_block {
                self.warp.paths.push(Path { at: self.at, ..path });
                return Ok(());
            }
        }
    }

    /// Makes `path` wait until the other lanes have come to its instruction. `mask` is the lanes that pass
    /// the instruction's guard.
    fn await_whole_warp(&mut self, path: Path, mask: Mask) -> Result<()> {
        let absent = path.lanes & !mask | !self.warp.live;
        if absent != 0 {
            return Err(self.lacks_lane(mask, first(absent), "does not execute it"));
        }
        self.warp.paths.push(Path { state: State::Converging, ..path });
        self.warp.paths.resume_converged();
        Ok(())
    }

    #[cold]
    fn lacks_lane(&self, present: Mask, lane: usize, because: &str) -> Box<Fault> {
        let message =
            format!("a tensor-core instruction needs all 32 lanes, but lane {lane} {because}");
        self.fault(first(present), message)
    }

    #[cold]
    fn over_budget(&self, lanes: Mask) -> Box<Fault> {
        let message = format!(
            "the block has not ended within the budget of {} instructions",
            self.launch.settings.budget
        );
        self.fault_of(Cause::Budget, first(lanes), message)
    }

    /// Counts a loop iteration if the jump to `target` is a back edge. Returns the path's state
    /// after the jump.
    #[inline]
    fn jump(&mut self, target: usize, rounds: &mut u32) -> State {
        let code = self.launch.code();
        if code[target].rank > code[self.at].rank {
            return State::Ready;
        }
        *rounds += 1;
        if self.polls < POLLS {
            return State::Ready;
        }
        self.polls = 0;
        State::Polling
    }

    #[inline(always)]
    fn execute(
        &mut self,
        instruction: &Instruction,
        mask: Mask,
        allowance: &mut u64,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let Instruction { op, inputs, outputs, .. } = instruction;
        match op {
            Op::Move => self.copy(inputs[0], outputs[0], mask, &mut scratch[0]),
            Op::Compute(compute, flow) => {
                self.compute(compute, inputs, outputs[0], mask, scratch);
                self.derive_origin(*flow, inputs, outputs[0], mask);
            }
            Op::ComputeEach(computes, flow) => {
                self.compute_each(computes, inputs, outputs, mask, scratch);
                self.derive_origin(*flow, inputs, outputs[0], mask);
            }
            Op::Load(access) => self.load(access, inputs[0], outputs, mask, scratch)?,
            Op::Store(access) => self.store(access, inputs, mask, scratch)?,
            Op::Atomic(access, update) => {
                self.atomic(access, update, instruction, mask, scratch)?
            }
            Op::Copy { to, from } => self.copy_to_shared([to, from], inputs, mask, scratch)?,
            &Op::CopyGroups(queue, step) => self.step_groups(queue, step, mask),
            Op::BulkCopy { to, from, barrier } => {
                for lane in lanes(mask) {
                    // Each piece of the copy takes as long as an instruction.
                    let pieces = u64::from(self.value(inputs[2], lane).bits as u32) / to.bytes();
                    *allowance = allowance.saturating_sub(pieces);
                    self.copy_bulk([to, from], barrier.as_ref(), inputs, lane, scratch)?;
                }
            }
            Op::Mbarrier(access, step) => {
                self.mbarrier(access, *step, inputs, outputs, mask, scratch)?
            }
            Op::Tensor(tensor) => self.tensor(tensor, instruction, scratch)?,
            &Op::Fence(scope, ordering) => {
                // A fence passes on what it acquires, so it acquires first.
                self.acquire(Some(scope), ordering, mask);
                self.release(Some(scope), ordering, mask);
            }
            Op::Sleep => self.polls = self.polls.saturating_add(1),
            Op::ActiveMask => {
                self.copy(Operand::number(mask.into()), outputs[0], mask, &mut scratch[0])
            }
            Op::Nothing | Op::Control(_) => {}
        }
        Ok(())
    }

    /// Executes the current control instruction for the lanes of `path`.
    fn control(
        &mut self,
        control: &Control,
        inputs: &[Operand],
        path: Path,
        rounds: &mut u32,
    ) -> Result<()> {
        match control {
            &Control::Branch(target) => {
                let state = self.jump(target, rounds);
                self.warp.paths.push(Path { at: target, state, ..path });
            }
            Control::Table(targets) => {
                for lane in lanes(path.lanes) {
                    let index = self.value(inputs[0], lane).bits as u32;
                    let &target = targets.get(index as usize).ok_or_else(|| {
                        self.fault(lane, format!("branch to target {index} of {}", targets.len()))
                    })?;
                    let state = self.jump(target, rounds);
                    self.warp.paths.push(Path { state, ..path.part(1 << lane, target) });
                }
            }
            Control::Call { arguments, results } => {
                let mut rest = path.lanes;
                while rest != 0 {
                    let address = self.value(inputs[0], first(rest)).bits;
                    let same = select(rest, |lane| self.value(inputs[0], lane).bits == address);
                    self.call(address, arguments, results, path.part(same, path.at))?;
                    rest &= !same;
                }
            }
            Control::Return if path.frame.caller.is_some() => self.return_from(&path),
            Control::Return | Control::Exit => {
                self.warp.live &= !path.lanes;
                self.complete_collectives();
            }
            Control::Trap => return Err(self.fault(first(path.lanes), "trap")),
            &Control::Barrier(barrier) => {
                let state = State::Barrier(self.arrive(barrier, inputs, path.lanes)?);
                self.warp.paths.push(Path { state, ..path });
            }
            &Control::Collective(collective) => {
                self.check_masks(inputs[0], path.lanes)?;
                self.warp.paths.push(Path { state: State::Collective(collective), ..path });
                self.complete_collectives();
            }
        }
        Ok(())
    }

    fn arrive(&self, barrier: Barrier, inputs: &[Operand], lanes: Mask) -> Result<Arrival> {
        let lane = first(lanes);
        let [number, threads] = [0, 1].map(|it| self.value(inputs[it], lane).bits as u32 as usize);
        if number >= BARRIERS {
            return Err(self.fault(lane, format!("barrier {number} is not below {BARRIERS}")));
        }
        if !threads.is_multiple_of(WARP) {
            let message = format!("barrier {number} is for {threads} threads, not for whole warps");
            return Err(self.fault(lane, message));
        }
        if threads > MAX_THREADS {
            let message = format!("barrier {number} is for {threads} threads, which no block has");
            return Err(self.fault(lane, message));
        }
        let expected = (threads > 0).then_some((threads / WARP) as u32);
        let votes = self.holds(inputs[2], lanes);
        Ok(Arrival { number, kind: barrier.kind, expected, lanes, votes, at: self.at })
    }

    /// Combines the warp's paths into one barrier arrival, once no path is ready. If the paths are
    /// not all at the same barrier, they are deadlocked, and this returns a fault.
    fn arrival(&mut self) -> Result<Arrival> {
        let code = self.launch.code();
        let paths = &self.warp.paths.0;
        let is_aligned = |at: usize| {
            matches!(code[at].op, Op::Control(Control::Barrier(Barrier { is_aligned: true, .. })))
        };
        let own = paths.iter().min_by_key(|it| (matches!(it.state, State::Barrier(_)), it.at));
        let own = own.expect("a live lane is on a path");
        let State::Barrier(mut whole) = own.state else {
            return Err(self.stuck(own.clone()));
        };
        for path in paths {
            match path.state {
                State::Barrier(part)
                    if part.number == whole.number
                        && (part.at == whole.at
                            || !is_aligned(part.at)
                            || !is_aligned(whole.at)) =>
                {
                    whole.lanes |= part.lanes;
                    whole.votes |= part.votes;
                }
                _ => {
                    let message = format!(
                        "barrier {} can never be passed: lane {} of the same warp waits at another \
                         barrier, at {}",
                        whole.number,
                        first(path.lanes),
                        self.launch.describe(path.at),
                    );
                    let thread = self.thread(first(own.lanes));
                    return Err(Fault::new(Cause::Other, thread, own.at, message));
                }
            }
        }
        Ok(whole)
    }

    /// Returns the fault for a path whose warp-level operation needs lanes that are waiting
    /// elsewhere.
    fn stuck(&mut self, own: Path) -> Box<Fault> {
        self.enter(&own);
        if own.state == State::Converging {
            let (lane, because) = match self.warp.paths.0.iter().find(|path| !path.is_with(&own)) {
                Some(other) => {
                    (first(other.lanes), format!("waits at {}", self.launch.describe(other.at)))
                }
                None => (first(!self.warp.live), "has exited".to_owned()),
            };
            return self.lacks_lane(own.lanes, lane, &because);
        }
        let lane = first(own.lanes);
        let members = self.value(self.launch.code()[own.at].inputs[0], lane).bits as Mask;
        let is_missing = |it: &&Path| !it.is_with(&own) && it.lanes & members != 0;
        let missing = self.warp.paths.0.iter().find(is_missing).unwrap_or(&own);
        let message = format!(
            "the warp's barrier for the mask {members:#010x} can never be passed: lane {} waits at {}",
            first(missing.lanes & members),
            self.launch.describe(missing.at),
        );
        self.fault(lane, message)
    }
}
