//! The log of work and waits on all devices, kept while a recorder runs.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use parking_lot::Mutex;
use smol_str::SmolStr;

use super::state::DeviceState;
use crate::backend::Timestamp;
use crate::completion::Place;

/// Identifies a stream without keeping the stream alive.
#[derive(Clone)]
pub(crate) struct Track {
    pub(crate) id: u64,
    pub(crate) title: Arc<str>,
    pub(crate) device: Arc<DeviceState>,
}

pub(crate) struct WorkEntry {
    pub(crate) track: Track,
    pub(crate) name: SmolStr,
    pub(crate) place: Place,
    pub(crate) submitted: Instant,
    /// The device's timestamps for the start and the end of the work.
    pub(crate) start: Arc<dyn Timestamp>,
    pub(crate) end: Arc<dyn Timestamp>,
}

pub(crate) enum Entry {
    Work(WorkEntry),
    /// A task or thread waited for a stream.
    HostWait {
        track: Track,
        start: Instant,
        end: Instant,
    },
    /// One stream waited for another. `from` is the awaited work and `to` is the waiting work, each
    /// as a stream id and a place number.
    StreamWait {
        from: (u64, u64),
        to: (u64, u64),
    },
}

pub(crate) struct TraceLog {
    pub(crate) started: Instant,
    pub(crate) entries: Vec<Entry>,
    capacity: usize,
    /// Whether entries were left out for lack of room.
    pub(crate) overflowed: bool,
}

static LOG: Mutex<Option<TraceLog>> = Mutex::new(None);
static IS_ON: AtomicBool = AtomicBool::new(false);

/// Starts a log of up to `capacity` entries. Returns `false` if a log is being kept already.
pub(crate) fn start(capacity: usize) -> bool {
    let mut log = LOG.lock();
    if log.is_some() {
        return false;
    }
    *log = Some(TraceLog {
        started: Instant::now(),
        entries: Vec::new(),
        capacity,
        overflowed: false,
    });
    IS_ON.store(true, Relaxed);
    true
}

pub(crate) fn stop() -> Option<TraceLog> {
    let mut log = LOG.lock();
    IS_ON.store(false, Relaxed);
    log.take()
}

#[inline]
pub(super) fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

pub(super) fn add(entry: Entry) {
    match &mut *LOG.lock() {
        Some(log) if log.entries.len() < log.capacity => log.entries.push(entry),
        Some(log) => {
            log.overflowed = true;
            // Stop recording device timestamps, which cost time and would be discarded.
            IS_ON.store(false, Relaxed);
        }
        None => {}
    }
}
