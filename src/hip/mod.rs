//! Awaiting the streams and events of other HIP code.
//!
//! The crate's own streams on an AMD GPU need nothing from this module: open the device with
//! `Device::open("hip:0")`. No AMD GPU has run this code yet.

mod completed;
mod kernel;
mod toolchain;

pub use completed::{raw_event_completed, raw_stream_completed};
pub use toolchain::toolchain;
