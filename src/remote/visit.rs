//! One client, from its welcome until all that it held is freed.
//!
//! A client that keeps to its limits never makes its visit wait for a stream. One that does not
//! is simply read no faster than its work ends.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};
use tokio::task::JoinHandle;
use tonic::{Status, Streaming};

use super::decode;
use super::memory::Table;
use super::offer::{Offer, Seat};
use super::reporter::{self, Clock, Pending, Replies, Staged, Step};
use crate::backend::remote::wire::{self, Action, Batch, CHUNK, Command, Reply, WINDOW};
use crate::backend::remote::work::element_code;
use crate::backend::{ElementType, Priority, Work};
use crate::completion::WaitMode;
use crate::device::allocation::{Allocation, Use};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::offload;
use crate::stream::Stream;

/// Why a command was not carried out.
pub(super) enum Refusal {
    /// No correct client sends it. This ends the visit.
    Breach(String),
    /// The device or a kernel's check would not have it. For a step, this faults its stream.
    Failure(Error),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Failure(error)
    }
}

macro_rules! breach {
    ($($text:tt)*) => { Err(Refusal::Breach(format!($($text)*))) };
}
pub(super) use breach;

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Breach(what) => Self::invalid_argument(format!("a bad request: {what}")),
            Refusal::Failure(error) => Self::internal(error.to_string()),
        }
    }
}

/// One of the client's streams.
struct Open {
    stream: Stream,
    steps: mpsc::Sender<Pending>,
    /// Bytes of [`WINDOW`] that are not staged.
    window: Arc<Semaphore>,
    /// A step was refused, so the later ones must not run.
    refused: bool,
    reporter: JoinHandle<()>,
}

impl Drop for Open {
    fn drop(&mut self) {
        self.reporter.abort();
    }
}

struct Visit {
    offer: Arc<Offer>,
    streams: HashMap<u32, Open>,
    memory: Table,
    clock: Arc<Clock>,
    replies: Replies,
    /// Last, so that the rest is free once the seat is.
    seat: Seat,
}

pub(super) async fn run(
    offer: Arc<Offer>,
    seat: Seat,
    batches: Streaming<Batch>,
    replies: Replies,
    mut stopped: watch::Receiver<()>,
) {
    let memory = match new_stream(&offer, Priority::Normal).await {
        Ok(cleaner) => Table::new(cleaner, offer.memory),
        Err(error) => return drop(replies.send(Err(Refusal::from(error).into())).await),
    };
    let (streams, clock) = Default::default();
    let mut visit = Visit { offer, streams, memory, clock, replies: replies.clone(), seat };
    let ended = tokio::select! {
        ended = visit.serve(batches) => ended,
        () = replies.closed() => Ok(()),
        _ = stopped.changed() => Err(Status::unavailable("the server has stopped")),
    };
    tracing::info!(?ended, "disconnected");
    let timeout = visit.offer.timeout;
    let goodbye = async move {
        if let Err(status) = ended {
            let _ = replies.send_timeout(Err(status), timeout).await;
        }
    };
    tokio::join!(visit.end(), goodbye);
}

/// On CUDA a stream beyond the pool stalls the thread that creates it.
async fn new_stream(offer: &Offer, priority: Priority) -> Result<Stream> {
    let builder = Stream::builder(&offer.device).priority(priority);
    offload::run(move || builder.build()).await
}

impl Visit {
    async fn serve(&mut self, mut batches: Streaming<Batch>) -> Result<(), Status> {
        let keeps_time = Event::timed().record_on(&self.memory.cleaner).is_ok();
        let welcome = Some(Box::new(self.offer.welcome(keeps_time)));
        let _ = self.replies.send(Ok(Reply { welcome, report: None })).await;
        while let Some(batch) = batches.message().await? {
            for command in batch.commands {
                self.obey(command).await?;
                tokio::task::coop::consume_budget().await;
            }
        }
        Ok(())
    }

    async fn obey(&mut self, Command { id, action }: Command) -> Result<(), Refusal> {
        match action {
            Some(Action::Alloc(bytes)) => self.memory.alloc(id, bytes)?,
            Some(Action::Free(())) => {
                for place in self.memory.free(id)? {
                    let _ = place.settled(WaitMode::Adaptive).await;
                }
            }
            Some(Action::Open(urgent)) => self.open(id, urgent).await?,
            Some(Action::Close(())) => {
                let Some(open) = self.streams.get(&id) else {
                    return breach!("there is no stream {id}");
                };
                let _ = open.stream.state().last().settled(WaitMode::Adaptive).await;
                self.streams.remove(&id);
            }
            Some(step) => return self.step(id, step).await,
            None => return breach!("a command is empty, or of a later version"),
        }
        self.seat.hold(self.streams.len(), self.memory.held);
        Ok(())
    }

