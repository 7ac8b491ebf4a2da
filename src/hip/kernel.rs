//! The builder methods that give a kernel or a module its code for AMD GPUs.

use crate::backend::amd::LANGUAGE;
use crate::kernel::{KernelBuilder, ModuleBuilder};

macro_rules! hip_methods {
    ($($builder:ident),*) => {$(
        impl $builder {
            /// HIP C++, for AMD GPUs. Without it, they compile the [`cuda`](Self::cuda) source.
            pub fn hip(self, source: impl AsRef<str>) -> Self {
                self.source(LANGUAGE, source)
            }

            /// A code object for an AMD GPU's architecture, such as [`compile`](Self::compile) returns. A
            /// truncated image is refused. Nothing else is checked: like a shared library, the image must
            /// be trusted.
            pub fn code_object(mut self, image: impl AsRef<[u8]>) -> Self {
                self.code_mut().set_image(LANGUAGE, image.as_ref().into());
                self
            }
        }
    )*};
}

hip_methods!(KernelBuilder, ModuleBuilder);
