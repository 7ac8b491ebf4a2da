//! Interoperation with cudarc and other CUDA code.
//!
//! An existing cudarc program becomes async with one import, and keeps its own types:
//!
//! ```no_run
//! use gpu_futures::cuda::{CompletedExt, cudarc::driver::CudaContext};
//!
//! # async fn f() -> Result<(), Box<dyn std::error::Error>> {
//! let stream = CudaContext::new(0)?.new_stream()?;
//! let zeros = stream.alloc_zeros::<f32>(1 << 20)?;
//! stream.completed().await?;
//! # Ok(()) }
//! ```
//!
//! | To | Use |
//! |---|---|
//! | await a cudarc stream or event | [`CompletedExt`] |
//! | await any other library's stream | [`raw_stream_completed`] |
//! | await an owned event, or a raw one | [`event_completed`], [`raw_event_completed`] |
//! | use a cudarc stream, or a raw one, as a [`Stream`](crate::Stream) | [`adopt_stream`], [`adopt_raw_stream`] |
//! | share a [`Stream`](crate::Stream) with other code | [`cudarc_stream`], [`raw_stream`] |
//! | move memory either way without a copy | [`from_slice`], [`into_slice`] |
//! | use a `CudaSlice`, `UnifiedSlice` or `PinnedHostSlice` that cudarc keeps | pass `&` or `&mut` of it to a launch; [`copy_from_slice`], [`copy_to_slice`] |
//! | queue cuBLAS, cuDNN or NCCL on this crate's buffers | [`ForeignCall`] |
//! | wait for work in another process | [`SharedEvent`] |
//!
//! Nothing here relies on cudarc's event tracking, takes an error that cudarc has stored for
//! another caller, or disturbs another thread's graph capture.

mod adopted;
mod borrowed_slice;
mod completed;
mod foreign_call;
mod kernel;
mod shared_event;
mod slice;
mod stream;
mod toolchain;

pub use borrowed_slice::{copy_from_slice, copy_to_slice};
pub use completed::{BorrowedEvent, CompletedExt};
pub use completed::{event_completed, raw_event_completed, raw_stream_completed};
pub use cudarc;
pub use foreign_call::{ForeignCall, ForeignSlice, ForeignSliceMut};
pub use shared_event::SharedEvent;
pub use slice::{from_slice, into_slice};
pub use stream::{adopt_raw_stream, adopt_stream, cudarc_stream, raw_stream};
pub use toolchain::toolchain;

use crate::backend::gpu::Gpu;
use crate::backend::nvidia::driver::check;
use crate::device::Device;
use crate::error::{Error, Result};

fn gpu(device: &Device) -> Result<&'static Gpu> {
    let foreign = || Error::unsupported(format!("CUDA interop: {device} is not a CUDA device"));
    device.backend().copied().ok_or_else(foreign)
}

impl From<cudarc::driver::DriverError> for Error {
    fn from(error: cudarc::driver::DriverError) -> Self {
        let success = || Error::invalid("cudarc error", "its code means success");
        check("a call through cudarc", error.0 as u32).err().unwrap_or_else(success)
    }
}
