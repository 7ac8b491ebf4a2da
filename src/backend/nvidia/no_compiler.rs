//! Replaces the `compiler` module when the `compile` feature is off. A GPU then accepts only PTX
//! and cubins.

use super::LANGUAGE;
use crate::backend::{Source, Target, Toolchain};
use crate::error::{Error, Result};

pub(crate) struct CudaToolchain(Target);

impl CudaToolchain {
    pub(crate) fn new(target: Target) -> Self {
        Self(target)
    }
}

impl Toolchain for CudaToolchain {
    fn language(&self) -> &str {
        LANGUAGE
    }

    fn target(&self) -> String {
        self.0.to_string()
    }

    fn compile(&self, _: &str, _: &Source) -> Result<Vec<u8>> {
        Err(Error::unsupported("CUDA C: gpu-futures was built without its feature `compile`"))
    }

    fn cache_key(&self, _: &Source) -> Result<Option<Vec<u8>>> {
        Ok(None)
    }

    fn needs(&self) -> &'static str {
        "`ptx` or a `cubin`"
    }
}
