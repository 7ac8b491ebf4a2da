//! Wait for GPU work the way you wait for a socket.
//!
//! [`Stream`]s and [`Event`]s are futures, a launch returns a [`Completion`] to await, and the
//! current stream belongs to the task. It runs on CUDA, and on a CPU device where there is no GPU.
//!
//! ```
//! use gpu_futures::{Buffer, Device, Result, Stream};
//!
//! #[tokio::main]
//! async fn main() -> Result<()> {
//!     let device = Device::best()?;
//!     let (a, b) = (Stream::new(&device)?, Stream::new(&device)?);
//!     let ones = a.in_scope(|| Buffer::full(1 << 20, 1.0f32))?;
//!     // `b` waits for the fill on the device, and this worker runs other tasks meanwhile.
//!     assert_eq!(b.scope(ones.to_vec()).await?[0], 1.0);
//!     Ok(())
//! }
//! ```
//!
//! # Promises
//!
//! 1. **Waiting does not hold a worker.** No `poll` or `Drop` waits for the device.
//! 2. **Every wait ends, truthfully.** A fault reaches every waiter as an [`Error`].
//! 3. **Dropping or leaking a future ends the wait, not the work.** Memory that the device may
//!    still touch is released afterwards, with no further call.
//! 4. **Safe code cannot race**, across streams too.
//! 5. **The same program runs without a GPU.**
//!
//! A plain function queues its work at the call, so program order is stream order. An async method
//! takes its stream at the call too, and starts at its first poll.
//!
//! # Manual
//!
//! The [`manual`] has a page for each topic. Start with its [guide](manual::guide).
//!
//! # Features
//!
//! With `default-features = false` the crate has streams, events, guards, completions, buffers,
//! graphs, launches of PTX and cubins, the CPU device and the [`cuda`] module.
//!
//! | Feature | Default | Adds |
//! |---|---|---|
//! | `compile` | yes | Kernels from CUDA C or other source, and `kernel_cache` |
//! | `ops` | yes | The `ops` module, and random fills with `Generator` |
//! | `programs` | yes | The `program` module |
//! | `recorder` | yes | `trace::Recorder` |
//! | `conformance` | yes | `testing::conformance`, which tests a back end |
//! | `parallel` | yes | Several threads for the CPU device's large fills and copies |
//! | `emulator` | no | A device that runs CUDA kernels without a GPU, and checks them |
//! | `hip` | no | AMD GPUs |
//! | `nvtx` | no | Streams' names and the crate's spans in Nsight Systems |
//! | `remote` | no | A device on another machine, and its server |

#![cfg_attr(docsrs, feature(doc_cfg))]
// Some private helpers serve only optional features. A build with all features still reports dead code.
#![cfg_attr(
    not(all(feature = "conformance", feature = "programs", feature = "recorder")),
    allow(dead_code, unused_imports, rustdoc::broken_intra_doc_links)
)]

pub mod backend;
mod capture;
mod completion;
pub mod cuda;
mod current;
mod device;
mod element;
mod error;
mod event;
mod graph;
#[cfg(feature = "hip")]
pub mod hip;
mod kernel;
#[cfg(feature = "compile")]
pub mod kernel_cache;
// The manual's examples use the default features, and so run as tests only with those.
#[cfg(any(
    all(doc, not(doctest)),
    all(doctest, feature = "conformance", feature = "programs", feature = "recorder")
))]
#[cfg_attr(docsrs, doc(auto_cfg = false))]
pub mod manual;
mod memory;
mod number;
#[cfg(feature = "ops")]
pub mod ops;
#[cfg(feature = "programs")]
pub mod program;
#[cfg(feature = "ops")]
mod random;
#[cfg(feature = "remote")]
pub mod remote;
mod stats;
mod stream;
mod submit;
pub mod testing;
pub mod trace;
mod util;

pub use backend::{Copy2d, KernelAttributes, LaunchConfig, Occupancy, Priority, Target};
pub use completion::{Completion, WaitMode, WorkStats};
pub use current::{
    DeviceGuard, MultiStreamGuard, OptionalStreamGuard, Scoped, StreamGuard, current_device,
    current_stream, set_device, set_stream, spawn, spawn_blocking,
};
pub use device::{Device, MemoryStats, set_default_device};
pub use element::{Element, ElementType, PlainData};
pub use error::{Error, Result, SystemError};
pub use event::{Event, EventBuilder};
#[cfg(feature = "emulator")]
#[doc(inline)]
pub use gpu_futures_ptx::{Check, CheckLevel, ParseCheckError};
pub use graph::{Graph, GraphMemory, GraphPool, Parameter};
pub use half::{bf16, f16};
pub use kernel::{Argument, Arguments, ByValue, CpuBody, Kernel, KernelBuilder};
pub use kernel::{ArgumentList, Module, ModuleBuilder, Reads, Variable, Writes};
pub use memory::{Buffer, Readable, View, ViewMut, Writable};
pub use memory::{OwnedPinnedRef, PinnedBuffer, PinnedMut, PinnedRef};
pub use number::{Float, Integer, Number};
#[cfg(feature = "ops")]
pub use random::{DeviceGenerator, Generator};
pub use stream::{Stream, StreamBuilder, StreamLease, StreamPool};
