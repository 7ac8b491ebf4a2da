//! One suite for every back end. It runs on `Device::best()`, so the same binary tests a GPU.

#![cfg_attr(
    not(all(feature = "conformance", feature = "programs", feature = "recorder")),
    allow(
        dead_code,
        unused_imports,
        reason = "some helpers serve only the tests that are left out"
    )
)]

mod accounting;
mod backends;
mod branches;
mod buffers;
mod copies;
mod faults;
mod graphs;
mod guards;
mod io;
mod leases;
#[path = "../common/log.rs"]
mod log;
mod maps;
mod ordering;
mod parts;
mod pinned_limit;
mod pool;
mod runtime;
mod soak;
mod stats;
mod streams;
mod support;
mod survival;
mod timing;
mod waiting;

// The tests of these modules need optional features.
#[cfg(all(feature = "conformance", feature = "programs", feature = "recorder"))]
mod arguments;
#[cfg(all(feature = "conformance", feature = "programs", feature = "recorder"))]
mod captured_programs;
#[cfg(all(feature = "conformance", feature = "programs", feature = "recorder"))]
mod headers;
#[cfg(all(
    feature = "conformance",
    feature = "programs",
    feature = "recorder",
    target_os = "linux"
))]
mod hosts;
#[cfg(all(feature = "conformance", feature = "programs", feature = "recorder"))]
mod includes;
#[cfg(all(feature = "conformance", feature = "programs", feature = "recorder"))]
mod kernel_cache;
#[cfg(all(feature = "conformance", feature = "programs", feature = "recorder"))]
mod kernels;
#[cfg(all(feature = "conformance", feature = "programs", feature = "recorder"))]
mod launches;
#[cfg(all(feature = "conformance", feature = "programs", feature = "recorder"))]
mod markers;
#[cfg(all(feature = "conformance", feature = "programs", feature = "recorder"))]
mod matmul;
#[cfg(all(feature = "conformance", feature = "programs", feature = "recorder"))]
mod modules;
#[cfg(all(feature = "conformance", feature = "programs", feature = "recorder"))]
mod ops;
#[cfg(all(feature = "conformance", feature = "programs", feature = "recorder"))]
mod program_results;
#[cfg(all(feature = "conformance", feature = "programs", feature = "recorder"))]
mod programs;
#[cfg(all(feature = "conformance", feature = "programs", feature = "recorder"))]
mod published;
#[cfg(all(feature = "conformance", feature = "programs", feature = "recorder"))]
mod random;
#[cfg(all(feature = "conformance", feature = "programs", feature = "recorder"))]
mod real;
#[cfg(all(feature = "conformance", feature = "programs", feature = "recorder"))]
mod recovery;
#[cfg(all(feature = "conformance", feature = "programs", feature = "recorder"))]
mod sources;
#[cfg(all(feature = "conformance", feature = "programs", feature = "recorder"))]
mod spoiled;
#[cfg(all(feature = "conformance", feature = "programs", feature = "recorder"))]
mod traces;
