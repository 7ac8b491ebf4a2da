//! This thread's capture: the work that it has recorded, and the order of that work.
//!
//! A capture lives above the back ends and belongs to one thread. No real queue ever enters a
//! driver's capture mode, so other threads go on using the same streams.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;

use crate::backend::{Node, Work};
use crate::completion::{Place, Reporting, Source, Timeline};
use crate::device::allocation::{Allocation, Use};
use crate::device::state::DeviceState;
use crate::device::stream_state::StreamState;
use crate::device::uses::Access;
use crate::error::{Error, Result};

thread_local! {
    /// It has no destructor, so it can be used from the destructors of other thread-locals.
    static CAPTURE: RefCell<ManuallyDrop<Option<Box<Capture>>>> =
        const { RefCell::new(ManuallyDrop::new(None)) };
}

/// The nodes that the next work must follow.
type Frontier = Vec<usize>;

struct Capture {
    device: Arc<DeviceState>,
    /// Failed from the start, so that awaiting a captured place is an error.
    timeline: Arc<Timeline>,
    /// The nodes that each place on `timeline` stands for, from place 1.
    places: Vec<Frontier>,
    /// The root stream and its forks, by id.
    streams: FxHashMap<u64, Frontier>,
    nodes: Vec<Node>,
    memory: BTreeMap<*const Allocation, MemoryUse>,
    /// During [`all_or_nothing`], the entries of `memory` as they were before each change.
    undo: Option<Vec<(*const Allocation, Option<MemoryUse>)>>,
}

/// How the recorded work uses one allocation. A graph keeps the allocation alive through this.
#[derive(Clone)]
pub(crate) struct MemoryUse {
    allocation: Arc<Allocation>,
    /// The nodes that end the last write.
    write: Frontier,
    /// The nodes that end each stream's last read since that write.
    reads: BTreeMap<u64, Frontier>,
    is_written: bool,
    /// Whether the graph reads some of what the allocation held before the graph ran.
    is_input: bool,
    /// The graph overwrites the bytes up to this one.
    overwritten: usize,
}

impl MemoryUse {
    fn new(allocation: &Arc<Allocation>) -> Self {
        let (write, reads, is_written, is_input, overwritten) = Default::default();
        Self { allocation: Arc::clone(allocation), write, reads, is_written, is_input, overwritten }
    }

    fn add(&mut self, stream: &StreamState, end: &Frontier, access: Access) {
        if access.writes() {
            (self.is_written, self.write) = (true, end.clone());
            self.reads.clear();
        } else {
            self.reads.insert(stream.id, end.clone());
        }
        match access {
            Access::Overwrite { start, end } if start <= self.overwritten => {
                self.overwritten = self.overwritten.max(end);
            }
            Access::Overwrite { .. } => {}
            Access::Read | Access::Update => {
                self.is_input |= self.overwritten < self.allocation.bytes
            }
        }
    }

    /// All of the graph's uses of the allocation, as one.
    pub(crate) fn as_use(&self) -> Use<'_> {
        let access = match (self.is_written, self.is_input) {
            (false, _) => Access::Read,
            (true, true) => Access::Update,
            (true, false) => Access::Overwrite { start: 0, end: self.overwritten },
        };
        Use { allocation: &self.allocation, access }
    }
}

/// The source of a capture's timeline, by which captured places are recognised.
struct Captured;

impl Source for Captured {
    fn has_passed(&self, _: u64) -> Result<bool> {
        Ok(true)
    }
}

impl Capture {
    /// Makes `stream` a fork unless it is captured already, and orders it behind `nodes`.
    fn join(&mut self, stream: &StreamState, nodes: Frontier) -> Result<&mut Frontier> {
        if !Arc::ptr_eq(&stream.device, &self.device) {
            return Err(Error::Capture { what: "bring a second device into a capture" });
        }
        let frontier = self.streams.entry(stream.id).or_default();
        frontier.extend(nodes);
        frontier.sort_unstable();
        frontier.dedup();
        Ok(frontier)
    }

    fn place(&mut self, frontier: Frontier) -> Place {
        self.places.push(frontier);
        Place { timeline: Arc::clone(&self.timeline), number: self.places.len() as u64 }
    }

