//! A polled device whose work ends at a known time, for machines without a GPU.
//!
//! Sleeping, waking and spinning cost here what they really cost on this machine. Launches and
//! queries cost next to nothing and all streams overlap, so its figures are not a GPU's.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use gpu_futures::backend::{
    Arg, Backend, Code, Function, Hold, LaunchLimits, Memory, Progress, Queue, QueueOptions, Work,
};
use gpu_futures::{Error, Result};

use super::bare::{Bare, Callback};

/// From the launch of an empty kernel to its end.
const LATENCY: Duration = Duration::from_micros(8);

pub struct Model;

// SAFETY: it touches no memory.
unsafe impl Backend for Model {
    fn queue(&self, _: QueueOptions, progress: Progress) -> Result<Box<dyn Queue>> {
        let (stream, marks) = (ModelStream::default(), Mutex::default());
        Ok(Box::new(ModelQueue { stream, marks, doorbell: progress.doorbell() }))
    }

    fn capacity(&self) -> usize {
        0
    }

    fn is_polled(&self) -> bool {
        true
    }

    fn load(&self, name: &str, _: Code<'_>) -> Result<Function> {
        Ok(Function::new(name, Some(vec![8]), LaunchLimits::default(), ()))
    }
}

#[derive(Default)]
pub struct ModelStream {
    end: Mutex<Option<Instant>>,
    callbacks: OnceLock<mpsc::Sender<(Instant, Callback)>>,
}

impl ModelStream {
    fn end(&self) -> Instant {
        self.end.lock().unwrap().unwrap_or_else(Instant::now)
    }
}

impl Bare for ModelStream {
    fn launch(&self, nanos: u64) {
        let start = self.end().max(Instant::now() + LATENCY);
        *self.end.lock().unwrap() = Some(start + Duration::from_nanos(nanos));
    }

    fn is_idle(&self) -> bool {
        self.end() <= Instant::now()
    }

    fn block(&self) {
        let end = self.end();
        while Instant::now() < end {}
    }

    fn call_back(&self, callback: Callback) {
        let sender = self.callbacks.get_or_init(|| {
            let (sender, receiver) = mpsc::channel::<(Instant, Callback)>();
            thread::spawn(move || {
                for (end, callback) in receiver {
                    thread::sleep(end - Instant::now());
                    callback();
                }
            });
            sender
        });
        sender.send((self.end(), callback)).unwrap();
    }
}

pub fn bare() -> Arc<dyn Bare> {
    Arc::new(ModelStream::default())
}

struct ModelQueue {
    stream: ModelStream,
    /// The places that have not been seen to pass, and when they do.
    marks: Mutex<VecDeque<(u64, Instant)>>,
    doorbell: fn(),
}

// SAFETY: it touches no memory, and its marks pass in order.
unsafe impl Queue for ModelQueue {
    fn alloc(&self, _: usize) -> Result<Memory> {
        Err(Error::unsupported("memory"))
    }

    unsafe fn submit(&self, work: &Work<'_>) -> Result<()> {
        let Work::Launch { args, .. } = work else { return Err(Error::unsupported(work.name())) };
        let [Arg::Scalar(nanos)] = &args[..] else { return Err(Error::unsupported("buffers")) };
        self.stream.launch(nanos.get().unwrap_or(0));
        Ok(())
    }

    fn hold(&self) -> Result<Hold> {
        Err(Error::unsupported("holds"))
    }

    fn mark(&self, place: u64, ring: bool) {
        self.marks.lock().unwrap().push_back((place, self.stream.end()));
        if ring {
            self.stream.call_back(Box::new(self.doorbell));
        }
    }

    fn has_passed(&self, place: u64) -> Result<bool> {
        let (mut marks, now) = (self.marks.lock().unwrap(), Instant::now());
        while marks.front().is_some_and(|&(_, end)| end <= now) {
            marks.pop_front();
        }
        Ok(marks.front().is_none_or(|&(first, _)| place < first))
    }
}
