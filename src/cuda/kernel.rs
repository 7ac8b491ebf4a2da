//! Giving a kernel its CUDA code.

use crate::backend::cuda::toolchain::LANGUAGE;
use crate::kernel::{KernelBuilder, clean};

impl KernelBuilder {
    /// CUDA C in which the kernel is `extern "C" __global__`. Loading it on a GPU needs NVRTC.
    pub fn cuda(self, source: impl AsRef<str>) -> Self {
        self.source(LANGUAGE, source)
    }

    /// PTX, which needs only a driver that is at least as new as the compiler that made it.
    pub fn ptx(self, ptx: impl AsRef<str>) -> Self {
        self.cubin(clean(ptx.as_ref()))
    }

    /// A cubin or fat binary with code for the device's architecture. A truncated image is
    /// refused. Nothing else is checked: like a shared library, the image must be trusted.
    pub fn cubin(self, cubin: impl AsRef<[u8]>) -> Self {
        self.with_image(LANGUAGE, cubin.as_ref().into())
    }
}
