//! One loop of a [program](crate::program), described independently of any kernel language.

use super::{ElementType, Scalar};

/// Steps that are computed for each index of some arrays, in a single traversal of memory. A loop
/// contains no names and no lengths, so equal loops share their compiled code.
///
/// The loop's kernel takes the arguments that the steps refer to, numbered from 0, followed by the
/// number of indices as a `u64`. A launch has a one-dimensional grid, and the kernel covers all
/// indices whatever the size of the grid.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct FusedLoop {
    /// The steps, each of which uses only earlier ones.
    pub steps: Vec<Step>,
}

impl FusedLoop {
    /// The name of the loop's kernel.
    pub const NAME: &str = "fused";
    /// The number of threads per block for a loop that has sums.
    pub const BLOCK: u32 = 256;
    /// The number of elements that a GPU thread processes at a time.
    pub const PACK: usize = 4;
}

/// One value of a [`FusedLoop`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Step {
    /// Where the value comes from.
    pub origin: Origin,
    /// The value's type: `bool`, `i32`, `i64`, `f32` or `f64`. Any `bool` that is not 0 is true.
    pub element: ElementType,
    /// The argument that an operation's value is written to, if any.
    pub store: Option<usize>,
}

impl Step {
    /// Whether the step is an [`Operation::Sum`].
    pub fn is_sum(&self) -> bool {
        matches!(self.origin, Origin::Operation(Operation::Sum(_)))
    }
}

/// Where the value of a [`Step`] comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Origin {
    /// The element at the current index of the argument with this number.
    Load(usize),
    /// The only element of the argument with this number.
    Broadcast(usize),
    /// The argument with this number, which is passed by value.
    Parameter(usize),
    /// A constant.
    Constant(Scalar),
    /// An operation on earlier steps.
    Operation(Operation),
}

/// An operation. Each operand is the index of an earlier step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// An operation on one operand.
    Unary(Unary, usize),
    /// An operation on two operands of the same type.
    Binary(Binary, [usize; 2]),
    /// Gives the second operand where the first is true, and the third operand otherwise.
    Select([usize; 3]),
    /// Adds up the operand in `f64` or wrapping `i64`, and stores one partial sum for each block
    /// of the grid. The kernel divides the indices among the blocks in any repeatable way.
    Sum(usize),
}

impl Operation {
    /// The indices of the steps that this operation uses.
    pub fn operands(&self) -> &[usize] {
        match self {
            Self::Unary(_, operand) | Self::Sum(operand) => std::slice::from_ref(operand),
            Self::Binary(_, operands) => operands,
            Self::Select(operands) => operands,
        }
    }
}

/// An operation on one operand. Each variant does what the method of [`Expr`](crate::program::Expr)
/// with the same name does. `Cast` converts to the step's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[expect(missing_docs, reason = "`Expr` defines each")]
pub enum Unary {
    Cast,
    Neg,
    Abs,
    Exp,
    Log,
    Sqrt,
    Tanh,
}

/// An operation on two operands. Each variant does what the corresponding operator or method of
/// [`Expr`](crate::program::Expr) does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[expect(missing_docs, reason = "`Expr` defines each")]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Min,
    Max,
    Less,
    LessOrEqual,
    Equal,
}

/// Returns the number of blocks for a loop that has sums and covers `len` indices. The number
/// depends only on `len`, so a sum is the same in every run. The loop that adds up the partial sums
/// gets one block.
pub fn blocks(len: usize) -> usize {
    len.div_ceil(4096).clamp(1, 1024)
}

/// The type in which sums of `element` are added up.
pub fn accumulator(element: ElementType) -> ElementType {
    if element.is_float() { ElementType::F64 } else { ElementType::I64 }
}
