//! Streams, and how work joins their queues.

pub mod event;
pub mod hardware;
pub mod op;
pub mod order;
pub mod signal;
mod stall;
mod worker;

use std::collections::VecDeque;
use std::mem;
use std::sync::{Arc, Condvar};

use op::Op;
use order::{Clock, Point, Stamp};

use crate::code::*;
use crate::device::HIGHEST_PRIORITY;
use crate::export::{IS_PER_THREAD, store};
use crate::graph::capture::Tips;
use crate::report::misuse;
use crate::world::{Handle, Locked, World, this_thread};

const MOST_PENDING_LAUNCHES: usize = 1021;
const NON_BLOCKING: u32 = 1;
/// The handles `CU_STREAM_LEGACY` and `CU_STREAM_PER_THREAD`.
const LEGACY: Handle = 1;
const PER_THREAD: Handle = 2;

pub struct Stream {
    pub context: Handle,
    /// What reports call the stream.
    name: String,
    /// Whether the program created the stream, and has not destroyed it.
    pub is_owned: bool,
    is_destroyed: bool,
    /// Whether the stream is ordered with the null stream.
    pub is_blocking: bool,
    priority: i32,
    /// The first entry stays here until it is done.
    queue: VecDeque<Entry>,
    /// The place after the last entry.
    pub end: Point,
    /// The operation that is running, or else the last one that ran.
    stamp: Stamp,
    /// The operation of `stamp`, and all the work that comes before that operation.
    clock: Clock,
    hardware_queue: Option<usize>,
    /// Whether the worker has taken up the first entry.
    is_busy: bool,
    has_worker: bool,
    /// This is notified when the queue gets an entry.
    bell: Arc<Condvar>,
    pub capturing: Option<Tips>,
}

#[derive(Clone)]
struct Entry {
    op: Op,
    /// How many launches the entry counts as.
    launches: usize,
    /// The place after the entry.
    end: Point,
}

impl Stream {
    pub fn is_held(&self) -> bool {
        self.queue.iter().any(|entry| entry.op.is_held())
    }

    /// Moves the clock on to the operation that ends at `end`.
    fn begin(&mut self, end: &Point) {
        self.stamp.count += 1;
        self.clock.join(&end.given);
        self.clock.add(self.stamp);
    }

    fn finish(&self, end: &Point) {
        end.end.get_or_init(|| self.clock.clone());
    }
}

impl World {
    pub fn add_built_in_stream(&mut self, context: Handle, name: &str) -> Handle {
        self.streams.add(Stream {
            context,
            name: name.to_owned(),
            is_owned: false,
            is_destroyed: false,
            is_blocking: true,
            priority: 0,
            queue: VecDeque::new(),
            end: Point::default(),
            stamp: self.order.new_slot(),
            clock: Clock::default(),
            hardware_queue: None,
            is_busy: false,
            has_worker: false,
            bell: Arc::default(),
            capturing: None,
        })
    }

    /// Returns the stream that a handle means on this thread, and its context. Fails if that context
    /// has faulted.
    pub fn resolve(&mut self, handle: Handle) -> Result<(Handle, Handle)> {
        if handle > PER_THREAD {
            let &mut Stream { context, is_destroyed, .. } = self.streams.get(handle)?;
            if is_destroyed {
                return Err(misuse(format!("{handle:#x} is no live stream"), INVALID_HANDLE));
            }
            return self.healthy(context).map(|()| (handle, context));
        }
        let context = self.current()?;
        if handle == LEGACY || (handle == 0 && !IS_PER_THREAD.get()) {
            return Ok((self.contexts.get(context)?.null_stream, context));
        }
        if let Some(&own) = self.contexts.get(context)?.thread_streams.get(&this_thread()) {
            return Ok((own, context));
        }
        let own = self.add_built_in_stream(context, "a thread's default stream");
        self.contexts.get(context)?.thread_streams.insert(this_thread(), own);
        Ok((own, context))
    }

    fn resolve_mut(&mut self, handle: Handle) -> Result<&mut Stream> {
        let (stream, _) = self.resolve(handle)?;
        self.streams.get(stream)
    }

