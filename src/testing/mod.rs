//! Tools for tests that hold work still, instead of sleeping, and a suite that tests a back end.

#[cfg(feature = "conformance")]
mod conformance;
mod fault;
mod gate;

#[cfg(feature = "conformance")]
pub use conformance::{Conformance, conformance};
pub use fault::fault;
pub use gate::Gate;
