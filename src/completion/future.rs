//! The public handle on queued work.

use std::fmt;
use std::pin::{Pin, pin};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker, ready};
use std::thread::{self, Thread};

use futures::channel::oneshot;

use super::place::Place;
use super::policy::WaitMode;
use super::wait::{Status, Wait};
use crate::error::{Error, Result};
use crate::offload;

/// The end of some queued work, as a future.
///
/// The work was queued by the call that returned this handle, and runs whether or not anyone
/// waits. Ignoring a completion is normal and nearly free. Clones wait independently, and polling
/// a finished completion gives its result again.
///
/// # Cancel safety
///
/// Dropping or leaking a completion ends the wait, not the work.
#[derive(Clone)]
pub struct Completion(Kind);

#[derive(Clone)]
enum Kind {
    Ready(Result<()>),
    /// The cell holds an error of this submission alone, such as a host function's panic.
    One(Wait, Option<Arc<OnceLock<Error>>>),
    /// The parts that have not succeeded yet.
    All(Vec<Completion>),
}

impl Completion {
    pub(crate) fn new(place: Place, mode: WaitMode) -> Self {
        Self(Kind::One(Wait::new(place, mode), None))
    }

    pub(crate) fn fallible(place: Place, mode: WaitMode, error: Arc<OnceLock<Error>>) -> Self {
        Self(Kind::One(Wait::new(place, mode), Some(error)))
    }

    pub(crate) fn ready(result: Result<()>) -> Self {
        Self(Kind::Ready(result))
    }

    pub(crate) fn all(completions: Vec<Self>) -> Self {
        Self(Kind::All(completions))
    }

    /// Whether the work has finished. Never blocks.
    ///
    /// # Errors
    ///
    /// The error that awaiting would give.
    pub fn query(&self) -> Result<bool> {
        match &self.0 {
            Kind::Ready(result) => result.clone().map(|()| true),
            Kind::One(wait, error) => match wait.place.query() {
                Some(outcome) => outcome.and(own_result(error)).map(|()| true),
                None => Ok(false),
            },
            Kind::All(parts) => parts.iter().try_fold(true, |all, part| Ok(part.query()? && all)),
        }
    }

    /// Blocks this thread until the work has finished. In async code, await instead.
    ///
    /// # Errors
    ///
    /// The error that awaiting would give.
    pub fn synchronize(&self) -> Result<()> {
        struct Unpark(Thread);

        impl Wake for Unpark {
            fn wake(self: Arc<Self>) {
                self.0.unpark();
            }
        }

        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        let mut this = self.clone();
        loop {
            match this.status(&waker) {
                Status::Ready(result) => return result,
                Status::Asleep => thread::park(),
                Status::Spinning => {}
            }
        }
    }

    fn status(&mut self, waker: &Waker) -> Status {
        match &mut self.0 {
            Kind::Ready(result) => Status::Ready(result.clone()),
            Kind::One(wait, error) => match wait.poll(waker) {
                Status::Ready(outcome) => Status::Ready(outcome.and(own_result(error))),
                pending => pending,
            },
            Kind::All(parts) => {
                // Poll every part, so that a pending part does not hide another part's fault.
                let (mut failure, mut spinning) = (None, false);
                parts.retain_mut(|part| {
                    match part.status(waker) {
                        Status::Ready(Ok(())) => return false,
                        Status::Ready(Err(error)) => _ = failure.get_or_insert(error),
                        Status::Spinning => spinning = true,
                        Status::Asleep => {}
                    }
                    true
                });
                match failure {
                    Some(error) => Status::Ready(Err(error)),
                    None if parts.is_empty() => Status::Ready(Ok(())),
                    None if spinning => Status::Spinning,
                    None => Status::Asleep,
                }
            }
        }
    }
}

impl Place {
    /// Like awaiting a completion, but waits until the place has passed even if the work fails.
    pub(crate) async fn settled(&self, mode: WaitMode) -> Result<()> {
        if self.succeeded() {
            return Ok(());
        }
        if Completion::new(self.clone(), mode).await.is_ok() {
            return Ok(());
        }
        let (sender, receiver) = oneshot::channel();
        self.then(|outcome| drop(sender.send(outcome)));
        offload::received(receiver).await
    }
}

fn own_result(error: &Option<Arc<OnceLock<Error>>>) -> Result<()> {
    error.as_ref().and_then(|error| error.get().cloned()).map_or(Ok(()), Err)
}

impl Future for Completion {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let budget = ready!(tokio::task::coop::poll_proceed(cx));
        match self.status(cx.waker()) {
            Status::Ready(result) => {
                budget.made_progress();
                return Poll::Ready(result);
            }
            // Unlike a plain wake, this lets tokio serve its timers and sockets first.
            Status::Spinning => _ = pin!(tokio::task::yield_now()).poll(cx),
            Status::Asleep => {}
        }
        Poll::Pending
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut tuple = f.debug_tuple("Completion");
        match &self.0 {
            Kind::Ready(result) => tuple.field(&Some(result)),
            Kind::One(wait, _) => tuple.field(&wait.place.outcome()),
            Kind::All(parts) => tuple.field(parts),
        };
        tuple.finish()
    }
}
