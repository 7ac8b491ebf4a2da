//! The real CUDA back end on the stand-in driver, for what only a driver can cause or see.

#![cfg(target_os = "linux")]

#[path = "../stand_in/mod.rs"]
mod stand_in;

mod blas;
mod claims;
mod economy;
mod exits;
mod faults;
mod graphs;
mod groups;
mod holds;
mod installs;
mod launches;
mod libraries;
#[path = "../common/log.rs"]
mod log;
mod machines;
mod marks;
mod model;
mod modules;
mod names;
mod neighbours;
mod peers;
mod printf;
#[cfg(feature = "nvtx")]
mod profiler;
mod programs;
mod refusals;
mod room;
mod slices;
mod stalls;
mod support;
mod targets;
mod workload;
