//! A program under construction, which the builder and its expressions both add to.

use std::fmt;

use parking_lot::Mutex;

use super::ir::{Ir, MAX_NODES, Node, NodeSource, Port};
use crate::backend::ElementType;
use crate::backend::fused::{self, Operation, Unary};
use crate::error::{Error, Result};

/// The nodes so far, or the first error.
pub struct Draft(pub(super) Mutex<Result<Ir>>);

impl Draft {
    /// Applies `change`, unless an earlier change has failed. After an error this returns
    /// `R::default()`, so the node indices that it returns are meaningless.
    pub(super) fn edit<R: Default>(&self, change: impl FnOnce(&mut Ir) -> Result<R>) -> R {
        let mut state = self.0.lock();
        let Ok(ir) = &mut *state else { return R::default() };
        change(ir).map_err(|error| *state = Err(error)).unwrap_or_default()
    }

    /// Returns `node` if `owner` is this draft. Otherwise records an error, because the node
    /// belongs to another program.
    pub(super) fn own(&self, owner: &Self, node: usize) -> usize {
        if std::ptr::eq(self, owner) {
            node
        } else {
            self.edit(|_| {
                Err(Error::invalid("program", "it uses an expression of another builder"))
            })
        }
    }
}

impl fmt::Debug for Draft {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nodes = self.0.lock().as_ref().map(|ir| ir.nodes.len()).map_err(Clone::clone);
        f.debug_struct("ProgramBuilder").field("nodes", &nodes).finish()
    }
}

impl Ir {
    pub(super) fn push(
        &mut self,
        source: NodeSource,
        element: ElementType,
        len: usize,
    ) -> Result<usize> {
        if self.nodes.len() == MAX_NODES {
            return Err(Error::invalid("program", format!("it has more than {MAX_NODES} nodes")));
        }
        self.nodes.push(Node { source, element, len, output: None });
        Ok(self.nodes.len() - 1)
    }

    pub(super) fn declare(&mut self, port: Port) -> Result<usize> {
        if self.port_named.insert(port.name.clone(), self.ports.len()).is_some() {
            return Err(Error::invalid(
                "program",
                format!("it declares the name {:?} twice", port.name),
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
        self.push(NodeSource::Operation(operation), element, len)
    }

    pub(super) fn sum(&mut self, mut operand: usize) -> Result<usize> {
        let Node { element, len, .. } = self.nodes[operand];
        let sum = |operand| NodeSource::Operation(Operation::Sum(operand));
        if fused::blocks(len) > 1 {
            operand = self.push(sum(operand), fused::accumulator(element), fused::blocks(len))?;
        }
        self.push(sum(operand), element, 1)
    }

    pub(super) fn copy(&mut self, node: usize) -> Result<usize> {
        self.apply(Operation::Unary(Unary::Cast, node), self.nodes[node].element)
    }
}
