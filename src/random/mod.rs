//! Filling buffers with random numbers.

mod device_generator;
mod distribution;
mod generator;

pub use device_generator::DeviceGenerator;
pub use generator::Generator;
