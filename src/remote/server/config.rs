//! A server's device, kernels and limits.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::backend::{Arg, LaunchConfig};
use crate::device::Device;
use crate::kernel::Kernel;
use crate::remote::wire::Welcome;
use crate::remote::{Token, wire};

type Check = dyn Fn(LaunchConfig, &[Arg]) -> Result<(), String> + Send + Sync;

/// A kernel whose launches are sound if `check` accepts them.
#[derive(Clone)]
pub(super) struct RegisteredKernel {
    pub(super) kernel: Kernel,
    pub(super) check: Arc<Check>,
}

impl fmt::Debug for RegisteredKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.kernel.fmt(f)
    }
}

#[derive(Clone, Debug)]
pub(super) struct Config {
    pub(super) device: Device,
    pub(super) kernels: Vec<RegisteredKernel>,
    pub(super) token: Option<Token>,
    pub(super) timeout: Duration,
    pub(super) clients: usize,
    pub(super) memory: usize,
    pub(super) streams: usize,
    pub(super) steps: usize,
}

impl Config {
    pub(super) fn welcome(&self, supports_timing: bool) -> Welcome {
        let describe = |RegisteredKernel { kernel, .. }: &RegisteredKernel| wire::Kernel {
            name: kernel.name().to_owned(),
            parameters: kernel.parameter_sizes().map(|sizes| wire::Parameters {
                sizes: sizes.into_iter().map(|size| size as u32).collect(),
            }),
            cooperative: kernel.limits().cooperative,
            cluster_blocks: kernel.limits().cluster_blocks,
        };
        Welcome {
            version: wire::VERSION,
            memory: self.memory as u64,
            streams: self.streams as u32,
            steps: self.steps as u32,
            supports_timing,
            kernels: self.kernels.iter().map(describe).collect(),
        }
    }
}
