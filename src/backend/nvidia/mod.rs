//! NVIDIA's libraries and forms of code, which the GPU back end and the emulator share.

pub(crate) mod api;
pub(crate) mod builtins;
mod compiler;
pub(crate) mod driver;
pub(crate) mod exit;
pub(crate) mod image;
pub(crate) mod library;
mod search;
pub(crate) mod toolchain;
