//! Which work is certain to come before which, and the report of a missing wait.
//!
//! Each piece of work has a vector clock. It inherits the clocks of the work that its stream waited
//! for, and of the work that the host knew to be over when it was queued. Two pieces of work conflict
//! if neither clock covers the other, and one writes a byte that the other uses. The check does not
//! depend on which of the two ran first. It cannot see what the host does with a signal, such as a
//! callback, so it assumes that the host has waited for each signal that has been given.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use gpu_futures_ptx::Footprint;

use crate::report::{is_new, undefined};
use crate::world::{Handle, World};

/// The history keeps at most this many pieces of work, and this many of their ranges in all.
const MOST_RECORDS: usize = 1024;
const MOST_RANGES: usize = 1 << 20;

/// For each stream's slot, how many of the stream's operations are known to be over.
#[derive(Clone, Default)]
pub struct Clock(Vec<u64>);

/// One operation of one stream.
#[derive(Clone, Copy)]
pub struct Stamp {
    pub slot: usize,
    pub count: u64,
}

impl Clock {
    pub fn join(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(ours, &theirs)| *ours = theirs.max(*ours));
    }

    pub fn add(&mut self, Stamp { slot, count }: Stamp) {
        self.0.resize(self.0.len().max(slot + 1), 0);
        self.0[slot] = count;
    }

    fn covers(&self, stamp: Stamp) -> bool {
        self.0.get(stamp.slot).copied().unwrap_or(0) >= stamp.count
    }
}

/// A place in a stream's work.
#[derive(Clone)]
pub struct Point {
    /// This is set, to the stream's clock, when the last operation before the place ends.
    pub end: Arc<OnceLock<Clock>>,
    /// The work that was already over when the stream was asked to wait for that work.
    pub given: Clock,
}

impl Default for Point {
    fn default() -> Self {
        Self { end: Arc::new(Clock::default().into()), given: Clock::default() }
    }
}

impl Point {
    pub fn has_passed(&self) -> bool {
        self.end.get().is_some()
    }

    /// Returns the work that is over because this place has passed.
    pub fn clock(&self) -> Clock {
        let mut clock = self.given.clone();
        self.end.get().into_iter().for_each(|end| clock.join(end));
        clock
    }
}

#[derive(Default)]
pub struct Order {
    /// The work that the host may know to be over. The host's threads count as one.
    pub host: Clock,
    slots: usize,
    /// The last operation of each stream that is gone.
    retired: Vec<Stamp>,
    history: VecDeque<Record>,
    ranges: usize,
}

/// A piece of work that has ended.
struct Record {
    stamp: Stamp,
    name: String,
    stream: String,
    footprint: Footprint,
}

impl Record {
    fn ranges(&self) -> usize {
        let Footprint { reads, writes, updates, .. } = &self.footprint;
        reads.len() + writes.len() + updates.len()
    }

    /// Returns the first byte at which the two conflict, and what each does to it.
    fn conflict(&self, other: &Self) -> Option<(u64, [&'static str; 2])> {
        let (ours, theirs) = (&self.footprint, &other.footprint);
        let pairs = [
            (&ours.writes, &theirs.reads, ["writes", "reads"]),
            (&ours.reads, &theirs.writes, ["reads", "writes"]),
            (&ours.writes, &theirs.writes, ["writes", "writes"]),
            (&ours.updates, &theirs.reads, ["updates", "reads"]),
            (&ours.reads, &theirs.updates, ["reads", "updates"]),
            (&ours.updates, &theirs.writes, ["updates", "writes"]),
            (&ours.writes, &theirs.updates, ["writes", "updates"]),
        ];
        pairs.into_iter().find_map(|(ours, theirs, verbs)| Some((overlap(ours, theirs)?, verbs)))
    }
}

/// Returns the first byte that is in both of two sorted lists.
fn overlap(some: &[Range<u64>], others: &[Range<u64>]) -> Option<u64> {
    let (short, long) = if some.len() < others.len() { (some, others) } else { (others, some) };
    short.iter().find_map(|range| {
        let next = long.get(long.partition_point(|other| other.end <= range.start))?;
        (next.start < range.end).then(|| next.start.max(range.start))
    })
}

impl Order {
    pub fn tell_host(&mut self, clock: &Clock) {
        self.host.join(clock);
    }

