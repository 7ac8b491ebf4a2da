//! Making a stream fail.

use std::any::Any;

use crate::backend::host::HostQueue;
use crate::error::{Error, Result};
use crate::stream::Stream;
use crate::submit::Submission;

/// Queues a fault on a stream of the CPU device or the emulator, as if a kernel had failed there.
/// Later work on the stream fails with [`Error::Fault`] until that is cleared, as does that of
/// streams which wait for it.
///
/// # Errors
///
/// [`Error::Unsupported`] on any other device, where a fault would end the whole process's use
/// of it.
pub fn fault(stream: &Stream) -> Result<()> {
    Submission::begin(stream.state())?.queue(|queue| {
        let queue = (queue as &dyn Any).downcast_ref::<HostQueue>();
        let queue = queue.ok_or_else(|| Error::unsupported("injected faults; use a CPU stream"))?;
        queue.fault("a fault was injected by `testing::fault`");
        Ok(())
    })
}
