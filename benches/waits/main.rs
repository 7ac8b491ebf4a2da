//! Every way of awaiting work from tokio, on the same kernels: lateness, rate and CPU cost.
//!
//! `cargo bench --bench waits -- [latency] [busy] [fan-out] [launches] [functions] [idle] [timers]
//! [socket]`
//!
//! `--targets` leaves out the ways that no target names, and `--row=mixed` the other rows of
//! `latency` and `fan-out`. `--one-thread` uses a runtime with a single thread.

mod bare;
mod latency;
mod launches;
mod load;
mod run;
mod runs;
mod socket;
#[path = "../support/mod.rs"]
mod support;
mod timers;
mod ways;
mod work;

fn main() {
    run::all(None, concat!(env!("CARGO_MANIFEST_DIR"), "/benches/clock-driver/run"));
}
