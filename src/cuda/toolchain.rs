//! The compiler for CUDA C, for back ends outside the crate.

use std::sync::Arc;

use crate::backend::nvidia::CudaToolchain;
use crate::backend::{Target, Toolchain};
use crate::error::{Error, Result};

/// The toolchain that compiles CUDA C and programs for `target` with NVRTC. A back end that runs
/// PTX or cubins returns it from
/// [`ImageLoader::toolchain`](crate::backend::ImageLoader::toolchain).
///
/// # Errors
///
/// [`Error::Unsupported`] unless `target` is a [`Target::Cuda`].
pub fn toolchain(target: Target) -> Result<Arc<dyn Toolchain>> {
    match target {
        Target::Cuda { .. } => Ok(Arc::new(CudaToolchain::new(target))),
        _ => Err(Error::unsupported(format!("CUDA code for {target}; name a CUDA target"))),
    }
}
