//! Seeing what the device did: warnings about slow waits, and a timeline for Perfetto.
//!
//! ```
//! use gpu_futures::{Buffer, trace::Recorder};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let recorder = Recorder::start(100_000)?;
//! Buffer::full(1 << 20, 1.0f32)?.to_vec().await?;
//! let mut json = Vec::new();
//! recorder.finish(&mut json)?;
//! # Ok(()) }
//! ```

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Instant;

use miniserde::Serialize;

pub use crate::completion::set_slow_wait_age;
use crate::device::trace_log::{self, Entry, TraceLog, Track, WorkEntry};
use crate::error::{Error, Result};

const DEVICES: u32 = 1;
const HOST: u32 = 2;

/// Records the work of all streams, the waits between them, and the host's waits for them.
///
/// Each submission is bracketed by two timed events. On CUDA that costs about 4 µs of device time
/// each, and reduces the overlap between streams. Dropping the recorder discards the recording.
#[derive(Debug)]
#[must_use = "nothing is written until `finish` is called"]
pub struct Recorder(());

impl Recorder {
    /// Starts recording. It keeps the first `capacity` entries, of about 200 bytes and two of the
    /// device's events each, and then stops by itself.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if another recorder is running.
    pub fn start(capacity: usize) -> Result<Self> {
        match trace_log::start(capacity) {
            true => Ok(Self(())),
            false => Err(Error::invalid("recorder", "another one is running; finish it first")),
        }
    }

    /// Stops recording, and writes Chrome's trace format. Work that has not succeeded by now is
    /// left out, so await it first. This blocks for as long as the writing takes.
    pub fn finish(self, mut writer: impl Write) -> io::Result<()> {
        // The drop would end a recording that another thread has begun since.
        std::mem::forget(self);
        let log = trace_log::stop().expect("only the recorder stops its log");
        let (events, notes) = (events(&log), Notes { truncated: log.overflowed });
        writer.write_all(miniserde::json::to_string(&Trace { events, notes }).as_bytes())?;
        writer.flush()
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        trace_log::stop();
    }
}

/// A piece of work, in microseconds since the recording began.
struct Slice<'a> {
    work: &'a WorkEntry,
    start: f64,
    duration: f64,
}

fn micros(log: &TraceLog, time: Instant) -> f64 {
    time.saturating_duration_since(log.started).as_secs_f64() * 1e6
}

/// The finished work, by stream and place.
fn slices(log: &TraceLog) -> BTreeMap<(u64, u64), Slice<'_>> {
    let mut by_device = HashMap::<_, Vec<_>>::new();
    for entry in &log.entries {
        if let Entry::Work(work) = entry
            && work.place.query() == Some(Ok(()))
        {
            by_device.entry(Arc::as_ptr(&work.track.device)).or_default().push(work);
        }
    }
    let mut all = BTreeMap::new();
    for works in by_device.into_values() {
        let (backend, origin) = (&works[0].track.device.backend, &works[0].start);
        let between =
            |start, end| backend.elapsed_ms(start, end).ok().map(|ms| f64::from(ms) * 1e3);
        let slices = works.iter().filter_map(|work| {
            Some(Slice {
                work,
                start: between(origin, &work.start)?,
                duration: between(&work.start, &work.end)?,
            })
        });
        let slices: Vec<_> = slices.collect();
        // The device has its own clock. Shift it just enough that no work starts before it was
        // submitted. The error is at most the latency of a launch on an idle stream.
        let shifts = slices.iter().map(|slice| micros(log, slice.work.submitted) - slice.start);
        let shift = shifts.fold(f64::MIN, f64::max);
        for slice in slices {
            let key = (slice.work.track.id, slice.work.place.number);
            all.insert(key, Slice { start: slice.start + shift, ..slice });
        }
    }
    all
}

#[derive(Serialize)]
struct Trace {
    #[serde(rename = "traceEvents")]
    events: Vec<Event>,
    #[serde(rename = "otherData")]
    notes: Notes,
}

#[derive(Serialize)]
struct Notes {
    truncated: bool,
}

/// One of the format's events, whose fields depend on its phase.
type Event = BTreeMap<&'static str, Box<dyn Serialize>>;

macro_rules! event {
    ($($field:ident: $value:expr),* $(,)?) => {
        Event::from([$((stringify!($field), Box::new($value) as Box<dyn Serialize>)),*])
    };
}

fn events(log: &TraceLog) -> Vec<Event> {
    let slices = slices(log);
    let mut tracks = BTreeMap::<_, &Track>::new();
    let mut events = Vec::new();
    for (&(stream, _), &Slice { work, start, duration }) in &slices {
        tracks.insert(stream, &work.track);
        let name = work.name.to_string();
        events.push(
            event! { ph: "X", name: name, pid: DEVICES, tid: stream, ts: start, dur: duration },
        );
    }
    for (id, entry) in log.entries.iter().enumerate() {
        match entry {
            Entry::Work(_) => {}
            // Asynchronous events, since waits for one stream may overlap.
            Entry::HostWait { track, start, end } => {
                for (phase, time) in [("b", start), ("e", end)] {
                    events.push(event! {
                        ph: phase, cat: "host", name: format!("wait for {}", track.title), id: id,
                        pid: HOST, tid: 0, ts: micros(log, *time),
                    });
                }
            }
            Entry::StreamWait { from, to } => {
                let before = slices.range((from.0, 0)..=*from).next_back();
                let after = slices.range(*to..=(to.0, u64::MAX)).next();
                let Some((before, after)) = before.zip(after) else { continue };
                // An arrow attaches to the slice that encloses its time.
                for (phase, (key, slice), share) in [("s", before, 0.99), ("f", after, 0.01)] {
                    events.push(event! {
                        ph: phase, cat: "order", name: "wait", id: id, bp: "e",
                        pid: DEVICES, tid: key.0, ts: slice.start + slice.duration * share,
                    });
                }
            }
        }
    }
    let mut label = |what: &'static str, pid: u32, tid: u64, name: &str| {
        let args = event! { name: name.to_owned() };
        events.push(event! { ph: "M", name: what, pid: pid, tid: tid, args: args });
    };
    tracks
        .into_iter()
        .for_each(|(stream, track)| label("thread_name", DEVICES, stream, &track.title));
    label("process_name", DEVICES, 0, "streams");
    label("process_name", HOST, 0, "host");
    events
}
