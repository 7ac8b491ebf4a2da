//! What happened on all devices, kept while a recorder runs.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use parking_lot::Mutex;
use smol_str::SmolStr;

use super::lane::Lane;
use super::roster::Roster;
use crate::backend::Opaque;
use crate::completion::Place;

/// A stream, named without keeping it out of its pool.
#[derive(Clone)]
pub(crate) struct Track {
    pub(crate) id: u64,
    pub(crate) title: Arc<str>,
    pub(crate) roster: Arc<Roster>,
}

impl Track {
    pub(super) fn of(lane: &Lane) -> Self {
        Self { id: lane.id, title: Arc::clone(&lane.title), roster: Arc::clone(&lane.roster) }
    }
}

pub(crate) struct WorkEntry {
    pub(crate) track: Track,
    pub(crate) name: SmolStr,
    pub(crate) place: Place,
    pub(crate) submitted: Instant,
    /// The device's timestamps.
    pub(crate) start: Opaque,
    pub(crate) end: Opaque,
}

pub(crate) enum Entry {
    Work(WorkEntry),
    /// A task or thread waited for a stream.
    HostWait {
        track: Track,
        start: Instant,
        end: Instant,
    },
    /// One stream waited for another. Each end is a lane's id and a place on it.
    StreamWait {
        from: (u64, u64),
        to: (u64, u64),
    },
}

pub(crate) struct Journal {
    pub(crate) started: Instant,
    pub(crate) entries: Vec<Entry>,
    capacity: usize,
    /// Whether entries were left out for lack of room.
    pub(crate) overflowed: bool,
}

static JOURNAL: Mutex<Option<Journal>> = Mutex::new(None);
static IS_ON: AtomicBool = AtomicBool::new(false);

/// Returns `false` if a journal is being kept already.
pub(crate) fn start(capacity: usize) -> bool {
    let mut journal = JOURNAL.lock();
    if journal.is_some() {
        return false;
    }
    *journal =
        Some(Journal { started: Instant::now(), entries: Vec::new(), capacity, overflowed: false });
    IS_ON.store(true, Relaxed);
    true
}

pub(crate) fn stop() -> Option<Journal> {
    let mut journal = JOURNAL.lock();
    IS_ON.store(false, Relaxed);
    journal.take()
}

#[inline]
pub(super) fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

pub(super) fn add(entry: Entry) {
    match &mut *JOURNAL.lock() {
        Some(journal) if journal.entries.len() < journal.capacity => journal.entries.push(entry),
        Some(journal) => {
            journal.overflowed = true;
            // So that the device stops paying for timestamps that would be thrown away.
            IS_ON.store(false, Relaxed);
        }
        None => {}
    }
}
