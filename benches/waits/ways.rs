//! Each way of queueing work and waiting for it from a tokio task.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures::future::{BoxFuture, try_join_all};
use gpu_futures::cuda::CompletedExt;
use gpu_futures::{
    Buffer, Completion, Device, Kernel, LaunchConfig, PinnedBuffer, Result, Stream, WaitMode,
};

use super::bare::{Bare, Gpu};
use super::support::has_flag;
use super::work::{Job, Round, SOURCE, SPINS, THREE_BUFFERS, UPLOADS};

/// A stream of another crate. Its future queues the jobs at the first poll, and awaits them.
pub type PeerLane = Box<dyn Fn(Vec<Job>) -> BoxFuture<'static, ()> + Send + Sync>;
pub type Peer = fn(&Arc<Gpu>) -> PeerLane;

#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    Ours(WaitMode),
    /// `completed()` on a cudarc stream, which is the README's first example.
    Cudarc,
    /// `cuStreamSynchronize` on the worker: the floor.
    Blocking,
    /// `cuEventSynchronize` on the worker, for an event that makes the thread sleep.
    BlockingSyncEvent,
    /// An event, queried between calls of `yield_now`: the least that any wait on an event does.
    QueryAndYield,
    /// The task is told the work's length. It sleeps on the worker until shortly before the end,
    /// and then queries an event in a loop. No wait that sleeps can be more prompt.
    Informed,
    /// An event, queried between sleeps of 30 µs on the worker, with no yield. No wait that polls as
    /// often can cost less.
    SleepAndQuery,
    HostFunction,
    SpawnBlocking,
    SleepPoll,
    Peer,
}

impl Way {
    pub const DEFAULT: Self = Self::Ours(WaitMode::Adaptive);
    pub const POLL: Self = Self::Ours(WaitMode::Poll);
    pub const SPIN: Self = Self::Ours(WaitMode::Spin);

    pub fn name(self) -> String {
        match self {
            Self::Ours(mode) => format!("gpu-futures {mode:?}"),
            Self::Cudarc => "gpu-futures on cudarc".to_owned(),
            Self::Informed => "informed sleep".to_owned(),
            Self::SleepAndQuery => "sleep and query".to_owned(),
            Self::Blocking => "blocking".to_owned(),
            Self::BlockingSyncEvent => "BLOCKING_SYNC event".to_owned(),
            Self::QueryAndYield => "query and yield".to_owned(),
            Self::HostFunction => "host function".to_owned(),
            Self::SpawnBlocking => "spawn_blocking".to_owned(),
            Self::SleepPoll => "sleep poll".to_owned(),
            Self::Peer => "cuda-async".to_owned(),
        }
    }
}

/// What the crate's streams queue.
pub struct Loaded {
    spins: Vec<Kernel>,
    upload: Mutex<(Buffer<u8>, PinnedBuffer<u8>)>,
}

impl Loaded {
    /// Queues `job` on the current stream.
    fn queue(&self, job: Job) -> Completion {
        match job {
            Job::Spin { kernel, blocks, length } => {
                let config = LaunchConfig::new([blocks, 1, 1], [1; 3]);
                // SAFETY: the kernel takes one number and touches no memory.
                unsafe { self.spins[kernel].launch(config, (length.as_nanos() as u64,)) }
            }
            Job::Upload { bytes, .. } => {
                let (to, from) = &mut *self.upload.lock().unwrap();
                to.view_mut(..bytes).unwrap().copy_from(&from.view(..bytes).unwrap())
            }
        }
        .unwrap()
    }
}

pub struct Bench {
    pub device: Device,
    pub gpu: Arc<Gpu>,
    pub three_buffers: Kernel,
    loaded: Arc<Loaded>,
    peer: Option<Peer>,
}

impl Bench {
    pub async fn open(device: Device, peer: Option<Peer>) -> Result<Self> {
        let builders = SPINS.map(|name| Kernel::builder(name).cuda(SOURCE));
        let cubin = builders[0].compile(device.target()?).await?;
        let spins = try_join_all(builders.iter().map(|spin| spin.load(&device))).await.unwrap();
        let bytes = UPLOADS[UPLOADS.len() - 1];
        let upload = (Buffer::zeros(bytes).unwrap(), PinnedBuffer::zeros(bytes).await.unwrap());
        let loaded = Arc::new(Loaded { spins, upload: upload.into() });
        let three_buffers =
            Kernel::builder(THREE_BUFFERS).cuda(SOURCE).load(&device).await.unwrap();
        Ok(Self { device, gpu: Gpu::open(cubin.to_vec()), three_buffers, loaded, peer })
    }

    pub fn is_simulated(&self) -> bool {
        self.gpu.context.name().is_ok_and(|name| name == "clock driver")
    }

