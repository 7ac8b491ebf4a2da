//! The task that runs one client's commands, and frees the client's resources afterwards.
//!
//! The task never waits for a stream while the client keeps to its limits. A client that exceeds
//! them gets backpressure: its commands are read only as fast as its work ends.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};
use tokio::task::JoinHandle;
use tonic::{Status, Streaming};

use super::config::Config;
use super::decode;
use super::error::{CommandError, CommandResult, bad_request};
use super::memory::MemoryTable;
use super::reporter::{self, Clock, PendingStep, Replies, Staging, Step};
use super::usage::ClientPermit;
use crate::backend::{ElementType, Priority, Work};
use crate::completion::WaitMode;
use crate::device::allocation::{Allocation, Use};
use crate::device::pool::Purpose;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::remote::wire::{Action, Batch, CHUNK, Command, Reply, WINDOW};
use crate::remote::{element, wire};
use crate::stream::Stream;
use crate::util::offload;

/// The server's side of one of the client's streams.
struct ServerStream {
    stream: Stream,
    steps: mpsc::Sender<PendingStep>,
    /// Has one permit for each byte of [`WINDOW`] that no staged upload or download is using.
    window: Arc<Semaphore>,
    /// Whether a step was refused. Later steps are then skipped until a `ClearFault`.
    refused: bool,
    reporter: JoinHandle<()>,
}

impl Drop for ServerStream {
    fn drop(&mut self) {
        self.reporter.abort();
    }
}

struct Connection {
    config: Arc<Config>,
    streams: HashMap<u32, ServerStream>,
    memory: MemoryTable,
    clock: Arc<Clock>,
    replies: Replies,
    /// Declared last, so that the other fields are dropped before the permit is released.
    permit: ClientPermit,
}

pub(super) async fn run(
    config: Arc<Config>,
    permit: ClientPermit,
    batches: Streaming<Batch>,
    replies: Replies,
    mut stopped: watch::Receiver<()>,
) {
    let memory = match new_stream(&config, Priority::Normal).await {
        Ok(zeroing_stream) => MemoryTable::new(zeroing_stream, config.memory),
        Err(error) => return drop(replies.send(Err(CommandError::from(error).into())).await),
    };
    let mut conn = Connection {
        config,
        streams: HashMap::new(),
        memory,
        clock: Arc::default(),
        replies: replies.clone(),
        permit,
    };
    let ended = tokio::select! {
        ended = conn.serve(batches) => ended,
        () = replies.closed() => Ok(()),
        _ = stopped.changed() => Err(Status::unavailable("the server has stopped")),
    };
    tracing::info!(?ended, "disconnected");
    let timeout = conn.config.timeout;
    let send_status = async move {
        if let Err(status) = ended {
            let _ = replies.send_timeout(Err(status), timeout).await;
        }
    };
    tokio::join!(conn.shutdown(), send_status);
}

/// Creates a stream on a helper thread, because creating a CUDA stream blocks once the pool is
/// empty.
async fn new_stream(config: &Config, priority: Priority) -> Result<Stream> {
    let builder = Stream::builder(&config.device).priority(priority);
    offload::run(move || builder.build()).await
}

impl Connection {
    async fn serve(&mut self, mut batches: Streaming<Batch>) -> Result<(), Status> {
        let supports_timing = Event::timed().record_on(&self.memory.zeroing_stream).is_ok();
        let welcome = Some(Box::new(self.config.welcome(supports_timing)));
        let _ = self.replies.send(Ok(Reply { welcome, report: None })).await;
        while let Some(batch) = batches.message().await? {
            for command in batch.commands {
                self.execute(command).await?;
                tokio::task::coop::consume_budget().await;
            }
        }
        Ok(())
    }

    async fn execute(&mut self, Command { id, action }: Command) -> CommandResult<()> {
        match action {
            Some(Action::Alloc(bytes)) => self.memory.alloc(id, bytes)?,
            Some(Action::Free(())) => {
                for place in self.memory.free(id)? {
                    let _ = place.settled(WaitMode::Adaptive).await;
                }
            }
            Some(Action::Open(high_priority)) => self.open(id, high_priority).await?,
            Some(Action::Close(())) => {
                let Some(entry) = self.streams.get(&id) else {
                    return bad_request!("there is no stream {id}");
                };
                let _ = entry.stream.state().last().settled(WaitMode::Adaptive).await;
                self.streams.remove(&id);
            }
            Some(step) => return self.step(id, step).await,
            None => return bad_request!("a command is empty or unknown"),
        }
        self.permit.set_usage(self.streams.len(), self.memory.allocated as usize);
        Ok(())
    }

