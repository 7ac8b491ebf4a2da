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
    /// The names and contents of files that it may include.
    pub headers: Vec<(String, String)>,
    /// Options for the compiler.
    pub options: Vec<String>,
    /// Absolute paths of folders that it may include files from, in the order to search them.
    pub include_dirs: Vec<PathBuf>,
    /// Instances of templates that the image must have, such as `twice<float>`.
    pub instances: Vec<String>,
}

/// Compiles one language for one kind of device. Its methods are called on threads that may block.
pub trait Toolchain: Send + Sync {
    /// The language's name, for [`KernelBuilder::source`](crate::KernelBuilder::source).
    fn language(&self) -> &str;

    /// What the code is compiled for, such as `sm_90`. Devices with the same language and target
    /// share compiled programs.
    fn target(&self) -> String;

    /// Turns source into an image for [`ImageLoader::load`](super::ImageLoader::load).
    /// `kernel` is for messages only: the image must hold every kernel of the source.
    fn compile(&self, kernel: &str, source: &Source) -> Result<Vec<u8>>;

    /// Bytes that differ whenever the result of [`compile`](Self::compile) may, in any process.
    /// With `None`, the [kernel cache](crate::kernel_cache) keeps nothing for this source.
    fn cache_key(&self, source: &Source) -> Result<Option<Vec<u8>>>;

    /// The builder methods that give a kernel code for this toolchain, for the message of
    /// [`Error::NoBody`](crate::Error::NoBody).
    fn needs(&self) -> &'static str;

    /// Without this, compiling a program for the device is an error.
    fn loop_generator(&self) -> Option<&dyn LoopGenerator> {
        None
    }
}

/// A toolchain that can compile programs.
pub trait LoopGenerator {
    /// Writes a kernel named [`FusedLoop::NAME`] that runs one loop of a program.
    fn generate(&self, fused: &FusedLoop) -> Result<Source>;
}
