//! Compilers that register exit handlers in the middle of a call, as C++ does for a local static.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::context::atexit;
use crate::control::{CALL, violation};
use crate::world::Locked;

static COMPILES: AtomicUsize = AtomicUsize::new(0);

extern "C" fn destroy_statics() {
    CALL.set("exit");
    if COMPILES.load(SeqCst) > 0 {
        violation("exit handlers are destroying a compiler that is still running".to_owned());
    }
}

impl Locked {
    /// Runs `compile` without the lock.
    pub fn compiling<R>(&mut self, compile: impl FnOnce() -> R) -> R {
        COMPILES.fetch_add(1, SeqCst);
        unsafe { atexit(destroy_statics) };
        let least = Duration::from_millis(self.machine.compile_millis);
        let result = self.unlocked(|| {
            std::thread::sleep(least);
            compile()
        });
        COMPILES.fetch_sub(1, SeqCst);
        result
    }
}
