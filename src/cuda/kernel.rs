//! The builder methods that give a kernel or a module its CUDA code.

use crate::backend::nvidia::LANGUAGE;
use crate::kernel::{KernelBuilder, ModuleBuilder};
use crate::util::text::clean;

macro_rules! cuda_methods {
    ($($builder:ident),*) => {$(
        impl $builder {
            /// CUDA C++, such as the text of a `.cu` file. Loading it on a GPU needs NVRTC.
            #[cfg(feature = "compile")]
            pub fn cuda(self, source: impl AsRef<str>) -> Self {
                self.source(LANGUAGE, source)
            }

            /// PTX, which needs only a driver that is at least as new as the compiler that made it.
            pub fn ptx(self, ptx: impl AsRef<str>) -> Self {
                self.cubin(clean(ptx.as_ref()))
            }

            /// A cubin or fat binary with code for the device's architecture. A truncated image is
            /// refused. Nothing else is checked: like a shared library, the image must be trusted.
            pub fn cubin(mut self, cubin: impl AsRef<[u8]>) -> Self {
                self.code_mut().set_image(LANGUAGE, cubin.as_ref().into());
                self
            }
        }
    )*};
}

cuda_methods!(KernelBuilder, ModuleBuilder);
