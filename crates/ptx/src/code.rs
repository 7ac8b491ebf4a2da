//! Decoded code. Each instruction works on a whole warp, and has no names left to look up.

use std::ops::Range;

use super::lanes::{Lanes, Mask};
use super::refusal::Refusal;
use super::regions::Origin;
use super::types::{Space, Type};

/// The index of a register within its function.
pub(crate) type Register = u32;

/// The most bytes of local memory that a thread may have, as on a GPU.
pub(crate) const MOST_LOCAL: u64 = 512 << 10;
/// The most registers that a thread may have in all of its calls.
pub(crate) const MOST_REGISTERS: usize = 1 << 16;
/// The local address of a thread's first byte, which is not null.
pub(crate) const LOCAL_START: u64 = 1 << 20;

pub(crate) struct Instruction {
    pub(crate) op: Op,
    /// A predicate, which selects the lanes that take part.
    pub(crate) guard: Option<Operand>,
    pub(crate) outputs: Box<[Register]>,
    pub(crate) inputs: Box<[Operand]>,
    /// Whether a basic block starts here, so that lanes which have parted may meet.
    pub(crate) starts_block: bool,
    /// Of lanes that have parted, those with the lowest rank run first.
    pub(crate) rank: u32,
    pub(crate) location: Location,
}

/// What an opcode and its operands decide of an [`Instruction`].
pub(crate) struct Parts {
    pub(crate) op: Op,
    pub(crate) outputs: Vec<Register>,
    pub(crate) inputs: Vec<Operand>,
}

impl Parts {
    pub(crate) fn bare(op: Op) -> Self {
        Self { op, outputs: Vec::new(), inputs: Vec::new() }
    }
}

