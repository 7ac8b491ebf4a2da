//! The sections of the benchmark, which the package in `benches/peer` runs too.

use std::process::{Command, exit};

use gpu_futures::{Device, Error, Target};
use tokio::runtime::Builder;

use super::support::{has_flag, wanted};
use super::ways::{Bench, Peer};
use super::{latency, launches, load, socket, timers};

/// Without a GPU, this starts the program again through `clock_driver`, the path of its script.
pub fn all(peer: Option<Peer>, clock_driver: &str) {
    let device = Device::best().unwrap();
    if !matches!(device.target(), Ok(Target::Cuda { .. })) {
        match Command::new(clock_driver).args(std::env::args_os()).status() {
            Ok(status) => exit(status.code().unwrap_or(1)),
            Err(error) => return println!("skipped: it needs a GPU or {clock_driver}: {error}"),
        }
    }

    let workers = std::thread::available_parallelism().map_or(1, usize::from).min(4);
    let runtime = if has_flag("--one-thread") {
        Builder::new_current_thread().enable_all().build().unwrap()
    } else {
        Builder::new_multi_thread().worker_threads(workers).enable_all().build().unwrap()
    };
    let bench = match runtime.block_on(Bench::open(device, peer)) {
        Err(error @ Error::LibraryMissing { .. }) => return println!("skipped: {error}"),
        opened => opened.unwrap(),
    };
    // As every service has.
    let warnings = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN);
    warnings.with_writer(std::io::stderr).init();
    if bench.is_simulated() {
        eprintln!("These figures are simulated: the clock driver runs nothing.");
    }
    runtime.block_on(async {
        if wanted("latency") {
            latency::run(&bench).await;
        }
        if wanted("busy") {
            latency::beside_busy_threads(&bench).await;
        }
        if wanted("fan-out") {
            load::fan_out(&bench).await;
        }
        if wanted("launches") {
            launches::ignored(&bench).await;
        }
        if wanted("functions") {
            launches::host_functions(&bench).await;
        }
        if wanted("idle") {
            load::long_wait(&bench).await;
        }
    });
    if wanted("timers") {
        let one_thread = Builder::new_current_thread().enable_time().build().unwrap();
        one_thread.block_on(timers::beside_short_work(&bench));
    }
    if wanted("socket") {
        let one_thread = Builder::new_current_thread().enable_all().build().unwrap();
        one_thread.block_on(socket::beside_random_work(&bench));
    }
    // Work that is still pending at exit would be logged as a fault.
    bench.device.synchronize().unwrap();
}
