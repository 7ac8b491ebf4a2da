//! The driver with nothing in between. Handles and addresses are numbers.

use std::ffi::CStr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{LazyLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use crate::stand_in::{self, Libraries};

pub const NOT_READY: u32 = 600;
pub const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");
/// What has not happened after this long is taken to be blocked.
pub const A_WHILE: Duration = Duration::from_millis(60);
/// What has not happened after this long never will.
const NEVER: Duration = Duration::from_secs(5);

/// Calls a driver function, whose type is that of the arguments, and gives its status.
macro_rules! status {
    (@hole $arg:expr) => { _ };
    ($library:expr => $name:ident($($arg:expr),* $(,)?)) => {{
        type Library = libloading::Library;
        let (library, name): (&Library, _) = (&$library, stringify!($name));
        // SAFETY: each call below has the arguments that the header declares.
        let found = unsafe { library.get::<unsafe extern "C" fn($(status!(@hole $arg)),*) -> u32>(name) };
        let function = *found.unwrap();
        // SAFETY: as above.
        unsafe { function($($arg),*) }
    }};
    ($($call:tt)*) => { status!(*$crate::claims::raw::DRIVER => $($call)*) };
}

/// Makes a call that must succeed.
macro_rules! cu {
    ($($call:tt)*) => { assert_eq!(status!($($call)*), 0, "{}", stringify!($($call)*)) };
}

/// Makes a call that must succeed, and gives what it writes through its first parameter.
macro_rules! made {
    ($name:ident($($arg:expr),*)) => {{
        let mut out = 0usize;
        cu!($name(&raw mut out $(, $arg)*));
        out
    }};
}

pub static DRIVER: LazyLock<libloading::Library> =
    LazyLock::new(|| library(&["libcuda.so.1"]).unwrap());

pub fn library(files: &[&str]) -> Option<libloading::Library> {
    // SAFETY: NVIDIA's libraries run nothing on loading that has preconditions.
    files.iter().find_map(|file| unsafe { libloading::Library::new(*file) }.ok())
}

/// Runs `test` in a process of its own.
pub fn run(test: impl FnOnce(Gpu)) {
    stand_in::run_with(Libraries::AnyDriver, async {
        cu!(cuInit(0u32));
        let device = stand_in::named_gpu().unwrap_or(0) as i32;
        let context = made!(cuDevicePrimaryCtxRetain(device));
        cu!(cuCtxSetCurrent(context));
        let module = made!(cuModuleLoadData(PTX.as_ptr()));
        let [spin, count, trap] = [c"spin", c"count", c"trap"].map(|name| function(module, name));
        test(Gpu { device, context, spin, count, trap });
    });
}

/// Each kernel takes the address of a word.
#[derive(Clone, Copy)]
pub struct Gpu {
    pub device: i32,
    pub context: usize,
    pub spin: usize,
    pub count: usize,
    pub trap: usize,
}

impl Gpu {
    /// Makes `call` on another thread.
    pub fn start(self, call: impl FnOnce() + Send + 'static) -> Call {
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || {
            cu!(cuCtxSetCurrent(self.context));
            call();
            let _ = sender.send(());
        });
        Call(receiver)
    }

    /// Makes `call` again and again until it blocks, since a stall takes a moment to begin.
    pub fn until_blocked(self, mut call: impl FnMut() + Send + 'static) -> Option<Call> {
        let (sender, returns) = mpsc::sync_channel(0);
        let looping = self.start(move || {
            while {
                call();
                sender.send(()).is_ok()
            } {}
        });
        let start = Instant::now();
        while returns.recv_timeout(A_WHILE).is_ok() {
            if start.elapsed() > NEVER / 5 {
                return None;
            }
            thread::sleep(Duration::from_millis(5));
        }
        Some(looping)
    }
}

pub struct Call(mpsc::Receiver<()>);

impl Call {
    pub fn is_blocked(&self) -> bool {
        self.0.recv_timeout(A_WHILE) == Err(mpsc::RecvTimeoutError::Timeout)
    }

    pub fn returns(&self) -> bool {
        self.0.recv_timeout(NEVER).is_ok()
    }
}

/// A word of pinned memory, which starts as 0. Dropping it sets it, so that a test which fails
/// leaves nothing waiting.
pub struct Word(pub usize);

impl Word {
    pub fn new() -> Self {
        const PORTABLE_AND_MAPPED: u32 = 3;
        let word = Self(made!(cuMemHostAlloc(4usize, PORTABLE_AND_MAPPED)));
        word.atomic().store(0, SeqCst);
        word
    }

    fn atomic(&self) -> &AtomicU32 {
        // SAFETY: the memory is aligned, and is never freed.
        unsafe { AtomicU32::from_ptr(self.0 as *mut u32) }
    }

    pub fn get(&self) -> u32 {
        self.atomic().load(SeqCst)
    }

    /// Makes `stream` wait until the word is dropped.
    pub fn hold(&self, stream: usize) {
        cu!(cuStreamWaitValue32_v2(stream, self.0, 1u32, 0u32));
    }
}

impl Drop for Word {
    fn drop(&mut self) {
        self.atomic().store(1, SeqCst);
    }
}

pub fn function(module: usize, name: &CStr) -> usize {
    made!(cuModuleGetFunction(module, name.as_ptr()))
}

/// Streams that are not ordered with the null stream.
pub fn streams<const N: usize>() -> [usize; N] {
    std::array::from_fn(|_| made!(cuStreamCreate(1u32)))
}

pub fn event() -> usize {
    made!(cuEventCreate(2u32))
}

/// A new event without timing, recorded on `stream`.
pub fn record(stream: usize) -> usize {
    let event = event();
    cu!(cuEventRecord(event, stream));
    event
}

pub fn launch(kernel: usize, stream: usize, word: usize) {
    let args = [&raw const word];
    cu!(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, args.as_ptr(), 0usize));
}

pub fn happens(mut holds: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !holds() {
        if start.elapsed() > NEVER {
            return false;
        }
        thread::sleep(Duration::from_millis(1));
    }
    true
}

pub fn ends(event: usize) -> bool {
    happens(|| status!(cuEventQuery(event)) == 0)
}

/// Whether none of `events` has completed after a while.
pub fn stay_pending(events: &[usize]) -> bool {
    thread::sleep(A_WHILE);
    events.iter().all(|&event| status!(cuEventQuery(event)) == NOT_READY)
}

/// Has a callback store its status plus one in `to`.
pub fn add_callback(stream: usize, to: &'static AtomicU32) {
    extern "C" fn store(_: usize, status: u32, to: &AtomicU32) {
        to.store(status + 1, SeqCst);
    }
    cu!(cuStreamAddCallback(stream, store as extern "C" fn(_, _, _), to, 0u32));
}
