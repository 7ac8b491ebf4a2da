//! Events: points in a stream's work that can be awaited, waited for and timed.

use std::fmt;
use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use parking_lot::Mutex;

use crate::backend::{Queue, Timestamp};
use crate::completion::{Completion, Place, WaitMode};
use crate::current::current_stream;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::stream::Stream;
use crate::submit::Submission;
use crate::{capture, submit};

/// A point in a stream's work, which is itself a future.
///
/// Clones refer to the same event, so recording one clone records all of them. An event that was
/// never recorded is complete.
///
/// ```
/// # use gpu_futures::{Buffer, Event, Result};
/// # #[tokio::main] async fn main() -> Result<()> {
/// let (start, mut end) = (Event::timed(), Event::timed());
/// start.record()?;
/// let _ones = Buffer::full(1 << 20, 1.0f32)?;
/// end.record()?;
/// (&mut end).await?;
/// println!("{} ms", start.elapsed_ms(&end)?);
/// # Ok(()) }
/// ```
///
/// Once polled, a handle keeps waiting for the record that was the latest at its first poll, until
/// that record completes or the same handle is recorded again. A clone does not inherit that wait.
///
/// # Cancel safety
///
/// Dropping or leaking an event ends the wait, not the work.
pub struct Event {
    shared: Arc<Shared>,
    /// The completion that this handle is waiting for, if its last poll was pending.
    latch: Option<Completion>,
    /// Whether this handle has recorded again since `latch` was set.
    moved: AtomicBool,
}

struct Shared {
    timing: bool,
    mode: Option<WaitMode>,
    device: OnceLock<Device>,
    latest: Mutex<Option<Record>>,
}

#[derive(Clone)]
struct Record {
    place: Place,
    mode: WaitMode,
    time: Option<Arc<dyn Timestamp>>,
}

impl Record {
    fn completion(&self) -> Completion {
        Completion::through(self.place.clone(), self.mode)
    }
}

impl Event {
    /// An event without timing, which costs the device nothing.
    pub fn new() -> Self {
        Self::builder().build()
    }

    /// An event that records the device's time. On CUDA that reduces the overlap between streams.
    pub fn timed() -> Self {
        Self::builder().timing(true).build()
    }

    /// Starts building an event with a device, timing or a wait mode.
    pub fn builder() -> EventBuilder {
        EventBuilder::default()
    }

    /// The device that the event was given, or first recorded on.
    pub fn device(&self) -> Option<&Device> {
        self.shared.device.get()
    }

    /// Moves the event to the end of the work queued so far on the current stream.
    ///
    /// # Errors
    ///
    /// As [`record_on`](Self::record_on).
    pub fn record(&self) -> Result<()> {
        self.record_on(&current_stream()?)
    }

    /// Moves the event to the end of the work queued so far on `stream`. Completions taken
    /// earlier, and streams that already wait for the event, keep waiting for the earlier record.
    ///
    /// # Errors
    ///
    /// [`Error::DeviceMismatch`] if the event belongs to another device.
    pub fn record_on(&self, stream: &Stream) -> Result<()> {
        let Shared { timing, mode, device, latest } = &*self.shared;
        let device = device.get_or_init(|| stream.device().clone());
        device.check_same(stream.device(), "the stream that records the event")?;

        let state = stream.state();
        let mode = mode.unwrap_or(stream.wait_mode());
        let needs_callback =
            mode == WaitMode::Callback && stream.wait_mode() != mode && !capture::is_active();
        let record = if *timing || needs_callback {
            let mut submission = Submission::begin(state)?;
            let time = timing.then(|| submission.queue_retrying_on_oom(timestamp)).transpose()?;
            if needs_callback {
                submission.ring();
            }
            Record { place: submission.finish(), mode, time }
        } else {
            Record { place: submit::end(state)?, mode, time: None }
        };
        let replaced = latest.lock().replace(record);
        drop(replaced);
        self.moved.store(true, Relaxed);
        Ok(())
    }

    fn latest(&self) -> Option<Record> {
        self.shared.latest.lock().clone()
    }

    /// Returns the completion of the latest record. Recording the event again does not affect that
    /// completion.
    pub fn completed(&self) -> Completion {
        self.latest().map_or(Completion::ready(Ok(())), |record| record.completion())
    }

    /// Whether the latest record has completed. See [`Completion::query`].
    pub fn query(&self) -> Result<bool> {
        self.completed().query()
    }

    /// Blocks until the latest record has completed. See [`Completion::synchronize`].
    pub fn synchronize(&self) -> Result<()> {
        self.completed().synchronize()
    }