    /// Returns a slot for a new stream. A slot is used again once all new work comes after its work,
    /// which keeps clocks short.
    pub fn new_slot(&mut self) -> Stamp {
        match self.retired.iter().position(|&stamp| self.host.covers(stamp)) {
            Some(index) => self.retired.swap_remove(index),
            None => {
                self.slots += 1;
                Stamp { slot: self.slots - 1, count: 0 }
            }
        }
    }

    pub fn retire(&mut self, last: Stamp) {
        self.retired.push(last);
    }

    /// Forgets the accesses to `gone`, since another allocation may get those addresses.
    pub fn forget(&mut self, gone: Range<u64>) {
        for record in &mut self.history {
            let Footprint { reads, writes, updates, .. } = &mut record.footprint;
            for ranges in [reads, writes, updates] {
                let first = ranges.partition_point(|range| range.end <= gone.start);
                let end = ranges.partition_point(|range| range.start < gone.end);
                self.ranges -= ranges.drain(first..end).len();
            }
        }
    }

    fn remember(&mut self, record: Record) {
        self.ranges += record.ranges();
        self.history.push_back(record);
        while self.history.len() > MOST_RECORDS || self.ranges > MOST_RANGES {
            self.ranges -= self.history.pop_front().map_or(0, |oldest| oldest.ranges());
        }
    }
}

impl World {
    /// Notes that the host can tell that a stream has come as far as its running operation.
    pub fn signal_host(&mut self, stream: Handle) {
        self.order.host.join(&self.streams.0[&stream].clock);
    }

    /// Notes that a stream's running operation may have waited for the host.
    pub fn follow_host(&mut self, stream: Handle) {
        self.streams.0.entry(stream).and_modify(|stream| stream.clock.join(&self.order.host));
    }

    /// Notes that a stream's running operation may have waited for any work that has begun.
    pub fn follow_all(&mut self, stream: Handle) {
        let mut all = self.order.host.clone();
        self.streams.0.values().for_each(|other| all.join(&other.clock));
        self.order.retired.iter().for_each(|&last| all.add(last));
        self.streams.0.entry(stream).and_modify(|stream| stream.clock.join(&all));
    }

    /// Checks what a stream's running operation has accessed against the work of other streams.
    pub fn note_access(&mut self, stream: Handle, name: &str, mut footprint: Footprint) {
        // After a fault a stream skips its waits, so the order of its work means nothing.
        if self.healthy(self.streams.0[&stream].context).is_err() {
            return;
        }
        let flags = std::mem::take(&mut footprint.flags);
        if flags
            .iter()
            .chain(&footprint.updates)
            .any(|range| self.heap.is_on_host(range.start as usize))
        {
            // The kernel may have exchanged a flag with the host.
            self.follow_host(stream);
            self.signal_host(stream);
        }
        let stream = &self.streams.0[&stream];
        let (stamp, name) = (stream.stamp, name.to_owned());
        let new = Record { stamp, name, stream: stream.name.clone(), footprint };
        for old in self.order.history.iter().filter(|old| !stream.clock.covers(old.stamp)) {
            let Some((address, [old_verb, new_verb])) = old.conflict(&new) else { continue };
            let mut names = [&old.name, &new.name];
            names.sort();
            if is_new(&format!("{names:?}")) {
                let place = self.heap.describe(address as usize);
                undefined(format!(
                    "missing wait between streams, at {place}\n  \
                     {} {old_verb} it on {}\n  {} {new_verb} it on {}",
                    old.name, old.stream, new.name, new.stream
                ));
            }
        }
        self.order.remember(new);
    }
}
