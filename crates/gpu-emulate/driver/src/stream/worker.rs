//! The thread that does a busy stream's work.

use std::sync::Arc;
use std::time::Duration;

use super::Entry;
use super::hardware::HardwareQueue;
use super::op::Op;
use crate::code::Result;
use crate::export::{CALL, IS_IN_CALLBACK};
use crate::world::{Handle, Locked, PROGRESS, World};

/// How long a worker waits for more work before it ends.
const LINGER: Duration = Duration::from_millis(100);

pub fn start(stream: Handle) {
    let thread = std::thread::Builder::new().name("gpu-emulate".to_owned());
    thread.spawn(move || work(stream)).unwrap();
}

/// Runs a function of the program. The function may tell the program's threads that the stream has
/// come this far, and may wait for those threads.
pub fn in_callback(world: &mut Locked, stream: Handle, call: impl FnOnce()) {
    world.signal_host(stream);
    IS_IN_CALLBACK.set(true);
    world.unlocked(call);
    IS_IN_CALLBACK.set(false);
    world.follow_host(stream);
}

fn perform(op: &Op, world: &mut Locked, stream: Handle, context: Handle) -> Result {
    let health = world.healthy(context);
    match op {
        Op::Callback(_) if world.controls.callbacks_muted => {}
        Op::Callback(call) => in_callback(world, stream, || call(health.err().unwrap_or(0))),
        Op::Update(change) => change(world, stream),
        _ if health.is_err() => {}
        Op::Run(call, work) => {
            CALL.set(call);
            work(world, stream)?;
        }
        Op::After(point) => {
            world.wait(context, |_| point.has_passed())?;
            world.streams.get(stream)?.clock.join(&point.clock());
        }
        Op::Value { .. } => {
            world.poll(context, || !op.is_held())?;
            // The host, a fill, a copy or a kernel that is still running may have written the word.
            world.follow_all(stream);
        }
        Op::Until(is_ready) => {
            world.poll(context, || is_ready())?;
            world.follow_host(stream);
        }
    }
    Ok(())
}

fn queue(world: &mut World, stream: Handle) -> &mut HardwareQueue {
    world.queue_of(stream).unwrap().expect("a stream with work has a hardware queue")
}

/// Lets the next entry of the stream's hardware queue start.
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
    while !world.is_exiting {
        if world.streams.get(handle)?.queue.is_empty() {
            world.sleep(&bell, LINGER);
        }
        let stream = world.streams.get(handle)?;
        let Some(Entry { op, launches, end }) = stream.queue.front().cloned() else { break };
        stream.is_busy = true;
        stream.begin(&end);
        // After a fault nothing runs, and so nothing needs its turn.
        let _ = world.wait(context, |world| queue(world, handle).waiting[0] == handle);
        if !op.is_wait() {
            leave_line(&mut world, handle);
        }
        if let Err(code) = perform(&op, &mut world, handle, context) {
            world.fault(context, code);
        }
        if op.is_wait() {
            leave_line(&mut world, handle);
        }
        queue(&mut world, handle).launches -= launches;
        let stream = world.streams.get(handle)?;
        stream.queue.pop_front();
        stream.is_busy = false;
        stream.finish(&end);
        if stream.queue.is_empty() {
            queue(&mut world, handle).streams -= 1;
            world.streams.get(handle)?.hardware_queue = None;
        }
        PROGRESS.notify_all();
    }
    world.streams.get(handle)?.has_worker = false;
    world.forget_if_over(handle)
}
