//! One loop of a [program](crate::program), described in no language.

use super::{ElementType, Scalar};

/// Steps that are computed for each index of some arrays, in one pass over memory. It holds no
/// names and no lengths, so equal loops share their code.
///
/// Its kernel takes the arguments that the steps number from 0, and last the count of indices as a
/// `u64`. A launch has a one-dimensional grid, and the kernel covers all indices whatever its size.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct FusedLoop {
    /// The steps, each of which uses only earlier ones.
    pub steps: Vec<Step>,
}

impl FusedLoop {
    /// The name of the loop's kernel.
    pub const NAME: &str = "fused";
    /// The threads in a block of a loop with sums.
    pub const BLOCK: u32 = 256;
    /// The elements that a GPU thread takes at a time.
    pub const PACK: usize = 4;
}

/// One value of a [`FusedLoop`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Step {
    /// Where the value comes from.
    pub origin: Origin,
    /// Its type: `bool`, `i32`, `i64`, `f32` or `f64`. Any `bool` that is not 0 is true.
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
    /// The element at the index, in this argument.
    Load(usize),
    /// The only element of this argument.
    Broadcast(usize),
    /// This argument, which is passed by value.
    Parameter(usize),
    /// This value.
    Constant(Scalar),
    /// An operation on earlier steps.
    Operation(Operation),
}

/// An operation, with the numbers of its operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// On one operand.
    Unary(Unary, usize),
    /// On two operands of one type.
    Binary(Binary, [usize; 2]),
    /// The second operand where the first is true, and else the third.
    Select([usize; 3]),
    /// Adds up the operand in `f64` or wrapping `i64`, and stores one partial sum for each block
    /// of the grid. The kernel divides the indices among the blocks in any repeatable way.
    Sum(usize),
}

impl Operation {
    /// The numbers of the steps that this operation uses.
    pub fn operands(&self) -> &[usize] {
        match self {
            Self::Unary(_, operand) | Self::Sum(operand) => std::slice::from_ref(operand),
            Self::Binary(_, operands) => operands,
            Self::Select(operands) => operands,
        }
    }
}

/// The method of [`Expr`](crate::program::Expr) with this name. A cast is to the step's type.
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

/// The operator or method of [`Expr`](crate::program::Expr) with this meaning.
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

/// How many blocks a loop with sums over `len` indices has. The count depends on nothing else, so
/// a sum is the same in every run. A sum of the partial sums has one block.
pub fn blocks(len: usize) -> usize {
    len.div_ceil(4096).clamp(1, 1024)
}

/// The type in which sums of `element` are added up.
pub fn accumulator(element: ElementType) -> ElementType {
    if element.is_float() { ElementType::F64 } else { ElementType::I64 }
}
