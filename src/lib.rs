//! Wait for GPU work the way you wait for a socket.

pub mod backend;
mod completion;
mod context;
pub mod cuda;
mod device;
mod element;
mod error;
mod event;
mod graph;
mod kernel;
mod memory;
mod number;
mod offload;
pub mod ops;
pub mod program;
mod random;
#[cfg(feature = "remote")]
pub mod remote;
mod stream;
mod stream_pool;
pub mod testing;
pub mod trace;

pub use backend::{LaunchConfig, Priority, Target};
pub use completion::{Completion, WaitMode};
pub use context::{
    DeviceGuard, MultiStreamGuard, OptionalStreamGuard, Scoped, StreamGuard, current_device,
    current_stream, set_device, set_stream, spawn, spawn_blocking,
};
pub use device::{Device, MemoryStats, set_default_device};
pub use element::{Element, ElementType};
pub use error::{Error, Result};
pub use event::{Event, EventBuilder};
pub use graph::Graph;
pub use half::{bf16, f16};
pub use kernel::cache as kernel_cache;
pub use kernel::{Argument, Arguments, ByValue, CpuBody, Kernel, KernelBuilder};
pub use memory::{Buffer, PinnedBuffer, PinnedMut, PinnedRef, Readable, View, ViewMut, Writable};
pub use number::{Float, Integer, Number};
pub use random::Generator;
pub use stream::{Stream, StreamBuilder};
pub use stream_pool::{StreamLease, StreamPool};
