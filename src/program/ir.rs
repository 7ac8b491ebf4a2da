//! A program as data. Nodes refer only to earlier nodes, so every traversal is a plain loop.

use std::hash::{Hash, Hasher};

use rustc_hash::FxHashMap;

use crate::backend::fused::Operation;
use crate::backend::{ElementType, LaunchConfig, Scalar};
use crate::kernel::KernelBuilder;

/// The most nodes that a program may have: about one for each operation, constant and name.
pub const MAX_NODES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, Hash)]
pub(super) enum NodeSource {
    /// The input at this port.
    Input(usize),
    /// The parameter at this port.
    Parameter(usize),
    Constant(Scalar),
    Operation(Operation),
    /// The call of a user's kernel at this index in `Ir::calls`. The node has no value of its own.
    Call(usize),
    /// A buffer that the call at this node writes.
    Written(usize),
}

#[derive(Clone, Copy, Debug, Hash)]
pub(super) struct Node {
    pub(super) source: NodeSource,
    pub(super) element: ElementType,
    pub(super) len: usize,
    /// The output port, if this node is an output.
    pub(super) output: Option<usize>,
}

/// An argument of a launch. `B` is the type that identifies a buffer.
#[derive(Clone, Copy, Debug, Hash)]
pub(super) enum Argument<B> {
    Read(B),
    Write(B),
    /// The parameter at this port.
    Parameter(usize),
    Constant(Scalar),
    Null,
}

#[derive(Debug, Hash)]
pub(super) struct Call {
    pub(super) definition: Definition,
    pub(super) config: LaunchConfig,
    /// Buffers are given as node indices.
    pub(super) args: Vec<Argument<usize>>,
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
        /// Collects the bytes to hash, because blake3 is slow when it is given a few bytes at a
        /// time.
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

impl Operation {
    /// Returns the same operation, with each operand replaced by what `f` returns for it.
    pub(super) fn renumber(self, mut f: impl FnMut(usize) -> usize) -> Self {
        match self {
            Self::Unary(op, operand) => Self::Unary(op, f(operand)),
            Self::Binary(op, operands) => Self::Binary(op, operands.map(f)),
            Self::Select(operands) => Self::Select(operands.map(f)),
            Self::Sum(operand) => Self::Sum(f(operand)),
        }
    }
}
