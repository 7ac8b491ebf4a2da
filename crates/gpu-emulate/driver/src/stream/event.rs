//! Events, within a process and between processes.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::Instant;
use std::{io, process};

use memmap2::MmapRaw;

use super::op::Op;
use super::order::Point;
use crate::code::*;
use crate::graph::capture::Tips;
use crate::report::unsupported;
use crate::world::{Handle, World};

const DISABLE_TIMING: u32 = 2;
const INTERPROCESS: u32 = 4;

pub struct Event {
    pub context: Handle,
    flags: u32,
    latest: Record,
    shared: Option<Arc<Shared>>,
}

#[derive(Clone)]
enum Record {
    Never,
    Queued(Point, Option<Arc<OnceLock<Instant>>>),
    Captured(Tips),
    /// A record that another process made of a shared event, with its number.
    Shared(Arc<Shared>, u64),
}

impl Record {
    fn has_passed(&self) -> bool {
        match self {
            Self::Queued(point, _) => point.has_passed(),
            Self::Shared(shared, number) => shared.passed().load(SeqCst) >= *number,
            Self::Never | Self::Captured(_) => true,
        }
    }
}

/// `CUipcEventHandle`. It holds the process that made a shared event, and the event's handle there.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct IpcHandle([usize; 8]);

impl IpcHandle {
    fn of(event: Handle) -> Self {
        Self([process::id() as usize, event, 0, 0, 0, 0, 0, 0])
    }

    fn path(self) -> PathBuf {
        std::env::temp_dir().join(format!("gpu-emulate-event-{}-{}", self.0[0], self.0[1]))
    }
}

/// A mapped file that counts an event's records, and the records that have passed.
struct Shared {
    counts: MmapRaw,
    /// The number of the latest record that this process made.
    own_record: AtomicU64,
    /// The file, if this process created it and so has to remove it.
    own_file: Option<PathBuf>,
}

impl Shared {
    fn open(handle: IpcHandle, is_new: bool) -> io::Result<Arc<Self>> {
        if is_new {
            // A process that had the same number may have left its file behind.
            let _ = std::fs::remove_file(handle.path());
        }
        let mut options = File::options();
        let file =
            options.read(true).write(true).create_new(is_new).mode(0o600).open(handle.path())?;
        file.set_len(16)?;
        let (counts, own_file) = (MmapRaw::map_raw(&file)?, is_new.then(|| handle.path()));
        Ok(Arc::new(Self { counts, own_record: AtomicU64::new(0), own_file }))
    }

    fn recorded(&self) -> &AtomicU64 {
        unsafe { AtomicU64::from_ptr(self.counts.as_mut_ptr().cast()) }
    }

    fn passed(&self) -> &AtomicU64 {
        unsafe { AtomicU64::from_ptr(self.counts.as_mut_ptr().add(8).cast()) }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if let Some(file) = &self.own_file {
            let _ = std::fs::remove_file(file);
        }
    }
}

impl World {
    /// Returns an event's latest record, and its context. Fails if that context has faulted.
    fn latest(&mut self, handle: Handle) -> Result<(Record, Handle)> {
        let Event { context, latest, shared, .. } = self.events.get(handle)?;
        let record = match shared.as_ref().map(|shared| (shared, shared.recorded().load(SeqCst))) {
            Some((shared, number)) if number != shared.own_record.load(SeqCst) => {
                Record::Shared(Arc::clone(shared), number)
            }
            _ => latest.clone(),
        };
        let context = *context;
        self.healthy(context).map(|()| (record, context))
    }

    /// Like [`latest`](Self::latest), for a question from the host.
    fn observe(&mut self, handle: Handle) -> Result<(Record, Handle)> {
        let (record, context) = self.latest(handle)?;
        if let Record::Captured(tips) = &record {
            return Err(self.ruin_one(tips.capture, CAPTURED_EVENT));
        }
        self.check_capture_mode().map(|()| (record, context))
    }

    /// Notes that the host has seen `record` pass.
    fn note_seen(&mut self, record: &Record) {
        if let Record::Queued(point, _) = record {
            self.order.tell_host(&point.clock());
        }
    }

