//! A capture that is under way: the work that it has recorded, and the order of that work.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;

use super::foreign::Watched;
use super::memory::{Frontier, MemoryUse};
use super::recording::Recording;
use super::temporaries::ForeignUse;
use crate::backend::{Node, Opaque, Region, Work};
use crate::completion::{Place, Reporting, Source, Timeline};
use crate::device::Device;
use crate::device::allocation::{Allocation, Use};
use crate::device::state::DeviceState;
use crate::device::stream_state::StreamState;
use crate::error::{Error, Result};

pub(super) struct Capture {
    pub(super) device: Arc<DeviceState>,
    /// This timeline is failed from the start, so that awaiting a captured place returns an error.
    timeline: Arc<Timeline>,
    /// The nodes that each place on `timeline` stands for. Place 1 is at index 0.
    places: Vec<Frontier>,
    /// The nodes that each captured stream's next work must follow, by the stream's id.
    streams: FxHashMap<u64, BTreeSet<usize>>,
    pub(super) recording: Recording,
    pub(super) watched: Watched,
}

/// Memory that a foreign call has declared.
#[derive(Debug)]
pub(crate) struct DeclaredMemory<'a> {
    pub(crate) used: Use<'a>,
    own: Region,
    /// The memory that the call is given instead of `own`, and the capture in which that memory is
    /// valid.
    moved: Option<(Region, Identity)>,
}

/// Identifies a capture. No other capture can have the same identity while this value exists.
struct Identity(Arc<Timeline>);

impl std::fmt::Debug for Identity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a capture")
    }
}

impl<'a> DeclaredMemory<'a> {
    pub(super) fn in_place(used: Use<'a>, own: Region) -> Self {
        used.allocation.is_temporary.store(false, Relaxed);
        Self { used, own, moved: None }
    }

    /// Returns the memory that the foreign call must use.
    pub(crate) fn region(&self) -> Region {
        self.moved.as_ref().map_or(self.own, |(region, _)| *region)
    }

    /// Returns an error if the buffer was moved to memory that is valid only in a capture other
    /// than `current`.
    pub(super) fn check(&self, current: Option<&Capture>) -> Result<()> {
        let is_current =
            |it: &Identity| current.is_some_and(|now| Arc::ptr_eq(&now.timeline, &it.0));
        if self.moved.as_ref().is_none_or(|(_, capture)| is_current(capture)) {
            Ok(())
        } else {
            Err(Error::Capture { what: "take a `ForeignCall` out of a capture" })
        }
    }
}

/// The source of a capture's timeline. `is_captured` recognises captured places by this type.
struct Captured;

impl Source for Captured {
    fn has_passed(&self, _: u64) -> Result<bool> {
        Ok(true)
    }
}

pub(super) fn is_captured(place: &Place) -> bool {
    place.timeline.source::<Captured>().is_some()
}

impl Capture {
    pub(super) fn new(device: &Device, blocks: Vec<Arc<Allocation>>) -> Self {
        let timeline = Timeline::new(Reporting::Pushed, Arc::default());
        timeline.set_source(Captured);
        timeline.lose(Error::Capture { what: "wait for captured work, which has not run" });
        Self {
            device: Arc::clone(&device.inner().state),
            timeline,
            places: Vec::new(),
            streams: FxHashMap::default(),
            recording: Recording::new(blocks),
            watched: Watched::default(),
        }
    }

    pub(super) fn finish(self) -> Result<Recording> {
        let Self { watched, mut recording, .. } = self;
        watched.finish()?;
        recording.temporaries.finish(&mut recording.memory);
        Ok(recording)
    }

    pub(super) fn has(&self, stream: &StreamState) -> bool {
        self.streams.contains_key(&stream.id)
    }

    /// The recorded nodes that `uses` would race with.
    pub(super) fn hazards(&self, uses: &[Use<'_>]) -> Frontier {
        let hazards = |used: &Use<'_>| {
            Some(self.recording.memory.get(&Arc::as_ptr(used.allocation))?.hazards(used.writes()))
        };
        uses.iter().filter_map(hazards).flatten().collect()
    }

