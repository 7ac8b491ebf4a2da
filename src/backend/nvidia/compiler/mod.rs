//! Compiling CUDA C with NVRTC.

mod code_page;
mod compile;
mod fused;
mod includes;
mod nesting;
mod nvrtc;
mod toolchain;
mod toolkit;

pub(crate) use toolchain::CudaToolchain;
// HIP C++ is so close to CUDA C that its toolchain uses these too.
#[cfg(feature = "hip")]
pub(crate) use {
    compile::check_source,
    toolchain::{key, loop_source},
};
