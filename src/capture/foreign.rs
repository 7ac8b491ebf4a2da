//! Watching a capture's streams for work that other libraries queue without a `ForeignCall`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::backend::{CaptureFailure, SharedQueue};
use crate::device::stream_state::StreamState;
use crate::error::{Error, Result};

#[derive(Default)]
pub(super) struct Watched {
    streams: BTreeMap<u64, Arc<StreamState>>,
    /// The first error. Any error fails the capture, because work may then be missing from the
    /// graph.
    failure: CaptureFailure,
}

impl Watched {
    /// Starts to watch `stream`, if other code can reach it.
    pub(super) fn add(&mut self, stream: &StreamState) -> Result<()> {
        let Some(queue) = stream.queue.shared() else {
            return Ok(());
        };
        if self.streams.contains_key(&stream.id) {
            return Ok(());
        }
        let submit_lock = stream.submit_lock.lock();
        let watched = queue.intercept(&self.failure);
        if watched.is_ok() {
            stream.watching_captures.fetch_add(1, Relaxed);
            let owned = StreamState::of(&stream.timeline).expect("the stream is borrowed");
            self.streams.insert(stream.id, owned);
        }
        drop(submit_lock);
        self.note(stream.device.note(watched))
    }

    /// Returns `result` unchanged. An error also fails the whole capture.
    pub(super) fn note<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| self.fail(error))
    }

    /// Fails the whole capture with `error`, unless it has failed already.
    pub(super) fn fail(&self, error: &Error) {
        self.failure.get_or_init(|| error.clone());
    }

    /// Stops watching, and returns the reason why the capture must fail, if there is one.
    pub(super) fn finish(self) -> Result<()> {
        let failure = Arc::clone(&self.failure);
        drop(self);
        failure.get().cloned().map_or(Ok(()), Err)
    }
}

pub(super) fn shared(stream: &StreamState) -> &dyn SharedQueue {
    stream.queue.shared().expect("other code can reach the stream")
}

impl Drop for Watched {
    fn drop(&mut self) {
        for stream in self.streams.values() {
            let _submit_lock = stream.submit_lock.lock();
            shared(stream).stop_intercepting(&self.failure);
            stream.watching_captures.fetch_sub(1, Relaxed);
        }
    }
}
