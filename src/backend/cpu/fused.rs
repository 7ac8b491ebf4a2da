//! A fused loop on the CPU. It runs step by step over tiles small enough to stay in the cache, so
//! memory is traversed once, and dispatching a step costs little compared with running it.

use std::cell::RefCell;
use std::sync::Arc;

use super::loops::{self, Loop};
use crate::backend::fused::{self, FusedLoop, Origin};
use crate::backend::host::workers::Workers;
use crate::backend::{Arg, ElementType, HostBody, Scalar};

/// The number of elements in a tile.
const TILE: usize = 512;

/// Storage for one tile of any element type.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Register([u64; TILE]);

thread_local! {
    static REGISTERS: RefCell<Vec<Register>> = const { RefCell::new(Vec::new()) };
}

/// The storage and the element type of a step's current tile.
#[derive(Clone, Copy)]
struct Location {
    home: Storage,
    element: ElementType,
}

#[derive(Clone, Copy)]
enum Storage {
    Argument(usize),
    Register(usize),
    /// A single running sum, stored at the start of the register with this index.
    Total(usize),
}

enum Uniform {
    Broadcast(usize),
    Parameter(usize),
    Constant(Scalar),
}

struct Instruction {
    run: Loop,
    to: Location,
    from: [Location; 3],
}

#[derive(Default)]
pub(crate) struct Routine {
    registers: usize,
    /// Registers that hold one value throughout.
    uniforms: Vec<(Location, Uniform)>,
    body: Vec<Instruction>,
    /// The instructions that run at the end of a block. Each one writes a running sum to that
    /// block's element of an argument.
    totals: Vec<Instruction>,
}

impl Routine {
    pub(crate) fn new(fused: &FusedLoop) -> Self {
        let mut last_users = vec![0; fused.steps.len()];
        for (user, step) in fused.steps.iter().enumerate() {
            if let Origin::Operation(operation) = step.origin {
                operation.operands().iter().for_each(|&operand| last_users[operand] = user);
            }
        }
        let mut routine = Self::default();
        let mut locations = Vec::<Location>::new();
        // Each entry is a register that holds an operation's result, with the index of the last
        // step that needs the result.
        let mut scratch = Vec::<(usize, usize)>::new();
        for (index, step) in fused.steps.iter().enumerate() {
            let at = |home| Location { home, element: step.element };
            let location = match step.origin {
                Origin::Load(arg) => at(Storage::Argument(arg)),
                Origin::Broadcast(arg) => routine.uniform(step.element, Uniform::Broadcast(arg)),
                Origin::Parameter(arg) => routine.uniform(step.element, Uniform::Parameter(arg)),
                Origin::Constant(value) => routine.uniform(step.element, Uniform::Constant(value)),
                Origin::Operation(operation) => {
                    let to = match step.store {
                        Some(arg) if step.is_sum() => routine.total(at(Storage::Argument(arg))),
                        Some(arg) => at(Storage::Argument(arg)),
                        None => {
                            let free = scratch.iter().position(|&(_, until)| until < index);
                            let reused = free.map(|free| scratch.swap_remove(free).0);
                            let register = reused.unwrap_or_else(|| routine.register());
                            scratch.push((register, last_users[index]));
                            at(Storage::Register(register))
                        }
                    };
                    let operands = operation.operands();
                    let from = [0, 1, 2].map(|n| locations[operands[n % operands.len()]]);
                    let run = loops::compile(operation, from[0].element, step.element);
                    routine.body.push(Instruction { run, to, from });
                    to
                }
            };
            locations.push(location);
        }
        routine
    }

    fn register(&mut self) -> usize {
        self.registers += 1;
        self.registers - 1
    }

    fn uniform(&mut self, element: ElementType, uniform: Uniform) -> Location {
        let location = Location { home: Storage::Register(self.register()), element };
        self.uniforms.push((location, uniform));
        location
    }

    /// Allocates a running sum that is written to `to` at the end of each block, and returns the
    /// location of the running sum.
    fn total(&mut self, to: Location) -> Location {
        let element = fused::accumulator(to.element);
        let total = Location { home: Storage::Total(self.register()), element };
        let run = loops::cast(element, to.element);
        self.totals.push(Instruction { run, to, from: [total; 3] });
        total
    }

