//! Making a stream fail.

use std::any::Any;

use crate::backend::host::HostQueue;
use crate::error::{Error, Result};
use crate::stream::Stream;
use crate::submit::Submission;

/// Queues a fault on a stream of the CPU device or the emulator, as if a kernel had failed there.
/// Later work on the stream fails with [`Error::Fault`] until the fault is cleared. So does the
/// later work of streams that wait for this stream.
///
/// # Errors
///
/// [`Error::Unsupported`] on any other device, where a fault would make the device unusable for the
/// whole process.
pub fn fault(stream: &Stream) -> Result<()> {
    Submission::begin(stream.state())?.queue(|queue| {
        let queue = (queue as &dyn Any).downcast_ref::<HostQueue>();
        let queue = queue.ok_or_else(|| Error::unsupported("injected faults; use a CPU stream"))?;
        queue.fault("a fault was injected by `testing::fault`");
        Ok(())
    })
}
