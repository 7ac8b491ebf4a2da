//! One stream's steps on their way to the server and back.
//!
//! Holds and marks never leave the client: a hold keeps later steps from being sent, and a mark
//! passes when all steps before it have been reported.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use prost::Message;

use super::heap::{self, Heap};
use super::wire::{self, Action, Batch, CHUNK, Command, Outcome, Report, WINDOW};
use super::work::element_code;
use crate::backend::{ElementType, Progress, Scalar};
use crate::error::Error;

/// Host memory that a step was given. It is the step's own from its turn until it has passed.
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

/// A span that a message borrows, to spare a copy.
struct Lent {
    span: Span,
    _loan: Arc<()>,
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the upload does not pass while the loan is out, and the link is lost only once
        // its messages have been dropped.
        unsafe { &*self.span.pointer() }
    }
}

/// What is done with a span, a chunk at a time. An address is that of the other operand.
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
struct Sent {
    place: u64,
    expects: Expects,
}

enum Expects {
    Nothing,
    Upload { bytes: usize, loan: Arc<()> },
    Download(Span),
    Time(Arc<OnceLock<f64>>),
}

/// What a stream's waiters must be told, once no lock is held.
pub(super) struct News {
    progress: Progress,
    fault: Option<(u64, Error)>,
    passed: u64,
}

impl News {
    pub(super) fn tell(self) {
        if let Some((from, error)) = self.fault {
            self.progress.fail_until_cleared(from, error);
        }
        self.progress.reach(self.passed);
    }
}

/// A batch that is being filled.
#[derive(Default)]
pub(super) struct Load {
    pub(super) batch: Batch,
    /// Its size, plus the host memory that was filled or copied meanwhile.
    bytes: usize,
}

impl Load {
    pub(super) fn is_full(&self) -> bool {
        self.bytes >= CHUNK
    }

    pub(super) fn push(&mut self, command: Command) {
        // A tag and a length come before each command.
        self.bytes += command.encoded_len() + 4;
        self.batch.commands.push(command);
    }
}

pub(super) struct Pipe {
    pub(super) progress: Progress,
    pub(super) steps: VecDeque<Step>,
    /// It is among the link's ready pipes.
    pub(super) is_ready: bool,
    sent: VecDeque<Sent>,
    /// The bytes that the steps in `sent` move.
    moving: usize,
    reported: u64,
    /// The last mark taken from `steps`.
    marked: u64,
    /// The last place that waiters have been told of.
    told: u64,
    /// The server skips this stream's steps.
    faulted: bool,
    urgent: bool,
}

impl Pipe {
    pub(super) fn new(progress: Progress, urgent: bool) -> Self {
        Self {
            progress,
            steps: VecDeque::new(),
            is_ready: false,
            sent: VecDeque::new(),
            moving: 0,
            reported: 0,
            marked: 0,
            told: 0,
            faulted: false,
            urgent,
        }
    }

    /// Takes steps until one must wait or `load` is full. At most `depth` may be unreported.
    pub(super) fn advance(&mut self, id: u32, depth: usize, heap: &Heap, load: &mut Load) {
        while !load.is_full()
            && let Some(step) = self.steps.pop_front()
        {
            let place = self.marked + 1;
            // This thread tells of each fault before it gets here again.
            let failed = self.progress.has_failed(place);
            let waits = match &step {
                Step::Mark(_) => false,
                Step::Hold(released) => released.get().is_none(),
                Step::Allocation(ticket) => !heap.has_granted(*ticket),
                _ if failed => false,
                _ if self.sent.len() >= depth || (self.faulted && !self.sent.is_empty()) => true,
                Step::Transfer(span, transfer) => !self.may_start(span.chunk(), *transfer),
                Step::Work(_) | Step::Timestamp(_) => false,
            };
            if waits {
                return self.steps.push_front(step);
            }
            let sent = match step {
                Step::Mark(place) => {
                    self.marked = place;
                    None
                }
                Step::Hold(_) | Step::Allocation(_) => None,
                _ if failed => None,
                Step::Work(work) => Some((Action::Work(work), Expects::Nothing)),
                Step::Timestamp(time) => Some((Action::Timestamp(()), Expects::Time(time))),
                Step::Transfer(span, transfer) => self.transfer(span, transfer, load),
            };
            if let Some((action, expects)) = sent {
                if self.faulted {
                    self.reopen(id, load);
                }
                load.push(Command { id, action: Some(action) });
                self.sent.push_back(Sent { place, expects });
            }
        }
    }

