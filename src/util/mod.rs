//! Helpers that know nothing of devices.

pub(crate) mod fork;
pub(crate) mod load_once;
pub(crate) mod offload;
pub(crate) mod philox;
pub(crate) mod suspension;
pub(crate) mod text;
pub(crate) mod threads;
pub(crate) mod trie;
