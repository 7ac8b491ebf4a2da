//! Tools for tests that hold work still, instead of sleeping, and a suite that tests a back end.

mod conformance;
mod fault;
mod gate;

pub use conformance::{Conformance, conformance};
pub use fault::fault;
pub use gate::Gate;
