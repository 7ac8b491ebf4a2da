//! Reporting a stream's progress to the client.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tonic::Status;

use crate::backend::ElementType;
use crate::completion::{Place, WaitMode};
use crate::device::allocation::Allocation;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::remote::wire::{Outcome, Reply, Report};

/// The interval in milliseconds after which [`Clock`] takes a newer event as its anchor. Longer
/// `f32` intervals lose sub-microsecond precision.
const ANCHOR_MS: f32 = 1000.0;
/// A fault's message is cut to this many characters.
const MAX_FAULT: usize = 4096;

pub(super) type Replies = mpsc::Sender<Result<Reply, Status>>;

/// A step of a stream, and the place at which the step ends.
pub(super) struct PendingStep {
    pub(super) place: Place,
    pub(super) step: Step,
    /// Whether the step ends the stream's fault, so that the next failure must be reported.
    pub(super) clears_fault: bool,
}

pub(super) enum Step {
    Plain,
    Upload { _permit: OwnedSemaphorePermit },
    Download(Staging),
    Timestamp(Event),
    Refused(Error),
}

/// Pinned memory that a download is copied into, and the download's share of the stream's window.
pub(super) struct Staging {
    pub(super) block: Arc<Allocation>,
    pub(super) len: usize,
    pub(super) _permit: OwnedSemaphorePermit,
}

/// A download whose copy has succeeded.
struct Downloaded(Staging);

impl AsRef<[u8]> for Downloaded {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the block's only work has passed, and nothing else refers to the block.
        unsafe { self.0.block.region(ElementType::U8, 0, self.0.len).slice() }
    }
}

/// Converts a connection's events to times. Each time is measured from the anchor, which is a
/// recent event whose time is known.
#[derive(Default)]
pub(super) struct Clock(Mutex<Option<(Event, f64)>>);

impl Clock {
    fn read(&self, event: Event) -> Result<f64> {
        let mut anchor = self.0.lock();
        let (since, base) = anchor.get_or_insert_with(|| (event.clone(), 0.0));
        let elapsed = since.elapsed_ms(&event)?;
        let time = *base + f64::from(elapsed);
        if elapsed > ANCHOR_MS {
            *anchor = Some((event, time));
        }
        Ok(time)
    }
}

/// Reports each step once it has passed, until `steps` or the connection is closed.
pub(super) async fn run(
    stream: u32,
    mut steps: mpsc::Receiver<PendingStep>,
    clock: Arc<Clock>,
    replies: Replies,
) {
    let mut passed = 0;
    let mut faulted = false;
    let mut next = None;
    loop {
        let pending = if next.is_some() { next } else { steps.recv().await };
        let Some(PendingStep { place, step, clears_fault }) = pending else { return };
        faulted &= !clears_fault;
        let ended = place.settled(WaitMode::Adaptive).await;
        let outcome = match ended.and_then(|()| outcome(step, &clock)) {
            Err(error @ Error::DeviceLost { .. }) => {
                return drop(replies.send(Err(Status::internal(error.to_string()))).await);
            }
            _ if faulted => None,
            Ok(outcome) => outcome,
            Err(error) => {
                faulted = true;
                Some(Outcome::Fault(describe(error)))
            }
        };
        passed += 1;
        next = steps.try_recv().ok();
        // A report covers all earlier steps, so the next step's report can replace this one.
        if outcome.is_none() && next.as_ref().is_some_and(|next| next.place.has_passed()) {
            continue;
        }
        let report = Some(Report { stream, passed, outcome });
        if replies.send(Ok(Reply { welcome: None, report })).await.is_err() {
            return;
        }
    }
}

fn outcome(step: Step, clock: &Clock) -> Result<Option<Outcome>> {
    match step {
        Step::Plain | Step::Upload { .. } => Ok(None),
        Step::Download(staged) => Ok(Some(Outcome::Data(Bytes::from_owner(Downloaded(staged))))),
        Step::Timestamp(event) => clock.read(event).map(|time| Some(Outcome::Time(time))),
        Step::Refused(error) => Err(error),
    }
}

fn describe(error: Error) -> String {
    let message = match error {
        Error::Fault { message } => message,
        error => format!("the server refused the work: {error}"),
    };
    message.chars().take(MAX_FAULT).collect()
}
