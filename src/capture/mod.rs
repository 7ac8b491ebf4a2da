//! Recording work instead of running it.
//!
//! A capture lives above the back ends and belongs to one thread, so other threads go on using the
//! same streams. The driver captures only what other libraries queue.

mod current;
mod foreign;
mod layout;
mod memory;
mod order;
mod recording;
mod state;
mod temporaries;

pub(crate) use current::{
    all_or_nothing, allocate, claims, end, expose, is_active, lend, lock_foreign, record,
    record_foreign, record_graph, refuse, run, suspended, wait, with_parameters,
};
pub(crate) use memory::Held;
pub(crate) use recording::Recorded;
pub(crate) use state::Exposed;
