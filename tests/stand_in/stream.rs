//! Streams, and how work joins their queues.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Condvar};

use crate::capture::Tips;
use crate::code::*;
use crate::control::violation;
use crate::worker::{self, Op, in_callback};
use crate::world::{Handle, Locked, World};

const MOST_PENDING_LAUNCHES: usize = 1021;
const NON_BLOCKING: u32 = 1;

#[derive(Default)]
pub struct Stream {
    pub context: Handle,
    /// Created by the program, and not yet destroyed.
    pub is_owned: bool,
    is_destroyed: bool,
    /// Ordered with the null stream.
    pub is_blocking: bool,
    /// With the launches that each counts as. The first stays until it is done.
    pub queue: VecDeque<(Op, usize)>,
    pub hardware_queue: Option<usize>,
    /// The first of `queue` has been taken up.
    pub is_busy: bool,
    pub done: Arc<AtomicU64>,
    pub has_worker: bool,
    pub bell: Arc<Condvar>,
    pub capturing: Option<Tips>,
}

/// A place in a stream's work.
#[derive(Clone)]
pub struct Point(Arc<AtomicU64>, u64);

impl Point {
    pub fn has_passed(&self) -> bool {
        self.0.load(Acquire) >= self.1
    }
}

impl Stream {
    pub fn built_in(context: Handle) -> Self {
        Self { context, is_blocking: true, ..Self::default() }
    }

    pub fn end(&self) -> Point {
        Point(Arc::clone(&self.done), self.done.load(Acquire) + self.queue.len() as u64)
    }

    pub fn is_held(&self) -> bool {
        self.queue.iter().any(|(op, _)| op.is_held())
    }
}

impl World {
    /// The stream that a handle means on this thread, and its context, which has not faulted.
    pub fn resolve(&mut self, handle: Handle) -> Result<(Handle, Handle)> {
        thread_local!(static OWN: RefCell<BTreeMap<Handle, Handle>> = RefCell::default());
        if handle <= 2 {
            let context = self.current()?;
            if handle < 2 {
                return Ok((self.contexts.get(context)?.null_stream, context));
            }
            let create = || self.streams.add(Stream::built_in(context));
            return Ok((
                OWN.with_borrow_mut(|own| *own.entry(context).or_insert_with(create)),
                context,
            ));
        }
        let &mut Stream { context, is_destroyed, .. } = self.streams.get(handle)?;
        if is_destroyed {
            violation(format!("stream {handle:#x} was destroyed"));
        }
        self.healthy(context).map(|()| (handle, context))
    }

    /// The ends of the streams that new work on `stream` waits for without being asked to.
    fn implied_waits(&mut self, stream: Handle) -> Result<Vec<Point>> {
        let &mut Stream { context, is_blocking, .. } = self.streams.get(stream)?;
        if !is_blocking {
            return Ok(Vec::new());
        }
        let null = self.contexts.get(context)?.null_stream;
        if stream == null {
            self.ruin(STREAM_CAPTURE_IMPLICIT, |c| c.context == context && c.is_blocking)?;
        }
        let others = self.streams.0.iter().filter(|&(&handle, other)| {
            let is_tied = other.context == context && other.is_blocking;
            is_tied && (handle == null) != (stream == null) && !other.queue.is_empty()
        });
        Ok(others.map(|(_, other)| other.end()).collect())
    }

    /// The place at which work queued now would start.
    pub fn mark(&mut self, stream: Handle) -> Result<Point> {
        for point in self.implied_waits(stream)? {
            self.push(stream, Op::After(point), 0)?;
        }
        Ok(self.streams.get(stream)?.end())
    }

    /// Queues what a graph cannot hold, and what does not count as a launch.
    pub fn enqueue(&mut self, stream: Handle, op: Op) -> Result {
        self.refuse_capturing(stream)?;
        self.mark(stream)?;
        self.push(stream, op, 0)
    }

