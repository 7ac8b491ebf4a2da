//! A stand-in for NVIDIA's driver, NVRTC, cuBLAS, cuRAND and NCCL, which needs no GPU. `README.md`
//! says what it models.
//!
//! The exported functions have the contracts of their namesakes in NVIDIA's headers, and trust the
//! caller's pointers to host memory as those do. Handles are numbers that are never used twice, and
//! device addresses are host addresses.

#![cfg(target_os = "linux")]
#![allow(non_snake_case, unsafe_op_in_unsafe_fn, clippy::missing_safety_doc)]

#[macro_use]
mod export;

mod blas;
mod code;
mod context;
mod control;
mod curand;
mod device;
mod exit;
mod graph;
mod hip;
mod machine;
mod memory;
mod module;
mod nccl;
mod nvrtc;
mod report;
mod stream;
mod symbols;
mod world;
