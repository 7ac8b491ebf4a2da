//! Every way of awaiting a launch from tokio, on the same kernels: lateness, rate and CPU cost.
//!
//! `cargo bench --bench waits -- [latency] [fan-out] [launches] [idle] [heartbeat]`

mod bare;
mod latency;
mod load;
mod model;
mod run;
#[path = "../support/mod.rs"]
mod support;
mod ways;

fn main() {
    run::all(None);
}