    fn push(&mut self, handle: Handle, op: Op, launches: usize) -> Result {
        let stream = self.streams.get(handle)?;
        match &op {
            Op::After(point) if point.has_passed() => {}
            Op::Update(change) if stream.queue.is_empty() => change(self),
            _ => {
                stream.queue.push_back((op, launches));
                stream.bell.notify_one();
                if !std::mem::replace(&mut stream.has_worker, true) {
                    worker::start(handle);
                }
                let queue = self.join_queue(handle)?;
                queue.waiting.push_back(handle);
                queue.launches += launches;
            }
        }
        Ok(())
    }

    /// Forgets a destroyed stream once its work has ended.
    pub fn forget_if_over(&mut self, handle: Handle) -> Result {
        let stream = self.streams.get(handle)?;
        if stream.is_destroyed && !stream.has_worker {
            self.streams.remove(handle)?;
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
        // The limit was measured on one stream. That it is the hardware queue's is the worse case.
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
        self.wait(context, |_| end.has_passed())
    }

    fn create_stream(&mut self, flags: u32) -> Result<Handle> {
        let context = self.current()?;
        self.note_stall();
        let made = &mut self.contexts.get(context)?.streams_made;
        *made += 1;
        // The driver was seen to stall on 3 of 192, first on the 34th.
        if *made % 64 == 34 {
            self.stall_everyone(context)?;
        }
        let is_blocking = flags & NON_BLOCKING == 0;
        Ok(self.streams.add(Stream { context, is_blocking, is_owned: true, ..Stream::default() }))
    }
}

export! {
    fn cuStreamCreate(world, out: *mut Handle, flags: u32) {
        *out = world.create_stream(flags)?;
    }

    fn cuStreamCreateWithPriority(world, out: *mut Handle, flags: u32, _priority: i32) {
        *out = world.create_stream(flags)?;
    }

    fn cuStreamDestroy_v2(world, handle: Handle) {
        require(handle > 2, INVALID_HANDLE)?;
        world.resolve(handle)?;
        let stream = world.streams.get(handle)?;
        (stream.is_owned, stream.is_destroyed) = (false, true);
        world.forget_if_over(handle)?;
    }

    fn cuStreamQuery(world, handle: Handle) {
        let (stream, _) = world.resolve(handle)?;
        world.refuse_capturing(stream)?;
        world.check_capture_mode()?;
        let is_alone = world.implied_waits(stream)?.is_empty();
        require(is_alone && world.streams.get(stream)?.queue.is_empty(), NOT_READY)?;
    }

    fn cuStreamSynchronize(world, handle: Handle) {
        world.synchronize(handle)?;
    }

    fn cuStreamWaitValue32_v2(world, handle: Handle, address: usize, value: u32, flags: u32) {
        require(address.is_multiple_of(4) && world.heap.holds(address, 4), INVALID_VALUE)?;
        world.launch(handle, &[Op::Value { address, value, flags }])?;
    }

    fn cuStreamWriteValue32_v2(world, handle: Handle, address: usize, value: u32, _flags: u32) {
        require(address.is_multiple_of(4) && world.heap.holds(address, 4), INVALID_VALUE)?;
        let write = move || {
            AtomicU32::from_ptr(address as *mut u32).store(value, Release);
            Ok(())
        };
        world.launch(handle, &[Op::run(&[address], write)])?;
    }

    fn cuStreamAddCallback(
        world,
        handle: Handle,
        callback: extern "C" fn(Handle, Code, usize),
        data: usize,
        flags: u32,
    ) {
        require(flags == 0, INVALID_VALUE)?;
        let (stream, _) = world.resolve(handle)?;
        world.refuse_capturing(stream)?;
        world.launch(handle, &[Op::Callback(Arc::new(move |code| callback(handle, code, data)))])?;
    }

    fn cuLaunchHostFunc(world, handle: Handle, function: extern "C" fn(usize), data: usize) {
        let call = move || {
            crate::printf::flush();
            in_callback(|| function(data));
            Ok(())
        };
        world.launch(handle, &[Op::run(&[], call)])?;
    }
}
