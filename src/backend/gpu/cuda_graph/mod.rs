//! CUDA graphs.
//!
//! They are built node by node, because another thread's `cuCtxSynchronize` invalidates a stream
//! capture, even on a private stream, and then fails itself. What only a capture can give, such as
//! a call of cuBLAS, is captured by itself and added as a child graph.

mod build;
mod capture;
mod executable;
mod foreign;
mod handles;

pub(super) use executable::Version;
pub(super) use foreign::Foreign;
pub(super) use handles::{CAPTURE_INVALIDATED, Graph};
