//! Filling buffers with random numbers.

mod device;
mod distribution;
mod generator;

pub use device::DeviceGenerator;
pub use generator::Generator;
