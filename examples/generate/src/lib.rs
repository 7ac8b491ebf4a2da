//! Text generation with GPT-2 models, on any device of gpu-futures.
//!
//! A request goes from `api` to the `engine`, whose `scheduler` gives it `pages` of the KV cache
//! and a share of each step. A step is one launch of a graph that `model` has captured.

pub mod api;
pub mod checkpoint;
pub mod engine;
#[cfg(feature = "hub")]
mod hub;
mod kernels;
mod metrics;
pub mod model;
mod pages;
mod scheduler;
mod sequence;
mod weights;
