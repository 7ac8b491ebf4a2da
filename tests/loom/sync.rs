//! loom's models, in the shape of `src/completion/sync.rs`.

use std::ops::{Deref, DerefMut};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

pub use loom::lazy_static;
pub use loom::sync::atomic::AtomicU64;

use crate::error::Result;

loom::lazy_static! {
    /// Milliseconds. It moves only when a thread sleeps or spins, so that a model is repeatable.
    static ref CLOCK: std::cell::Cell<u64> = Default::default();
}

pub mod actions {
    pub fn is_running() -> bool {
        false
    }
}

pub mod fork {
    pub fn is_child() -> bool {
        false
    }

    pub fn check() -> crate::error::Result<()> {
        Ok(())
    }
}

pub mod nvtx {
    #[derive(Default)]
    pub struct Range;

    impl Range {
        pub fn start(_name: impl FnOnce() -> String) -> Self {
            Self
        }
    }
}

pub mod offload {
    pub fn is_stalling() -> bool {
        false
    }
}

pub mod threads {
    /// Whether a wait sleeps depends on thread-locals, which loom's threads would share.
    pub const HAS_PRECISE_TIMERS: bool = false;

    pub fn precise_timers() -> impl Sized {}

    pub fn cores() -> usize {
        2
    }
}

pub fn sleep(_: Duration) {
    spin_loop();
}

pub fn spin_loop() {
    CLOCK.set(CLOCK.get() + 1);
}

/// loom's threads would share the real one's thread-local.
pub fn run(action: impl FnOnce()) {
    action();
}

pub fn wake(waker: std::task::Waker) {
    waker.wake();
}

pub fn drop_on_helper(handles: impl Iterator) {
    handles.for_each(drop);
}

/// The models run the reactor's turns themselves.
pub fn start_reactor(_: impl FnMut()) -> Result<()> {
    Ok(())
}

pub fn now() -> Instant {
    static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
    *EPOCH + Duration::from_millis(CLOCK.get())
}

#[derive(Default)]
pub struct Mutex<T>(loom::sync::Mutex<T>);

/// `None` only while a condition variable has it.
pub struct MutexGuard<'a, T>(Option<loom::sync::MutexGuard<'a, T>>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        MutexGuard(Some(self.0.lock().unwrap()))
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().unwrap()
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().unwrap()
    }
}

pub struct Condvar(loom::sync::Condvar);

impl Condvar {
    pub fn new() -> Self {
        Self(loom::sync::Condvar::new())
    }

    pub fn notify_one(&self) {
        self.0.notify_one();
    }

    /// A wake-up that is lost here shows as a deadlock.
    pub fn wait<T>(&self, guard: &mut MutexGuard<'_, T>) {
        guard.0 = Some(self.0.wait(guard.0.take().unwrap()).unwrap());
    }

    /// A timed wait always ends, so it only moves the clock.
    pub fn wait_until<T>(&self, _: &mut MutexGuard<'_, T>, _: Instant) -> bool {
        CLOCK.set(CLOCK.get() + 20);
        true
    }
}

pub fn wait_until<T>(condvar: &Condvar, guard: &mut MutexGuard<'_, T>, due: Instant) {
    condvar.wait_until(guard, due);
}
