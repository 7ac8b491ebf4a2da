//! The sections of the benchmark, which the package in `benches/peer` runs too.

use tokio::runtime::Builder;

use super::support::wanted;
use super::ways::{Bench, Peer};
use super::{latency, load};

pub fn all(peer: Option<Peer>) {
    let workers = std::thread::available_parallelism().map_or(1, usize::from).min(4);
    let runtime =
        Builder::new_multi_thread().worker_threads(workers).enable_time().build().unwrap();
    let bench = runtime.block_on(Bench::open(peer));
    if bench.gpu.is_none() {
        eprintln!(
            "No GPU: these are the figures of a model device, and show the host's side only."
        );
    }
    runtime.block_on(async {
        if wanted("latency") {
            latency::run(&bench).await;
        }
        if wanted("fan-out") {
            load::fan_out(&bench).await;
        }
        if wanted("launches") {
            load::ignored_launches(&bench).await;
        }
        if wanted("idle") {
            load::long_wait(&bench).await;
        }
    });
    if wanted("heartbeat") {
        let one_thread = Builder::new_current_thread().enable_time().build().unwrap();
        one_thread.block_on(load::heartbeat_beside_waits(&bench));
    }
}
