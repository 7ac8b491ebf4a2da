//! Test tools: gates that pause a stream so that tests need not sleep, injected faults, and a
//! conformance suite for back ends.

#[cfg(feature = "conformance")]
mod conformance;
mod fault;
mod gate;

#[cfg(feature = "conformance")]
pub use conformance::{Conformance, conformance, conformance_in};
pub use fault::fault;
pub use gate::Gate;
