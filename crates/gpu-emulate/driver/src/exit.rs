//! The exit handlers that NVIDIA's libraries register, and what must not be under way when they run.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::report::undefined;
use crate::stream::Stream;
use crate::world::Locked;

static COMPILES: AtomicUsize = AtomicUsize::new(0);

pub extern "C" fn shut_down() {
    Locked::new().is_exiting = true;
    check_for_held_streams();
}

/// Reports a stream that still waits for a value, since the exit handlers of NVIDIA's libraries may
/// wait for the device.
pub extern "C" fn check_for_held_streams() {
    if Locked::new().streams.0.values().any(Stream::is_held) {
        undefined("a stream still waits for a value at exit, so the driver could hang");
    }
}

extern "C" fn destroy_compiler() {
    if COMPILES.load(SeqCst) > 0 {
        undefined("exit handlers are destroying a compiler that is still running");
    }
}

impl Locked {
    /// Runs `compile` without the lock. A real compiler registers exit handlers in the middle of a
    /// call, as C++ does for a local static, so this does too.
    pub fn compiling<R>(&mut self, compile: impl FnOnce() -> R) -> R {
        COMPILES.fetch_add(1, SeqCst);
        unsafe { libc::atexit(destroy_compiler) };
        let least = Duration::from_millis(self.machine.compile_millis);
        let result = self.unlocked(|| {
            std::thread::sleep(least);
            compile()
        });
        COMPILES.fetch_sub(1, SeqCst);
        result
    }
}
