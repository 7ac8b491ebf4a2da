//! What the stand-in claims about the driver, in raw driver calls and with nothing of the crate.
//!
//! With `GPU_FUTURES_DEVICE=cuda:N` they run on that GPU, and a failure says where the stand-in is
//! wrong. The crate relies on all but those in `assumed`.

#[macro_use]
mod raw;

mod assumed;
mod events;
mod graphs;
mod images;
mod peers;
mod queues;
mod stalls;