    /// Returns the CPU body that runs this routine. The body must be launched with the arguments of
    /// the program stage that the loop belongs to.
    pub(crate) fn into_body(self, workers: Arc<Workers>) -> HostBody {
        HostBody::new(move |args| {
            let Some(Arg::Scalar(len)) = args.last() else { unreachable!("the length is last") };
            let len = len.get::<u64>().unwrap_or_default() as usize;
            let bytes = len.saturating_mul(self.body.len()).saturating_mul(4);
            // SAFETY: the contract of `HostBody::call` holds, and each block is run once.
            workers
                .for_each(fused::blocks(len), bytes, |block| unsafe { self.run(args, len, block) });
        })
    }

    /// # Safety
    ///
    /// `args` are the arguments of this routine's program stage. Their regions are host memory that
    /// may be read or written as each `Arg` says. No other thread runs the same `block`.
    unsafe fn run(&self, args: &[Arg], len: usize, block: usize) {
        let size = len.div_ceil(fused::blocks(len)).next_multiple_of(TILE);
        let start = len.min(block * size);
        let end = len.min((block + 1) * size);
        REGISTERS.with_borrow_mut(|registers| {
            if registers.len() < self.registers {
                registers.resize(self.registers, Register([0; TILE]));
            }
            let frame = Frame { args, registers: registers.as_mut_ptr() };
            for (location, uniform) in &self.uniforms {
                let value = match uniform {
                    Uniform::Broadcast(arg) => {
                        let first = Location { home: Storage::Argument(*arg), ..*location };
                        // SAFETY: the argument has one element, which is only read.
                        unsafe { &*frame.tile(first, 0, 1) }
                    }
                    Uniform::Parameter(arg) => args[*arg].bytes(),
                    Uniform::Constant(value) => value.bytes(),
                };
                // SAFETY: the register belongs to this thread, and nothing else borrows it.
                let tile = unsafe { &mut *frame.tile(*location, 0, TILE.min(end - start)) };
                loops::splat(location.element, tile, value);
            }
            for total in &self.totals {
                // SAFETY: as above.
                unsafe { &mut *frame.tile(total.from[0], 0, 1) }.fill(0);
            }
            for at in (start..end).step_by(TILE) {
                // SAFETY: the tile lies within this block.
                self.body
                    .iter()
                    .for_each(|step| unsafe { frame.run(step, at, TILE.min(end - at)) });
            }
            // SAFETY: a sum's argument has an element for each block.
            self.totals.iter().for_each(|total| unsafe { frame.run(total, block, 1) });
        });
    }
}

/// The arguments and registers that one block uses while it runs.
struct Frame<'a> {
    args: &'a [Arg],
    registers: *mut Register,
}

impl Frame<'_> {
    /// Returns the bytes of the tile at `location`. The tile has `len` elements, except that a
    /// running sum has one. `start` is the index of the first element, and applies only to an
    /// argument.
    #[inline]
    fn tile(&self, location: Location, start: usize, len: usize) -> *mut [u8] {
        let size = location.element.size();
        let (first, len) = match location.home {
            Storage::Register(index) => (self.registers.wrapping_add(index).cast(), len),
            Storage::Total(index) => (self.registers.wrapping_add(index).cast(), 1),
            Storage::Argument(index) => match &self.args[index] {
                Arg::Read(region) | Arg::Write(region) if start + len <= region.len => {
                    (region.pointer::<u8>().wrapping_add(start * size), len)
                }
                _ => unreachable!("the bindings were checked against the plan"),
            },
        };
        std::ptr::slice_from_raw_parts_mut(first, len * size)
    }

    /// # Safety
    ///
    /// `len` is at most `TILE`, and no other thread uses that range of the instruction's target.
    #[inline]
    unsafe fn run(&self, instruction: &Instruction, start: usize, len: usize) {
        // SAFETY: the caller's promise. A step's target is never one of its operands.
        let to = unsafe { &mut *self.tile(instruction.to, start, len) };
        // SAFETY: as above.
        let operand = |n: usize| unsafe { &*self.tile(instruction.from[n], start, len) };
        (instruction.run)(to, [operand(0), operand(1), operand(2)]);
    }
}
