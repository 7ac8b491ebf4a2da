//! An embedding server on unmodified candle, which awaits the GPU through gpu-futures.

#![forbid(unsafe_code)]

pub mod api;
pub mod embedder;
pub mod model;
