//! The order of the work that this thread is capturing.
//!
//! A capture lives above the back ends and belongs to one thread. No real queue ever enters a
//! driver's capture mode, so other threads use the same streams as if nothing were going on.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::state::DeviceState;
use super::stream_state::StreamState;
use crate::backend::{Node, Work};
use crate::completion::{Place, Reporting, Source, Timeline};
use crate::error::{Error, Result};

thread_local! {
    /// All that a submission reads while nothing is being captured.
    static ACTIVE: Cell<bool> = const { Cell::new(false) };
    /// It is empty outside a capture. With no destructor, it works in those of other thread-locals.
    static ORDER: RefCell<ManuallyDrop<Option<Order>>> =
        const { RefCell::new(ManuallyDrop::new(None)) };
}

/// The nodes that whatever comes next must follow.
type Frontier = Vec<usize>;

struct Order {
    device: Arc<DeviceState>,
    /// Failed from the start, so that awaiting a captured place is an error.
    timeline: Arc<Timeline>,
    /// What the places on `timeline` stand for, from number 1.
    places: Vec<Frontier>,
    /// The root and its forks, by id.
    streams: FxHashMap<u64, Frontier>,
    nodes: Vec<Node>,
}

/// Marks a timeline as a capture's.
struct Captured;

impl Source for Captured {
    fn has_passed(&self, _: u64) -> Result<bool> {
        Ok(true)
    }
}

impl Order {
    fn join(&mut self, stream: &StreamState) -> Result<&mut Frontier> {
        if !Arc::ptr_eq(&stream.device, &self.device) {
            return Err(Error::Capture { what: "bring a second device into a capture" });
        }
        Ok(self.streams.entry(stream.id).or_default())
    }

    fn end(&mut self, stream: &StreamState) -> Option<Place> {
        self.places.push(self.streams.get(&stream.id)?.clone());
        Some(Place { timeline: Arc::clone(&self.timeline), number: self.places.len() as u64 })
    }
}

/// This thread's capture, which ends when this is dropped.
pub(crate) struct Capture(PhantomData<*mut ()>);

impl Capture {
    pub(crate) fn begin(root: &StreamState) -> Result<Self> {
        if is_active() {
            return Err(Error::Capture { what: "begin a capture inside another" });
        }
        root.device.check()?;
        let timeline = Timeline::new(Reporting::Pushed, Arc::default());
        timeline.set_source(Captured);
        timeline.lose(Error::Capture { what: "wait for captured work, which has not run" });
        let (device, streams) = (Arc::clone(&root.device), [(root.id, Vec::new())]);
        let streams = streams.into_iter().collect();
        let order = Order { device, timeline, places: Vec::new(), streams, nodes: Vec::new() };
        ORDER.set(ManuallyDrop::new(Some(order)));
        ACTIVE.set(true);
        Ok(Self(PhantomData))
    }

    pub(crate) fn finish(self) -> Vec<Node> {
        ORDER.with_borrow_mut(|order| order.take()).map_or_else(Vec::new, |order| order.nodes)
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        ACTIVE.set(false);
        drop(ORDER.with_borrow_mut(|order| order.take()));
    }
}

#[inline]
pub(crate) fn is_active() -> bool {
    ACTIVE.get()
}

#[inline]
fn with<R>(f: impl FnOnce(&mut Order) -> Option<R>) -> Option<R> {
    if is_active() { ORDER.with_borrow_mut(|order| f(order.as_mut()?)) } else { None }
}

/// Runs `f`, whose work is queued for real.
pub(crate) fn suspended<R>(f: impl FnOnce() -> R) -> R {
    struct Resume(bool);

    impl Drop for Resume {
        fn drop(&mut self) {
            ACTIVE.set(self.0);
        }
    }

    let _resume = Resume(ACTIVE.replace(false));
    f()
}

/// Whether `stream` is the root of this thread's capture, or a fork.
#[inline]
pub(crate) fn includes(stream: &StreamState) -> bool {
    with(|order| order.streams.get(&stream.id).map(drop)).is_some()
}

/// Refuses to do `what` on a captured stream.
#[inline]
pub(crate) fn refuse(stream: &StreamState, what: &'static str) -> Result<()> {
    if includes(stream) { Err(Error::Capture { what }) } else { Ok(()) }
}

/// The end of what `stream` has recorded, if it is captured.
#[inline]
pub(crate) fn end(stream: &StreamState) -> Option<Place> {
    with(|order| order.end(stream))
}

/// Orders `stream` behind `place` if either is captured, which makes `stream` a fork.
pub(crate) fn wait(stream: &StreamState, place: &Place) -> Option<Result<()>> {
    if place.timeline.source::<Captured>().is_none() {
        let what = "make captured work wait for pending work outside the capture";
        return includes(stream).then(|| place.query().unwrap_or(Err(Error::Capture { what })));
    }
    let joined = with(|order| {
        let index = place.is_on(&order.timeline).then(|| place.number as usize - 1)?;
        let nodes = order.places[index].clone();
        Some(order.join(stream).map(|frontier| merge(frontier, nodes)))
    });
    let what = "wait, outside a capture, for an event that was last recorded in it";
    Some(joined.unwrap_or(Err(Error::Capture { what })))
}

/// Records `works` in order on `stream`, behind the nodes `after`. Returns the nodes that they end
/// with, and their place.
pub(crate) fn record<'a>(
    stream: &StreamState,
    after: Vec<usize>,
    works: impl Iterator<Item = &'a Work<'a>>,
) -> Result<(Frontier, Place)> {
    ORDER.with_borrow_mut(|order| {
        let order = order.as_mut().expect("the caller has found a capture");
        let mut frontier = std::mem::take(order.join(stream)?);
        merge(&mut frontier, after);
        for work in works {
            let after = std::mem::replace(&mut frontier, vec![order.nodes.len()]);
            order.nodes.push(Node { work: work.to_static(), after });
        }
        order.streams.insert(stream.id, frontier.clone());
        Ok((frontier, order.end(stream).expect("it has just joined")))
    })
}

fn merge(frontier: &mut Frontier, more: Vec<usize>) {
    frontier.extend(more);
    frontier.sort_unstable();
    frontier.dedup();
}
