//! A device that a server runs. This back end uses only the public traits.

use std::convert::Infallible;
use std::sync::{Arc, OnceLock};

use tokio::sync::oneshot;

use super::encode::Offered;
use super::queue::RemoteQueue;
use super::shared::Shared;
use crate::backend::{
    Backend, Code, Function, LaunchLimits, Opaque, Priority, Progress, Queue, QueueOptions,
};
use crate::error::{Error, Result};
use crate::remote::wire;

pub(crate) struct Remote {
    pub(super) shared: Arc<Shared>,
    /// Dropping this sender ends the connection.
    pub(super) _open: oneshot::Sender<Infallible>,
}

// SAFETY: pinned memory is `Memory::host`, there is no target, and the device is marked lost only
// after the connection's thread has stopped touching memory.
unsafe impl Backend for Remote {
    fn queue(&self, options: QueueOptions, progress: Progress) -> Result<Box<dyn Queue>> {
        let (is_high, limit) = (options.priority == Priority::High, self.shared.welcome.streams);
        let stream = self.shared.update(|state| state.open(progress, is_high, limit))?;
        Ok(Box::new(RemoteQueue { shared: Arc::clone(&self.shared), stream }))
    }

    fn capacity(&self) -> usize {
        usize::try_from(self.shared.welcome.memory).unwrap_or(usize::MAX)
    }

    fn load(&self, name: &str, _: Code<'_>) -> Result<Function> {
        let kernels = &self.shared.welcome.kernels;
        let Some(index) = kernels.iter().position(|kernel| kernel.name == name) else {
            let names: Vec<_> = kernels.iter().map(|kernel| &kernel.name).collect();
            let what = format!("kernel {name:?}: the server offers {names:?}");
            return Err(Error::unsupported(what));
        };
        let parameters = kernels[index].parameters.as_ref();
        let sizes = parameters.map(|all| all.sizes.iter().map(|&size| size as usize).collect());
        // Addresses here are the client's own, and a server cannot trust a client to launch only
        // kernels that wait as programmatic ones. So both stay off.
        let wire::Limits { operands, null_pointers, cooperative, cluster_blocks } =
            kernels[index].limits.unwrap_or_default();
        let limits =
            LaunchLimits { null_pointers, cooperative, cluster_blocks, ..LaunchLimits::default() };
        let most_operands = wire::MIN_OPERANDS.max(operands as usize);
        Ok(Function::new(name, sizes, limits, Offered { index, most_operands }))
    }

    fn elapsed_ms(&self, start: &Opaque, end: &Opaque) -> Result<f32> {
        let time = |stamp: &Opaque| {
            let time = stamp.downcast_ref::<OnceLock<f64>>().and_then(OnceLock::get);
            time.copied().ok_or(Error::NotReady)
        };
        Ok((time(end)? - time(start)?) as f32)
    }
}
