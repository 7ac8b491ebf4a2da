//! The emulator: what it computes, what it reports, and what it refuses.

mod barriers;
mod builtins;
mod faults;
mod fuzz;
mod instructions;
mod kernels;
mod loading;
mod published;
mod races;
mod rounding;
mod support;
mod tensor;
mod triton;
mod undefined;
