//! Devices from outside the crate.

#[cfg(all(feature = "conformance", feature = "programs", feature = "recorder"))]
mod abilities;
#[cfg(all(feature = "conformance", feature = "programs", feature = "recorder"))]
mod calling;
#[cfg(all(feature = "conformance", feature = "programs", feature = "recorder"))]
mod compiles;
#[cfg(all(feature = "conformance", feature = "programs", feature = "recorder"))]
mod languages;
#[cfg(all(feature = "conformance", feature = "programs", feature = "recorder"))]
mod names;
mod polled;

use gpu_futures::Device;
use polled::Polled;

pub fn polled_device() -> Device {
    Device::from_backend("polled", Polled(None)).unwrap()
}
