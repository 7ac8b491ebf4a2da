//! Events, within a process and between processes.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use crate::capture::Tips;
use crate::code::*;
use crate::stream::Point;
use crate::worker::Op;
use crate::world::{Handle, World};

const DISABLE_TIMING: u32 = 2;
const INTERPROCESS: u32 = 4;

pub struct Event {
    context: Handle,
    flags: u32,
    latest: Record,
    shared: Option<Arc<Shared>>,
}

#[derive(Clone)]
enum Record {
    Never,
    Queued(Point, Option<Arc<OnceLock<Instant>>>),
    Captured(Tips),
    /// The number of a record of a shared event.
    Shared(Arc<Shared>, u64),
}

impl Record {
    fn has_passed(&self) -> bool {
        match self {
            Self::Queued(point, _) => point.has_passed(),
            Self::Shared(shared, number) => shared.counts[1].load(SeqCst) >= *number,
            Self::Never | Self::Captured(_) => true,
        }
    }
}

/// The process that made a shared event, and the event's handle there.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct IpcHandle([usize; 8]);

/// A mapped file that counts an event's records, and those that have passed.
struct Shared {
    counts: &'static [AtomicU64; 2],
}

impl IpcHandle {
    fn of(event: Handle) -> Self {
        Self([std::process::id() as usize, event, 0, 0, 0, 0, 0, 0])
    }

    fn path(self) -> PathBuf {
        crate::compiler::cache().join(format!("event-{}-{}", self.0[0], self.0[1]))
    }

    fn map(self, create: bool) -> Result<Arc<Shared>> {
        unsafe extern "C" {
            fn mmap(at: usize, len: usize, access: i32, flags: i32, fd: i32, offset: i64) -> isize;
        }
        const READ_WRITE: i32 = 3;
        const MAP_SHARED: i32 = 1;
        let mut options = File::options();
        options.read(true).write(true).create(create).truncate(create);
        let file = options.open(self.path()).or(Err(INVALID_VALUE))?;
        file.set_len(16).or(Err(UNKNOWN))?;
        let address = unsafe { mmap(0, 16, READ_WRITE, MAP_SHARED, file.as_raw_fd(), 0) };
        require(address != -1, OUT_OF_MEMORY)?;
        Ok(Arc::new(Shared { counts: unsafe { &*(address as *const _) } }))
    }
}

impl World {
    /// An event's latest record, and its context, which has not faulted.
    fn latest(&mut self, handle: Handle) -> Result<(Record, Handle)> {
        let Event { context, latest, shared, .. } = self.events.get(handle)?;
        let record = match shared {
            Some(shared) => Record::Shared(Arc::clone(shared), shared.counts[0].load(SeqCst)),
            None => latest.clone(),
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

    fn elapsed_ms(&mut self, start: Handle, end: Handle) -> Result<f32> {
        let ((start, context), (end, other)) = (self.latest(start)?, self.latest(end)?);
        require(context == other, INVALID_HANDLE)?;
        let (Record::Queued(_, Some(start)), Record::Queued(_, Some(end))) = (start, end) else {
            return Err(INVALID_HANDLE);
        };
        let (&start, &end) = start.get().zip(end.get()).ok_or(NOT_READY)?;
        Ok(((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1e3)
    }
}

export! {
    fn cuEventCreate(world, out: *mut Handle, flags: u32) {
        let context = world.current()?;
        let is_shared_and_timed = flags & (INTERPROCESS | DISABLE_TIMING) == INTERPROCESS;
        require(flags < 8 && !is_shared_and_timed, INVALID_VALUE)?;
        *out = world.events.add(Event { context, flags, latest: Record::Never, shared: None });
        if flags & INTERPROCESS != 0 {
            world.events.get(*out)?.shared = Some(IpcHandle::of(*out).map(true)?);
        }
    }

    fn cuEventDestroy_v2(world, handle: Handle) {
        let event = world.events.remove(handle)?;
        if event.shared.is_some() {
            let _ = std::fs::remove_file(IpcHandle::of(handle).path());
        }
        world.healthy(event.context)?;
    }

    fn cuEventRecord(world, handle: Handle, stream: Handle) {
        let (stream, context) = world.resolve(stream)?;
        let event = world.events.get(handle)?;
        require(event.context == context, INVALID_HANDLE)?;
        let (is_timed, shared) = (event.flags & DISABLE_TIMING == 0, event.shared.clone());
        if let Some(tips) = world.tips(stream)? {
            world.events.get(handle)?.latest = Record::Captured(tips);
            return Ok(());
        }
        if let Some(shared) = shared {
            let number = shared.counts[0].fetch_add(1, SeqCst) + 1;
            let pass = Op::update(move |_| _ = shared.counts[1].fetch_max(number, SeqCst));
            world.enqueue(stream, pass)?;
        }
        let time = is_timed.then(|| Arc::new(OnceLock::new()));
        if let Some(time) = time.clone() {
            world.enqueue(stream, Op::update(move |_| _ = time.set(Instant::now())))?;
        }
        world.events.get(handle)?.latest = Record::Queued(world.mark(stream)?, time);
    }

    fn cuEventQuery(world, handle: Handle) {
        require(world.observe(handle)?.0.has_passed(), NOT_READY)?;
        world.wait_for_stalls();
    }

    fn cuEventSynchronize(world, handle: Handle) {
        let (record, context) = world.observe(handle)?;
        world.note_stall();
        world.poll(context, || record.has_passed())?;
    }

    fn cuEventElapsedTime(world, out: *mut f32, start: Handle, end: Handle) {
        *out = world.elapsed_ms(start, end)?;
    }

    fn cuEventElapsedTime_v2(world, out: *mut f32, start: Handle, end: Handle) {
        *out = world.elapsed_ms(start, end)?;
    }

    fn cuStreamWaitEvent(world, stream: Handle, handle: Handle, _flags: u32) {
        let (stream, _) = world.resolve(stream)?;
        match (world.latest(handle)?.0, world.tips(stream)?) {
            (Record::Never, _) => {}
            (Record::Captured(tips), _) => world.join_capture(stream, tips)?,
            (_, Some(own)) => return Err(world.ruin_one(own.capture, STREAM_CAPTURE_ISOLATION)),
            (Record::Queued(point, _), None) => world.enqueue(stream, Op::After(point))?,
            (shared, None) => {
                world.enqueue(stream, Op::Until(Arc::new(move |()| shared.has_passed())))?;
            }
        }
    }

    fn cuIpcGetEventHandle(world, out: *mut IpcHandle, handle: Handle) {
        require(matches!(world.latest(handle)?.0, Record::Shared(..)), INVALID_HANDLE)?;
        out.write_unaligned(IpcHandle::of(handle));
    }

    fn cuIpcOpenEventHandle(world, out: *mut Handle, ipc: IpcHandle) {
        let context = world.current()?;
        require(ipc.0[0] != std::process::id() as usize, INVALID_CONTEXT)?;
        let (flags, shared) = (INTERPROCESS | DISABLE_TIMING, Some(ipc.map(false)?));
        *out = world.events.add(Event { context, flags, latest: Record::Never, shared });
    }
}
