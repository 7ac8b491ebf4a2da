//! The client's side of one stream: sending steps, and matching reports to them.
//!
//! Holds and marks never leave the client: a hold keeps later steps from being sent, and a mark
//! passes when all steps before it have been reported.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use prost::Message;

use super::heap::{self, Heap};
use crate::backend::{ElementType, Progress, Scalar};
use crate::error::Error;
use crate::remote::wire::{Action, CHUNK, Command, Outcome, Report, WINDOW};
use crate::remote::{element, wire};

/// Host memory that a step may access from when the step starts until the step has passed.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub(super) address: u64,
    pub(super) len: usize,
}

impl Span {
    fn pointer(self) -> *mut [u8] {
        let start = std::ptr::with_exposed_provenance_mut(self.address as usize);
        std::ptr::slice_from_raw_parts_mut(start, self.len)
    }

    fn overlaps(self, other: Self) -> bool {
        self.address < other.address + other.len as u64
            && other.address < self.address + self.len as u64
    }

    fn chunk(self) -> Self {
        Self { len: self.len.min(CHUNK), ..self }
    }
}

/// A span that a message borrows, to avoid a copy.
struct BorrowedSpan {
    span: Span,
    _borrow: Arc<()>,
}

impl AsRef<[u8]> for BorrowedSpan {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the upload cannot pass while `_borrow` is alive, and the device is marked lost
        // only after all messages have been dropped.
        unsafe { &*self.span.pointer() }
    }
}

/// An operation on a span, done a chunk at a time. The `u64` is the other operand's address.
#[derive(Clone, Copy)]
pub(super) enum Transfer {
    Upload(u64),
    Download(u64),
    CopyFrom(u64),
    Fill(Scalar),
}

pub(super) enum Step {
    Work(wire::Work),
    Transfer(Span, Transfer),
    Timestamp(Arc<OnceLock<f64>>),
    /// Waits for the heap to grant this ticket.
    Allocation(u64),
    /// Waits for the cell to be set.
    Hold(Arc<OnceLock<()>>),
    Mark(u64),
}

/// A step that the server has yet to report.
struct InFlight {
    place: u64,
    expected: Expected,
}

enum Expected {
    Nothing,
    Upload { bytes: usize, borrow: Arc<()> },
    Download(Span),
    Time(Arc<OnceLock<f64>>),
}

/// Progress to publish to a stream's waiters after the lock is released.
pub(super) struct Notification {
    progress: Progress,
    fault: Option<(u64, Error)>,
    passed: u64,
}

impl Notification {
    pub(super) fn publish(self) {
        if let Some((from, error)) = self.fault {
            self.progress.fail_until_cleared(from, error);
        }
        self.progress.reach(self.passed);
    }
}

/// A batch that is being filled.
#[derive(Default)]
pub(super) struct BatchBuilder {
    pub(super) commands: Vec<Command>,
    /// The batch's encoded size, plus the host memory filled or copied while building the batch.
    bytes: usize,
}

impl BatchBuilder {
    pub(super) fn is_full(&self) -> bool {
        self.bytes >= CHUNK
    }

    pub(super) fn push(&mut self, command: Command) {
        // A tag and a length come before each command.
        self.bytes += command.encoded_len() + 4;
        self.commands.push(command);
    }
}

pub(super) struct ClientStream {
    pub(super) progress: Progress,
    pub(super) steps: VecDeque<Step>,
    /// Whether the stream is in the run queue.
    pub(super) is_scheduled: bool,
    in_flight: VecDeque<InFlight>,
    /// The bytes that the steps in `in_flight` upload or download.
    copy_bytes: usize,
    reported: u64,
    /// The last mark taken from `steps`.
    marked: u64,
    /// The last place published to waiters.
    published: u64,
    /// Whether the server has reported a fault, and so skips this stream's steps until it gets a
    /// `ClearFault`.
    faulted: bool,
}

impl ClientStream {
    pub(super) fn new(progress: Progress) -> Self {
        Self {
            progress,
            steps: VecDeque::new(),
            is_scheduled: false,
            in_flight: VecDeque::new(),
            copy_bytes: 0,
            reported: 0,
            marked: 0,
            published: 0,
            faulted: false,
        }
    }

    /// Takes steps until one must wait or `batch` is full. At most `depth` steps are in flight.
    pub(super) fn advance(&mut self, id: u32, depth: usize, heap: &Heap, batch: &mut BatchBuilder) {
        while !batch.is_full()
            && let Some(step) = self.steps.pop_front()
        {
            let place = self.marked + 1;
            // This result covers every reported fault, because this thread publishes each fault
            // before it advances again.
            let failed = self.progress.has_failed(place);
            let waits = match &step {
                Step::Mark(_) => false,
                Step::Hold(released) => released.get().is_none(),
                Step::Allocation(ticket) => !heap.has_granted(*ticket),
                _ if failed => false,
                // The server skipped the steps in flight, and `complete` accepts their reports only
                // while `faulted` is set. So the `ClearFault` must wait for those reports.
                _ if self.faulted => !self.in_flight.is_empty(),
                _ if self.in_flight.len() >= depth => true,
                Step::Transfer(span, transfer) => !self.may_start(span.chunk(), *transfer),
                Step::Work(_) | Step::Timestamp(_) => false,
            };
            if waits {
                return self.steps.push_front(step);
            }
            let command = match step {
                Step::Mark(place) => {
                    self.marked = place;
                    None
                }
                Step::Hold(_) | Step::Allocation(_) => None,
                _ if failed => None,
                // This place has not failed, so the user has cleared the fault.
                _ if self.faulted => {
                    self.faulted = false;
                    self.steps.push_front(step);
                    Some((Action::ClearFault(()), Expected::Nothing))
                }
                Step::Work(work) => Some((Action::Work(work), Expected::Nothing)),
                Step::Timestamp(time) => Some((Action::Timestamp(()), Expected::Time(time))),
                Step::Transfer(span, transfer) => self.transfer(span, transfer, batch),
            };
            if let Some((action, expected)) = command {
                batch.push(Command { id, action: Some(action) });
                self.in_flight.push_back(InFlight { place, expected });
            }
        }
    }