    fn record(&mut self, handle: Handle, stream: Handle) -> Result {
        let (stream, context) = self.resolve(stream)?;
        let event = self.events.get(handle)?;
        require(event.context == context, INVALID_HANDLE)?;
        let (is_timed, shared) = (event.flags & DISABLE_TIMING == 0, event.shared.clone());
        if let Some(tips) = self.tips(stream)? {
            self.events.get(handle)?.latest = Record::Captured(tips);
            return Ok(());
        }
        if let Some(shared) = shared {
            let number = shared.recorded().fetch_add(1, SeqCst) + 1;
            shared.own_record.store(number, SeqCst);
            let pass = Op::update(move |world, stream| {
                if world.healthy(context).is_ok() {
                    world.signal_host(stream);
                    shared.passed().fetch_max(number, SeqCst);
                }
            });
            self.enqueue(stream, pass)?;
        }
        let time = is_timed.then(|| Arc::new(OnceLock::new()));
        if let Some(time) = time.clone() {
            self.enqueue(stream, Op::update(move |_, _| _ = time.set(Instant::now())))?;
        }
        self.events.get(handle)?.latest = Record::Queued(self.mark(stream)?, time);
        Ok(())
    }

    fn elapsed_ms(&mut self, start: Handle, end: Handle) -> Result<f32> {
        let ((start, context), (end, other)) = (self.latest(start)?, self.latest(end)?);
        require(context == other, INVALID_HANDLE)?;
        let (Record::Queued(_, Some(first)), Record::Queued(_, Some(last))) = (&start, &end) else {
            return Err(INVALID_HANDLE);
        };
        let (&first, &last) = first.get().zip(last.get()).ok_or(NOT_READY)?;
        self.note_seen(&start);
        self.note_seen(&end);
        Ok(((last - first).as_secs_f32() - (first - last).as_secs_f32()) * 1e3)
    }
}

export! {
    fn cuEventCreate(world, out: *mut Handle, flags: u32) {
        let context = world.current()?;
        let is_shared_and_timed = flags & (INTERPROCESS | DISABLE_TIMING) == INTERPROCESS;
        require(flags < 8 && !is_shared_and_timed, INVALID_VALUE)?;
        *out = world.events.add(Event { context, flags, latest: Record::Never, shared: None });
        if flags & INTERPROCESS != 0 {
            let shared = Shared::open(IpcHandle::of(*out), true).or(Err(UNKNOWN))?;
            world.events.get(*out)?.shared = Some(shared);
        }
    }

    fn cuEventDestroy_v2(world, handle: Handle) {
        let event = world.events.remove(handle)?;
        world.healthy(event.context)?;
    }

    #[ptsz]
    fn cuEventRecord(world, handle: Handle, stream: Handle) {
        world.record(handle, stream)?;
    }

    #[ptsz]
    fn cuEventRecordWithFlags(world, handle: Handle, stream: Handle, flags: u32) {
        if flags != 0 {
            return Err(unsupported("an event node of a graph"));
        }
        world.record(handle, stream)?;
    }

    fn cuEventQuery(world, handle: Handle) {
        let (record, _) = world.observe(handle)?;
        require(record.has_passed(), NOT_READY)?;
        world.note_seen(&record);
        world.wait_for_stalls();
    }

    fn cuEventSynchronize(world, handle: Handle) {
        let (record, context) = world.observe(handle)?;
        world.note_stall();
        world.poll(context, || record.has_passed())?;
        world.note_seen(&record);
    }

    fn cuEventElapsedTime | cuEventElapsedTime_v2(world, out: *mut f32, start: Handle, end: Handle) {
        *out = world.elapsed_ms(start, end)?;
    }

    #[ptsz]
    fn cuStreamWaitEvent(world, stream: Handle, handle: Handle, _flags: u32) {
        let (stream, _) = world.resolve(stream)?;
        match (world.latest(handle)?.0, world.tips(stream)?) {
            (Record::Never, _) => {}
            (Record::Captured(tips), _) => world.join_capture(stream, tips)?,
            (_, Some(own)) => return Err(world.ruin_one(own.capture, STREAM_CAPTURE_ISOLATION)),
            (Record::Queued(point, _), None) => world.enqueue(stream, Op::After(point))?,
            (shared, None) => world.enqueue(stream, Op::Until(Arc::new(move || shared.has_passed())))?,
        }
    }

    fn cuIpcGetEventHandle(world, out: *mut IpcHandle, handle: Handle) {
        world.latest(handle)?;
        require(world.events.get(handle)?.shared.is_some(), INVALID_HANDLE)?;
        out.write_unaligned(IpcHandle::of(handle));
    }

    fn cuIpcOpenEventHandle(world, out: *mut Handle, ipc: IpcHandle) {
        let context = world.current()?;
        require(ipc.0[0] != process::id() as usize, INVALID_CONTEXT)?;
        let shared = Some(Shared::open(ipc, false).or(Err(INVALID_VALUE))?);
        let flags = INTERPROCESS | DISABLE_TIMING;
        *out = world.events.add(Event { context, flags, latest: Record::Never, shared });
    }
}
