//! Building a program.

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use super::draft::Draft;
use super::expr::{Expr, Value};
use super::ir::{Argument, Call, Definition, Ir, Node, NodeSource, Port, Role};
use super::kernel_arg::{Given, KernelArg};
use super::{Key, Program};
use crate::backend::LaunchConfig;
use crate::element::byte_len;
use crate::error::{Error, Result};
use crate::kernel::KernelBuilder;

impl Program {
    /// Returns a builder for a new program.
    pub fn builder() -> ProgramBuilder {
        ProgramBuilder(Draft(Mutex::new(Ok(Ir::default()))))
    }
}

/// A program under construction. The builder keeps the first error for [`build`](Self::build) to
/// return, and ignores all calls after that error.
#[must_use]
pub struct ProgramBuilder(Draft);

impl ProgramBuilder {
    fn source<T: Value>(&self, name: &str, role: Role, len: usize) -> Expr<'_, T> {
        let source = if role == Role::Input { NodeSource::Input } else { NodeSource::Parameter };
        Expr::new(&self.0, |ir| {
            byte_len::<T>(len)?;
            let port = ir.declare(Port { name: name.into(), role, element: T::TYPE, len })?;
            ir.push(source(port), T::TYPE, len)
        })
    }

    /// A buffer of `len` elements, which each run binds by `name`.
    pub fn input<T: Value>(&self, name: &str, len: usize) -> Expr<'_, T> {
        self.source(name, Role::Input, len)
    }

    /// A scalar, which each run binds by `name`. Changing the value needs no recompilation.
    pub fn parameter<T: Value>(&self, name: &str) -> Expr<'_, T> {
        self.source(name, Role::Parameter, 1)
    }

    /// A scalar that is compiled into the program. A plain number that is used as an operand is
    /// also such a constant.
    pub fn constant<T: Value>(&self, value: T) -> Expr<'_, T> {
        Expr::constant(&self.0, value)
    }

    /// Makes each run write `value` to the buffer that the run binds by `name`.
    pub fn output<T: Value>(&self, name: &str, value: Expr<'_, T>) {
        let mut node = self.0.own(value.draft, value.node);
        self.0.edit(|ir| {
            let Node { source, element, len, output } = ir.nodes[node];
            // An output is written by the stage that computes it, so it needs a node of its own.
            if output.is_some()
                || !matches!(source, NodeSource::Operation(_) | NodeSource::Written(_))
            {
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
    /// The contract of [`Kernel::launch`](crate::Kernel::launch) must hold for all values that a
    /// run may bind.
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
                Given::Read(owner, node) | Given::Value(owner, node) => _ = self.0.own(owner, node),
                Given::Write(_) => writes += 1,
                Given::Scalar(_) | Given::Null => {}
            }
        }
        let call = self.0.edit(|ir| {
            if writes != N {
                return Err(wrong(format!("it writes {writes} buffers, but {N} are expected")));
            }
            let resolve = |(number, arg): (usize, &KernelArg<'_>)| match arg.0 {
                Given::Read(_, node) => match ir.nodes[node].source {
                    NodeSource::Parameter(_) | NodeSource::Constant(_) => {
                        ir.copy(node).map(Argument::Read)
                    }
                    _ => Ok(Argument::Read(node)),
                },
                Given::Value(_, node) => match ir.nodes[node].source {
                    NodeSource::Parameter(port) => Ok(Argument::Parameter(port)),
                    NodeSource::Constant(value) => Ok(Argument::Constant(value)),
                    _ => Err(wrong(format!(
                        "argument {number} is not a parameter; pass it with `KernelArg::read`"
                    ))),
                },
                Given::Write(len) => byte_len::<T>(len).map(|_| Argument::Write(len)),
                Given::Scalar(value) => Ok(Argument::Constant(value)),
                Given::Null => Ok(Argument::Null),
            };
            let mut args = (1..).zip(args).map(resolve).collect::<Result<Vec<_>>>()?;
            let call = ir.push(NodeSource::Call(ir.calls.len()), T::TYPE, 0)?;
            for arg in &mut args {
                if let Argument::Write(len) = *arg {
                    *arg = Argument::Write(ir.push(NodeSource::Written(call), T::TYPE, len)?);
                }
            }
            ir.calls.push(Call { definition: Definition(definition.clone()), config, args });
            Ok(call)
        });
        std::array::from_fn(|index| Expr::new(&self.0, |_| Ok(call + 1 + index)))
    }

    /// Finishes the program. Nothing is compiled yet.
    ///
    /// # Errors
    ///
    /// - [`Error::LengthMismatch`] if the lengths of an operation's operands differ.
    /// - [`Error::Arguments`] if a kernel's arguments are wrong.
    /// - [`Error::SizeOverflow`].
    /// - [`Error::Invalid`] for a name that is used twice, an expression of another builder, a
    ///   program with no output, or more than [`MAX_NODES`](super::MAX_NODES) nodes.
    pub fn build(self) -> Result<Program> {
        let ir = self.0.0.into_inner()?;
        if ir.ports.iter().all(|port| port.role != Role::Output) {
            return Err(Error::invalid("program", "it has no output"));
        }
        Ok(Program { key: Key(ir.digest()), ir: Arc::new(ir) })
    }
}

impl fmt::Debug for ProgramBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