    async fn open(&mut self, id: u32, urgent: bool) -> Result<(), Refusal> {
        if self.streams.contains_key(&id) {
            return breach!("stream {id} exists already");
        }
        if self.streams.len() >= self.offer.streams {
            return breach!("one more stream would pass the limit of {}", self.offer.streams);
        }
        let priority = if urgent { Priority::High } else { Priority::Normal };
        let stream = new_stream(&self.offer, priority).await?;
        let (steps, receiver) = mpsc::channel(self.offer.steps);
        let (clock, replies) = (Arc::clone(&self.clock), self.replies.clone());
        let reporter = tokio::spawn(reporter::run(id, receiver, clock, replies));
        let window = Arc::new(Semaphore::new(WINDOW));
        self.streams.insert(id, Open { stream, steps, window, refused: false, reporter });
        Ok(())
    }

    async fn step(&mut self, id: u32, action: Action) -> Result<(), Refusal> {
        let Some(open) = self.streams.get_mut(&id) else {
            return breach!("there is no stream {id}");
        };
        // The reporter stops only with the connection, whose end the visit is about to see.
        let Ok(slot) = open.steps.reserve().await else { return Ok(()) };
        let (stream, memory) = (&open.stream, &self.memory);
        // It may need zeroing, and a full queue would block.
        memory.cleaner.ready().await?;
        let queued = match action {
            _ if open.refused => Ok(Step::Plain),
            Action::Work(work) => {
                decode::submit(work, stream, memory, &self.offer.kernels).map(|()| Step::Plain)
            }
            Action::Upload(upload) => open.upload(upload, memory).await,
            Action::Download(from) => open.download(from, memory).await,
            _ => {
                let event = Event::timed();
                event.record_on(stream).map(|()| Step::Timestamp(event)).map_err(Refusal::from)
            }
        };
        let step = match queued {
            Ok(step) => step,
            Err(Refusal::Failure(error)) => {
                open.refused = true;
                Step::Refused(error)
            }
            Err(breach) => return Err(breach),
        };
        slot.send(Pending { place: stream.state().last(), step });
        Ok(())
    }

    /// Keeps the seat until the work has passed, so that reconnecting gets round no limit.
    async fn end(mut self) {
        let mut ends = vec![self.memory.cleaner.state().last()];
        for (_, open) in self.streams.drain() {
            // A device that can skip failed work need not run it for nobody.
            let gone = Error::Fault { message: "the client has left".to_owned() };
            open.stream.state().timeline.fail(0, gone);
            ends.push(open.stream.state().last());
        }
        for end in ends {
            let _ = end.settled(WaitMode::Adaptive).await;
        }
    }
}

impl Open {
    /// Idle pinned memory for one chunk.
    async fn stage(&self, len: u64) -> Result<(Arc<Allocation>, OwnedSemaphorePermit), Refusal> {
        if !(1..=CHUNK as u64).contains(&len) {
            return breach!("a chunk has {len} bytes, and must have from 1 to {CHUNK}");
        }
        let room = Arc::clone(&self.window).acquire_many_owned(len as u32).await;
        let room = room.expect("the semaphore is never closed");
        Ok((Allocation::pinned(self.stream.device(), len as usize).await?, room))
    }

    async fn upload(&self, upload: wire::Upload, table: &Table) -> Result<Step, Refusal> {
        let wire::Upload { memory, offset, data } = upload;
        let (len, element) = (data.len() as u64, element_code(ElementType::U8));
        let (block, _room) = self.stage(len).await?;
        let (to, written) = table.resolve(&wire::Region { memory, offset, len, element }, true)?;
        let from = block.region(ElementType::U8, 0, data.len());
        // SAFETY: the block is idle, and nobody else has it.
        unsafe { from.slice_mut::<u8>() }.copy_from_slice(&data);
        let uses = [written, Use::read(&block)];
        // SAFETY: both are that many bytes, and only this visit has their allocations.
        unsafe { self.stream.submit(&Work::Copy { to, from }, &uses) }?;
        Ok(Step::Upload { _room })
    }

    async fn download(&self, from: wire::Region, table: &Table) -> Result<Step, Refusal> {
        if decode::element(from.element)? != ElementType::U8 {
            return breach!("a download must be of bytes");
        }
        let (block, _room) = self.stage(from.len).await?;
        let (from, read) = table.resolve(&from, false)?;
        let to = block.region(ElementType::U8, 0, from.len);
        let uses = [Use::overwrite(&block), read];
        // SAFETY: both are that many bytes, and only this visit has their allocations.
        unsafe { self.stream.submit(&Work::Copy { to, from }, &uses) }?;
        Ok(Step::Download(Staged { block, len: from.len, _room }))
    }
}
