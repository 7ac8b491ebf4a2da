//! Starting the threads that all of a process's tasks share.
//!
//! A new thread inherits its CPU affinity and its priority from the thread that starts it. The
//! thread that first needs a shared thread may be pinned or niced, so shared threads get the
//! settings that the process started with instead.

pub(crate) mod ending;
#[cfg(target_os = "linux")]
#[path = "linux.rs"]
mod system;
#[cfg(not(target_os = "linux"))]
#[path = "other.rs"]
mod system;

use std::cell::Cell;
use std::sync::LazyLock;
use std::{io, thread};

pub(crate) use system::{HAS_PRECISE_TIMERS, on_all_cores, precise_timers};

use super::fork;
use crate::error::Error;

/// The size of a thread's stack.
#[derive(Clone, Copy)]
pub(crate) enum Stack {
    /// The thread has Rust's default stack size.
    Ordinary,
    /// The stack is large enough for a compiler, which recurses as deeply as its input nests.
    Deep,
}

/// Returns the size of a deep stack in bytes, which is the main thread's stack size clamped to
/// between 64 MiB and 1 GiB. Pages that are never touched take no memory.
pub(crate) fn deep_stack() -> usize {
    system::main_stack().unwrap_or(0).clamp(64 << 20, 1 << 30)
}

thread_local!(static MAY_BLOCK: Cell<bool> = const { Cell::new(false) });

/// Whether the crate started this thread, so that blocking here delays no executor.
pub(crate) fn may_block() -> bool {
    MAY_BLOCK.get()
}

/// How many cores the process may use, whatever core the calling thread is pinned to.
pub(crate) fn cores() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| on_all_cores(thread::available_parallelism).map_or(1, usize::from));
    *CORES
}

/// Starts a thread on which [`may_block`] is true.
pub(crate) fn start(
    name: &str,
    stack: Stack,
    run: impl FnOnce() + Send + 'static,
) -> io::Result<()> {
    fork::watch();
    let builder = thread::Builder::new().name(name.to_owned());
    let builder = match stack {
        Stack::Ordinary => builder,
        Stack::Deep => builder.stack_size(deep_stack()),
    };
    let run = || {
        system::restore_priority();
        MAY_BLOCK.set(true);
        run();
    };
    on_all_cores(|| builder.spawn(run)).map(drop)
}

/// Returns the error for a thread that the system refused to start.
pub(crate) fn refused(error: io::Error) -> Error {
    Error::system("start a thread", error)
}
