//! Compiling CUDA C with NVRTC.

mod compile;
mod fused;
mod includes;
mod nesting;
mod nvrtc;
mod toolchain;
mod toolkit;

pub(crate) use toolchain::CudaToolchain;
