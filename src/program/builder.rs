//! Building a program.

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use super::expr::{Expr, Value};
use super::ir::{
    self, Call, Definition, Ir, Kind, Literal, MAX_NODES, Node, Operation, Pass, Port, Role, Unary,
};
use crate::backend::{ElementType, LaunchConfig, Scalar};
use crate::element::{Element, byte_len};
use crate::error::{Error, Result};
use crate::kernel::KernelBuilder;

/// A graph of expressions with named inputs, parameters and outputs. It belongs to no device, and
/// is a cheap handle.
#[derive(Clone)]
pub struct Program {
    pub(super) ir: Arc<Ir>,
    key: Key,
}

/// A hash of a [`Program`]'s contents, which stands for it in a [`Compiler`](super::Compiler).
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key([u8; 32]);

impl Program {
    /// Starts on a program.
    pub fn builder() -> ProgramBuilder {
        ProgramBuilder(Mutex::new(Ok(Ir::default())))
    }

    /// Programs that were built by the same steps have the same key. A kernel's CPU body that
    /// captures variables cannot be compared, and equals only its clones.
    pub fn key(&self) -> Key {
        self.key
    }
}

/// A program under construction. It keeps the first mistake for [`build`](Self::build) to return,
/// and does no more work after it.
#[must_use]
pub struct ProgramBuilder(Mutex<Result<Ir>>);

impl Ir {
    fn push(&mut self, kind: Kind, element: ElementType, len: usize) -> Result<usize> {
        if self.nodes.len() == MAX_NODES {
            return Err(Error::invalid("program", format!("it has more than {MAX_NODES} nodes")));
        }
        self.nodes.push(Node { kind, element, len, output: None });
        Ok(self.nodes.len() - 1)
    }

    fn declare(&mut self, port: Port) -> Result<usize> {
        if self.port_named.insert(port.name.clone(), self.ports.len()).is_some() {
            return Err(Error::invalid(
                "program",
                format!("it has two of the name {:?}", port.name),
            ));
        }
        self.ports.push(port);
        Ok(self.ports.len() - 1)
    }

    pub(super) fn apply(&mut self, operation: Operation, element: ElementType) -> Result<usize> {
        let lens = operation.operands().iter().map(|&operand| self.nodes[operand].len);
        let mut lens = lens.filter(|&len| len != 1);
        let len = lens.next().unwrap_or(1);
        if let Some(found) = lens.find(|&other| other != len) {
            let name = match operation {
                Operation::Binary(op, _) => format!("{op:?}"),
                _ => "Select".to_owned(),
            };
            let what = format!("an operand of {name} (node {})", self.nodes.len());
            return Err(Error::LengthMismatch { what, expected: len, found });
        }
        self.push(Kind::Operation(operation), element, len)
    }

    pub(super) fn sum(&mut self, mut operand: usize) -> Result<usize> {
        let Node { element, len, .. } = self.nodes[operand];
        let sum = |operand| Kind::Operation(Operation::Sum(operand));
        if ir::shares(len) > 1 {
            operand = self.push(sum(operand), ir::accumulator(element), ir::shares(len))?;
        }
        self.push(sum(operand), element, 1)
    }

    fn copy(&mut self, node: usize) -> Result<usize> {
        self.apply(Operation::Unary(Unary::Cast, node), self.nodes[node].element)
    }
}

impl ProgramBuilder {
    /// Makes a change, unless there has been a mistake. Nodes' numbers mean nothing after one.
    pub(super) fn edit<R: Default>(&self, change: impl FnOnce(&mut Ir) -> Result<R>) -> R {
        let mut state = self.0.lock();
        let Ok(ir) = &mut *state else { return R::default() };
        change(ir).map_err(|error| *state = Err(error)).unwrap_or_default()
    }

    /// Passes on `node`, which is a mistake unless this is its `owner`.
    pub(super) fn own(&self, owner: &Self, node: usize) -> usize {
        match std::ptr::eq(self, owner) {
            true => node,
            false => self.edit(|_| Err(Error::invalid("program", "it uses another's expression"))),
        }
    }

