//! Creating streams.

use super::Stream;
use crate::backend::{Priority, QueueOptions};
use crate::completion::WaitMode;
use crate::device::Device;
use crate::device::stream_state::{Settings, StreamState};
use crate::error::Result;

impl Stream {
    /// Creates a stream on `device`.
    pub fn new(device: &Device) -> Result<Self> {
        Self::builder(device).build()
    }

    /// Starts building a stream with a name, a priority or a wait mode.
    pub fn builder(device: &Device) -> StreamBuilder {
        StreamBuilder { device: device.clone(), settings: Settings::default() }
    }
}

/// The settings of new streams. See [`Stream::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct StreamBuilder {
    device: Device,
    settings: Settings,
}

impl StreamBuilder {
    /// Names the stream, for `Display` and for traces.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.settings.name = Some(name.into());
        self
    }

    /// Sets the stream's priority.
    pub fn priority(mut self, priority: Priority) -> Self {
        self.settings.priority = priority;
        self
    }

    /// Sets how tasks wait for the stream's work.
    pub fn wait_mode(mut self, mode: WaitMode) -> Self {
        self.settings.mode = mode;
        self
    }

    /// Creates a stream.
    ///
    /// On CUDA, the stream comes from a pool. Creating more than 70 streams at once, or more than 8
    /// of high priority, can block until running kernels end.
    pub fn build(&self) -> Result<Stream> {
        let inner = self.device.inner();
        let options = QueueOptions { priority: self.settings.priority, is_default: false };
        let queue = |progress| inner.state.backend.queue(options, progress);
        Ok(Stream::from_state(
            &self.device,
            StreamState::new(&inner.state, self.settings.clone(), queue)?,
        ))
    }
}
