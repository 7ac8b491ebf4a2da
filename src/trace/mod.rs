//! Seeing what the device did: warnings about slow waits, and a trace for Perfetto.

#[cfg(feature = "recorder")]
mod recorder;

#[cfg(feature = "recorder")]
pub use recorder::Recorder;

pub use crate::completion::set_slow_wait_age;