    /// The device's time from this event to `end` in milliseconds, which is negative if `end` came
    /// first. This never blocks.
    ///
    /// # Errors
    ///
    /// [`Error::TimingDisabled`], [`Error::NotRecorded`] or [`Error::DeviceMismatch`]. If none of
    /// those applies, [`Error::NotReady`] while either event is pending.
    pub fn elapsed_ms(&self, end: &Event) -> Result<f32> {
        self.interval(end)?.elapsed_ms()
    }

    /// Like [`elapsed_ms`](Self::elapsed_ms), but waits for both events.
    ///
    /// # Cancel safety
    ///
    /// The future measures the records that are the latest at this call. Dropping the future ends
    /// only the wait.
    pub fn await_elapsed_ms(&self, end: &Event) -> impl Future<Output = Result<f32>> + use<> {
        let interval = self.interval(end);
        async move {
            let interval = interval?;
            for (completion, _) in &interval.ends {
                completion.clone().await?;
            }
            interval.elapsed_ms()
        }
    }

    fn interval(&self, end: &Event) -> Result<Interval> {
        let resolve = |event: &Event| {
            if !event.shared.timing {
                return Err(Error::TimingDisabled);
            }
            let (record, device) = event.latest().zip(event.device()).ok_or(Error::NotRecorded)?;
            let completion = record.completion();
            Ok((device.clone(), (completion, record.time.ok_or(Error::TimingDisabled)?)))
        };
        let (device, start) = resolve(self)?;
        let (other, end) = resolve(end)?;
        device.check_same(&other, "the end event")?;
        Ok(Interval { device, ends: [start, end] })
    }
}

fn timestamp(queue: &dyn Queue) -> Result<Arc<dyn Timestamp>> {
    queue.timing().ok_or_else(|| Error::unsupported("timed events"))?.timestamp()
}

struct Interval {
    device: Device,
    ends: [(Completion, Arc<dyn Timestamp>); 2],
}

impl Interval {
    fn elapsed_ms(&self) -> Result<f32> {
        let [(first, start), (second, end)] = &self.ends;
        if !(first.query()? & second.query()?) {
            return Err(Error::NotReady);
        }
        self.device.call(|_| start.elapsed_ms(&**end))
    }
}

impl Stream {
    /// Records a new event without timing on this stream.
    pub fn record_event(&self) -> Result<Event> {
        let event = Event::new();
        event.record_on(self)?;
        Ok(event)
    }

    /// Makes later work on this stream wait for the event's latest record. The caller does not
    /// wait, and the event may be on any device.
    ///
    /// If the work before the event fails, this stream faults too.
    pub fn wait_event(&self, event: &Event) -> Result<()> {
        event.latest().map_or(Ok(()), |record| self.wait_place(&record.place))
    }
}

impl Future for Event {
    type Output = Result<()>;

    #[track_caller]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let moved = std::mem::take(self.moved.get_mut());
        let mut latch = self.latch.take().filter(|_| !moved).unwrap_or_else(|| self.completed());
        let poll = Pin::new(&mut latch).poll(cx);
        self.latch = poll.is_pending().then_some(latch);
        poll
    }
}

impl Clone for Event {
    fn clone(&self) -> Self {
        Self { shared: Arc::clone(&self.shared), latch: None, moved: AtomicBool::new(false) }
    }
}

impl Default for Event {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event")
            .field("device", &self.device())
            .field("timing", &self.shared.timing)
            .finish_non_exhaustive()
    }
}

/// The settings of new events. See [`Event::builder`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct EventBuilder {
    device: Option<Device>,
    timing: bool,
    mode: Option<WaitMode>,
}

impl EventBuilder {
    /// Ties the event to `device`. By default, the first record chooses the device.
    pub fn device(mut self, device: &Device) -> Self {
        self.device = Some(device.clone());
        self
    }

    /// Sets whether the event records the device's time.
    pub fn timing(mut self, timing: bool) -> Self {
        self.timing = timing;
        self
    }

    /// Sets how tasks wait for the event. The default is the recording stream's wait mode.
    pub fn wait_mode(mut self, mode: WaitMode) -> Self {
        self.mode = Some(mode);
        self
    }

    /// Creates an event.
    pub fn build(&self) -> Event {
        let device = self.device.clone().map_or_else(Default::default, Into::into);
        let shared =
            Shared { timing: self.timing, mode: self.mode, device, latest: Mutex::default() };
        Event { shared: Arc::new(shared), latch: None, moved: AtomicBool::new(false) }
    }
}