    /// Returns the end of each stream of a context.
    pub fn ends_of(&self, context: Handle) -> Vec<Point> {
        let streams = self.streams.0.values().filter(|stream| stream.context == context);
        streams.map(|stream| stream.end.clone()).collect()
    }

    /// Returns the ends of the streams that new work on `stream` waits for without being asked to.
    fn implied_waits(&mut self, stream: Handle) -> Result<Vec<Point>> {
        let &mut Stream { context, is_blocking, .. } = self.streams.get(stream)?;
        let null = self.contexts.get(context)?.null_stream;
        if !is_blocking {
            return Ok(Vec::new());
        }
        if stream != null {
            return Ok(vec![self.streams.get(null)?.end.clone()]);
        }
        self.ruin(STREAM_CAPTURE_IMPLICIT, |it| it.context == context && it.is_blocking)?;
        let is_tied = |other: &Stream| other.context == context && other.is_blocking;
        let others = self.streams.0.iter().filter(|&(&handle, it)| handle != null && is_tied(it));
        Ok(others.map(|(_, other)| other.end.clone()).collect())
    }

    /// Returns the place at which work that is queued now would start.
    pub fn mark(&mut self, stream: Handle) -> Result<Point> {
        for point in self.implied_waits(stream)? {
            self.push(stream, Op::After(point), 0)?;
        }
        let end = &mut self.streams.get(stream)?.end;
        end.given.join(&self.order.host);
        Ok(end.clone())
    }

    /// Queues an operation that a graph cannot hold, and that does not count as a launch.
    pub fn enqueue(&mut self, stream: Handle, op: Op) -> Result {
        self.refuse_capturing(stream)?;
        self.mark(stream)?;
        self.push(stream, op, 0)
    }

    fn push(&mut self, handle: Handle, op: Op, launches: usize) -> Result {
        let stream = self.streams.get(handle)?;
        if let Op::After(point) = &op
            && point.has_passed()
        {
            stream.end.given.join(&point.clock());
            return Ok(());
        }
        stream.end.end = Arc::default();
        let end = stream.end.clone();
        if let Op::Update(change) = &op
            && stream.queue.is_empty()
        {
            stream.begin(&end);
            stream.finish(&end);
            change(self, handle);
            return Ok(());
        }
        stream.queue.push_back(Entry { op, launches, end });
        stream.bell.notify_one();
        if !mem::replace(&mut stream.has_worker, true) {
            worker::start(handle);
        }
        let queue = self.join_queue(handle)?;
        queue.waiting.push_back(handle);
        queue.launches += launches;
        Ok(())
    }

    pub fn destroy_stream(&mut self, handle: Handle) -> Result {
        let stream = self.streams.get(handle)?;
        (stream.is_owned, stream.is_destroyed) = (false, true);
        self.abandon_capture(handle);
        self.forget_if_over(handle)
    }

    /// Forgets a destroyed stream once its work has ended.
    fn forget_if_over(&mut self, handle: Handle) -> Result {
        let stream = self.streams.get(handle)?;
        if !stream.is_destroyed || stream.has_worker {
            return Ok(());
        }
        let stream = self.streams.remove(handle)?;
        self.order.retire(stream.stamp);
        // Later work on the null stream still comes after this stream's work.
        let null = self.contexts.get(stream.context)?.null_stream;
        if let Some(null) = self.streams.0.get_mut(&null).filter(|_| stream.is_blocking) {
            null.end.given.join(&stream.end.clock());
        }
        Ok(())
    }
}

impl Locked {
    /// Captures `ops`, or queues them as one launch.
    pub fn launch(&mut self, handle: Handle, ops: &[Op]) -> Result {
        let (stream, context) = self.resolve(handle)?;
        if self.streams.get(stream)?.capturing.is_some() {
            return ops.iter().try_for_each(|op| self.capture(stream, Some(op.clone())));
        }
        // The limit on pending launches was measured on one stream. Streams that share a hardware
        // queue share the limit here, which blocks a caller sooner.
        let has_room = |world: &mut World| {
            let queue = world.queue_of(stream).ok().flatten();
            queue.is_none_or(|queue| queue.launches < MOST_PENDING_LAUNCHES)
        };
        if !has_room(self) {
            self.note_stall();
            self.controls.blocked += 1;
            let waited = self.wait(context, has_room);
            self.controls.blocked -= 1;
            waited?;
            self.wait_for_stalls();
        }
        self.mark(stream)?;
        for (index, op) in ops.iter().enumerate() {
            self.push(stream, op.clone(), usize::from(index + 1 == ops.len()))?;
        }
        Ok(())
    }

