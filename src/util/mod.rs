//! Helpers that do not depend on devices.

pub(crate) mod fork;
pub(crate) mod load_once;
pub(crate) mod nvtx;
pub(crate) mod offload;
#[cfg(feature = "ops")]
pub(crate) mod philox;
pub(crate) mod suspension;
pub(crate) mod text;
pub(crate) mod threads;
pub(crate) mod trie;