    /// Returns the default mode, the cudarc one-liner, `rivals` and the peer. Without `--targets`,
    /// all other ways replace `rivals`.
    pub fn ways(&self, rivals: &[Way]) -> Vec<Way> {
        let all = [
            Way::SPIN,
            Way::POLL,
            Way::Ours(WaitMode::Callback),
            Way::Blocking,
            Way::QueryAndYield,
            Way::Informed,
            Way::SleepAndQuery,
            Way::SpawnBlocking,
            Way::BlockingSyncEvent,
            Way::HostFunction,
            Way::SleepPoll,
        ];
        let others = if has_flag("--targets") { rivals } else { &all };
        [&[Way::DEFAULT, Way::Cudarc], others, self.peer.map(|_| Way::Peer).as_slice()].concat()
    }

    pub fn stream(&self, mode: WaitMode) -> Stream {
        Stream::builder(&self.device).wait_mode(mode).build().unwrap()
    }

    pub fn lane(&self, way: Way) -> Lane {
        match (way, self.peer) {
            (Way::Ours(mode), _) => Lane::Ours(Arc::clone(&self.loaded), self.stream(mode)),
            (Way::Peer, Some(peer)) => Lane::Peer(peer(&self.gpu)),
            _ => Lane::ByHand(way, self.gpu.stream()),
        }
    }
}

/// One stream, and one way of waiting for it.
pub enum Lane {
    Ours(Arc<Loaded>, Stream),
    ByHand(Way, Arc<Bare>),
    Peer(PeerLane),
}

impl Lane {
    pub async fn round_trip(&self, round: &Round) {
        match self {
            Self::Ours(loaded, stream) => {
                let queue = |&job: &Job| {
                    if round.is_estimated {
                        loaded.queue(job).with_estimate(job.length())
                    } else {
                        loaded.queue(job)
                    }
                };
                let last = stream.in_scope(|| round.jobs.iter().map(queue).reduce(|_, last| last));
                compute(round.meanwhile);
                last.unwrap().await.unwrap();
            }
            Self::Peer(lane) => {
                let mut done = lane(round.jobs.clone());
                if round.meanwhile.is_zero() || futures::poll!(&mut done).is_pending() {
                    compute(round.meanwhile);
                    done.await;
                }
            }
            Self::ByHand(way, stream) => {
                let end = Instant::now() + round.length();
                round.jobs.iter().for_each(|&job| stream.queue(job));
                compute(round.meanwhile);
                wait_by_hand(*way, stream, round, end).await;
            }
        }
    }
}

fn compute(time: Duration) {
    if !time.is_zero() {
        let start = Instant::now();
        while start.elapsed() < time {}
    }
}

/// Waits for `round`, which is queued on `stream` and cannot finish before `end`.
async fn wait_by_hand(way: Way, stream: &Arc<Bare>, round: &Round, end: Instant) {
    match way {
        Way::Cudarc if round.is_estimated => {
            stream.stream.completed().with_estimate(round.length()).await.unwrap();
        }
        Way::Cudarc => stream.stream.completed().await.unwrap(),
        Way::SleepAndQuery => {
            stream.record();
            set_timer_slack(1);
            while !stream.has_passed() {
                std::thread::sleep(Duration::from_micros(30));
            }
            set_timer_slack(0);
        }
        Way::Informed => {
            stream.record();
            // The margin covers Linux's timer slack and a wake-up, which is slower after a longer
            // sleep.
            let margin = Duration::from_micros(100) + round.length() / 64;
            std::thread::sleep(end.saturating_duration_since(Instant::now() + margin));
            while !stream.has_passed() {}
        }
        Way::QueryAndYield => {
            stream.record();
            while !stream.has_passed() {
                tokio::task::yield_now().await;
            }
        }
        Way::BlockingSyncEvent => stream.sleep_on_event(),
        Way::HostFunction => {
            let (sender, receiver) = tokio::sync::oneshot::channel();
            stream.call_back(Box::new(|| _ = sender.send(())));
            receiver.await.unwrap();
        }
        Way::SpawnBlocking => {
            let stream = Arc::clone(stream);
            tokio::task::spawn_blocking(move || stream.block()).await.unwrap();
        }
        Way::SleepPoll => {
            while !stream.is_idle() {
                tokio::time::sleep(Duration::from_micros(100)).await;
            }
        }
        _ => stream.block(),
    }
}

/// Sets by how much Linux may prolong this thread's sleeps. Zero restores the default of 50 µs.
fn set_timer_slack(_nanos: std::ffi::c_ulong) {
    #[cfg(target_os = "linux")]
    // SAFETY: this option takes a number, and changes only the calling thread's timers.
    unsafe {
        libc::prctl(libc::PR_SET_TIMERSLACK, _nanos);
    }
}