    pub fn synchronize(&mut self, handle: Handle) -> Result {
        let (stream, context) = self.resolve(handle)?;
        self.refuse_capturing(stream)?;
        self.check_capture_mode()?;
        self.note_stall();
        let end = self.mark(stream)?;
        self.wait_for_points(context, &[end])
    }

    /// Blocks until all of `points` have passed, or until `context` faults.
    fn wait_for_points(&mut self, context: Handle, points: &[Point]) -> Result {
        self.wait(context, |_| points.iter().all(Point::has_passed))?;
        points.iter().for_each(|point| self.order.tell_host(&point.clock()));
        Ok(())
    }

    fn create_stream(&mut self, flags: u32, priority: i32) -> Result<Handle> {
        require(flags <= NON_BLOCKING, INVALID_VALUE)?;
        let context = self.current()?;
        self.note_stall();
        self.contexts.get(context)?.streams_made += 1;
        let number = self.contexts.get(context)?.streams_made;
        // The real driver stalled on 3 of 192 creations, and first on the 34th.
        if number % 64 == 34 {
            self.stall_everyone(context)?;
        }
        let handle = self.add_built_in_stream(context, &format!("stream {number}"));
        let stream = self.streams.get(handle)?;
        stream.is_owned = true;
        stream.is_blocking = flags & NON_BLOCKING == 0;
        stream.priority = priority.clamp(HIGHEST_PRIORITY, 0);
        Ok(handle)
    }
}

export! {
    fn cuStreamCreate(world, out: *mut Handle, flags: u32) {
        *out = world.create_stream(flags, 0)?;
    }

    fn cuStreamCreateWithPriority(world, out: *mut Handle, flags: u32, priority: i32) {
        *out = world.create_stream(flags, priority)?;
    }

    fn cuStreamDestroy_v2(world, handle: Handle) {
        require(handle > PER_THREAD, INVALID_HANDLE)?;
        world.resolve(handle)?;
        world.destroy_stream(handle)?;
    }

    #[ptsz]
    fn cuStreamQuery(world, handle: Handle) {
        let (stream, context) = world.resolve(handle)?;
        world.refuse_capturing(stream)?;
        world.check_capture_mode()?;
        let mut ends = world.implied_waits(stream)?;
        ends.push(world.streams.get(stream)?.end.clone());
        require(ends.iter().all(Point::has_passed), NOT_READY)?;
        world.wait_for_points(context, &ends)?;
    }

    #[ptsz]
    fn cuStreamSynchronize(world, handle: Handle) {
        world.synchronize(handle)?;
    }

    #[ptsz]
    fn cuStreamGetFlags(world, handle: Handle, out: *mut u32) {
        *out = u32::from(!world.resolve_mut(handle)?.is_blocking);
    }

    #[ptsz]
    fn cuStreamGetPriority(world, handle: Handle, out: *mut i32) {
        *out = world.resolve_mut(handle)?.priority;
    }

    #[ptsz]
    fn cuStreamGetId(world, handle: Handle, out: *mut u64) {
        *out = world.resolve(handle)?.0 as u64;
    }

    #[ptsz]
    fn cuStreamGetCtx(world, handle: Handle, out: *mut Handle) {
        *out = world.resolve(handle)?.1;
    }

    #[ptsz]
    fn cuStreamGetCtx_v2(world, handle: Handle, out: *mut Handle, green: *mut Handle) {
        store(out.as_mut(), world.resolve(handle)?.1);
        store(green.as_mut(), 0);
    }

    #[ptsz]
    fn cuStreamGetDevice(world, handle: Handle, out: *mut i32) {
        let (_, context) = world.resolve(handle)?;
        *out = world.device_of(context)?;
    }
}
