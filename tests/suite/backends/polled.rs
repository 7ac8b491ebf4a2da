//! A toy device that is polled, and has only what every device must. The host cannot follow its
//! addresses.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, mpsc};

use gpu_futures::backend::{
    Backend, Hold, Memory, Polling, Progress, Queue, QueueOptions, Region, Work,
};
use gpu_futures::{Error, Result};

const DEVICE_BIT: u64 = 1 << 62;

/// A mistake for the suite to find. None of them makes threads race.
#[derive(Clone, Copy, PartialEq)]
pub enum Flaw {
    CopiesTooLittle,
    FillsTooLittle,
    CannotCopy,
    NeverReports,
}

pub struct Polled(pub Option<Flaw>);

type Job = Box<dyn FnOnce() + Send>;

struct PolledQueue {
    jobs: mpsc::Sender<Job>,
    passed: Arc<AtomicU64>,
    doorbell: fn(),
    flaw: Option<Flaw>,
}

// SAFETY: pinned memory is the default, and the device is never lost.
unsafe impl Backend for Polled {
    fn queue(&self, _: QueueOptions, progress: Progress) -> Result<Box<dyn Queue>> {
        let (jobs, receiver) = mpsc::channel::<Job>();
        std::thread::spawn(|| receiver.into_iter().for_each(|job| job()));
        let (passed, doorbell) = (Arc::default(), progress.doorbell());
        Ok(Box::new(PolledQueue { jobs, passed, doorbell, flaw: self.0 }))
    }

    fn capacity(&self) -> usize {
        256 << 20
    }
}

impl PolledQueue {
    fn push(&self, job: impl FnOnce() + Send + 'static) {
        self.jobs.send(Box::new(job)).unwrap();
    }
}

fn pointer(region: Region) -> *mut u8 {
    assert_eq!(region.on_host, region.address & DEVICE_BIT == 0);
    std::ptr::with_exposed_provenance_mut((region.address & !DEVICE_BIT) as usize)
}

// SAFETY: one thread runs the jobs in order, and publishes each mark after them.
unsafe impl Queue for PolledQueue {
    fn alloc(&self, bytes: usize) -> Result<Memory> {
        let memory = Memory::host(bytes)?;
        Ok(Memory::new(memory.address() | DEVICE_BIT, memory))
    }

    unsafe fn submit(&self, work: &Work<'_>) -> Result<()> {
        match *work {
            Work::Fill { to, value, .. } => {
                let short = usize::from(self.flaw == Some(Flaw::FillsTooLittle));
                self.push(move || {
                    // SAFETY: the contract of `submit`.
                    let to = unsafe { std::slice::from_raw_parts_mut(pointer(to), to.byte_len()) };
                    let elements = to.chunks_mut(value.bytes().len()).skip(short);
                    elements.for_each(|element| element.copy_from_slice(value.bytes()));
                });
            }
            Work::Copy { to, from, .. } if self.flaw != Some(Flaw::CannotCopy) => {
                let most =
                    if self.flaw == Some(Flaw::CopiesTooLittle) { 1 << 20 } else { usize::MAX };
                let bytes = to.byte_len().min(most);
                // SAFETY: the contract of `submit`.
                self.push(move || unsafe { pointer(to).copy_from(pointer(from), bytes) });
            }
            _ => return Err(Error::unsupported(work.name())),
        }
        Ok(())
    }

    fn hold(&self) -> Result<Hold> {
        let (hold, released) = mpsc::channel::<()>();
        self.push(move || _ = released.recv());
        Ok(Box::new(hold))
    }

    fn mark(&self, place: u64, ring: bool) {
        let (passed, doorbell) = (Arc::clone(&self.passed), self.doorbell);
        self.push(move || {
            passed.store(place, Release);
            if ring {
                doorbell();
            }
        });
    }

    fn polling(&self) -> Option<&dyn Polling> {
        (self.flaw != Some(Flaw::NeverReports)).then_some(self)
    }
}

impl Polling for PolledQueue {
    fn has_passed(&self, place: u64) -> Result<bool> {
        Ok(self.passed.load(Acquire) >= place)
    }
}
