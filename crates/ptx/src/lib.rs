//! An interpreter for PTX that checks every access.
//!
//! [`Module::load`] parses the text (`syntax`) and decodes it once (`decode`) into instructions
//! that work on a whole warp (`code`). A [`Launch`] executes them (`run`).
//!
//! This crate is a part of `gpu-futures`, and its API may change with each release.

mod checks;
mod code;
mod decode;
mod float;
mod kernel;
mod lanes;
mod module;
mod refusal;
mod regions;
mod run;
mod syntax;
mod tensor;
mod types;
mod written;

pub use checks::{Check, CheckLevel, Checks, ParseCheckError};
pub use code::Entry;
pub use kernel::Kernel;
pub use module::Module;
pub use refusal::{Reason, Refusal};
pub use regions::{Name, Region};
pub use run::{Argument, Cause, Footprint, Launch, Report, Settings, Shape};
pub use written::Written;
