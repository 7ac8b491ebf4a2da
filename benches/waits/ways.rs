//! Each way of launching kernels and waiting for them from a tokio task.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use gpu_futures::{Device, Kernel, LaunchConfig, Stream, Target, WaitMode};

use super::bare::{Bare, Gpu, SPIN};
use super::model::{self, Model};

/// A stream of another crate, which launches `kernels` kernels of `nanos` each and awaits them.
pub type PeerLane = Box<dyn Fn(u64, usize) -> BoxFuture<'static, ()> + Send + Sync>;
pub type Peer = fn(&Arc<Gpu>) -> PeerLane;

#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    Ours(WaitMode),
    /// `cuStreamSynchronize` on the worker: the floor.
    Blocking,
    HostFunction,
    SpawnBlocking,
    SleepPoll,
    Peer,
}

impl Way {
    pub const DEFAULT: Self = Self::Ours(WaitMode::Adaptive);

    pub fn name(self) -> String {
        match self {
            Self::Ours(mode) => format!("gpu-futures {mode:?}"),
            Self::Blocking => "blocking".to_owned(),
            Self::HostFunction => "host function".to_owned(),
            Self::SpawnBlocking => "spawn_blocking".to_owned(),
            Self::SleepPoll => "sleep poll".to_owned(),
            Self::Peer => "cuda-async".to_owned(),
        }
    }
}

pub struct Bench {
    pub kernel: Kernel,
    pub gpu: Option<Arc<Gpu>>,
    peer: Option<Peer>,
}

impl Bench {
    pub async fn open(peer: Option<Peer>) -> Self {
        let (best, spin) = (Device::best().unwrap(), Kernel::builder("spin").cuda(SPIN));
        let (device, gpu) = match best.target().unwrap() {
            target @ Target::Cuda { .. } => {
                (best, Some(Gpu::open(spin.compile(target).await.unwrap().to_vec())))
            }
            _ => (Device::from_backend("model", Model).unwrap(), None),
        };
        let peer = peer.filter(|_| gpu.is_some());
        Self { kernel: spin.load(&device).await.unwrap(), gpu, peer }
    }

    pub fn ways(&self) -> Vec<Way> {
        let modes = [WaitMode::Adaptive, WaitMode::Spin, WaitMode::Poll, WaitMode::Callback];
        let by_hand = [Way::Blocking, Way::HostFunction, Way::SpawnBlocking, Way::SleepPoll];
        modes
            .map(Way::Ours)
            .into_iter()
            .chain(by_hand)
            .chain(self.peer.map(|_| Way::Peer))
            .collect()
    }

    pub fn bare(&self) -> Arc<dyn Bare> {
        self.gpu.as_ref().map_or_else(model::bare, Gpu::bare)
    }

    pub fn stream(&self, mode: WaitMode) -> Stream {
        Stream::builder(self.kernel.device()).wait_mode(mode).build().unwrap()
    }

    pub fn lane(&self, way: Way) -> Lane {
        match (way, self.peer.zip(self.gpu.as_ref())) {
            (Way::Ours(mode), _) => Lane::Ours(self.kernel.clone(), self.stream(mode)),
            (Way::Peer, Some((peer, gpu))) => Lane::Peer(peer(gpu)),
            _ => Lane::ByHand(way, self.bare()),
        }
    }
}

/// Queues one kernel of `nanos` on the current stream.
pub fn launch(kernel: &Kernel, nanos: u64) -> gpu_futures::Completion {
    // SAFETY: the kernel takes one number and touches no memory.
    unsafe { kernel.launch(LaunchConfig::new([1; 3], [1; 3]), (nanos,)) }.unwrap()
}

/// One stream, and one way of waiting for it.
pub enum Lane {
    Ours(Kernel, Stream),
    ByHand(Way, Arc<dyn Bare>),
    Peer(PeerLane),
}

impl Lane {
    pub async fn round_trip(&self, nanos: u64, kernels: usize) {
        match self {
            Self::Ours(kernel, stream) => {
                let last = stream.in_scope(|| {
                    (0..kernels).map(|_| launch(kernel, nanos)).reduce(|_, last| last)
                });
                last.unwrap().await.unwrap();
            }
            Self::Peer(lane) => lane(nanos, kernels).await,
            Self::ByHand(way, stream) => {
                (0..kernels).for_each(|_| stream.launch(nanos));
                wait_by_hand(*way, stream).await;
            }
        }
    }
}

async fn wait_by_hand(way: Way, stream: &Arc<dyn Bare>) {
    match way {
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