    /// The recorded nodes that `uses` would race with.
    fn hazards(&self, uses: &[Use<'_>]) -> Frontier {
        let mut nodes = Vec::new();
        for used in uses {
            let Some(known) = self.memory.get(&Arc::as_ptr(used.allocation)) else { continue };
            match used.writes() && !known.reads.is_empty() {
                true => nodes.extend(known.reads.values().flatten()),
                false => nodes.extend(&known.write),
            }
        }
        nodes
    }
}

#[inline]
fn with<R>(f: impl FnOnce(&mut Capture) -> R) -> Option<R> {
    CAPTURE.with_borrow_mut(|capture| capture.as_deref_mut().map(f))
}

/// Runs `f` with `capture` as this thread's, and restores the earlier one even if `f` panics.
fn scope<R>(capture: Option<Box<Capture>>, f: impl FnOnce() -> R) -> R {
    struct Restore(Option<Box<Capture>>);

    impl Drop for Restore {
        fn drop(&mut self) {
            CAPTURE.with_borrow_mut(|current| std::mem::swap(&mut **current, &mut self.0));
        }
    }

    let _restore = Restore(ManuallyDrop::into_inner(CAPTURE.replace(ManuallyDrop::new(capture))));
    f()
}

/// Captures what `f` queues on `root` and its forks.
pub(crate) fn run(
    root: &StreamState,
    f: impl FnOnce() -> Result<()>,
) -> Result<(Vec<Node>, Vec<MemoryUse>)> {
    if is_active() {
        return Err(Error::Capture { what: "begin a capture inside another" });
    }
    root.device.check()?;
    let timeline = Timeline::new(Reporting::Pushed, Arc::default());
    timeline.set_source(Captured);
    timeline.lose(Error::Capture { what: "wait for captured work, which has not run" });
    let (device, streams) =
        (Arc::clone(&root.device), FxHashMap::from_iter([(root.id, Vec::new())]));
    let (places, nodes, memory, undo) = Default::default();
    scope(
        Some(Box::new(Capture { device, timeline, places, streams, nodes, memory, undo })),
        || {
            f()?;
            let capture =
                CAPTURE.with_borrow_mut(|capture| capture.take()).expect("`scope` set it");
            Ok((capture.nodes, capture.memory.into_values().collect()))
        },
    )
}

/// Runs `f`, whose work is queued for real.
pub(crate) fn suspended<R>(f: impl FnOnce() -> R) -> R {
    scope(None, f)
}

/// Runs `f`, which makes several submissions on `stream` that together touch `uses`. The capture
/// gets all of them or, if `f` fails, none.
pub(crate) fn all_or_nothing<R>(
    stream: &StreamState,
    uses: &[Use<'_>],
    f: impl FnOnce() -> Result<R>,
) -> Result<R> {
    if !claims(Some(stream), uses) {
        return f();
    }
    let save = |capture: &mut Capture| -> Result<_> {
        let saved = (capture.nodes.len(), capture.places.len(), capture.streams.clone());
        // Otherwise the submissions before the first that touches captured memory would run now.
        capture.join(stream, Vec::new())?;
        capture.undo = Some(Vec::new());
        Ok(saved)
    };
    let (nodes, places, streams) = with(save).expect("a capture claims the work")?;
    let result = f();
    // Dropped outside `with`, since the last handle of a buffer or a kernel may be among them.
    let _removed = with(|capture| {
        let undo = capture.undo.take().filter(|_| result.is_err())?;
        capture.places.truncate(places);
        capture.streams = streams;
        let restore = |(key, before)| match before {
            Some(before) => capture.memory.insert(key, before),
            None => capture.memory.remove(&key),
        };
        let memory: Vec<_> = undo.into_iter().rev().map(restore).collect();
        Some((memory, capture.nodes.split_off(nodes)))
    });
    result
}

#[inline]
pub(crate) fn is_active() -> bool {
    with(|_| ()).is_some()
}

/// Whether work with these uses, on `stream` or on the host, belongs to this thread's capture.
#[inline]
pub(crate) fn claims(stream: Option<&StreamState>, uses: &[Use<'_>]) -> bool {
    let claims = |capture: &mut Capture| {
        stream.is_some_and(|stream| capture.streams.contains_key(&stream.id))
            || !capture.hazards(uses).is_empty()
    };
    with(claims) == Some(true)
}

/// Refuses to do `what`, which cannot be recorded, if the capture [`claims`] it.
#[inline]
pub(crate) fn refuse(
    stream: Option<&StreamState>,
    uses: &[Use<'_>],
    what: &'static str,
) -> Result<()> {
    if claims(stream, uses) { Err(Error::Capture { what }) } else { Ok(()) }
}

/// The end of what `stream` has recorded, if the stream is captured.
#[inline]
pub(crate) fn end(stream: &StreamState) -> Option<Place> {
    with(|capture| Some(capture.place(capture.streams.get(&stream.id)?.clone())))?
}

/// Orders `stream` behind `place` if either is captured, which makes `stream` a fork.
pub(crate) fn wait(stream: &StreamState, place: &Place) -> Option<Result<()>> {
    if place.timeline.source::<Captured>().is_none() {
        let what = "make captured work wait for pending work outside the capture";
        let outcome = || place.query().unwrap_or(Err(Error::Capture { what }));
        return claims(Some(stream), &[]).then(outcome);
    }
    let joined = with(|capture| {
        let index = place.is_on(&capture.timeline).then(|| place.number as usize - 1)?;
        Some(capture.join(stream, capture.places[index].clone()).map(drop))
    });
    let what = "wait, outside a capture, for an event that was last recorded in it";
    Some(joined.flatten().unwrap_or(Err(Error::Capture { what })))
}

/// Records `works`, which the capture [`claims`], to run one after another.
#[cold]
pub(crate) fn record<'a>(
    stream: &StreamState,
    works: impl Iterator<Item = &'a Work<'a>>,
    uses: &[Use<'_>],
) -> Result<Place> {
    let record = |capture: &mut Capture| {
        let mut end = std::mem::take(capture.join(stream, capture.hazards(uses))?);
        for work in works {
            let after = std::mem::replace(&mut end, vec![capture.nodes.len()]);
            capture.nodes.push(Node { work: work.to_static(), after });
        }
        for Use { allocation, access } in uses {
            // Relaxed is enough: a conflicting use can begin only after the caller's borrow ends.
            allocation.is_in_graph.store(true, Relaxed);
            let key = Arc::as_ptr(allocation);
            if let Some(undo) = &mut capture.undo {
                undo.push((key, capture.memory.get(&key).cloned()));
            }
            let known = capture.memory.entry(key).or_insert_with(|| MemoryUse::new(allocation));
            known.add(stream, &end, *access);
        }
        capture.streams.insert(stream.id, end.clone());
        Ok(capture.place(end))
    };
    with(record).expect("a capture claims the work")
}
