//! State shared by submitters and the connection's thread. Only that thread touches host memory.

use std::collections::VecDeque;
use std::task::{Context, Poll, Waker};

use parking_lot::{Mutex, MutexGuard};
use slab::Slab;
use smallvec::SmallVec;

use super::heap::Heap;
use super::stream::{BatchBuilder, ClientStream, Notification, Step};
use crate::backend::Progress;
use crate::error::{Error, Result};
use crate::remote::wire::{Action, Batch, Command, Report, Welcome};

pub(super) struct Shared {
    pub(super) welcome: Welcome,
    /// This lock is never held while progress is published, because a waiter may then release holds
    /// and drop memory, which takes the lock.
    state: Mutex<State>,
}

pub(super) struct State {
    streams: Slab<ClientStream>,
    /// The streams that may be able to advance, in round-robin order.
    run_queue: VecDeque<usize>,
    /// Commands that belong to no stream, which are sent before any step.
    outbox: VecDeque<Command>,
    pub(super) heap: Heap,
    /// The waker of the task that polls for batches.
    waker: Option<Waker>,
    /// The server has broken the protocol, so no further place may pass.
    broken: bool,
    lost: Option<Error>,
}

impl Shared {
    pub(super) fn new(welcome: Welcome) -> Self {
        let heap = Heap::new(welcome.memory);
        let state = State {
            streams: Slab::new(),
            run_queue: VecDeque::new(),
            outbox: VecDeque::new(),
            heap,
            waker: None,
            broken: false,
            lost: None,
        };
        Self { welcome, state: Mutex::new(state) }
    }

    /// Changes the state, and wakes the sending task if there may be something to send.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let value = change(&mut state);
        let has_work = !state.run_queue.is_empty() || !state.outbox.is_empty();
        let waker = state.waker.take_if(|_| has_work);
        drop(state);
        waker.into_iter().for_each(Waker::wake);
        value
    }

    /// Unlike [`update`](Self::update), this does not wake the sending task.
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub(super) fn poll_batch(&self, cx: &mut Context<'_>) -> Poll<Batch> {
        let mut batch = BatchBuilder::default();
        let mut notifications = SmallVec::<[Notification; 4]>::new();
        let mut guard = self.state.lock();
        let state = &mut *guard;
        while !batch.is_full() && !state.broken {
            if let Some(command) = state.outbox.pop_front() {
                batch.push(command);
                continue;
            }
            let Some(id) = state.run_queue.pop_front() else { break };
            let stream = &mut state.streams[id];
            stream.advance(id as u32, self.welcome.steps as usize, &state.heap, &mut batch);
            notifications.extend(stream.notification(None));
            stream.is_scheduled = false;
            if batch.is_full() {
                state.schedule(id);
            }
        }
        state.waker = Some(cx.waker().clone());
        drop(guard);
        notifications.into_iter().for_each(Notification::publish);

        if !batch.commands.is_empty() {
            return Poll::Ready(Batch { commands: batch.commands });
        }
        // Fills and copies of host memory used up the batch's budget without producing a command.
        // Yield, so that the socket is polled.
        if batch.is_full() {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }

    /// Applies a report, or returns how the report breaks the protocol.
    pub(super) fn receive(&self, report: Report) -> Result<(), &'static str> {
        let notification = self.update(|state| {
            let id = report.stream as usize;
            let stream = state.streams.get_mut(id).ok_or("a reported stream is not open")?;
            let notification = stream.receive(report).inspect_err(|_| state.broken = true)?;
            if !stream.steps.is_empty() {
                state.schedule(id);
            }
            Ok(notification)
        })?;
        notification.into_iter().for_each(Notification::publish);
        Ok(())
    }

    /// Fails all waiters.
    ///
    /// # Safety
    ///
    /// Every batch has been dropped, and `poll_batch` and `receive` are not called again.
    pub(super) unsafe fn lose(&self, error: Error) {
        let mut state = self.state.lock();
        state.lost = Some(error.clone());
        let all = state.streams.iter_mut().map(|(_, stream)| {
            stream.steps.clear();
            stream.progress.clone()
        });
        let all: Vec<_> = all.collect();
        drop(state);
        all.iter().for_each(|progress| progress.lose(error.clone()));
    }
}

impl State {
    pub(super) fn check(&self) -> Result<()> {
        self.lost.clone().map_or(Ok(()), Err)
    }

    /// Queues a step, but does not schedule the stream. The submission's mark does that.
    pub(super) fn push(&mut self, stream: usize, step: Step) {
        self.streams[stream].steps.push_back(step);
    }

    /// Adds a stream to the run queue, unless the stream is closed or already there.
    pub(super) fn schedule(&mut self, id: usize) {
        if self.streams.get_mut(id).is_some_and(|s| !std::mem::replace(&mut s.is_scheduled, true)) {
            self.run_queue.push_back(id);
        }
    }

    pub(super) fn open(&mut self, progress: Progress, is_high: bool, limit: u32) -> Result<usize> {
        self.check()?;
        if self.streams.len() >= limit as usize {
            let reason =
                format!("the server allows a client {limit} streams, including the default stream");
            return Err(Error::Invalid { what: "number of streams", reason });
        }
        let id = self.streams.insert(ClientStream::new(progress));
        self.outbox.push_back(Command { id: id as u32, action: Some(Action::Open(is_high)) });
        Ok(id)
    }

    /// Returns the stream, so that the caller can drop it after releasing the lock.
    pub(super) fn close(&mut self, id: usize) -> ClientStream {
        self.run_queue.retain(|&queued| queued != id);
        self.outbox.push_back(Command { id: id as u32, action: Some(Action::Close(())) });
        self.streams.remove(id)
    }

    pub(super) fn alloc(&mut self, stream: usize, bytes: usize) -> Result<u32> {
        self.check()?;
        let (id, ticket) = self.heap.alloc(bytes, &mut self.outbox)?;
        self.push(stream, Step::Allocation(ticket));
        Ok(id)
    }

    pub(super) fn free(&mut self, id: u32) {
        self.heap.free(id, &mut self.outbox);
        let waits = |s: &ClientStream| matches!(s.steps.front(), Some(Step::Allocation(_)));
        let waiting = self.streams.iter().filter(|(_, stream)| waits(stream)).map(|(id, _)| id);
        waiting.collect::<Vec<_>>().into_iter().for_each(|id| self.schedule(id));
    }
}
