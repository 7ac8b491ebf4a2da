//! A device that a server runs. This back end uses only the public traits.

use std::convert::Infallible;
use std::sync::Arc;

use tokio::sync::oneshot;

use super::encode::Offered;
use super::queue::RemoteQueue;
use super::shared::Shared;
use crate::backend::{
    Backend, Function, LaunchLimits, LoadedModule, Loader, Priority, Progress, Queue, QueueOptions,
};
use crate::error::{Error, Result};
use crate::remote::wire;

pub(crate) struct Remote {
    pub(super) shared: Arc<Shared>,
    /// Dropping this sender ends the connection.
    pub(super) _open: oneshot::Sender<Infallible>,
}

// SAFETY: pinned memory is `Memory::host`, and the device is marked lost only
// after the connection's thread has stopped touching memory.
unsafe impl Backend for Remote {
    fn queue(&self, options: QueueOptions, progress: Progress) -> Result<Box<dyn Queue>> {
        let is_high = options.priority == Priority::High;
        let limit = self.shared.welcome.streams;
        let stream = self.shared.update(|state| state.open(progress, is_high, limit))?;
        Ok(Box::new(RemoteQueue { shared: Arc::clone(&self.shared), stream }))
    }

    fn capacity(&self) -> usize {
        usize::try_from(self.shared.welcome.memory).unwrap_or(usize::MAX)
    }

    fn loader(&self) -> Option<Loader<'_>> {
        Some(Loader::Preloaded(self))
    }
}

impl LoadedModule for Remote {
    fn function(&self, name: &str) -> Result<Function> {
        let kernels = &self.shared.welcome.kernels;
        let Some(index) = kernels.iter().position(|kernel| kernel.name == name) else {
            let names: Vec<_> = kernels.iter().map(|kernel| &kernel.name).collect();
            let what = format!("kernel {name:?}: the server offers {names:?}");
            return Err(Error::unsupported(what));
        };
        let parameters = kernels[index].parameters.as_ref();
        let sizes = parameters.map(|all| all.sizes.iter().map(|&size| size as usize).collect());
        // `declared_memory` stays off, because buffer addresses are made up by the client and mean
        // nothing on the server. `programmatic` stays off, because a server cannot trust a client
        // to use it only for kernels that execute `griddepcontrol.wait`.
        let wire::Kernel { cooperative, cluster_blocks, .. } = kernels[index];
        let limits = LaunchLimits { cooperative, cluster_blocks, ..LaunchLimits::default() };
        Ok(Function::new(name, sizes, limits, Offered(index)))
    }
}
