//! What submitters share with the connection's thread, which alone touches host memory.

use std::collections::VecDeque;
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;
use slab::Slab;
use smallvec::SmallVec;

use super::heap::Heap;
use super::pipe::{Load, News, Pipe, Step};
use super::wire::{Action, Batch, Command, Report, Welcome};
use crate::backend::Progress;
use crate::error::{Error, Result};

pub(super) struct Link {
    pub(super) welcome: Welcome,
    /// Never held while telling waiters, who may release holds and drop memory.
    state: Mutex<State>,
}

pub(super) struct State {
    pipes: Slab<Pipe>,
    /// The pipes that may be able to advance, in the order of their turns.
    ready: VecDeque<usize>,
    /// Commands that belong to no stream. They are sent before any step.
    outbox: VecDeque<Command>,
    heap: Heap,
    sender: Option<Waker>,
    /// The server has broken the protocol, so nothing more may be said to have passed.
    broken: bool,
    lost: Option<Error>,
}

impl Link {
    pub(super) fn new(welcome: Welcome) -> Self {
        let (pipes, ready, outbox) = Default::default();
        let heap = Heap::new(welcome.memory);
        let state = State { pipes, ready, outbox, heap, sender: None, broken: false, lost: None };
        Self { welcome, state: Mutex::new(state) }
    }

    /// Changes the state, and then has whatever is ready sent.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let value = change(&mut state);
        let is_due = state.is_due();
        let sender = state.sender.take_if(|_| is_due);
        drop(state);
        sender.into_iter().for_each(Waker::wake);
        value
    }

    /// Queues a step that stays unnoticed until its submission is marked.
    pub(super) fn push(&self, pipe: usize, step: Step) {
        self.state.lock().push(pipe, step);
    }

    pub(super) fn check(&self) -> Result<()> {
        self.state.lock().check()
    }

    pub(super) fn poll_batch(&self, cx: &mut Context<'_>) -> Poll<Batch> {
        let (mut load, mut news) = (Load::default(), SmallVec::<[News; 4]>::new());
        let mut guard = self.state.lock();
        let state = &mut *guard;
        while !load.is_full() && !state.broken {
            if let Some(command) = state.outbox.pop_front() {
                load.push(command);
                continue;
            }
            let Some(id) = state.ready.pop_front() else { break };
            let pipe = &mut state.pipes[id];
            pipe.advance(id as u32, self.welcome.steps as usize, &state.heap, &mut load);
            news.extend(pipe.news(None));
            pipe.is_ready = false;
            if load.is_full() {
                state.rouse(id);
            }
        }
        state.sender = Some(cx.waker().clone());
        drop(guard);
        news.into_iter().for_each(News::tell);

        if !load.batch.commands.is_empty() {
            return Poll::Ready(load.batch);
        }
        // Work on host memory alone sends nothing, and must let the socket be served.
        if load.is_full() {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }

    /// Takes in a report, or says what is wrong with it.
    pub(super) fn receive(&self, report: Report) -> Result<(), &'static str> {
        let news = self.update(|state| {
            let id = report.stream as usize;
            let pipe = state.pipes.get_mut(id).ok_or("it reported on a stream that is not open")?;
            let news = pipe.receive(report).inspect_err(|_| state.broken = true)?;
            if !pipe.steps.is_empty() {
                state.rouse(id);
            }
            Ok(news)
        })?;
        news.into_iter().for_each(News::tell);
        Ok(())
    }

    /// Fails all waiters.
    ///
    /// # Safety
    ///
    /// Every batch has been dropped, and no more is polled for or received.
    pub(super) unsafe fn lose(&self, error: Error) {
        let mut state = self.state.lock();
        state.lost = Some(error.clone());
        let all = state.pipes.iter_mut().map(|(_, pipe)| {
            pipe.steps.clear();
            pipe.progress.clone()
        });
        let all: Vec<_> = all.collect();
        drop(state);
        all.iter().for_each(|progress| progress.lose(error.clone()));
    }
}

impl State {
    fn check(&self) -> Result<()> {
        self.lost.clone().map_or(Ok(()), Err)
    }

    fn is_due(&self) -> bool {
        !self.ready.is_empty() || !self.outbox.is_empty()
    }

    pub(super) fn push(&mut self, pipe: usize, step: Step) {
        self.pipes[pipe].steps.push_back(step);
    }

    /// Gives a pipe a turn, unless it has been closed.
    pub(super) fn rouse(&mut self, id: usize) {
        if self.pipes.get_mut(id).is_some_and(|pipe| !std::mem::replace(&mut pipe.is_ready, true)) {
            self.ready.push_back(id);
        }
    }

    pub(super) fn open(&mut self, progress: Progress, urgent: bool, limit: u32) -> Result<usize> {
        self.check()?;
        if self.pipes.len() >= limit as usize {
            let reason = format!("the server allows a client {limit}, the default one included");
            return Err(Error::Invalid { what: "number of streams", reason });
        }
        let id = self.pipes.insert(Pipe::new(progress, urgent));
        self.outbox.push_back(Command { id: id as u32, action: Some(Action::Open(urgent)) });
        Ok(id)
    }

    /// The pipe is returned to be dropped without the lock.
    pub(super) fn close(&mut self, id: usize) -> Pipe {
        self.ready.retain(|&ready| ready != id);
        self.outbox.push_back(Command { id: id as u32, action: Some(Action::Close(())) });
        self.pipes.remove(id)
    }

    pub(super) fn alloc(&mut self, pipe: usize, bytes: usize) -> Result<u32> {
        let (id, ticket) = self.heap.alloc(bytes, &mut self.outbox)?;
        self.push(pipe, Step::Allocation(ticket));
        Ok(id)
    }

    pub(super) fn leave(&mut self, id: u32) {
        self.heap.leave(id);
    }

    pub(super) fn free(&mut self, id: u32) {
        self.heap.free(id, &mut self.outbox);
        let waits = |pipe: &Pipe| matches!(pipe.steps.front(), Some(Step::Allocation(_)));
        let waiting = self.pipes.iter().filter(|(_, pipe)| waits(pipe)).map(|(id, _)| id);
        waiting.collect::<Vec<_>>().into_iter().for_each(|id| self.rouse(id));
    }
}
