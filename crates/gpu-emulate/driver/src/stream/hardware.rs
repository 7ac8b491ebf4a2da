//! The hardware queues that streams share. Each starts its entries strictly in order, so an entry
//! that has to wait holds up the entries of other streams behind it.

use std::collections::VecDeque;

use crate::code::Result;
use crate::machine::Machine;
use crate::world::{Handle, World};

/// A queue is *held* while its first entry waits. With more than this many of every eight queues held,
/// the real driver put other streams behind them.
const MOST_AVOIDED: usize = 4;

#[derive(Clone, Default)]
pub struct HardwareQueue {
    /// The stream of each entry that has not started.
    pub waiting: VecDeque<Handle>,
    /// How many launches have not ended.
    pub launches: usize,
    pub streams: usize,
}

pub fn queues(machine: Machine) -> Vec<HardwareQueue> {
    if machine.is_amd {
        return vec![HardwareQueue::default(); 4];
    }
    let count = std::env::var("CUDA_DEVICE_MAX_CONNECTIONS").ok().and_then(|n| n.parse().ok());
    vec![HardwareQueue::default(); count.unwrap_or(8usize).clamp(1, 32)]
}

impl World {
    /// Returns a stream's queue. A stream keeps a queue only for as long as the stream has work.
    pub fn queue_of(&mut self, stream: Handle) -> Result<Option<&mut HardwareQueue>> {
        let stream = self.streams.get(stream)?;
        let queues = &mut self.contexts.get(stream.context)?.queues;
        Ok(stream.hardware_queue.map(|index| &mut queues[index]))
    }

    pub fn join_queue(&mut self, handle: Handle) -> Result<&mut HardwareQueue> {
        let stream = self.streams.get(handle)?;
        let known = stream.hardware_queue;
        let will_hold = known.is_none() && stream.is_held();
        let context = self.contexts.get(stream.context)?;
        let queues = &mut context.queues;
        if let Some(index) = known {
            return Ok(&mut queues[index]);
        }
        // A wait for a value counts before its thread has taken it up, or else the choice of a queue
        // would depend on a race.
        let is_held = |&index: &usize| {
            let first = queues[index].waiting.front().map(|first| &self.streams.0[first]);
            first.is_some_and(|first| first.is_busy || first.is_held())
        };
        let (held, free): (Vec<_>, Vec<_>) = (0..queues.len()).partition(is_held);
        let avoids_them =
            !self.machine.is_amd && (will_hold || held.len() * 8 <= MOST_AVOIDED * queues.len());
        let least_used = free.into_iter().min_by_key(|&index| queues[index].streams);
        context.turns += 1;
        let index = least_used.filter(|_| avoids_them).unwrap_or(context.turns % queues.len());
        self.streams.get(handle)?.hardware_queue = Some(index);
        queues[index].streams += 1;
        Ok(&mut queues[index])
    }
}
