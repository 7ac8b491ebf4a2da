//! Divergence within a warp. The lanes that are at the same instruction of the same call form a
//! path.

use std::cmp::Reverse;
use std::rc::Rc;

use super::barrier::Arrival;
use crate::code::{Collective, Instruction, Routine};
use crate::lanes::Mask;

/// A call that has not returned, or the kernel itself.
pub(super) struct Frame {
    /// The caller's frame, and the index of the call instruction.
    pub(super) caller: Option<(Rc<Frame>, usize)>,
    pub(super) function: usize,
    pub(super) depth: usize,
    /// The index of the frame's register 0 among the warp's registers.
    pub(super) registers: usize,
    pub(super) registers_end: usize,
    /// The offset of the frame in each thread's local memory.
    pub(super) local: u64,
    pub(super) local_end: u64,
}

impl Frame {
    pub(super) fn new(
        function: usize,
        routine: &Routine,
        caller: Option<(Rc<Self>, usize)>,
    ) -> Self {
        let (depth, registers, local) = match &caller {
            Some((caller, _)) => (caller.depth + 1, caller.registers_end, caller.local_end),
            None => (0, 0, 0),
        };
        let local = local.next_multiple_of(routine.frame_align);
        let registers_end = registers + routine.registers;
        let local_end = local + routine.frame_bytes;
        Self { caller, function, depth, registers, registers_end, local, local_end }
    }

    /// Whether the same chain of call instructions led to both frames.
    fn is_like(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
            || matches!((&self.caller, &other.caller), (Some(a), Some(b)) if a.1 == b.1 && a.0.is_like(&b.0))
    }
}

#[derive(Clone)]
pub(super) struct Path {
    pub(super) lanes: Mask,
    /// The index of the instruction that the path executes next, or waits at.
    pub(super) at: usize,
    pub(super) frame: Rc<Frame>,
    pub(super) state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Ready,
    /// The path seems to be polling memory, perhaps for another path's write, so the other paths
    /// run first.
    Polling,
    Collective(Collective),
    /// The path waits for all other lanes to come to the same instruction.
    Converging,
    Barrier(Arrival),
}

impl Path {
    /// Whether both paths are at the same instruction of the same call.
    pub(super) fn is_with(&self, other: &Self) -> bool {
        self.at == other.at && self.frame.is_like(&other.frame)
    }

    /// Returns a ready path for `lanes` at instruction `at`, in the same frame.
    pub(super) fn part(&self, lanes: Mask, at: usize) -> Self {
        Self { lanes, at, frame: Rc::clone(&self.frame), state: State::Ready }
    }
}

/// All of a warp's paths but the one that is running.
#[derive(Default)]
pub(super) struct Paths(pub(super) Vec<Path>);

impl Paths {
    pub(super) fn push(&mut self, path: Path) {
        if path.lanes != 0 {
            self.0.push(path);
        }
    }

    pub(super) fn has_ready(&self) -> bool {
        self.0.iter().any(|path| path.state == State::Ready)
    }

    /// Removes the ready path that is furthest behind, and merges into it the other ready paths at
    /// the same instruction of the same call.
    pub(super) fn take_next(&mut self, code: &[Instruction]) -> Option<Path> {
        let ready = self.0.iter().enumerate().filter(|(_, path)| path.state == State::Ready);
        let (index, _) = ready.min_by_key(|(_, it)| (Reverse(it.frame.depth), code[it.at].rank))?;
        let mut next = self.0.swap_remove(index);
        self.0.retain(|path| {
            let joins = path.state == State::Ready && path.is_with(&next);
            next.lanes |= if joins { path.lanes } else { 0 };
            !joins
        });
        Some(next)
    }

    /// Makes all paths ready if all 32 lanes have converged on one instruction.
    pub(super) fn resume_converged(&mut self) {
        let converged = self
            .0
            .iter()
            .filter(|path| path.state == State::Converging && path.is_with(&self.0[0]));
        if converged.fold(0, |lanes, path| lanes | path.lanes) == Mask::MAX {
            self.0.iter_mut().for_each(|path| path.state = State::Ready);
        }
    }

    /// Makes the polling paths ready, and returns whether there were any.
    pub(super) fn resume_polling(&mut self) -> bool {
        let polling = self.0.iter_mut().filter(|path| path.state == State::Polling);
        polling.map(|path| path.state = State::Ready).count() > 0
    }
}
