//! Recording work once, and launching all of it with one call.

mod dot;
mod handle;
mod parameter;
mod pool;
mod replay;
mod update;
mod version;

pub use handle::{Graph, GraphMemory};
pub use parameter::Parameter;
pub use pool::GraphPool;
pub(crate) use replay::Replay;
