//! Decoded code. Each instruction operates on a whole warp, and its names are already resolved.

use std::ops::Range;

use super::lanes::{Lanes, Mask};
use super::refusal::Refusal;
use super::regions::Origin;
use super::tensor::Tensor;
use super::types::{Space, Type};

/// The index of a register within its function.
pub(crate) type Register = u32;

/// The most bytes of local memory that a thread may have, as on a GPU.
pub(crate) const MAX_LOCAL: u64 = 512 << 10;
/// The most registers that a thread may have in all of its calls.
pub(crate) const MAX_REGISTERS: usize = 1 << 16;
/// The address of a thread's first byte of local memory. It is nonzero, so that no local variable
/// has a null address.
pub(crate) const LOCAL_START: u64 = 1 << 20;

pub(crate) struct Instruction {
    pub(crate) op: Op,
    /// A predicate, which selects the lanes that take part.
    pub(crate) guard: Option<Operand>,
    pub(crate) outputs: Box<[Register]>,
    pub(crate) inputs: Box<[Operand]>,
    /// Whether a basic block starts here. Diverged lanes may reconverge at such an instruction.
    pub(crate) starts_block: bool,
    /// The scheduling order: among diverged lanes, those at the lowest rank run first.
    pub(crate) rank: u32,
    pub(crate) location: Location,
}

/// The fields of an [`Instruction`] that its opcode and operands determine.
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
    /// The number of the source file, and the line in that file.
    pub(crate) source: Option<[u32; 2]>,
    /// The file and line of the outermost call, if the source line was inlined.
    pub(crate) inlined_at: Option<[u32; 2]>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Operand {
    Register(Register),
    /// The value of a register plus a constant.
    Offset(Register, u64),
    /// The negation of a predicate register.
    Not(Register),
    Constant(u64, Origin),
    /// The local address at this offset in the function's frame.
    Frame(u64, Origin),
    Special(Special),
}

impl Operand {
    pub(crate) fn number(value: u64) -> Self {
        Self::Constant(value, Origin::NONE)
    }

    pub(crate) fn register(self) -> Option<Register> {
        if let Self::Register(register) | Self::Offset(register, _) | Self::Not(register) = self {
            Some(register)
        } else {
            None
        }
    }
}

/// A special register. In variants that hold a `usize`, that number is the axis: x, y or z.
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
    /// A `%lanemask_*` register. The flags say whether the mask includes the lower lanes, the
    /// current lane and the higher lanes.
    LaneMask([bool; 3]),
    Warp,
    DynamicShared,
    TotalShared,
    /// The time in nanoseconds, shifted right by this many bits.
    Clock(u32),
    /// The address of a cooperative launch's barrier, shifted right by this many bits.
    GridBarrier(u32),
}

/// A function that computes the masked lanes of a result from the same lanes of up to four
/// operands.
pub(crate) type Compute = Box<dyn Fn(Mask, [&Lanes; 4], &mut Lanes) + Send + Sync>;

pub(crate) enum Op {
    Move,
    Compute(Compute, Flow),
    /// One function for each output. The flow applies to the first output.
    ComputeEach(Box<[Compute]>, Flow),
    /// The first input of `Load`, `Store` and `Atomic` is the address.
    Load(Access),
    Store(Access),
    Atomic(Access, Update),
    /// `cp.async`. The inputs are a shared address, a global address, and the number of bytes to
    /// read. The rest of the destination is filled with zeros.
    Copy {
        to: Access,
        from: Access,
    },
    /// `cp.async.bulk`. The inputs are the two addresses and the number of bytes, and then the address
    /// of the `mbarrier` if there is one.
    BulkCopy {
        to: Access,
        from: Access,
        barrier: Option<Access>,
    },
    CopyGroups(CopyQueue, GroupStep),
    /// The first input is the barrier's address.
    Mbarrier(Access, Mbarrier),
    Tensor(Box<Tensor>),
    Fence(Scope, Ordering),
    /// A hint that the thread is waiting for another.
    Sleep,
    /// An instruction, such as a prefetch, that changes no result.
    Nothing,
    ActiveMask,
    Control(Control),
}

/// A thread keeps its bulk copies and its other asynchronous copies in separate lists of groups.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum CopyQueue {
    Plain,
    Bulk,
}

/// An operation on a thread's groups of asynchronous copies.
#[derive(Clone, Copy)]
pub(crate) enum GroupStep {
    /// Makes a group of the copies since the last group.
    Commit,
    /// Waits for all but the `pending` latest groups. With `only_reads`, the copies may still be writing.
    Wait { pending: u64, only_reads: bool },
    /// Commits a group, and waits for all groups.
    WaitAll,
}

/// An operation on a barrier object in shared memory.
#[derive(Clone, Copy)]
pub(crate) enum Mbarrier {
    /// The second input is the number of arrivals in each phase.
    Initialize,
    Invalidate,
    /// The other inputs are a number of arrivals, and a number of bytes to expect. Either may be 0. If
    /// `drops` is set, later phases do not wait for these arrivals.
    Arrive {
        drops: bool,
    },
    /// Like `Arrive`, once the thread's asynchronous copies have finished.
    ArriveAfterCopies,
    /// The second input is a number of bytes that have been copied.
    Complete,
    /// The second input is a phase's parity, or the result of an arrival in that phase.
    Test,
}

/// An operation after which lanes may jump, wait or exit, instead of running the next instruction.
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
    /// The inputs are the barrier's number, its thread count (0 for the whole block), and a
    /// predicate.
    Barrier(Barrier),
    /// The inputs are the mask of the participating lanes, and then the operands.
    Collective(Collective),
}

