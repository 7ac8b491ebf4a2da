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
mod forks;
mod fusion;
mod ir;
mod plan;
mod replays;

pub use bindings::Bindings;
pub use builder::{KernelArg, Key, Program, ProgramBuilder};
pub use compiler::{Compiler, CompilerStats};
pub use executable::{Executable, Scheduler};
pub use expr::{Expr, Numeric, Operand, Real, Value};
pub use ir::MAX_NODES;
