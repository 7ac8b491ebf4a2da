//! Counting clients and the resources that they use.

use std::sync::Arc;

use parking_lot::Mutex;

/// The resources that all of a server's clients use. See [`Server::usage`](super::Server::usage).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Connected clients, and disconnected clients whose work is still running.
    pub clients: usize,
    /// The clients' streams.
    pub streams: usize,
    /// The clients' device memory in bytes.
    pub memory: usize,
}

/// One client's share of the [`Usage`]. Dropping the permit subtracts that share.
pub(super) struct ClientPermit {
    total: Arc<Mutex<Usage>>,
    own: Usage,
}

impl ClientPermit {
    pub(super) fn try_acquire(total: &Arc<Mutex<Usage>>, limit: usize) -> Option<Self> {
        let mut usage = total.lock();
        (usage.clients < limit).then(|| {
            usage.clients += 1;
            Self { total: Arc::clone(total), own: Usage::default() }
        })
    }

    pub(super) fn set_usage(&mut self, streams: usize, memory: usize) {
        let mut total = self.total.lock();
        total.streams = total.streams - self.own.streams + streams;
        // Limits may be set so high that their sum overflows.
        total.memory = total.memory.wrapping_sub(self.own.memory).wrapping_add(memory);
        self.own = Usage { streams, memory, ..self.own };
    }
}

impl Drop for ClientPermit {
    fn drop(&mut self) {
        self.set_usage(0, 0);
        self.total.lock().clients -= 1;
    }
}
