//! A program as data: nodes that refer only to earlier ones, so that every pass is a plain loop.

use std::hash::{Hash, Hasher};

use rustc_hash::FxHashMap;

use crate::backend::{ElementType, LaunchConfig, Scalar};
use crate::kernel::KernelBuilder;

/// The most nodes that a program may have: about one for each operation, constant and name.
pub const MAX_NODES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Unary {
    /// To the node's type, which may be the operand's.
    Cast,
    Neg,
    Abs,
    Exp,
    Log,
    Sqrt,
    Tanh,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Binary {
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

/// A scalar that is compared, and hashed, by its bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Literal(pub(super) Scalar);

impl Hash for Literal {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.0.element(), self.0.bytes()).hash(state);
    }
}

/// What can be fused. The numbers are those of its operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Operation {
    Unary(Unary, usize),
    Binary(Binary, [usize; 2]),
    Select([usize; 3]),
    /// Has a sum for each of the operand's [`shares`].
    Sum(usize),
}

impl Operation {
    pub(super) fn operands(&self) -> &[usize] {
        match self {
            Self::Unary(_, operand) | Self::Sum(operand) => std::slice::from_ref(operand),
            Self::Binary(_, operands) => operands,
            Self::Select(operands) => operands,
        }
    }

    pub(super) fn renumber(self, mut f: impl FnMut(usize) -> usize) -> Self {
        match self {
            Self::Unary(op, operand) => Self::Unary(op, f(operand)),
            Self::Binary(op, operands) => Self::Binary(op, operands.map(f)),
            Self::Select(operands) => Self::Select(operands.map(f)),
            Self::Sum(operand) => Self::Sum(f(operand)),
        }
    }
}

/// Into how many shares a pass over `len` elements is divided: blocks on a GPU, jobs on the CPU.
/// It depends on nothing else, so a sum is the same in every run. Shares of shares are one.
pub(super) fn shares(len: usize) -> usize {
    len.div_ceil(4096).clamp(1, 1024)
}

/// The type in which sums of `element` are added up.
pub(super) fn accumulator(element: ElementType) -> ElementType {
    if is_float(element) { ElementType::F64 } else { ElementType::I64 }
}

pub(super) fn is_float(element: ElementType) -> bool {
    matches!(element, ElementType::F32 | ElementType::F64)
}

#[derive(Clone, Copy, Debug, Hash)]
pub(super) enum Kind {
    /// The input at this port.
    Input(usize),
    /// The parameter at this port.
    Parameter(usize),
    Constant(Literal),
    Operation(Operation),
    /// This call of a user's kernel. It has no value of its own.
    Call(usize),
    /// A buffer that the call at this node writes.
    Written(usize),
}

#[derive(Clone, Copy, Debug, Hash)]
pub(super) struct Node {
    pub(super) kind: Kind,
    pub(super) element: ElementType,
    pub(super) len: usize,
    /// The port of the output that this is.
    pub(super) output: Option<usize>,
}

/// An argument of a launch, in which buffers are `B`s.
#[derive(Clone, Copy, Debug, Hash)]
pub(super) enum Pass<B> {
    Read(B),
    Write(B),
    /// The parameter at this port.
    Parameter(usize),
    Constant(Literal),
}

#[derive(Debug, Hash)]
pub(super) struct Call {
    pub(super) definition: Definition,
    pub(super) config: LaunchConfig,
    /// Buffers are nodes.
    pub(super) args: Vec<Pass<usize>>,
}

#[derive(Debug)]
pub(super) struct Definition(pub(super) KernelBuilder);

impl Hash for Definition {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.identity().hash(state);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Role {
    Input,
    Output,
    Parameter,
}

impl Role {
    pub(super) fn noun(self) -> &'static str {
        match self {
            Self::Input => "input",
            Self::Output => "output",
            Self::Parameter => "parameter",
        }
    }
}

/// Something that a run binds by name.
#[derive(Debug, Hash)]
pub(super) struct Port {
    pub(super) name: Box<str>,
    pub(super) role: Role,
    pub(super) element: ElementType,
    pub(super) len: usize,
}

#[derive(Debug, Default)]
pub(super) struct Ir {
    pub(super) nodes: Vec<Node>,
    pub(super) calls: Vec<Call>,
    pub(super) ports: Vec<Port>,
    pub(super) port_named: FxHashMap<Box<str>, usize>,
}

impl Ir {
    pub(super) fn digest(&self) -> [u8; 32] {
        /// Buffered, since blake3 is slow at a few bytes a time.
        struct Bytes(Vec<u8>);

        impl Hasher for Bytes {
            fn write(&mut self, bytes: &[u8]) {
                self.0.extend_from_slice(bytes);
            }

            fn finish(&self) -> u64 {
                self.0.len() as u64
            }
        }

        let mut bytes = Bytes(Vec::new());
        (&self.nodes, &self.calls, &self.ports).hash(&mut bytes);
        blake3::hash(&bytes.0).into()
    }
}
