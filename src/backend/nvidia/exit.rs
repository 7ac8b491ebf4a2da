//! Getting the crate's threads out of NVIDIA's libraries before the process exits.
//!
//! Exit handlers destroy a library's state while other threads keep running, and one of those
//! threads may still be running a cancelled compile or load. So the crate's exit handler first
//! refuses new calls and releases every hold. It then waits for the calls that are in progress.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::Once;
use std::sync::atomic::Ordering::{Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::util::fork;
use crate::util::threads::ending;

/// The status that the driver returns for a call made after its teardown.
pub(crate) const DEINITIALIZED: u32 = 4;
/// The longest time that exit waits for calls in progress. There is a limit because a call may be
/// stalled behind a kernel that never ends.
const EXIT_TIMEOUT: Duration = Duration::from_secs(60);

static EXITING: AtomicBool = AtomicBool::new(false);
/// How many [`Delay`]s there are.
static DELAYS: AtomicUsize = AtomicUsize::new(0);
/// The words that held streams wait on. Adding one to a word releases its stream.
pub(crate) static HOLD_WORDS: Mutex<Vec<&'static [AtomicU32]>> = Mutex::new(Vec::new());

thread_local! {
    /// How many of the delays belong to this thread. If this thread calls `exit`, it must not wait
    /// for its own delays.
    static OWN_DELAYS: Cell<usize> = const { Cell::new(0) };
}

#[inline]
pub(crate) fn has_begun() -> bool {
    EXITING.load(SeqCst)
}

/// Returns an error if NVIDIA's libraries must not be called, which is during exit or in a forked
/// child.
#[inline]
pub(crate) fn check() -> Result<()> {
    #[cold]
    fn exiting() -> Error {
        let message = "the process is exiting".to_owned();
        Error::DeviceLost { code: Some(DEINITIALIZED), message }
    }

    if has_begun() { Err(exiting()) } else { fork::check() }
}

/// A guard that keeps exit handlers from running until it is dropped.
pub(crate) struct Delay(PhantomData<*mut ()>);

/// Delays process exit until the result is dropped. Call this before loading or calling a library
/// on one of the crate's threads.
pub(crate) fn delay() -> Result<Delay> {
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| {
        run_first();
        ending::ON_END.get_or_init(|| before_possible_exit);
    });

    // The count is incremented before the check, so that either the exit handler sees the count or
    // the check fails.
    DELAYS.fetch_add(1, SeqCst);
    OWN_DELAYS.set(OWN_DELAYS.get() + 1);
    let delay = Delay(PhantomData);
    check().map(|()| delay)
}

impl Drop for Delay {
    fn drop(&mut self) {
        OWN_DELAYS.set(OWN_DELAYS.get() - 1);
        DELAYS.fetch_sub(1, SeqCst);
    }
}

/// Makes the crate's exit handler run before all handlers that are registered so far. Call this
/// after a library may have registered a handler.
pub(crate) fn run_first() {
    // SAFETY: the handler does not unwind.
    unsafe { libc::atexit(begin) };
}

/// Runs when a thread other than the main thread ends. That thread cannot tell whether the process
/// is exiting too. A library call in progress may have registered exit handlers, so the crate's
/// handler is put ahead of them in case the process is exiting.
fn before_possible_exit() {
    if DELAYS.load(SeqCst) > 0 {
        run_first();
    }
}

/// The crate's exit handler.
extern "C" fn begin() {
    // A forked child has none of the crate's threads, and the hold words belong to its parent.
    if fork::is_child() || EXITING.swap(true, SeqCst) {
        return;
    }
    for word in std::mem::take(&mut *HOLD_WORDS.lock()).into_iter().flatten() {
        word.fetch_add(1, Release);
    }
    let start = Instant::now();
    while DELAYS.load(SeqCst) > OWN_DELAYS.get() && start.elapsed() < EXIT_TIMEOUT {
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Runs the crate's exit handler from a thread-local destructor of the main thread. A library may
/// register exit handlers in the middle of a call, and those would run before the crate's handler.
/// glibc destroys the exiting thread's thread-locals before it runs any handler.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[used]
// SAFETY: the function only registers a destructor, which needs nothing else to have started.
#[unsafe(link_section = ".init_array")]
static WATCH_MAIN_THREAD: extern "C" fn() = {
    struct MainThread;

    impl Drop for MainThread {
        fn drop(&mut self) {
            begin();
        }
    }

    thread_local!(static MAIN_THREAD: MainThread = const { MainThread });

    extern "C" fn watch() {
        // SAFETY: the call takes no arguments.
        let thread = unsafe { libc::syscall(libc::SYS_gettid) };
        // If the crate is part of a shared library, the thread that loads it may not be the main
        // thread.
        if u32::try_from(thread) == Ok(std::process::id()) {
            MAIN_THREAD.with(|_| ());
        }
    }
    watch
};
