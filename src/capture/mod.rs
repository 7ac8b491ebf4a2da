//! Recording work instead of running it.
//!
//! A capture is implemented above the back ends and belongs to one thread, so other threads can
//! keep using the same streams. The capture records all work that its own thread queues, on any
//! stream.

mod current;
mod draw;
mod foreign;
mod layout;
mod memory;
mod order;
mod recording;
mod state;
mod temporaries;

pub(crate) use current::{
    allocate, end, expose, fail, has, is_active, is_on, lend, races_with, record, record_foreign,
    record_graph, refuse, run, suspended, wait, with_draw, with_parameters,
};
pub(crate) use draw::{Draw, SharedPosition};
pub(crate) use memory::Held;
pub(crate) use recording::Recorded;
pub(crate) use state::Exposed;
