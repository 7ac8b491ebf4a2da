//! The public handle on queued work.

use std::fmt;
use std::pin::{Pin, pin};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker, ready};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;
use tokio::task::coop;

use super::all::All;
use super::backlog::Hint;
use super::place::Place;
use super::spin;
use super::wait::{Status, Wait};
use super::wait_mode::WaitMode;
use crate::error::{Error, Result};
use crate::util::suspension::Suspension;
use crate::util::{fork, offload};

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
pub struct Completion(Parts, Suspension);

#[derive(Clone)]
enum Parts {
    Ready(Result<()>),
    /// The cell holds an error of this submission alone, such as a host function's panic.
    One(Wait, Option<Arc<OnceLock<Error>>>),
    /// All of a stream's work up to a place.
    Through(Wait),
    All(Box<All<Completion>>),
}

impl Completion {
    #[inline]
    fn of(parts: Parts) -> Self {
        Self(parts, Suspension::default())
    }

    #[inline]
    pub(crate) fn new(place: Place, mode: WaitMode) -> Self {
        Self::of(Parts::One(Wait::new(place, mode), None))
    }

    pub(crate) fn through(place: Place, mode: WaitMode) -> Self {
        Self::of(Parts::Through(Wait::new(place, mode)))
    }

    pub(crate) fn fallible(place: Place, mode: WaitMode, error: Arc<OnceLock<Error>>) -> Self {
        Self::of(Parts::One(Wait::new(place, mode), Some(error)))
    }

    pub(crate) fn ready(result: Result<()>) -> Self {
        Self::of(Parts::Ready(result))
    }

    pub(crate) fn all(completions: impl Iterator<Item = Self>) -> Self {
        // One poll visits only a limited number of parts. Leave out the streams that are known to
        // be idle, so that the first poll on an idle device is ready.
        let is_idle = |part: &Self| matches!(&part.0, Parts::Through(it) if it.place.succeeded());
        Self::of(Parts::All(Box::new(All::new(completions.filter(|part| !is_idle(part))))))
    }

    /// Gives an estimate of how long the work will take, so that an [adaptive](WaitMode::Adaptive)
    /// wait wakes on time. The crate learns the length of work that repeats, so use this for work
    /// whose length depends on its arguments or data, and for other libraries' work.
    ///
    /// For a launch, copy or other submission, `time` is the length of that work alone, without its
    /// time in the queue. The estimate also helps waits for later work, so this completion need not
    /// be awaited. For the completion of a stream, event or device, `time` counts from this call.
    ///
    /// A wrong estimate changes no result. It delays the wake-up by about a millisecond at most,
    /// or by a hundredth of a long wait.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use gpu_futures::{Buffer, Result};
    /// # #[tokio::main] async fn main() -> Result<()> {
    /// let mut buffer = Buffer::<f32>::zeros(1 << 20)?;
    /// buffer.fill(1.0)?.with_estimate(Duration::from_micros(300)).await
    /// # }
    /// ```
    pub fn with_estimate(self, time: Duration) -> Self {
        if !fork::is_child() {
            self.set_hint(time);
        }
        self
    }

    fn set_hint(&self, time: Duration) {
        let (Place { timeline, number, .. }, hint) = match &self.0 {
            Parts::Ready(_) => return,
            Parts::One(wait, _) => (&wait.place, Hint::Takes(time)),
            Parts::Through(wait) => (&wait.place, Hint::EndsIn(time, Instant::now())),
            Parts::All(all) => return all.parts().for_each(|part| part.set_hint(time)),
        };
        timeline.backlog.lock().set_hint(*number, hint);
    }

    /// Whether the work has finished. Never blocks.
    ///
    /// # Errors
    ///
    /// The error that awaiting would give.
    pub fn query(&self) -> Result<bool> {
        match &self.0 {
            Parts::Ready(result) => result.clone().map(|()| true),
            Parts::One(wait, error) => match wait.place.query() {
                Some(outcome) => outcome.and(own_result(error)).map(|()| true),
                None => Ok(false),
            },
            Parts::Through(wait) => wait.place.query().transpose().map(|ended| ended.is_some()),
            Parts::All(all) => all.parts().try_fold(true, |all, part| Ok(part.query()? && all)),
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
            spin::renew();
            match this.0.status(&waker) {
                Status::Ready(result) => return result,
                Status::Suspended => thread::park(),
                Status::Yielded => {}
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

    /// Like [`settled`](Self::settled), but blocks this thread.
    pub(crate) fn settle(&self, mode: WaitMode) -> Result<()> {
        let outcome = Completion::new(self.clone(), mode).synchronize();
        if outcome.is_err() {
            let (sender, receiver) = std::sync::mpsc::channel::<()>();
            fork::check()?;
            self.after(|| drop(sender));
            let _ = receiver.recv();
        }
        outcome
    }
}

fn own_result(error: &Option<Arc<OnceLock<Error>>>) -> Result<()> {
    error.as_ref().and_then(|error| error.get().cloned()).map_or(Ok(()), Err)
}

impl Future for Completion {
    type Output = Result<()>;

    #[track_caller]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Self(parts, suspension) = &mut *self;
        suspension.watch(|| parts.poll(cx))
    }
}

impl Parts {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let budget = ready!(coop::poll_proceed(cx));
        match self.status(cx.waker()) {
            Status::Ready(result) => {
                budget.made_progress();
                return Poll::Ready(result);
            }
            // Unlike `wake_by_ref`, `yield_now` lets tokio serve its timers and sockets first.
            Status::Yielded => _ = pin!(tokio::task::yield_now()).poll(cx),
            Status::Suspended => {}
        }
        spin::renew_after_yield();
        Poll::Pending
    }

    fn status(&mut self, waker: &Waker) -> Status {
        match self {
            Self::Ready(result) => Status::Ready(result.clone()),
            Self::Through(wait) => wait.poll(waker),
            Self::One(wait, error) => match wait.poll(waker) {
                Status::Ready(outcome) => Status::Ready(outcome.and(own_result(error))),
                pending => pending,
            },
            Self::All(all) => all.poll(waker, |part, waker| part.0.status(waker)),
        }
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut tuple = f.debug_tuple("Completion");
        match &self.0 {
            Parts::Ready(result) => tuple.field(&Some(result)),
            Parts::One(wait, _) | Parts::Through(wait) => tuple.field(&wait.place.outcome()),
            Parts::All(all) => tuple.field(&Vec::from_iter(all.parts())),
        };
        tuple.finish()
    }
}