    /// Adds `stream` to the capture unless it is captured already, and makes its later work follow
    /// `nodes`.
    pub(super) fn join(&mut self, stream: &StreamState, nodes: Frontier) -> Result<()> {
        if !Arc::ptr_eq(&stream.device, &self.device) {
            return Err(Error::Capture { what: "bring a second device into a capture" });
        }
        self.watched.add(stream)?;
        let frontier = self.streams.entry(stream.id).or_default();
        for node in nodes {
            // The node's own predecessors are removed from the frontier, since the node implies
            // them. Otherwise, if a stream forks and joins repeatedly, each fork would get an edge
            // to every earlier fork.
            let implied = &self.recording.nodes[node].after;
            if implied.len() <= frontier.len() {
                implied.iter().for_each(|earlier| _ = frontier.remove(earlier))
            } else {
                frontier.retain(|earlier| implied.binary_search(earlier).is_err())
            }
            frontier.insert(node);
        }
        Ok(())
    }

    /// Returns a new place for the end of the work recorded on `stream`. The caller must have
    /// called `join` for the stream.
    pub(super) fn end(&mut self, stream: &StreamState) -> Place {
        self.places.push(self.streams[&stream.id].iter().copied().collect());
        Place::new(Arc::clone(&self.timeline), self.places.len() as u64)
    }

    /// Returns the nodes that `place` stands for, or `None` if `place` is not from this capture.
    pub(super) fn nodes_of(&self, place: &Place) -> Option<Frontier> {
        place.is_on(&self.timeline).then(|| self.places[place.number as usize - 1].clone())
    }

    /// Records `works` one after another on `stream`. The caller must have called `join` for the
    /// stream, with the hazards of `uses`.
    pub(super) fn record(
        &mut self,
        stream: &StreamState,
        works: impl IntoIterator<Item = Work<'static>>,
        uses: &[Use<'_>],
    ) -> Place {
        let recording = &mut self.recording;
        let end = self.streams.entry(stream.id).or_default();
        let first = recording.nodes.len();
        works.into_iter().for_each(|work| push(recording, stream.id, end, work));
        if recording.nodes.len() == first {
            return self.end(stream);
        }
        let last = recording.nodes.len() - 1;
        for (index, Use { allocation, access }) in uses.iter().enumerate() {
            // Relaxed is enough: a conflicting use can begin only after the caller's borrow ends.
            allocation.is_in_graph.store(true, Relaxed);
            let key = Arc::as_ptr(allocation);
            let known = recording.memory.entry(key);
            known
                .or_insert_with(|| MemoryUse::new(allocation, first, index))
                .add(stream.id, last, *access);
        }
        self.end(stream)
    }

    pub(super) fn declare<'a>(&mut self, used: Use<'a>, own: Region) -> DeclaredMemory<'a> {
        let Recording { nodes, memory, temporaries, .. } = &mut self.recording;
        let known = memory.get(&Arc::as_ptr(used.allocation));
        let start = known.map_or(nodes.len(), |known| known.life.start);
        let moved = temporaries.declare(used.allocation, start).map(|slot| {
            (own.moved(&used.allocation.whole(), &slot), Identity(Arc::clone(&self.timeline)))
        });
        DeclaredMemory { used, own, moved }
    }

    /// Records the work that the driver has `captured` from a foreign call.
    pub(super) fn record_foreign(
        &mut self,
        stream: &StreamState,
        memory: &[DeclaredMemory<'_>],
        captured: Option<Opaque>,
    ) -> Place {
        let node = self.recording.nodes.len();
        for it in memory.iter().filter(|it| it.moved.is_some() && captured.is_some()) {
            let used = ForeignUse { node, region: it.own, writes: it.used.writes() };
            self.recording.temporaries.note_foreign_use(it.used.allocation, used);
        }
        let (regions, uses): (_, Vec<_>) = memory.iter().map(|it| (it.own, it.used)).unzip();
        self.record(stream, captured.map(|captured| Work::Foreign { captured, regions }), &uses)
    }
}

/// Adds a node for `work` that follows the nodes in `end`, and makes that node the stream's new
/// `end`.
fn push(recording: &mut Recording, stream: u64, end: &mut BTreeSet<usize>, work: Work<'static>) {
    let after = std::mem::replace(end, [recording.nodes.len()].into()).into_iter().collect();
    recording.nodes.push(Node { work, after });
    recording.streams.push(stream);
}
