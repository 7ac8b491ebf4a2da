//! Graphs of array expressions that are compiled once, fused, and run many times.
//!
//! ```
//! use gpu_futures::program::{Bindings, Compiler, Program, Scheduler};
//! # use gpu_futures::{Buffer, Result};
//! # #[tokio::main] async fn main() -> Result<()> {
//!
//! let builder = Program::builder();
//! let x = builder.input::<f32>("x", 4);
//! let scaled = (x * builder.parameter("gain")).max(0.0);
//! builder.output("share", scaled / scaled.sum());
//!
//! let compiler = Compiler::new();
//! let key = compiler.register(&builder.build()?);
//!
//! let x = Buffer::from_slice(&[1.0f32, -2.0, 1.0, 2.0]).await?;
//! let mut share = Buffer::<f32>::zeros(4)?;
//! let mut bindings = Bindings::new();
//! bindings.input("x", &x).parameter("gain", 3.0f32).output("share", &mut share);
//! compiler.run(key, Scheduler::Sequential, &mut bindings).await?.await?;
//! assert_eq!(share.to_vec().await?, [0.25, 0.0, 0.25, 0.5]);
//! # Ok(()) }
//! ```

mod bindings;
mod builder;
mod code;
mod compiler;
mod draft;
mod executable;
mod expr;
mod fusion;
mod ir;
mod kernel_arg;
mod key;
mod plan;
mod replay;
mod run;
mod scheduler;

use std::fmt;
use std::sync::Arc;

pub use bindings::{Bindings, ParameterValue};
pub use builder::ProgramBuilder;
pub use compiler::{Compiler, CompilerStats};
pub use executable::Executable;
pub use expr::{Expr, Numeric, Operand, Real, Value};
use ir::Ir;
pub use ir::MAX_NODES;
pub use kernel_arg::KernelArg;
pub use key::Key;
pub use scheduler::Scheduler;

/// A graph of expressions with named inputs, parameters and outputs. It belongs to no device, and
/// is a cheap handle.
#[derive(Clone)]
pub struct Program {
    ir: Arc<Ir>,
    key: Key,
}

impl Program {
    /// Returns the program's key. Programs that were built by the same steps have the same key. A
    /// kernel's CPU body that captures variables cannot be compared, so it counts as equal only to
    /// its own clones.
    pub fn key(&self) -> Key {
        self.key
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Program({:.16}, {} nodes)", self.key, self.ir.nodes.len())
    }
}