    /// The fault has been cleared. The protocol has no word for that, so a new stream takes the id.
    fn reopen(&mut self, id: u32, load: &mut Load) {
        for action in [Action::Close(()), Action::Open(self.urgent)] {
            load.push(Command { id, action: Some(action) });
        }
        (self.reported, self.faulted) = (0, false);
    }

    fn may_start(&self, span: Span, transfer: Transfer) -> bool {
        let has_room = self.moving + span.len <= WINDOW;
        let lands_on_it =
            |sent: &Sent| matches!(sent.expects, Expects::Download(to) if to.overlaps(span));
        match transfer {
            Transfer::Upload(_) => has_room && !self.sent.iter().any(lands_on_it),
            // Reports come in order, so it lands after all earlier uses of its span.
            Transfer::Download(_) => has_room,
            Transfer::CopyFrom(_) | Transfer::Fill(_) => self.sent.is_empty(),
        }
    }

    /// Starts on the first chunk, and puts the rest back.
    fn transfer(
        &mut self,
        whole: Span,
        transfer: Transfer,
        load: &mut Load,
    ) -> Option<(Action, Expects)> {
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
        // SAFETY: it is called only for a span that this step writes, whose turn has come.
        let target = || unsafe { &mut *span.pointer() };
        match transfer {
            Transfer::Upload(to) => {
                let ((memory, offset), loan) = (heap::locate(to), Arc::new(()));
                let data = Bytes::from_owner(Lent { span, _loan: Arc::clone(&loan) });
                self.moving += span.len;
                let upload = wire::Upload { memory, offset, data };
                return Some((Action::Upload(upload), Expects::Upload { bytes: span.len, loan }));
            }
            Transfer::Download(from) => {
                let (memory, offset) = heap::locate(from);
                let (len, element) = (span.len as u64, element_code(ElementType::U8));
                self.moving += span.len;
                let from = wire::Region { memory, offset, len, element };
                return Some((Action::Download(from), Expects::Download(span)));
            }
            Transfer::CopyFrom(address) => {
                // SAFETY: this step reads it, and it does not overlap the target.
                target().copy_from_slice(unsafe { &*Span { address, ..span }.pointer() });
            }
            Transfer::Fill(value) => repeat(value.bytes(), target()),
        }
        load.bytes += span.len;
        None
    }

    /// Checks a report against what was sent, and takes it in.
    pub(super) fn receive(&mut self, report: Report) -> Result<Option<News>, &'static str> {
        let count = report.passed.saturating_sub(self.reported);
        if count == 0 || count > self.sent.len() as u64 {
            return Err("it reported work that it was not running");
        }
        let (mut last, mut fault) = (report.outcome, None);
        while self.reported < report.passed
            && let Some(Sent { place, expects }) = self.sent.pop_front()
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
            self.land(expects, outcome)?;
        }
        Ok(self.news(fault))
    }

    fn land(&mut self, expects: Expects, outcome: Option<Outcome>) -> Result<(), &'static str> {
        match (expects, outcome) {
            (Expects::Nothing, None) => {}
            (Expects::Upload { bytes, loan }, None) => {
                Arc::into_inner(loan).ok_or("it reported an upload before receiving it")?;
                self.moving -= bytes;
            }
            (Expects::Download(span), Some(Outcome::Data(data))) if data.len() == span.len => {
                // SAFETY: the download has not passed, and all earlier steps have.
                unsafe { &mut *span.pointer() }.copy_from_slice(&data);
                self.moving -= span.len;
            }
            (Expects::Download(span), None) if self.faulted => self.moving -= span.len,
            (Expects::Time(cell), Some(Outcome::Time(ms))) if ms.is_finite() => _ = cell.set(ms),
            (Expects::Time(_), None) if self.faulted => {}
            _ => return Err("its answer is not what was asked for"),
        }
        Ok(())
    }

    pub(super) fn news(&mut self, fault: Option<(u64, Error)>) -> Option<News> {
        let passed = self.sent.front().map_or(self.marked, |sent| sent.place - 1);
        let is_new = std::mem::replace(&mut self.told, passed) < passed || fault.is_some();
        is_new.then(|| News { progress: self.progress.clone(), fault, passed })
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
