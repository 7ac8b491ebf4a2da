//! A recording of all streams' work, in Chrome's trace format.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, BufWriter, Write};
use std::sync::Arc;
use std::time::Instant;

use miniserde::Serialize;

use crate::backend::Timestamp;
use crate::device::trace_log::{self, Entry, TraceLog, WorkEntry};
use crate::error::{Error, Result};

const DEVICES: u32 = 1;
const HOST: u32 = 2;

/// Records the work of all streams, the waits between them, and the host's waits for them.
///
/// Each submission is bracketed by two timed events. On CUDA the events cost about 4 µs of device
/// time per submission, and reduce the overlap between streams. Dropping the recorder discards the
/// recording.
///
/// ```
/// use gpu_futures::{Buffer, trace::Recorder};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let recorder = Recorder::start(100_000)?;
/// Buffer::full(1 << 20, 1.0f32)?.to_vec().await?;
/// let mut json = Vec::new();
/// recorder.finish(&mut json)?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "nothing is written until `finish` is called"]
pub struct Recorder(());

impl Recorder {
    /// Starts recording. The recorder keeps the first `capacity` entries, and then stops by itself.
    /// Each entry takes about 200 bytes and two of the device's events.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if another recorder is running.
    pub fn start(capacity: usize) -> Result<Self> {
        if trace_log::start(capacity) {
            Ok(Self(()))
        } else {
            Err(Error::invalid("recorder", "another one is running; finish it first"))
        }
    }

    /// Stops recording, and writes Chrome's trace format. Work that has not succeeded by now is
    /// left out, so await it first. This blocks the calling thread until the trace is written.
    pub fn finish(self, writer: impl Write) -> io::Result<()> {
        // Skip `Drop`, which could stop a recording that another thread starts after this one ends.
        std::mem::forget(self);
        let log = trace_log::stop().expect("only the recorder stops its log");
        let mut writer = BufWriter::new(writer);
        let mut separator = "";
        writer.write_all(br#"{"traceEvents":["#)?;
        events(&log, |event| {
            let separator = std::mem::replace(&mut separator, ",");
            write!(writer, "{separator}{}", miniserde::json::to_string(&event))
        })?;
        write!(writer, r#"],"otherData":{{"truncated":{}}}}}"#, log.overflowed)?;
        writer.flush()
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        trace_log::stop();
    }
}

/// A piece of work, with its times in microseconds. `start` counts from the start of the recording.
struct Slice<'a> {
    work: &'a WorkEntry,
    start: f64,
    duration: f64,
}

fn micros(log: &TraceLog, time: Instant) -> f64 {
    time.saturating_duration_since(log.started).as_secs_f64() * 1e6
}

impl Slice<'_> {
    /// The id of the work's stream, and the number of its place.
    fn key(&self) -> (u64, u64) {
        (self.work.track.id, self.work.place.number)
    }
}

/// The finished work, sorted by key.
fn slices(log: &TraceLog) -> Vec<Slice<'_>> {
    // For each device, this holds the timestamp that the device's times are measured from, and the
    // offset that converts those times to the recording's clock.
    let mut clocks = HashMap::new();
    let mut slices = Vec::with_capacity(log.entries.len());
    for entry in &log.entries {
        let Entry::Work(work) = entry else { continue };
        if work.place.query() != Some(Ok(())) {
            continue;
        }
        let device = &work.track.device;
        let (origin, shift) = clocks.entry(Arc::as_ptr(device)).or_insert((&work.start, f64::MIN));
        let between = |start: &Arc<dyn Timestamp>, end: &Arc<dyn Timestamp>| {
            start.elapsed_ms(&**end).map(|ms| f64::from(ms) * 1e3)
        };
        if let (Ok(start), Ok(duration)) =
            (between(origin, &work.start), between(&work.start, &work.end))
        {
            // The device has its own clock. Shift it just enough that no work starts before it was
            // submitted. The error is at most the latency of a launch on an idle stream.
            *shift = shift.max(micros(log, work.submitted) - start);
            slices.push(Slice { work, start, duration });
        }
    }
    for slice in &mut slices {
        slice.start += clocks[&Arc::as_ptr(&slice.work.track.device)].1;
    }
    slices.sort_unstable_by_key(Slice::key);
    slices
}

/// An event in Chrome's trace format. Its fields depend on its phase (`ph`).
type Event = BTreeMap<&'static str, Box<dyn Serialize>>;

macro_rules! event {
    ($($field:ident: $value:expr),* $(,)?) => {
        Event::from([$((stringify!($field), Box::new($value) as Box<dyn Serialize>)),*])
    };
}

/// Passes the events to `write` one at a time.
fn events(log: &TraceLog, mut write: impl FnMut(Event) -> io::Result<()>) -> io::Result<()> {
    let slices = slices(log);
    for &Slice { work, start, duration } in &slices {
        let name = work.name.to_string();
        let stream = work.track.id;
        write(event! { ph: "X", name: name, pid: DEVICES, tid: stream, ts: start, dur: duration })?;
    }
    for (id, entry) in log.entries.iter().enumerate() {
        match entry {
            Entry::Work(_) => {}
            // Host waits are written as asynchronous events, since waits for one stream may
            // overlap.
            Entry::HostWait { track, start, end } => {
                for (phase, time) in [("b", start), ("e", end)] {
                    write(event! {
                        ph: phase, cat: "host", name: format!("wait for {}", track.title), id: id,
                        pid: HOST, tid: 0, ts: micros(log, *time),
                    })?;
                }
            }
            Entry::StreamWait { from, to } => {
                let before = slices[..slices.partition_point(|it| it.key() <= *from)].last();
                let after = slices.get(slices.partition_point(|it| it.key() < *to));
                let Some((before, after)) = before.zip(after) else { continue };
                if (before.key().0, after.key().0) != (from.0, to.0) {
                    continue;
                }
                // The viewer attaches each end of a flow arrow to the slice that encloses its
                // timestamp, so both timestamps lie just inside their slices.
                for (phase, slice, share) in [("s", before, 0.99), ("f", after, 0.01)] {
                    write(event! {
                        ph: phase, cat: "order", name: "wait", id: id, bp: "e",
                        pid: DEVICES, tid: slice.key().0, ts: slice.start + slice.duration * share,
                    })?;
                }
            }
        }
    }
    let mut label = |what: &'static str, pid: u32, tid: u64, name: &str| {
        let args = event! { name: name.to_owned() };
        write(event! { ph: "M", name: what, pid: pid, tid: tid, args: args })
    };
    for stream in slices.chunk_by(|a, b| a.key().0 == b.key().0) {
        let track = &stream[0].work.track;
        label("thread_name", DEVICES, track.id, &track.title)?;
    }
    label("process_name", DEVICES, 0, "streams")?;
    label("process_name", HOST, 0, "host")
}
