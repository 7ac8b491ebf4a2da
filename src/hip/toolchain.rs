//! The compiler for HIP C++, for back ends outside the crate.

use std::sync::Arc;

use crate::backend::amd::HipToolchain;
use crate::backend::{Target, Toolchain};
use crate::error::{Error, Result};

/// The toolchain that compiles HIP C++ and programs for `target` with hipRTC.
///
/// # Errors
///
/// [`Error::Unsupported`] unless `target` is a [`Target::Hip`].
pub fn toolchain(target: Target) -> Result<Arc<dyn Toolchain>> {
    match target {
        Target::Hip { .. } => Ok(Arc::new(HipToolchain(target))),
        _ => Err(Error::unsupported(format!("HIP code for {target}; name an AMD target"))),
    }
}
