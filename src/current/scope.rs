//! Futures and tasks with a context of their own.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};

use pin_project::{pin_project, pinned_drop};
use tokio::task::JoinHandle;

use super::choice::{Choice, Origin};
use super::guard::Entry;
use super::lookup::{self, Context};
use super::read;
use crate::stream::Stream;

/// A future with its own current device and streams. See [`Stream::scope`].
///
/// # Cancel safety
///
/// This future is as cancel safe as the inner future. The inner future is dropped inside the scope.
#[pin_project(PinnedDrop)]
#[must_use = "futures do nothing unless awaited"]
pub struct Scoped<F> {
    /// `None` only during the drop.
    #[pin]
    pub(super) future: Option<F>,
    pub(super) context: Arc<Context>,
}

/// Returns a copy of the caller's context, with `choice` added.
pub(super) fn inherit(choice: Choice) -> Arc<Context> {
    let mut stack = read(|choices| choices.snapshot());
    let lease = choice.lease();
    stack.set(choice, lease);
    Context::for_scope(stack)
}

impl<F: Future> Future for Scoped<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        let future = this.future.as_pin_mut().expect("only the drop takes the future");
        let output = task::ready!(lookup::install(this.context, || future.poll(cx)));
        // The leases are dropped outside the lock, since returning a stream to its pool queries the
        // device.
        let _leases = this.context.stack.lock().take_leases();
        Poll::Ready(output)
    }
}

#[pinned_drop]
impl<F> PinnedDrop for Scoped<F> {
    fn drop(self: Pin<&mut Self>) {
        let mut this = self.project();
        lookup::install(this.context, || this.future.set(None));
    }
}

impl<F> fmt::Debug for Scoped<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scoped").finish_non_exhaustive()
    }
}

impl Stream {
    /// Gives `future` a context of its own: a copy of the caller's, with this stream and its
    /// device current. It works under any executor, and for each branch of a `join!`.
    ///
    /// The argument is evaluated before the scope begins, so `a.scope(buffer.fill(1)?)` queues
    /// the fill on the caller's stream. Use an `async` block, or [`in_scope`](Self::in_scope).
    ///
    /// If the stream is [leased](crate::StreamLease), the lease lasts until `future` has finished.
    pub fn scope<F: IntoFuture>(&self, future: F) -> Scoped<F::IntoFuture> {
        let context = inherit(Choice::Both(self.clone()));
        Scoped { future: Some(lookup::install(&context, || future.into_future())), context }
    }

    /// Calls `f` with this stream and its device current. If `f` calls one of the crate's async
    /// methods, the future uses this stream even if it is awaited afterwards.
    pub fn in_scope<R>(&self, f: impl FnOnce() -> R) -> R {
        let _entry = Entry::with_origin(Choice::Both(self.clone()), Origin::Enclosing);
        f()
    }

    /// Spawns a tokio task in a [`scope`](Self::scope) of this stream.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    #[track_caller]
    pub fn spawn<F>(&self, future: F) -> JoinHandle<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        tokio::spawn(self.scope(future))
    }
}
