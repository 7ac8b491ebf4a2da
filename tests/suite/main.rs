//! One suite for every back end. It runs on `Device::best()`, so the same binary tests a GPU.

mod accounting;
mod arguments;
mod backends;
mod branches;
mod buffers;
mod captured_programs;
mod copies;
mod faults;
mod graphs;
mod guards;
mod headers;
#[cfg(target_os = "linux")]
mod hosts;
mod includes;
mod kernel_cache;
mod kernels;
mod launches;
mod leases;
#[path = "../common/log.rs"]
mod log;
mod markers;
mod matmul;
mod modules;
mod ops;
mod ordering;
mod parts;
mod pool;
mod program_results;
mod programs;
mod published;
mod random;
mod real;
mod recovery;
mod soak;
mod sources;
mod spoiled;
mod stats;
mod streams;
mod support;
mod survival;
mod timing;
mod traces;
mod waiting;
