//! Makes the future of an async method use the streams that were current at the call.
//!
//! The body of an `async fn` runs at the first poll. In
//! `stream.in_scope(|| buffer.to_vec()).await`, the caller's choice has ended by then, so the
//! future keeps a copy of the context.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{self, Poll};

use pin_project::pin_project;

use super::choice::Choice;
use super::lookup::{self, Context};
use super::stack::Stack;
use crate::util::suspension::Suspension;

/// The context in which an async method was called, if a device or stream was chosen there.
struct Call {
    context: Weak<Context>,
    /// The innermost choice, and its owner.
    choice: Choice,
    owner: u64,
    copy: Stack,
}

impl Call {
    fn here() -> Option<Self> {
        lookup::with(false, |context| {
            let mut stack = context.stack.lock();
            let owner = stack.innermost()?;
            let choice = stack.latest_of(owner)?.clone();
            let copy = stack.all().snapshot();
            Some(Self { context: Arc::downgrade(context), choice, owner, copy })
        })?
    }

    /// Whether the current context is the call's own context or is nested inside it. If so, the
    /// current choices are more recent than the copy and take precedence, as in
    /// `stream.scope(buffer.to_vec())`.
    fn encloses_current_context(&self) -> bool {
        let Some(current) = lookup::with(false, Arc::clone) else { return false };
        let address = self.context.as_ptr().addr();
        let owner = self.owner;
        // Compare the choice too, since a setter or a reset replaces a choice but keeps its owner.
        let has_choice = |it: Arc<Context>| it.stack.lock().latest_of(owner) == Some(&self.choice);
        let is_in_force = || self.context.upgrade().is_some_and(has_choice);
        match current.scope_made_under {
            _ if Arc::as_ptr(&current).addr() == address => is_in_force(),
            Some(outer) => (outer.context, outer.guard) == (address, owner) || is_in_force(),
            None => false,
        }
    }
}

#[pin_project]
struct InCallersContext<F> {
    #[pin]
    future: F,
    /// `None` after the first poll.
    call: Option<Call>,
    /// The context to install for each poll. With `None`, the poll uses whichever context is
    /// current.
    context: Option<Arc<Context>>,
    suspension: Suspension,
}

/// Wraps the future of a method that looks up the current device or stream.
pub(crate) fn in_callers_context<F: Future>(future: F) -> impl Future<Output = F::Output> {
    InCallersContext {
        future,
        call: Call::here(),
        context: None,
        suspension: Suspension::default(),
    }
}

impl<F: Future> Future for InCallersContext<F> {
    type Output = F::Output;

    #[track_caller]
    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        if let Some(call) = this.call.take().filter(|call| !call.encloses_current_context()) {
            *this.context = Some(Context::for_scope(call.copy));
        }
        let polled = this.suspension.watch(|| match this.context {
            Some(context) => lookup::install(context, || this.future.poll(cx)),
            None => this.future.poll(cx),
        });
        // The context may hold a lease, which a finished future must not keep.
        this.context.take_if(|_| polled.is_ready());
        polled
    }
}
