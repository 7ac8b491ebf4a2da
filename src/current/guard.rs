//! Guards: a choice of device or streams that lasts until they are dropped.

use std::fmt;
use std::sync::Arc;

use super::choice::{Choice, Origin};
use super::lookup::{self, Context};
use crate::device::Device;
use crate::error::Result;
use crate::stream::Stream;
use crate::util::suspension::{Innermost, OBSERVER, Observer, Site};

/// A guard's entry in a context.
pub(super) struct Entry {
    context: Arc<Context>,
    number: u64,
}

impl Entry {
    /// Adds the entry of a guard that user code holds, perhaps across an `await`.
    #[inline(always)]
    #[track_caller]
    fn new(choice: Choice) -> Self {
        OBSERVER.get_or_init(|| Observer { suspend, resume });
        Self::with_origin(
            choice,
            Origin::Guard { site: Site::of_guard(), last_concurrent_guard: 0 },
        )
    }

    #[inline]
    pub(super) fn with_origin(choice: Choice, origin: Origin) -> Self {
        let context = lookup::with(true, Arc::clone).unwrap_or_default();
        let number = context.stack.lock().push(choice, origin);
        Self { context, number }
    }

    fn original(&self) -> Result<Stream> {
        let found = self.context.stack.lock().below(self.number).current();
        found.resolve()
    }

    fn chosen(&self) -> Stream {
        self.context.stack.lock().chosen_by(self.number)
    }

    fn reset(&self, choice: Choice) {
        // `_old` keeps the replaced streams alive until the lock is released, because dropping a
        // stream queries its device.
        let _old = self.context.stack.lock().reset(self.number, choice);
    }
}

/// Called when one of the crate's futures returns `Pending`. Returns the innermost guard.
fn suspend() -> Option<Innermost> {
    lookup::with(false, Context::innermost)?
}

/// Called when a future resumes, with the guard that was innermost when it suspended.
fn resume(suspended: Innermost) {
    lookup::with(false, |context| {
        if Arc::as_ptr(context).addr() == suspended.context {
            context.stack.lock().resume_under(suspended.guard);
        }
    });
}

impl Drop for Entry {
    #[inline]
    fn drop(&mut self) {
        loop {
            // The choice is dropped outside the lock, since dropping a stream queries its device.
            let (_choice, more) = self.context.stack.lock().pop(self.number);
            if !more {
                return;
            }
        }
    }
}

impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number.fmt(f)
    }
}

/// Makes a stream and its device current until the guard is dropped. [`Stream::enter`] returns this
/// guard.
///
/// Like all of the crate's guards, this guard is `Send`, may be held across `.await`, never affects
/// another tokio task, and may be dropped in any order. Concurrent branches of one task, as in
/// `join!`, each need a [scope](Stream::scope) instead: see
/// [`Error::AmbiguousStream`](crate::Error::AmbiguousStream).
#[derive(Debug)]
#[must_use = "the stream is current only while the guard lives"]
pub struct StreamGuard(Entry);

impl Stream {
    /// Makes this stream and its device current until the guard is dropped.
    #[inline(always)]
    #[track_caller]
    pub fn enter(&self) -> StreamGuard {
        StreamGuard(Entry::new(Choice::Both(self.clone())))
    }
}

impl StreamGuard {
    /// Undoes this guard's choice, and makes `stream` and its device current instead.
    pub fn reset_stream(&mut self, stream: &Stream) {
        self.0.reset(Choice::Both(stream.clone()));
    }

    /// The stream that is current without this guard and those made after it.
    ///
    /// # Errors
    ///
    /// As [`current_stream`](crate::current_stream).
    pub fn original_stream(&self) -> Result<Stream> {
        self.0.original()
    }

    /// The device of [`original_stream`](Self::original_stream).
    pub fn original_device(&self) -> Result<Device> {
        Ok(self.0.original()?.device().clone())
    }

    /// The stream that this guard makes current.
    pub fn current_stream(&self) -> Stream {
        self.0.chosen()
    }

    /// The device that this guard makes current.
    pub fn current_device(&self) -> Device {
        self.current_stream().device().clone()
    }
}

/// A [`StreamGuard`] that may be empty, and then changes nothing.
#[derive(Debug, Default)]
#[must_use = "the stream is current only while the guard lives"]
pub struct OptionalStreamGuard(Option<StreamGuard>);

impl OptionalStreamGuard {
    /// Creates a guard from a `&Stream` or an `Option<&Stream>`. With `None`, the guard is empty.
    #[inline(always)]
    #[track_caller]
    pub fn new<'a>(stream: impl Into<Option<&'a Stream>>) -> Self {
        let Some(stream) = stream.into() else { return Self(None) };
        Self(Some(stream.enter()))
    }

    /// Makes `stream` and its device current, in place of this guard's choice if it has one.
    #[inline(always)]
    #[track_caller]
    pub fn reset_stream(&mut self, stream: &Stream) {
        match &mut self.0 {
            Some(guard) => guard.reset_stream(stream),
            None => self.0 = Some(stream.enter()),
        }
    }

    /// Undoes this guard's choice, and leaves it empty.
    pub fn reset(&mut self) {
        self.0 = None;
    }

    /// See [`StreamGuard::original_stream`].
    pub fn original_stream(&self) -> Result<Option<Stream>> {
        self.0.as_ref().map(StreamGuard::original_stream).transpose()
    }

    /// See [`StreamGuard::original_device`].
    pub fn original_device(&self) -> Result<Option<Device>> {
        self.0.as_ref().map(StreamGuard::original_device).transpose()
    }

    /// See [`StreamGuard::current_stream`].
    pub fn current_stream(&self) -> Option<Stream> {
        self.0.as_ref().map(StreamGuard::current_stream)
    }

    /// See [`StreamGuard::current_device`].
    pub fn current_device(&self) -> Option<Device> {
        self.0.as_ref().map(StreamGuard::current_device)
    }
}

/// Makes several streams current, each on its own device, and leaves the current device alone.
#[derive(Debug)]
#[must_use = "the streams are current only while the guard lives"]
pub struct MultiStreamGuard {
    _entry: Entry,
}

impl MultiStreamGuard {
    /// Makes each of `streams` current on its device. If two are on the same device, the later one
    /// is used.
    #[inline(always)]
    #[track_caller]
    pub fn new<'a>(streams: impl IntoIterator<Item = &'a Stream>) -> Self {
        let choices: Vec<_> = streams.into_iter().cloned().map(Choice::Stream).collect();
        let entry = Entry::new(Choice::Nothing);
        for choice in choices {
            let lease = choice.lease();
            entry.context.stack.lock().set(choice, lease);
        }
        Self { _entry: entry }
    }
}

/// Makes a device current until it is dropped. Each device keeps its current stream.
#[derive(Debug)]
#[must_use = "the device is current only while the guard lives"]
pub struct DeviceGuard(Entry);

impl DeviceGuard {
    /// Makes `device` current.
    #[inline(always)]
    #[track_caller]
    pub fn new(device: &Device) -> Self {
        Self(Entry::new(Choice::Device(device.clone())))
    }

    /// Undoes this guard's choice, and makes `device` current instead.
    pub fn reset_device(&mut self, device: &Device) {
        self.0.reset(Choice::Device(device.clone()));
    }

    /// The device that is current without this guard and those made after it.
    ///
    /// # Errors
    ///
    /// As [`current_device`](crate::current_device).
    pub fn original_device(&self) -> Result<Device> {
        Ok(self.0.original()?.device().clone())
    }

    /// The device that this guard makes current.
    pub fn current_device(&self) -> Device {
        self.0.chosen().device().clone()
    }
}
