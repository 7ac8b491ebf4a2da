//! What a server offers to each client, and how much of it is taken.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::Token;
use crate::backend::remote::wire::{self, Welcome};
use crate::backend::{Arg, LaunchConfig};
use crate::device::Device;
use crate::kernel::Kernel;

type Check = dyn Fn(LaunchConfig, &[Arg]) -> Result<(), String> + Send + Sync;

/// A kernel whose launches are sound if `check` accepts them.
#[derive(Clone)]
pub(super) struct Offered {
    pub(super) kernel: Kernel,
    pub(super) check: Arc<Check>,
}

impl fmt::Debug for Offered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.kernel.fmt(f)
    }
}

#[derive(Clone, Debug)]
pub(super) struct Offer {
    pub(super) device: Device,
    pub(super) kernels: Vec<Offered>,
    pub(super) token: Option<Token>,
    pub(super) timeout: Duration,
    pub(super) clients: usize,
    pub(super) memory: usize,
    pub(super) streams: usize,
    pub(super) steps: usize,
}

impl Offer {
    pub(super) fn welcome(&self, keeps_time: bool) -> Welcome {
        let describe = |Offered { kernel, .. }: &Offered| wire::Kernel {
            name: kernel.name().to_owned(),
            parameters: kernel.parameter_sizes().map(|sizes| wire::Parameters {
                sizes: sizes.into_iter().map(|size| size as u32).collect(),
            }),
        };
        Welcome {
            version: wire::VERSION,
            memory: self.memory as u64,
            streams: self.streams as u32,
            steps: self.steps as u32,
            keeps_time,
            kernels: self.kernels.iter().map(describe).collect(),
        }
    }
}

/// What a server's clients hold between them. See [`Server::usage`](super::Server::usage).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Connected clients, and those who have left while their work is still running.
    pub clients: usize,
    /// Their streams.
    pub streams: usize,
    /// Their device memory in bytes.
    pub memory: usize,
}

/// A client's part of the usage, which is given back when this is dropped.
pub(super) struct Seat {
    total: Arc<Mutex<Usage>>,
    own: Usage,
}

impl Seat {
    pub(super) fn take(total: &Arc<Mutex<Usage>>, limit: usize) -> Option<Self> {
        let mut usage = total.lock();
        (usage.clients < limit).then(|| {
            usage.clients += 1;
            Self { total: Arc::clone(total), own: Usage::default() }
        })
    }

    pub(super) fn hold(&mut self, streams: usize, memory: usize) {
        let mut total = self.total.lock();
        total.streams = total.streams - self.own.streams + streams;
        // Limits may be set so high that their sum overflows.
        total.memory = total.memory.wrapping_sub(self.own.memory).wrapping_add(memory);
        self.own = Usage { streams, memory, ..self.own };
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.hold(0, 0);
        self.total.lock().clients -= 1;
    }
}
