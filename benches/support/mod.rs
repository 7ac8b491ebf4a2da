//! What the benchmarks share. They compare within one run, since absolute times move between runs.

#![allow(dead_code, reason = "each benchmark uses its own part")]

use std::time::{Duration, Instant};

use cpu_time::ProcessTime;

/// Whether a section runs: all do, unless some are named on the command line.
pub fn wanted(section: &str) -> bool {
    let mut names = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).peekable();
    names.peek().is_none() || names.any(|name| name == section)
}

pub fn has_flag(flag: &str) -> bool {
    std::env::args().any(|arg| arg == flag)
}

/// The value of an argument such as `--name=value`.
pub fn option(name: &str) -> Option<String> {
    std::env::args().find_map(|arg| Some(arg.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
}

/// How many rounds to run. `--short` leaves a quarter.
pub fn rounds(full: usize) -> usize {
    if has_flag("--short") { full.div_ceil(4) } else { full }
}

/// The size of a job that is meant for a GPU. The stand-in driver only shows that it runs.
pub fn size(full: usize) -> usize {
    if std::env::var_os("GPU_EMULATE").is_some() { full.div_ceil(32) } else { full }
}

/// The value below which a share `q` of `samples` lie.
pub fn quantile(samples: &mut [f64], q: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[((samples.len() - 1) as f64 * q).round() as usize]
}

pub fn micros(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}

/// The median seconds of some [`rounds`] of `f`, after one to warm up.
pub async fn median_seconds(full_rounds: usize, mut f: impl AsyncFnMut()) -> f64 {
    f().await;
    let rounds = rounds(full_rounds);
    let mut samples = Vec::with_capacity(rounds);
    for _ in 0..rounds {
        let start = Instant::now();
        f().await;
        samples.push(start.elapsed().as_secs_f64());
    }
    quantile(&mut samples, 0.5)
}

/// Measures how many cores the whole process keeps busy.
pub struct Meter(Instant, ProcessTime);

impl Meter {
    pub fn start() -> Self {
        Self(Instant::now(), ProcessTime::now())
    }

    pub fn seconds(&self) -> f64 {
        self.0.elapsed().as_secs_f64()
    }

    pub fn cores(&self) -> f64 {
        self.1.elapsed().as_secs_f64() / self.seconds()
    }
}

pub enum Goal {
    AtMost(f64),
    AtLeast(f64),
}

/// Prints a figure beside its target.
pub fn report(what: &str, value: f64, goal: Goal) {
    let (sign, bound, met) = match goal {
        Goal::AtMost(bound) => ("<=", bound, value <= bound),
        Goal::AtLeast(bound) => (">=", bound, value >= bound),
    };
    println!(
        "{what:<72} {value:>9.3}  target {sign} {bound:<5} {}",
        if met { "met" } else { "MISSED" }
    );
}

/// Prints a figure that has no target.
pub fn note(what: &str, value: f64) {
    println!("{what:<72} {value:>9.3}  no target");
}
