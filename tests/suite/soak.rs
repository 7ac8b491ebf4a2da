//! Everything at once, from several threads, with a seed. `GPU_FUTURES_SOAK` sets the number of
//! operations.

use std::sync::Arc;
use std::time::Duration;

use gpu_futures::testing::{Gate, fault};
use gpu_futures::{
    Buffer, Error, Event, Kernel, LaunchConfig, PinnedBuffer, Result, Stream, current_stream,
};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::runtime::Builder;

use crate::support::{MODES, PATIENCE, Rig, cpu_stream, eventually, isolated, poll_once};

const THREADS: u64 = 3;
/// Each runtime is shut down after this many operations, with tasks still waiting.
const ROUND: u64 = 2000;
const LEN: usize = 64;
const SHARED: i32 = 1_000_000;

struct Worker {
    rng: StdRng,
    add: Kernel,
    streams: [Stream; 4],
    /// All threads read it.
    shared: Arc<Buffer<i32>>,
    /// Each with the value that all of its elements should have.
    buffers: [(Buffer<i32>, i32); 2],
}

impl Worker {
    async fn step(&mut self) -> Result<()> {
        let stream = self.streams[self.rng.random_range(0..4)].clone();
        let (_guard, value) = (stream.enter(), self.rng.random_range(0..1000));
        self.buffers.swap(0, self.rng.random_range(0..2));
        let [(to, expected), (from, source)] = &mut self.buffers;
        let config = LaunchConfig::for_len(LEN);
        match self.rng.random_range(0..100) {
            0..20 => (*expected, _) = (value, to.fill(value)?),
            20..35 => (*expected, _) = (*source, to.copy_from(from)?),
            35..55 => {
                let (input, base) =
                    if value % 2 == 0 { (&*from, *source) } else { (&*self.shared, SHARED) };
                // SAFETY: all buffers have `LEN` elements.
                unsafe { self.add.launch(config, (input, to, value, LEN as u32)) }?;
                *expected = base.wrapping_add(value);
            }
            55..65 => (*to, *expected) = (Buffer::full(LEN, value)?, value),
            65..70 => (*to, *expected) = (Buffer::from_slice(&[value; LEN]).await?, value),
            70..78 => assert_eq!(to.to_vec().await?, [*expected; LEN]),
            78..82 => {
                let mut pinned = PinnedBuffer::zeros(LEN).await?;
                pinned.copy_from(to)?;
                assert_eq!(*pinned.read().await?, [*expected; LEN]);
            }
            82..86 => {
                let event = Event::builder()
                    .wait_mode(MODES[value as usize % 4])
                    .timing(value < 100)
                    .build();
                event.record()?;
                self.streams[0].wait_event(&event)?;
                event.await?;
            }
            86..90 => drop(stream.launch_host(|| ())?),
            90..97 => {
                let (gate, shared) = (Gate::hold(&stream)?, Arc::clone(&self.shared));
                let task = stream.spawn(async move { shared.to_vec().await });
                tokio::task::yield_now().await;
                // The others are detached, and some meet the runtime's shutdown.
                if value % 2 == 0 {
                    task.abort();
                }
                drop(gate);
            }
            // Rare, since a leaked future keeps its stream's timeline for good.
            97 if value < 10 => {
                let (_gate, mut wait) = (Gate::hold(&stream)?, stream.completed());
                assert!(poll_once(&mut wait).is_pending());
                std::mem::forget(wait);
            }
            _ => {
                let doomed = cpu_stream(1);
                doomed.wait_stream(&stream)?;
                fault(&doomed)?;
                let copied = doomed.scope(async { Buffer::full(LEN, value)?.to_vec().await });
                assert!(matches!(copied.await, Err(Error::Fault { .. })));
            }
        }
        assert_eq!(current_stream()?, stream);
        stream.ready().await
    }
}

fn work(mut worker: Worker, operations: u64) {
    for round in 0..operations.div_ceil(ROUND) {
        let mut builder = if round % 2 == 0 {
            Builder::new_current_thread()
        } else {
            Builder::new_multi_thread()
        };
        let runtime = builder.worker_threads(2).enable_time().build().unwrap();
        let steps = runtime.spawn(async move {
            for _ in 0..ROUND {
                worker.step().await.unwrap();
            }
            worker
        });
        worker = runtime
            .block_on(async { tokio::time::timeout(PATIENCE, steps).await })
            .expect("a hang")
            .unwrap();
        runtime.shutdown_timeout(Duration::ZERO);
    }
}

#[tokio::test]
async fn a_seeded_soak_has_no_hang_wrong_value_or_growth() {
    let rig = Rig::new().await;
    if !isolated() {
        return;
    }
    let operations =
        std::env::var("GPU_FUTURES_SOAK").map_or(24_000, |count| count.trim().parse().unwrap());
    let (add, shared) = (rig.add_kernel().await, Arc::new(Buffer::full(LEN, SHARED).unwrap()));
    let threads = (0..THREADS).map(|seed| {
        let worker = Worker {
            rng: StdRng::seed_from_u64(seed),
            add: add.clone(),
            streams: MODES.map(|mode| rig.stream_in(mode)),
            shared: Arc::clone(&shared),
            buffers: [(); 2].map(|()| (Buffer::zeros(LEN).unwrap(), 0)),
        };
        std::thread::spawn(move || work(worker, operations / THREADS))
    });
    threads.collect::<Vec<_>>().into_iter().for_each(|thread| thread.join().unwrap());
    drop(shared);

    let stats = || [rig.device.memory_stats(), rig.device.pinned_stats()];
    eventually("all memory is released", || stats().iter().all(|stats| stats.in_use == 0)).await;
    assert!(stats().iter().all(|stats| stats.reserved < 1 << 20), "{:?}", stats());
}
