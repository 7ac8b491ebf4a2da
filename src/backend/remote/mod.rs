//! A device that a server runs. It needs nothing but the public traits.

mod connection;
mod heap;
mod link;
mod pipe;
mod queue;
pub(crate) mod wire;
pub(crate) mod work;

use std::convert::Infallible;
use std::fmt::Display;
use std::sync::{Arc, OnceLock};

pub(crate) use connection::{Destination, root_cause};
use link::Link;
use queue::RemoteQueue;
use tokio::sync::oneshot;

use super::{
    Backend, Code, Function, LaunchLimits, Opaque, Priority, Progress, Queue, QueueOptions,
};
use crate::error::{Error, Result};

pub(crate) struct Remote {
    link: Arc<Link>,
    /// Dropping it ends the connection.
    _open: oneshot::Sender<Infallible>,
}

/// A kernel's place in the server's welcome.
struct KernelIndex(usize);

// SAFETY: pinned memory is `Memory::host`, there is no target, and the link is lost only once its
// thread has stopped touching memory.
unsafe impl Backend for Remote {
    fn queue(&self, options: QueueOptions, progress: Progress) -> Result<Box<dyn Queue>> {
        let (urgent, limit) = (options.priority == Priority::High, self.link.welcome.streams);
        let pipe = self.link.update(|state| state.open(progress, urgent, limit))?;
        Ok(Box::new(RemoteQueue { link: Arc::clone(&self.link), pipe }))
    }

    fn capacity(&self) -> usize {
        usize::try_from(self.link.welcome.memory).unwrap_or(usize::MAX)
    }

    fn load(&self, name: &str, _: Code<'_>) -> Result<Function> {
        let kernels = &self.link.welcome.kernels;
        let Some(index) = kernels.iter().position(|kernel| kernel.name == name) else {
            let names: Vec<_> = kernels.iter().map(|kernel| &kernel.name).collect();
            return Err(Error::unsupported(format!(
                "kernel {name:?}: its server offers {names:?}"
            )));
        };
        let parameters = kernels[index].parameters.as_ref();
        let sizes = parameters.map(|all| all.sizes.iter().map(|&size| size as usize).collect());
        Ok(Function::new(name, sizes, LaunchLimits::default(), KernelIndex(index)))
    }

    fn elapsed_ms(&self, start: &Opaque, end: &Opaque) -> Result<f32> {
        let time = |stamp: &Opaque| {
            let time = stamp.downcast_ref::<OnceLock<f64>>().and_then(OnceLock::get);
            time.copied().ok_or(Error::NotReady)
        };
        Ok((time(end)? - time(start)?) as f32)
    }
}

pub(crate) fn version_mismatch(server: impl Display, client: impl Display) -> String {
    format!(
        "the server speaks version {server} of the protocol and the client version {client}; \
         build both with the same release of gpu-futures"
    )
}
