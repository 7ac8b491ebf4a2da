//! CUDA graphs.
//!
//! Graphs are built node by node, because another thread's `cuCtxSynchronize` invalidates a stream
//! capture, even on a private stream, and then fails itself. Work that can enter a graph only
//! through a capture, such as a cuBLAS call, is captured separately and added as a child graph.

mod build;
mod capture;
mod executable;
mod foreign;
mod handles;

pub(super) use executable::Version;
pub(super) use foreign::Foreign;
pub(super) use handles::{CAPTURE_INVALIDATED, Graph};