    async fn open(&mut self, id: u32, high_priority: bool) -> CommandResult<()> {
        if self.streams.contains_key(&id) {
            return bad_request!("stream {id} exists already");
        }
        if self.streams.len() >= self.config.streams {
            return bad_request!("a new stream would exceed the limit of {}", self.config.streams);
        }
        let priority = if high_priority { Priority::High } else { Priority::Normal };
        let stream = new_stream(&self.config, priority).await?;
        let (steps, receiver) = mpsc::channel(self.config.steps);
        let clock = Arc::clone(&self.clock);
        let replies = self.replies.clone();
        let reporter = tokio::spawn(reporter::run(id, receiver, clock, replies));
        let window = Arc::new(Semaphore::new(WINDOW));
        self.streams.insert(id, ServerStream { stream, steps, window, refused: false, reporter });
        Ok(())
    }

    async fn step(&mut self, id: u32, action: Action) -> CommandResult<()> {
        let Some(entry) = self.streams.get_mut(&id) else {
            return bad_request!("there is no stream {id}");
        };
        // The reporter stops only when the connection ends, which `run` is about to notice.
        let Ok(slot) = entry.steps.reserve().await else { return Ok(()) };
        let stream = &entry.stream;
        let memory = &self.memory;
        // The step may need memory zeroed, and submitting to a full queue would block the thread.
        memory.zeroing_stream.ready().await?;
        let clears_fault = matches!(action, Action::ClearFault(()));
        entry.refused &= !clears_fault;
        let queued = match action {
            _ if entry.refused => Ok(Step::Plain),
            Action::Work(work) => {
                decode::submit(work, stream, memory, &self.config.kernels).map(|()| Step::Plain)
            }
            Action::ClearFault(()) => {
                stream.clear_fault().map(|()| Step::Plain).map_err(CommandError::from)
            }
            Action::Upload(upload) => entry.upload(upload, memory).await,
            Action::Download(from) => entry.download(from, memory).await,
            _ => {
                let event = Event::timed();
                event.record_on(stream).map(|()| Step::Timestamp(event)).map_err(CommandError::from)
            }
        };
        let step = match queued {
            Ok(step) => step,
            Err(CommandError::Failed(error)) => {
                entry.refused = true;
                Step::Refused(error)
            }
            Err(error) => return Err(error),
        };
        slot.send(PendingStep { place: stream.state().last(), step, clears_fault });
        Ok(())
    }

    /// Frees the client's resources. The permit is kept until the client's work has passed, so that
    /// reconnecting cannot evade a limit.
    async fn shutdown(mut self) {
        let mut ends = vec![self.memory.zeroing_stream.state().last()];
        for (_, entry) in self.streams.drain() {
            // Fail the stream, so that a device that skips failed work does not run the rest.
            let gone = Error::Fault { message: "the client has left".to_owned() };
            entry.stream.state().timeline.fail_permanently(0, gone);
            ends.push(entry.stream.state().last());
        }
        for end in ends {
            let _ = end.settled(WaitMode::Adaptive).await;
        }
    }
}

impl ServerStream {
    /// Waits for space in the window, and allocates idle pinned memory for one chunk.
    async fn stage(&self, len: u64) -> CommandResult<(Arc<Allocation>, OwnedSemaphorePermit)> {
        if !(1..=CHUNK as u64).contains(&len) {
            return bad_request!("a chunk has {len} bytes, and must have from 1 to {CHUNK}");
        }
        let permit = Arc::clone(&self.window).acquire_many_owned(len as u32).await;
        let permit = permit.expect("the semaphore is never closed");
        Ok((
            Allocation::pinned(self.stream.device(), len as usize, Purpose::Staging).await?,
            permit,
        ))
    }

    async fn upload(&self, upload: wire::Upload, table: &MemoryTable) -> CommandResult<Step> {
        let wire::Upload { memory, offset, data } = upload;
        let len = data.len() as u64;
        let element = element::code(ElementType::U8);
        let (block, _permit) = self.stage(len).await?;
        let (to, written) = table.resolve(&wire::Region { memory, offset, len, element }, true)?;
        let from = block.region(ElementType::U8, 0, data.len());
        // SAFETY: the block is idle, and not shared yet.
        unsafe { from.slice_mut::<u8>() }.copy_from_slice(&data);
        let uses = [written, Use::read(&block)];
        // SAFETY: the regions have equal lengths, and only this connection uses their allocations.
        unsafe { self.stream.submit(&Work::Copy { to, from }, &uses) }?;
        Ok(Step::Upload { _permit })
    }

    async fn download(&self, from: wire::Region, table: &MemoryTable) -> CommandResult<Step> {
        if element::from_code(from.element).map_err(CommandError::BadRequest)? != ElementType::U8 {
            return bad_request!("a download must be of bytes");
        }
        let (block, _permit) = self.stage(from.len).await?;
        let (from, read) = table.resolve(&from, false)?;
        let to = block.region(ElementType::U8, 0, from.len);
        let uses = [Use::overwrite(&block), read];
        // SAFETY: the regions have equal lengths, and only this connection uses their allocations.
        unsafe { self.stream.submit(&Work::Copy { to, from }, &uses) }?;
        Ok(Step::Download(Staging { block, len: from.len, _permit }))
    }
}
