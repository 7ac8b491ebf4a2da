//! NVIDIA's libraries and code formats, which the GPU back end and the emulator share.

pub(crate) mod api;
pub(crate) mod builtins;
#[cfg_attr(not(feature = "compile"), path = "no_compiler.rs")]
pub(crate) mod compiler;
pub(crate) mod driver;
pub(crate) mod exit;
pub(crate) mod image;
pub(crate) mod library;
pub(crate) mod search;

pub(crate) use compiler::CudaToolchain;

/// The language name that distinguishes a kernel's CUDA code from its code in other languages.
pub(crate) const LANGUAGE: &str = "cuda";
