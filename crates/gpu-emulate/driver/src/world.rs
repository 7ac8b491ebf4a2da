//! All state, behind one lock that is released whenever a call waits or a kernel runs.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard};
use std::time::Duration;

use crate::blas::Blas;
use crate::code::{INVALID_HANDLE, Result};
use crate::context::Context;
use crate::control::Controls;
use crate::curand::Generator;
use crate::graph::capture::Capture;
use crate::graph::{Executable, Graph};
use crate::machine::Machine;
use crate::memory::heap::Heap;
use crate::memory::peer::Peers;
use crate::memory::pool::Pools;
use crate::module::Module;
use crate::module::function::Function;
use crate::module::library::Library;
use crate::nccl::Communicator;
use crate::nvrtc::Program;
use crate::report::misuse;
use crate::stream::Stream;
use crate::stream::event::Event;
use crate::stream::order::Order;

pub type Handle = usize;

#[derive(Default)]
pub struct World {
    pub is_started: bool,
    pub is_exiting: bool,
    pub machine: Machine,
    /// How many calls are holding up the calls of other threads.
    pub stalls: usize,
    pub contexts: Table<Context>,
    pub streams: Table<Stream>,
    pub events: Table<Event>,
    pub order: Order,
    pub modules: Table<Module>,
    pub libraries: Table<Library>,
    pub functions: Table<Function>,
    pub captures: Table<Capture>,
    pub graphs: Table<Graph>,
    pub executables: Table<Executable>,
    pub heap: Heap,
    pub pools: Pools,
    pub peers: Peers,
    pub programs: Table<Program>,
    pub blas: Blas,
    pub generators: Table<Generator>,
    pub communicators: Table<Communicator>,
    pub controls: Controls,
}

/// Returns a number that identifies the calling thread. Unlike `thread::current`, this works while
/// the thread is exiting.
pub fn this_thread() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static NUMBER: usize = NEXT.fetch_add(1, Relaxed));
    NUMBER.with(|number| *number)
}

/// The live objects of one kind.
pub struct Table<T>(pub BTreeMap<Handle, T>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Table<T> {
    pub fn add(&mut self, object: T) -> Handle {
        static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
        let handle = NEXT.fetch_add(16, Relaxed);
        self.0.insert(handle, object);
        handle
    }

    pub fn get(&mut self, handle: Handle) -> Result<&mut T> {
        match self.0.get_mut(&handle) {
            Some(object) => Ok(object),
            None if handle == 0 => Err(INVALID_HANDLE),
            None => {
                let kind = std::any::type_name::<T>().rsplit(':').next().unwrap_or_default();
                let what = format!("{handle:#x} is no live {}", kind.to_lowercase());
                Err(misuse(what, INVALID_HANDLE))
            }
        }
    }

    pub fn remove(&mut self, handle: Handle) -> Result<T> {
        self.get(handle)?;
        self.0.remove(&handle).ok_or(INVALID_HANDLE)
    }
}

static WORLD: LazyLock<Mutex<World>> = LazyLock::new(Mutex::default);

/// This is notified whenever a stream advances, a context faults or a stall ends.
pub static PROGRESS: Condvar = Condvar::new();

/// The world, while this thread has its lock.
pub struct Locked(Option<MutexGuard<'static, World>>);

impl Locked {
    pub fn new() -> Self {
        Self(Some(WORLD.lock().unwrap()))
    }

    pub fn unlocked<R>(&mut self, slow: impl FnOnce() -> R) -> R {
        self.0 = None;
        let result = slow();
        *self = Self::new();
        result
    }

    pub fn sleep(&mut self, bell: &Condvar, at_most: Duration) {
        self.0 = Some(bell.wait_timeout(self.0.take().unwrap(), at_most).unwrap().0);
    }

    /// Waits until `ready`, or until `context` faults.
    pub fn wait(&mut self, context: Handle, mut ready: impl FnMut(&mut World) -> bool) -> Result {
        self.wait_until(|world| world.healthy(context).is_err() || ready(world));
        self.healthy(context)
    }

    pub fn wait_until(&mut self, mut ready: impl FnMut(&mut World) -> bool) {
        while !ready(self) {
            self.0 = Some(PROGRESS.wait(self.0.take().unwrap()).unwrap());
        }
    }

    /// Like [`wait`](Self::wait), for memory that changes without notice.
    pub fn poll(&mut self, context: Handle, ready: impl Fn() -> bool) -> Result {
        let mut interval = Duration::from_micros(20);
        while self.healthy(context).map(|()| !ready())? {
            self.unlocked(|| std::thread::sleep(interval));
            interval = (interval * 2).min(Duration::from_millis(1));
        }
        Ok(())
    }
}

impl Deref for Locked {
    type Target = World;

    fn deref(&self) -> &World {
        self.0.as_ref().unwrap()
    }
}

impl DerefMut for Locked {
    fn deref_mut(&mut self) -> &mut World {
        self.0.as_mut().unwrap()
    }
}