impl From<Parts> for Instruction {
    fn from(Parts { op, outputs, inputs }: Parts) -> Self {
        let outputs = outputs.into();
        let inputs = inputs.into();
        let location = Location::default();
        Self { op, guard: None, outputs, inputs, starts_block: false, rank: 0, location }
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Location {
    pub(crate) ptx_line: u32,
    /// A file's number, and a line.
    pub(crate) source: Option<[u32; 2]>,
    /// The outermost call, if that line was inlined.
    pub(crate) inlined_at: Option<[u32; 2]>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Operand {
    Register(Register),
    /// The opposite of a predicate.
    Not(Register),
    Constant(u64, Origin),
    /// The local address that is this far into the function's frame.
    Frame(u64),
    Special(Special),
}

impl Operand {
    pub(crate) fn number(value: u64) -> Self {
        Self::Constant(value, Origin::NONE)
    }

    pub(crate) fn register(self) -> Option<Register> {
        if let Self::Register(register) | Self::Not(register) = self {
            Some(register)
        } else {
            None
        }
    }
}

/// A special register. Those with a number have one for each axis.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Special {
    Thread(usize),
    BlockSize(usize),
    Block(usize),
    GridSize(usize),
    Cluster(usize),
    Clusters(usize),
    BlockInCluster(usize),
    ClusterSize(usize),
    RankInCluster,
    BlocksInCluster,
    HasClusters,
    Lane,
    /// The lanes below this one, this one, and those above it, each if it is wanted.
    LaneMask([bool; 3]),
    Warp,
    DynamicShared,
    TotalShared,
    /// Nanoseconds, shifted right.
    Clock(u32),
    /// The address of a cooperative launch's barrier, shifted right.
    GridBarrier(u32),
}

/// Sets the given lanes of a result from those of up to four operands.
pub(crate) type Compute = Box<dyn Fn(Mask, [&Lanes; 4], &mut Lanes) + Send + Sync>;

pub(crate) enum Op {
    Move,
    Compute(Compute, Flow),
    /// One for each output. The flow is that of the first.
    ComputeEach(Box<[Compute]>, Flow),
    /// The first input of these three is the address.
    Load(Access),
    Store(Access),
    Atomic(Access, Update),
    /// The inputs are a shared address, a global one, and how many bytes to read. The rest are zeros.
    Copy {
        to: Access,
        from: Access,
    },
    Fence,
    /// A hint that the thread is waiting for another.
    Sleep,
    /// What has no effect when each operation is done at once and in order, such as a prefetch.
    Nothing,
    ActiveMask,
    Control(Control),
}

/// An operation after which its lanes may not go straight on.
pub(crate) enum Control {
    Branch(usize),
    /// The input chooses the target.
    Table(Box<[usize]>),
    /// The input is the function's address.
    Call {
        arguments: Box<[Slot]>,
        results: Box<[Slot]>,
    },
    Return,
    Exit,
    Trap,
    /// The inputs are the barrier's number, its threads or 0 for all, and a predicate.
    Barrier(Barrier),
    /// The inputs are the lanes that must meet, and then the operands.
    Collective(Collective),
}

/// How a result follows from its operands, for the checks that track values.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Flow {
    /// It is no pointer, whatever they are.
    Opaque,
    /// It points where this operand does.
    From(usize),
    Sum,
    Difference,
    Negation,
    And,
    Or,
    /// The third operand chooses between the first two.
    Select,
}

#[derive(Clone, Copy)]
pub(crate) struct Access {
    pub(crate) space: Space,
    /// Added to the address.
    pub(crate) offset: u64,
    pub(crate) element: Type,
    /// The elements of a vector, or 1.
    pub(crate) count: usize,
    pub(crate) strength: Strength,
}

impl Access {
    pub(crate) fn bytes(&self) -> u64 {
        (self.element.bytes() * self.count) as u64
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Strength {
    Plain,
    /// A plain load of a value that an atomic is about to confirm.
    Guess,
    Volatile,
    Atomic,
}

pub(crate) struct Update {
    pub(crate) apply: fn(Type, Operands) -> u64,
    /// Whether the new value depends on the old one.
    pub(crate) reads: bool,
}

/// What an [`Update`] makes the new value from.
#[derive(Clone, Copy)]
pub(crate) struct Operands {
    pub(crate) old: u64,
    pub(crate) value: u64,
    /// What `cas` stores.
    pub(crate) swap: u64,
    pub(crate) is_global: bool,
}

/// A parameter or a result of a call.
#[derive(Clone, Copy)]
pub(crate) enum Slot {
    Register(Register),
    Constant(u64),
    /// Whole 8-byte words of the frame.
    Frame {
        first: usize,
        words: usize,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Barrier {
    pub(crate) kind: BarrierKind,
    /// Whether all of a warp's threads must use the same instruction.
    pub(crate) is_aligned: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum BarrierKind {
    Sync,
    Arrive,
    Count,
    All,
    Any,
}

/// An operation among the lanes of a warp.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Collective {
    Sync,
    Shuffle(Shuffle),
    All,
    Any,
    Uniform,
    Ballot,
    MatchAny(Type),
    MatchAll(Type),
    Reduce(Reduction, Type),
    Elect,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shuffle {
    Up,
    Down,
    Butterfly,
    Index,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reduction {
    Add,
    Min,
    Max,
    And,
    Or,
    Xor,
}

pub(crate) struct Function {
    pub(crate) name: String,
    pub(crate) body: Body,
}

pub(crate) enum Body {
    Code(Routine),
    Printf,
    Assert,
    /// The kernels that can reach it do not load.
    Refused(Refusal),
}

/// A function that has code.
#[derive(Default)]
pub(crate) struct Routine {
    /// The index of its first instruction.
    pub(crate) start: usize,
    pub(crate) registers: usize,
    pub(crate) frame_bytes: u64,
    pub(crate) frame_align: u64,
    pub(crate) parameters: Vec<Slot>,
    pub(crate) results: Vec<Slot>,
    pub(crate) entry: Option<Entry>,
    pub(crate) needs: Needs,
}

/// A kernel's parameters, and the directives that limit its launches.
#[derive(Clone, Debug, Default)]
pub struct Entry {
    /// Where each parameter is in parameter space.
    pub parameters: Vec<Range<usize>>,
    /// The threads that `.maxntid` allows in a block.
    pub most_threads: Option<u32>,
    /// The block that `.reqntid` asks for.
    pub required_block: Option<[u32; 3]>,
    /// The registers that `.maxnreg` allows.
    pub most_registers: Option<u32>,
    /// The cluster that `.reqnctapercluster` asks for.
    pub required_cluster: Option<[u32; 3]>,
    /// Whether the kernel has `.explicitcluster`.
    pub needs_cluster: bool,
}

/// What a function asks of the kernels that can reach it.
#[derive(Default)]
pub(crate) struct Needs {
    pub(crate) functions: Vec<usize>,
    pub(crate) shared: Vec<usize>,
    pub(crate) calls_pointers: bool,
    /// The size of its smallest element that may be in shared memory.
    pub(crate) smallest_access: Option<usize>,
    /// Whether it may order threads through memory: it has a fence, a lock or a polling loop.
    pub(crate) signals: bool,
}

/// Functions have addresses where there is no memory.
const FUNCTIONS: u64 = 0x7ff4 << 48;

pub(crate) fn function_address(index: usize) -> u64 {
    FUNCTIONS + 16 * index as u64
}

pub(crate) fn function_at(address: u64) -> Option<usize> {
    let offset = address.checked_sub(FUNCTIONS).filter(|offset| offset % 16 == 0)?;
    usize::try_from(offset / 16).ok()
}

/// A variable in shared memory.
///
/// Each has a stretch of addresses to itself, which is longer than any block's shared memory. So an
/// access that leaves one variable does not land in the next.
pub(crate) struct SharedVariable {
    pub(crate) name: String,
    pub(crate) bytes: u64,
    pub(crate) align: u64,
}

impl SharedVariable {
    /// The index of the memory that the driver sets aside, which cooperative groups use.
    pub(crate) const RESERVED: usize = 0;
    pub(crate) const RESERVED_BYTES: u64 = 1024;
    /// The index of all `extern` arrays.
    pub(crate) const DYNAMIC: usize = 1;
    /// As many as have 32-bit addresses.
    pub(crate) const MOST: usize = (1 << (32 - Self::STRETCH_BITS)) - 1;
    const STRETCH_BITS: u32 = 18;
    /// Addresses this far before a variable are still reported as its own.
    const MARGIN: u64 = 16 << 10;

    pub(crate) fn address(index: usize) -> u64 {
        (index as u64 + 1) << Self::STRETCH_BITS
    }

    /// The index of the variable that `address` belongs to, and the offset within it.
    #[inline]
    pub(crate) fn at(address: u64) -> (usize, i64) {
        let stretch = (address + Self::MARGIN) >> Self::STRETCH_BITS;
        let offset = address.wrapping_sub(stretch << Self::STRETCH_BITS);
        ((stretch as usize).wrapping_sub(1), offset as i64)
    }
}
