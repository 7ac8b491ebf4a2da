//! AMD's libraries and code format.

mod api;
pub(crate) mod code_object;
mod hiprtc;
pub(crate) mod runtime;
mod search;
mod toolchain;

pub(crate) use toolchain::HipToolchain;

/// The language name that distinguishes a kernel's HIP code from its code in other languages.
pub(crate) const LANGUAGE: &str = "hip";