    fn source<T: Value>(&self, name: &str, role: Role, len: usize) -> Expr<'_, T> {
        let kind = if role == Role::Input { Kind::Input } else { Kind::Parameter };
        Expr::new(self, |ir| {
            byte_len::<T>(len)?;
            let port = ir.declare(Port { name: name.into(), role, element: T::TYPE, len })?;
            ir.push(kind(port), T::TYPE, len)
        })
    }

    /// A buffer of `len` elements, which each run binds by `name`.
    pub fn input<T: Value>(&self, name: &str, len: usize) -> Expr<'_, T> {
        self.source(name, Role::Input, len)
    }

    /// A scalar, which each run binds by `name`. A new value needs no new compile.
    pub fn parameter<T: Value>(&self, name: &str) -> Expr<'_, T> {
        self.source(name, Role::Parameter, 1)
    }

    /// A scalar that is compiled in. A plain number as an operand is one too.
    pub fn constant<T: Value>(&self, value: T) -> Expr<'_, T> {
        Expr::new(self, |ir| ir.push(Kind::Constant(Literal(Scalar::new(value))), T::TYPE, 1))
    }

    /// Has each run write `value` to the buffer that it binds by `name`.
    pub fn output<T: Value>(&self, name: &str, value: Expr<'_, T>) {
        let mut node = self.own(value.builder, value.node);
        self.edit(|ir| {
            let Node { kind, element, len, output } = ir.nodes[node];
            // An output is written by the stage that computes it, so it needs a node of its own.
            if output.is_some() || !matches!(kind, Kind::Operation(_) | Kind::Written(_)) {
                node = ir.copy(node)?;
            }
            let port = Port { name: name.into(), role: Role::Output, element, len };
            ir.nodes[node].output = Some(ir.declare(port)?);
            Ok(())
        });
    }

    /// Adds a launch of a user's kernel, and returns the `N` buffers that it
    /// [writes](KernelArg::write).
    ///
    /// # Safety
    ///
    /// That of [`Kernel::launch`](crate::Kernel::launch), whatever values a run binds.
    pub unsafe fn kernel<T: Value, const N: usize>(
        &self,
        definition: &KernelBuilder,
        config: LaunchConfig,
        args: &[KernelArg<'_>],
    ) -> [Expr<'_, T>; N] {
        let wrong = |reason| Error::Arguments { kernel: definition.name().to_owned(), reason };
        let mut writes = 0;
        for arg in args {
            match arg.0 {
                Given::Read(owner, node) | Given::Value(owner, node) => _ = self.own(owner, node),
                Given::Write(_) => writes += 1,
                Given::Scalar(_) => {}
            }
        }
        let call = self.edit(|ir| {
            if writes != N {
                return Err(wrong(format!("it writes {writes} buffers, but {N} are taken")));
            }
            let resolve = |(number, arg): (usize, &KernelArg<'_>)| match arg.0 {
                Given::Read(_, node) => match ir.nodes[node].kind {
                    Kind::Parameter(_) | Kind::Constant(_) => ir.copy(node).map(Pass::Read),
                    _ => Ok(Pass::Read(node)),
                },
                Given::Value(_, node) => match ir.nodes[node].kind {
                    Kind::Parameter(port) => Ok(Pass::Parameter(port)),
                    Kind::Constant(value) => Ok(Pass::Constant(value)),
                    _ => Err(wrong(format!("argument {number} is no parameter; `read` it"))),
                },
                Given::Write(len) => byte_len::<T>(len).map(|_| Pass::Write(len)),
                Given::Scalar(value) => Ok(Pass::Constant(Literal(value))),
            };
            let mut args = (1..).zip(args).map(resolve).collect::<Result<Vec<_>>>()?;
            let call = ir.push(Kind::Call(ir.calls.len()), T::TYPE, 0)?;
            for arg in &mut args {
                if let Pass::Write(len) = *arg {
                    *arg = Pass::Write(ir.push(Kind::Written(call), T::TYPE, len)?);
                }
            }
            ir.calls.push(Call { definition: Definition(definition.clone()), config, args });
            Ok(call)
        });
        std::array::from_fn(|index| Expr::new(self, |_| Ok(call + 1 + index)))
    }

    /// Finishes the program. Nothing is compiled yet.
    ///
    /// # Errors
    ///
    /// [`Error::LengthMismatch`] for operands that disagree, [`Error::Arguments`] for a kernel's,
    /// [`Error::SizeOverflow`], or [`Error::Invalid`]: a name that is used twice, an expression of
    /// another builder, no output, or more than [`MAX_NODES`].
    pub fn build(self) -> Result<Program> {
        let ir = self.0.into_inner()?;
        if ir.ports.iter().all(|port| port.role != Role::Output) {
            return Err(Error::invalid("program", "it has no output"));
        }
        Ok(Program { key: Key(ir.digest()), ir: Arc::new(ir) })
    }
}

/// An argument of a user's kernel in a program. See [`ProgramBuilder::kernel`].
#[derive(Clone, Copy, Debug)]
pub struct KernelArg<'p>(Given<'p>);

#[derive(Clone, Copy, Debug)]
enum Given<'p> {
    Read(&'p ProgramBuilder, usize),
    Write(usize),
    Value(&'p ProgramBuilder, usize),
    Scalar(Scalar),
}

impl<'p> KernelArg<'p> {
    /// The elements of an expression, as a `const T*` or a `&[T]`.
    pub fn read<T: Value>(value: Expr<'p, T>) -> Self {
        Self(Given::Read(value.builder, value.node))
    }

    /// A buffer of `len` zeros, as a `T*` or a `&mut [T]`.
    pub fn write(len: usize) -> Self {
        Self(Given::Write(len))
    }

    /// One of the program's [parameters](ProgramBuilder::parameter), by value.
    pub fn parameter<T: Value>(parameter: Expr<'p, T>) -> Self {
        Self(Given::Value(parameter.builder, parameter.node))
    }

    /// A number that is the same in every run, by value.
    pub fn constant(value: impl Element) -> Self {
        Self(Given::Scalar(Scalar::new(value)))
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&blake3::Hash::from(self.0).to_hex())
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Key({self:.16})")
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Program({:.16}, {} nodes)", self.key, self.ir.nodes.len())
    }
}

impl fmt::Debug for ProgramBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nodes = self.0.lock().as_ref().map(|ir| ir.nodes.len()).map_err(Clone::clone);
        f.debug_struct("ProgramBuilder").field("nodes", &nodes).finish()
    }
}
