//! Having the driver capture what other libraries queue on a captured stream.
//!
//! The driver's capture is ended and begun again at each of the crate's own nodes, so that each run
//! of foreign work is one node between them.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{ArcRwLockWriteGuard, RawRwLock, RwLockReadGuard};

use crate::backend::{Opaque, SharedQueue};
use crate::device::stream_state::StreamState;
use crate::error::{Error, Result};

/// How long a thread waits for another's capture, whose closure might be waiting for that thread.
const PATIENCE: Duration = Duration::from_secs(10);
const BUSY: Error =
    Error::Capture { what: "use another library on a stream that another thread is capturing" };

pub(super) fn wait_for_captures(stream: &StreamState) -> Result<RwLockReadGuard<'_, ()>> {
    stream.foreign_lock.try_read_recursive_for(PATIENCE).ok_or(BUSY)
}

/// A stream whose driver's handle is left to the capture, while the crate's work goes on beside it.
struct Diverted {
    stream: Arc<StreamState>,
    is_capturing: bool,
    _lock: ArcRwLockWriteGuard<RawRwLock, ()>,
}

impl Diverted {
    fn new(stream: Arc<StreamState>) -> Result<Self> {
        let _lock = stream.foreign_lock.try_write_arc_for(PATIENCE).ok_or(BUSY)?;
        let submit_lock = stream.submit_lock.lock();
        stream.device.note(shared(&stream).divert())?;
        drop(submit_lock);
        Ok(Self { stream, is_capturing: false, _lock })
    }

    fn begin(&mut self) -> Result<()> {
        if !self.is_capturing {
            self.stream.device.note(shared(&self.stream).begin_capture())?;
            self.is_capturing = true;
        }
        Ok(())
    }

    fn end(&mut self) -> Result<Option<Opaque>> {
        match std::mem::take(&mut self.is_capturing) {
            true => self.stream.device.note(shared(&self.stream).end_capture()),
            false => Ok(None),
        }
    }
}

fn shared(stream: &StreamState) -> &dyn SharedQueue {
    stream.queue.as_shared().expect("only shared queues are diverted")
}

pub(super) struct ForeignCaptures {
    default_stream: Arc<StreamState>,
    streams: Vec<Diverted>,
    /// Work may be missing after any error, so the first one fails the whole capture.
    failure: Option<Error>,
}

impl ForeignCaptures {
    pub(super) fn new(default_stream: Arc<StreamState>) -> Self {
        Self { default_stream, streams: Vec::new(), failure: None }
    }

    /// Captures other libraries' work on `stream` from now on, if they can reach it.
    pub(super) fn begin(&mut self, stream: &StreamState) -> Result<()> {
        let Some(queue) = stream.queue.as_shared().filter(|queue| queue.is_lent()) else {
            return Ok(());
        };
        if self.find(stream.id).is_some_and(|diverted| diverted.is_capturing) {
            return Ok(());
        }
        let mut begin = || {
            if queue.blocks_default_stream()? {
                self.divert(Arc::clone(&self.default_stream))?;
            }
            self.divert(StreamState::of(&stream.timeline).expect("it is borrowed"))?.begin()
        };
        let begun = begin();
        self.note(begun)
    }

    pub(super) fn has(&self, stream: &StreamState) -> bool {
        self.streams.iter().any(|diverted| diverted.stream.id == stream.id)
    }

    fn find(&mut self, id: u64) -> Option<&mut Diverted> {
        self.streams.iter_mut().find(|diverted| diverted.stream.id == id)
    }

    fn divert(&mut self, stream: Arc<StreamState>) -> Result<&mut Diverted> {
        let id = stream.id;
        if self.find(id).is_none() {
            self.streams.push(Diverted::new(stream)?);
        }
        Ok(self.find(id).expect("it was added"))
    }

    /// What other libraries have queued on a stream since this was last asked.
    pub(super) fn take(&mut self, id: u64) -> Result<Option<Opaque>> {
        let Some(diverted) = self.find(id).filter(|diverted| diverted.is_capturing) else {
            return Ok(None);
        };
        // Begun again after an error too, so that none of the closure's work runs.
        let (captured, begun) = (diverted.end(), diverted.begin());
        self.note(captured.and_then(|captured| begun.map(|()| captured)))
    }

    /// Ends all of the driver's captures, and returns the last work of each stream.
    pub(super) fn finish(mut self) -> Result<Vec<(u64, Opaque)>> {
        let end = |it: &mut Diverted| Some(it.end().transpose()?.map(|work| (it.stream.id, work)));
        let last: Result<_> = self.streams.iter_mut().filter_map(end).collect();
        self.failure.take().map_or(last, Err)
    }

    fn note<T>(&mut self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| _ = self.failure.get_or_insert_with(|| error.clone()))
    }
}

impl Drop for ForeignCaptures {
    fn drop(&mut self) {
        // The default stream can be restored only once no other stream is capturing.
        self.streams.iter_mut().for_each(|diverted| _ = diverted.end());
        for Diverted { stream, .. } in &self.streams {
            let _submit_lock = stream.submit_lock.lock();
            shared(stream).restore();
        }
    }
}