    fn may_start(&self, span: Span, transfer: Transfer) -> bool {
        let has_room = self.copy_bytes + span.len <= WINDOW;
        let writes_span =
            |sent: &InFlight| matches!(sent.expected, Expected::Download(to) if to.overlaps(span));
        match transfer {
            Transfer::Upload(_) => has_room && !self.in_flight.iter().any(writes_span),
            // Reports come in order, so the span is written after all its earlier uses.
            Transfer::Download(_) => has_room,
            Transfer::CopyFrom(_) | Transfer::Fill(_) => self.in_flight.is_empty(),
        }
    }

    /// Starts the first chunk of a transfer, and puts the rest back in `steps`.
    fn transfer(
        &mut self,
        whole: Span,
        transfer: Transfer,
        batch: &mut BatchBuilder,
    ) -> Option<(Action, Expected)> {
        let span = whole.chunk();
        if whole.len > span.len {
            let step = span.len as u64;
            let rest = Span { address: whole.address + step, len: whole.len - span.len };
            let transfer = match transfer {
                Transfer::Upload(to) => Transfer::Upload(to + step),
                Transfer::Download(from) => Transfer::Download(from + step),
                Transfer::CopyFrom(from) => Transfer::CopyFrom(from + step),
                Transfer::Fill(_) => transfer,
            };
            self.steps.push_front(Step::Transfer(rest, transfer));
        }
        // SAFETY: `target` is called only if this step writes the span, and `may_start` was true.
        let target = || unsafe { &mut *span.pointer() };
        match transfer {
            Transfer::Upload(to) => {
                let (memory, offset) = heap::locate(to);
                let borrow = Arc::new(());
                let data = Bytes::from_owner(BorrowedSpan { span, _borrow: Arc::clone(&borrow) });
                self.copy_bytes += span.len;
                let upload = wire::Upload { memory, offset, data };
                let expected = Expected::Upload { bytes: span.len, borrow };
                return Some((Action::Upload(upload), expected));
            }
            Transfer::Download(from) => {
                let (memory, offset) = heap::locate(from);
                let len = span.len as u64;
                let element = element::code(ElementType::U8);
                self.copy_bytes += span.len;
                let from = wire::Region { memory, offset, len, element };
                return Some((Action::Download(from), Expected::Download(span)));
            }
            Transfer::CopyFrom(address) => {
                // SAFETY: this step may read the source, which does not overlap the target.
                target().copy_from_slice(unsafe { &*Span { address, ..span }.pointer() });
            }
            Transfer::Fill(value) => repeat(value.bytes(), target()),
        }
        batch.bytes += span.len;
        None
    }

    /// Checks a report against what was sent, and completes the steps that the report covers.
    pub(super) fn receive(&mut self, report: Report) -> Result<Option<Notification>, &'static str> {
        let count = report.passed.saturating_sub(self.reported);
        if count == 0 || count > self.in_flight.len() as u64 {
            return Err("a report covers steps that are not in flight");
        }
        let mut last = report.outcome;
        let mut fault = None;
        while self.reported < report.passed
            && let Some(InFlight { place, expected }) = self.in_flight.pop_front()
        {
            self.reported += 1;
            let mut outcome = last.take_if(|_| self.reported == report.passed);
            if let Some(Outcome::Fault(message)) =
                outcome.take_if(|o| matches!(o, Outcome::Fault(_)))
                && !std::mem::replace(&mut self.faulted, true)
            {
                let message = format!("its server says: {message}");
                fault = Some((place, Error::Fault { message }));
            }
            self.complete(expected, outcome)?;
        }
        Ok(self.notification(fault))
    }

    fn complete(
        &mut self,
        expected: Expected,
        outcome: Option<Outcome>,
    ) -> Result<(), &'static str> {
        match (expected, outcome) {
            (Expected::Nothing, None) => {}
            (Expected::Upload { bytes, borrow }, None) => {
                Arc::into_inner(borrow).ok_or("an upload was reported before it was sent")?;
                self.copy_bytes -= bytes;
            }
            (Expected::Download(span), Some(Outcome::Data(data))) if data.len() == span.len => {
                // SAFETY: the download has not passed, and all earlier steps have.
                unsafe { &mut *span.pointer() }.copy_from_slice(&data);
                self.copy_bytes -= span.len;
            }
            (Expected::Download(span), None) if self.faulted => self.copy_bytes -= span.len,
            (Expected::Time(cell), Some(Outcome::Time(ms))) if ms.is_finite() => _ = cell.set(ms),
            (Expected::Time(_), None) if self.faulted => {}
            _ => return Err("a report's outcome does not match its step"),
        }
        Ok(())
    }

    pub(super) fn notification(&mut self, fault: Option<(u64, Error)>) -> Option<Notification> {
        let passed = self.in_flight.front().map_or(self.marked, |sent| sent.place - 1);
        let is_new = std::mem::replace(&mut self.published, passed) < passed || fault.is_some();
        is_new.then(|| Notification { progress: self.progress.clone(), fault, passed })
    }
}

/// Fills `target`, which holds at least one value, by doubling what has been written.
fn repeat(value: &[u8], target: &mut [u8]) {
    target[..value.len()].copy_from_slice(value);
    let mut done = value.len();
    while done < target.len() {
        let more = done.min(target.len() - done);
        target.copy_within(..more, done);
        done += more;
    }
}
