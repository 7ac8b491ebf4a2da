//! Compiling CUDA C with NVRTC.

pub(crate) mod compile;
pub(crate) mod fused;
pub(crate) mod includes;
mod nesting;
pub(crate) mod nvrtc;
mod toolkit;
