//! Recording work instead of running it.
//!
//! A capture is implemented above the back ends and belongs to one thread, so other threads can
//! keep using the same streams. The capture records all work that its own thread queues, on any
//! stream.

mod current;
mod foreign;
mod layout;
mod memory;
mod order;
mod random_fill;
mod recording;
mod state;
mod temporaries;

pub(crate) use current::{
    add_stream, allocate, declare, end, fail, has, is_active, is_on, lend, races_with, record,
    record_foreign, record_graph, refuse, run, suspended, wait, with_parameters, with_random_fill,
};
pub(crate) use memory::RetainedAllocation;
pub(crate) use random_fill::{RandomFill, SharedPosition};
pub(crate) use recording::Recorded;
pub(crate) use state::DeclaredMemory;