/// How a result depends on its operands. The checks use this to track pointer origins and unwritten
/// values.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Flow {
    /// The result is not a pointer, whatever the operands are.
    Opaque,
    /// The result has the same origin as the operand at this index.
    From(usize),
    Sum,
    Difference,
    Negation,
    And,
    Or,
    /// The `or` of two predicates.
    Either,
    /// The third operand chooses between the first two.
    Select,
}

#[derive(Clone, Copy)]
pub(crate) struct Access {
    pub(crate) space: Space,
    /// A constant that is added to the address.
    pub(crate) offset: u64,
    pub(crate) element: Type,
    /// The number of elements in a vector access, or 1 for a scalar.
    pub(crate) count: usize,
    pub(crate) strength: Strength,
    pub(crate) ordering: Ordering,
    /// Whether the value of a load may decide a branch, as in a loop that polls a flag.
    pub(crate) is_tested: bool,
}

impl Access {
    pub(crate) fn plain(space: Space, element: Type, count: usize) -> Self {
        Self {
            space,
            offset: 0,
            element,
            count,
            strength: Strength::Plain,
            ordering: Ordering::RELAXED,
            is_tested: false,
        }
    }

    pub(crate) fn bytes(&self) -> u64 {
        (self.element.bytes() * self.count) as u64
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Strength {
    Plain,
    Volatile,
    Atomic(Scope),
    /// An access by an asynchronous copy, which a GPU may make at any time until the copy's wait.
    InFlight,
}

impl Strength {
    /// Returns `None` for an access that PTX calls weak.
    #[inline]
    pub(crate) fn scope(self) -> Option<Scope> {
        match self {
            Self::Plain | Self::InFlight => None,
            Self::Volatile => Some(Scope::Device),
            Self::Atomic(scope) => Some(scope),
        }
    }
}

/// The threads that a strong access or a fence synchronizes with.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scope {
    Block,
    /// This stands for the scopes of a cluster and of the system too.
    Device,
}

#[derive(Clone, Copy)]
pub(crate) struct Ordering {
    pub(crate) acquires: bool,
    pub(crate) releases: bool,
}

impl Ordering {
    pub(crate) const RELAXED: Self = Self { acquires: false, releases: false };
}

pub(crate) struct Update {
    pub(crate) apply: fn(Type, Operands) -> u64,
    /// Whether the new value depends on the old one.
    pub(crate) reads: bool,
    /// Whether a second, equal operation would change nothing.
    pub(crate) is_idempotent: bool,
}

/// The inputs from which an [`Update`] computes the new value.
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
    /// A range of 8-byte words in the frame.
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
    /// A function that the interpreter cannot run. Any kernel that may call it fails to load.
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
    /// The most threads in a block that `.maxntid` allows.
    pub most_threads: Option<u32>,
    /// The block size that `.reqntid` requires.
    pub required_block: Option<[u32; 3]>,
    /// The most registers that `.maxnreg` allows.
    pub most_registers: Option<u32>,
    /// The cluster size that `.reqnctapercluster` requires.
    pub required_cluster: Option<[u32; 3]>,
    /// Whether the kernel has `.explicitcluster` or `.reqnctapercluster`.
    pub needs_cluster: bool,
}

/// What a function uses. Linking a kernel combines the needs of all the functions that the kernel
/// may call.
#[derive(Default)]
pub(crate) struct Needs {
    pub(crate) functions: Vec<usize>,
    pub(crate) shared: Vec<usize>,
    pub(crate) calls_pointers: bool,
}

/// The address of the first function. No memory is mapped in this range.
const FUNCTIONS: u64 = 0x7ff4 << 48;

pub(crate) fn function_address(index: usize) -> u64 {
    FUNCTIONS + 16 * index as u64
}

pub(crate) fn function_at(address: u64) -> Option<usize> {
    let offset = address.checked_sub(FUNCTIONS).filter(|offset| offset % 16 == 0)?;
    usize::try_from(offset / 16).ok()
}

/// A variable in local memory, or one of the arrays that the compiler has put into such a variable.
pub(crate) struct LocalArray {
    pub(crate) function: usize,
    /// The array's offsets in each frame of the function.
    pub(crate) offsets: Range<u64>,
}

/// A variable in shared memory.
///
/// Each variable has its own range of addresses, which is longer than any block's shared memory. So
/// an out-of-bounds access to one variable does not land in the next.
pub(crate) struct SharedVariable {
    pub(crate) name: String,
    pub(crate) bytes: u64,
    pub(crate) align: u64,
}

impl SharedVariable {
    /// The index of the shared memory that the driver reserves, which cooperative groups use.
    pub(crate) const RESERVED: usize = 0;
    pub(crate) const RESERVED_BYTES: u64 = 1024;
    /// The index of dynamic shared memory, which all `extern` arrays refer to.
    pub(crate) const DYNAMIC: usize = 1;
    /// The most variables whose address ranges fit in 32 bits.
    pub(crate) const MOST: usize = (1 << (32 - Self::RANGE_BITS)) - 1;
    const RANGE_BITS: u32 = 18;
    /// An address up to this many bytes before a variable is reported as a negative offset from
    /// that variable.
    const MARGIN: u64 = 16 << 10;

    pub(crate) fn address(index: usize) -> u64 {
        (index as u64 + 1) << Self::RANGE_BITS
    }

    /// The index of the variable that `address` belongs to, and the offset within it.
    #[inline]
    pub(crate) fn at(address: u64) -> (usize, i64) {
        let stretch = (address + Self::MARGIN) >> Self::RANGE_BITS;
        let offset = address.wrapping_sub(stretch << Self::RANGE_BITS);
        ((stretch as usize).wrapping_sub(1), offset as i64)
    }
}
