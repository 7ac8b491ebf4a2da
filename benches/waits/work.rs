//! The work that is waited for.

use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::support::option;

/// Kernels that run for as many nanoseconds as their first argument says.
pub const SOURCE: &str = r#"
__device__ unsigned long long now() {
#ifdef __CUDA_ARCH__
  unsigned long long time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
#else
  return clock64();
#endif
}

__device__ void pass(unsigned long long nanos) {
  if (nanos == 0) return;
  for (unsigned long long start = now(); now() - start < nanos;) {}
}

extern "C" __global__ void spin(unsigned long long nanos) { pass(nanos); }
extern "C" __global__ void spin_a(unsigned long long nanos) { pass(nanos); }
extern "C" __global__ void spin_b(unsigned long long nanos) { pass(nanos); }
extern "C" __global__ void spin_c(unsigned long long nanos) { pass(nanos); }
extern "C" __global__ void three_buffers(const float* a, const float* b, float* c) {}
"#;

pub const SPINS: [&str; 4] = ["spin", "spin_a", "spin_b", "spin_c"];
pub const THREE_BUFFERS: &str = "three_buffers";
/// The sizes of the uploads, which take about 0.16, 0.6 and 2.5 ms.
pub const UPLOADS: [usize; 3] = [8 << 20, 32 << 20, 128 << 20];
/// A prime, so that no measurement sees the same rounds twice in a row.
const ROUNDS: usize = 997;

#[derive(Clone, Copy)]
pub enum Job {
    /// `kernel` is an index into [`SPINS`].
    Spin { kernel: usize, blocks: u32, length: Duration },
    /// `length` is what a blocking wait measured.
    Upload { bytes: usize, length: Duration },
}

impl Job {
    /// All of these have one kernel and shape, so only the argument tells them apart.
    pub fn spin(micros: u64) -> Self {
        Self::Spin { kernel: 0, blocks: 1, length: Duration::from_micros(micros) }
    }

    pub fn length(&self) -> Duration {
        let (Self::Spin { length, .. } | Self::Upload { length, .. }) = self;
        *length
    }
}

/// What a task queues and then awaits.
#[derive(Clone, Default)]
pub struct Round {
    pub jobs: Vec<Job>,
    /// How long the task computes between the two.
    pub meanwhile: Duration,
    /// Whether the task tells the crate how long each job takes.
    pub is_estimated: bool,
}

impl Round {
    pub fn of(jobs: impl Into<Vec<Job>>) -> Self {
        Self { jobs: jobs.into(), ..Self::default() }
    }

    pub fn length(&self) -> Duration {
        self.jobs.iter().map(Job::length).sum()
    }
}

/// Returns a round whose length cannot be predicted.
pub fn random(rng: &mut StdRng) -> Round {
    Round::of([Job::spin(rng.random_range(200..5000))])
}

/// The rounds of each row, which repeat.
pub fn rows(uploads: &[Job]) -> Vec<(&'static str, Vec<Round>)> {
    let steady = [(1, 1, 100), (1, 8, 700), (2, 1, 300), (2, 8, 1500), (3, 1, 5000)];
    let steady = steady.map(|(kernel, blocks, micros)| Job::Spin {
        kernel,
        blocks,
        length: Duration::from_micros(micros),
    });
    let mixed = [&steady, uploads].concat();
    let pick = |rng: &mut StdRng| *mixed.choose(rng).unwrap();

    let in_turn = |micros: &[u64]| micros.iter().map(|&us| Round::of([Job::spin(us)])).collect();
    let drawn = |draw: &dyn Fn(&mut StdRng) -> Round| {
        let mut rng = StdRng::seed_from_u64(1);
        (0..ROUNDS).map(|_| draw(&mut rng)).collect()
    };
    let queued = |rng: &mut StdRng| {
        Round::of((0..rng.random_range(1..=8)).map(|_| pick(rng)).collect::<Vec<_>>())
    };
    let busy = |rng: &mut StdRng| {
        let round = Round::of([pick(rng)]);
        Round { meanwhile: round.length().mul_f64(rng.random_range(0.1..0.6)), ..round }
    };
    vec![
        ("empty", in_turn(&[0])),
        ("20 us", in_turn(&[20])),
        ("200 us", in_turn(&[200])),
        ("2 ms", in_turn(&[2000])),
        ("20 ms", in_turn(&[20_000])),
        ("20 us and 2 ms", in_turn(&[20, 2000])),
        ("2 ms ± 5%", drawn(&|rng| Round::of([Job::spin(rng.random_range(1900..=2100))]))),
        ("growing", in_turn(&Vec::from_iter((0..100).map(|round| 1000 + 2000 * round / 99)))),
        ("mixed", drawn(&|rng| Round::of([pick(rng)]))),
        ("mixed and queued", drawn(&queued)),
        ("mixed and busy meanwhile", drawn(&busy)),
        ("random", drawn(&random)),
        ("random with estimates", drawn(&|rng| Round { is_estimated: true, ..random(rng) })),
    ]
}

/// Whether a row runs: all do, unless `--row=` gives the start of a name.
pub fn is_row_wanted(name: &str) -> bool {
    option("--row").is_none_or(|start| name.starts_with(&start))
}
