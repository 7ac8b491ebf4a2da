//! Kernel languages as the crate sees them.

use std::path::PathBuf;

use super::fused::FusedLoop;
use crate::error::Result;

/// Source code, with everything else that decides what it compiles to.
#[derive(Clone, Debug, Default, Hash)]
#[non_exhaustive]
pub struct Source {
    /// The main file, with `\n` line ends.
    pub text: String,
    /// The names and contents of files that the source may include.
    pub headers: Vec<(String, String)>,
    /// Options for the compiler.
    pub options: Vec<String>,
    /// The absolute paths of folders that the source may include files from, in search order.
    pub include_dirs: Vec<PathBuf>,
    /// The template instantiations that the image must contain, such as `twice<float>`.
    pub instances: Vec<String>,
}

/// Compiles one language for one kind of device. Its methods are called on threads that may block.
pub trait Toolchain: Send + Sync {
    /// The language's name, for [`KernelBuilder::source`](crate::KernelBuilder::source).
    fn language(&self) -> &str;

    /// Names another language that this toolchain can compile. A kernel's source in that language is used if
    /// the kernel has no code in [`language`](Self::language).
    fn fallback_language(&self) -> Option<&str> {
        None
    }

    /// What the code is compiled for, such as `sm_90`. Devices with the same language and target
    /// share compiled programs.
    fn target(&self) -> String;

    /// Turns source into an image for [`ImageLoader::load`](super::ImageLoader::load). The name
    /// `kernel` is used only in messages, so the image must contain every kernel of the source.
    fn compile(&self, kernel: &str, source: &Source) -> Result<Vec<u8>>;

    /// Returns a key that differs whenever the result of [`compile`](Self::compile) may differ,
    /// even between processes. With `None`, the [kernel cache](crate::kernel_cache) stores nothing
    /// for this source.
    fn cache_key(&self, source: &Source) -> Result<Option<Vec<u8>>>;

    /// Returns text that names the builder methods which supply code for this toolchain. The text
    /// appears in the message of [`Error::NoBody`](crate::Error::NoBody).
    fn needs(&self) -> &'static str;

    /// Returns the source of the kernel with which the [conformance suite](crate::testing::conformance) checks
    /// launches. With `None`, the suite has only CUDA C.
    ///
    /// The kernel is `offset(const int* from, int* to, int amount, unsigned len)`. Its thread `i` along x sets
    /// `to[i]` to `from[i] + amount` if `i` is less than `len`.
    fn conformance_source(&self) -> Option<&str> {
        None
    }

    /// Offers code generation for programs. With `None`, compiling a program for the device is an
    /// error.
    fn loop_generator(&self) -> Option<&dyn LoopGenerator> {
        None
    }
}

/// A toolchain that can compile programs.
pub trait LoopGenerator {
    /// Generates the source of a kernel that is named [`FusedLoop::NAME`] and runs one loop of a
    /// program.
    fn generate(&self, fused: &FusedLoop) -> Result<Source>;
}
