//! The thread that does a busy stream's work.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use crate::code::{Code, Result};
use crate::control::{CALL, IN_CALLBACK};
use crate::hardware::HardwareQueue;
use crate::stream::Point;
use crate::world::{Handle, Locked, PROGRESS, World};

/// How long a worker waits for more work before it ends.
const LINGER: Duration = Duration::from_millis(100);

type Shared<A, R> = Arc<dyn Fn(A) -> R + Send + Sync>;

#[derive(Clone)]
pub enum Op {
    /// A kernel or a copy. The addresses must be allocated from its start to its end.
    Run {
        call: &'static str,
        touches: Arc<[usize]>,
        body: Shared<(), Result>,
    },
    After(Point),
    Value {
        address: usize,
        value: u32,
        flags: u32,
    },
    /// A wait for another process.
    Until(Shared<(), bool>),
    /// Bookkeeping that takes no time.
    Update(Arc<dyn Fn(&mut World) + Send + Sync>),
    /// Unlike the others, this also runs after a fault.
    Callback(Shared<Code, ()>),
}

impl Op {
    pub fn run(touches: &[usize], body: impl Fn() -> Result + Send + Sync + 'static) -> Self {
        Self::Run { call: CALL.get(), touches: touches.into(), body: Arc::new(move |()| body()) }
    }

    pub fn update(change: impl Fn(&mut World) + Send + Sync + 'static) -> Self {
        Self::Update(Arc::new(change))
    }

    /// Whether this is a wait for a value that has not come.
    pub fn is_held(&self) -> bool {
        let &Self::Value { address, value, flags } = self else { return false };
        let word = unsafe { AtomicU32::from_ptr(address as *mut u32) }.load(Acquire);
        match flags & 3 {
            0 => (word.wrapping_sub(value) as i32) < 0,
            1 => word != value,
            2 => word & value == 0,
            _ => word | value == u32::MAX,
        }
    }

    /// Whether it keeps its hardware queue until it ends, rather than until it starts.
    fn is_wait(&self) -> bool {
        matches!(self, Self::After(_) | Self::Value { .. } | Self::Until(_))
    }

    fn perform(&self, world: &mut Locked, context: Handle) -> Result {
        let health = world.healthy(context);
        match self {
            Self::Callback(_) if world.controls.callbacks_muted => {}
            Self::Callback(call) => {
                world.unlocked(|| in_callback(|| call(health.err().unwrap_or(0))))
            }
            _ if health.is_err() => {}
            Self::Run { call, touches, body } => {
                CALL.set(call);
                world.heap.check_allocated(touches);
                world.unlocked(|| body(()))?;
                world.heap.check_allocated(touches);
            }
            Self::After(point) => world.wait(context, |_| point.has_passed())?,
            Self::Value { .. } => world.poll(context, || !self.is_held())?,
            Self::Until(ready) => world.poll(context, || ready(()))?,
            Self::Update(change) => change(world),
        }
        Ok(())
    }
}

pub fn in_callback(call: impl FnOnce()) {
    IN_CALLBACK.set(true);
    call();
    IN_CALLBACK.set(false);
}

pub fn start(stream: Handle) {
    let thread = std::thread::Builder::new().name("stand-in".to_owned());
    thread.spawn(move || work(stream)).unwrap();
}

fn queue(world: &mut World, stream: Handle) -> &mut HardwareQueue {
    world.queue_of(stream).unwrap().expect("a stream with work has one")
}

fn leave_line(world: &mut World, stream: Handle) {
    let waiting = &mut queue(world, stream).waiting;
    waiting.remove(waiting.iter().position(|&other| other == stream).unwrap());
    if waiting.front().is_some_and(|&next| next != stream) {
        PROGRESS.notify_all();
    }
}

fn work(handle: Handle) -> Result {
    let mut world = Locked::new();
    let stream = world.streams.get(handle)?;
    let (context, bell) = (stream.context, Arc::clone(&stream.bell));
    while !world.exiting {
        if world.streams.get(handle)?.queue.is_empty() {
            world.sleep(&bell, LINGER);
        }
        let Some((op, launches)) = world.streams.get(handle)?.queue.front().cloned() else { break };
        world.streams.get(handle)?.is_busy = true;
        // After a fault nothing runs, and so nothing needs its turn.
        let _ = world.wait(context, |world| queue(world, handle).waiting[0] == handle);
        if !op.is_wait() {
            leave_line(&mut world, handle);
        }
        if let Err(code) = op.perform(&mut world, context) {
            world.fault(context, code);
        }
        if op.is_wait() {
            leave_line(&mut world, handle);
        }
        queue(&mut world, handle).launches -= launches;
        let stream = world.streams.get(handle)?;
        stream.queue.pop_front();
        stream.is_busy = false;
        stream.done.fetch_add(1, Release);
        if stream.queue.is_empty() {
            queue(&mut world, handle).streams -= 1;
            world.streams.get(handle)?.hardware_queue = None;
        }
        PROGRESS.notify_all();
    }
    world.streams.get(handle)?.has_worker = false;
    world.forget_if_over(handle)
}
