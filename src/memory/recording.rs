//! The memory that this thread's capture uses, and the order that it imposes.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::allocation::Allocation;
use super::{Access, Use};
use crate::backend::{Node, Work};
use crate::completion::Place;
use crate::device::capture::{self, Capture};
use crate::device::stream_state::StreamState;
use crate::error::{Error, Result};

type AllTouched = BTreeMap<*const Allocation, Touched>;

thread_local! {
    /// It is empty outside a capture. With no destructor, it works in those of other thread-locals.
    static TOUCHED: RefCell<ManuallyDrop<AllTouched>> =
        const { RefCell::new(ManuallyDrop::new(BTreeMap::new())) };
}

fn take_touched() -> AllTouched {
    ManuallyDrop::into_inner(TOUCHED.take())
}

/// An allocation that a graph keeps alive.
pub(crate) struct Held {
    allocation: Arc<Allocation>,
    writes: bool,
    /// The graph reads some of what the allocation held before.
    reads: bool,
    /// The graph overwrites the bytes up to this one.
    overwritten: usize,
}

impl Held {
    fn new(allocation: &Arc<Allocation>) -> Self {
        Self { allocation: Arc::clone(allocation), writes: false, reads: false, overwritten: 0 }
    }

    fn add(&mut self, access: Access) {
        self.writes |= access.writes();
        match access {
            Access::Overwrite { start, end } if start <= self.overwritten => {
                self.overwritten = self.overwritten.max(end);
            }
            Access::Overwrite { .. } => {}
            Access::Read | Access::Update => self.reads |= self.overwritten < self.allocation.bytes,
        }
    }

    /// All of the graph's uses as one.
    pub(crate) fn as_use(&self) -> Use<'_> {
        let access = match (self.writes, self.reads) {
            (false, _) => Access::Read,
            (true, true) => Access::Update,
            (true, false) => Access::Overwrite { start: 0, end: self.overwritten },
        };
        Use { allocation: &self.allocation, access }
    }
}

struct Touched {
    held: Held,
    /// The nodes that end the last write.
    write: Vec<usize>,
    /// Those that end each stream's last read since.
    reads: BTreeMap<u64, Vec<usize>>,
}

/// Captures what `f` queues on `root` and its forks.
pub(crate) fn run(
    root: &StreamState,
    f: impl FnOnce() -> Result<()>,
) -> Result<(Vec<Node>, Vec<Held>)> {
    struct Forget;

    impl Drop for Forget {
        fn drop(&mut self) {
            drop(take_touched());
        }
    }

    let (capture, _forget) = (Capture::begin(root)?, Forget);
    f()?;
    Ok((capture.finish(), take_touched().into_values().map(|touched| touched.held).collect()))
}

/// The recorded nodes that `uses` would race with.
fn hazards(uses: &[Use<'_>]) -> Vec<usize> {
    TOUCHED.with_borrow(|all| {
        let mut nodes = Vec::new();
        for used in uses {
            let Some(touched) = all.get(&Arc::as_ptr(used.allocation)) else { continue };
            match used.writes() && !touched.reads.is_empty() {
                true => nodes.extend(touched.reads.values().flatten()),
                false => nodes.extend(&touched.write),
            }
        }
        nodes
    })
}

/// Whether work on `stream`, or on the host, with these uses would be part of a capture.
#[inline]
pub(crate) fn claims(stream: Option<&StreamState>, uses: &[Use<'_>]) -> bool {
    capture::is_active() && (stream.is_some_and(capture::includes) || !hazards(uses).is_empty())
}

/// Refuses to do `what`, which cannot be recorded, if a capture [`claims`] it.
#[inline]
pub(crate) fn refuse(
    stream: Option<&StreamState>,
    uses: &[Use<'_>],
    what: &'static str,
) -> Result<()> {
    if claims(stream, uses) { Err(Error::Capture { what }) } else { Ok(()) }
}

/// Records `works`, which a capture [`claims`], to run one after another.
#[cold]
pub(crate) fn record<'a>(
    stream: &StreamState,
    works: impl Iterator<Item = &'a Work<'a>>,
    uses: &[Use<'_>],
) -> Result<Place> {
    let (end, place) = capture::record(stream, hazards(uses), works)?;
    TOUCHED.with_borrow_mut(|all| {
        for used in uses {
            // Whoever conflicts with this use learns of it through the end of the user's borrow.
            used.allocation.is_replayed.store(true, Relaxed);
            let touched = all.entry(Arc::as_ptr(used.allocation)).or_insert_with(|| Touched {
                held: Held::new(used.allocation),
                write: Vec::new(),
                reads: BTreeMap::new(),
            });
            touched.held.add(used.access);
            if used.writes() {
                touched.write.clone_from(&end);
                touched.reads.clear();
            } else {
                touched.reads.insert(stream.id, end.clone());
            }
        }
    });
    Ok(place)
}
