//! What tests can set and see, and the way in for every call.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::fmt::Write as _;
use std::io::Write as _;

use crate::code::*;
use crate::world::{Locked, World};

#[derive(Default)]
pub struct Controls {
    pub version: Option<i32>,
    pub callbacks_muted: bool,
    /// How many threads are waiting for room in a queue.
    pub blocked: usize,
    calls: BTreeMap<&'static str, usize>,
    /// By function and thread.
    stalls: BTreeMap<(&'static str, String), usize>,
    failure: Option<Failure>,
    failed: Option<&'static str>,
}

struct Failure {
    prefix: String,
    countdown: usize,
    code: Code,
}

thread_local! {
    pub static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
    pub static CALL: Cell<&'static str> = const { Cell::new("") };
}

/// Ends the process on what the real driver leaves undefined, so that no test can overlook it.
pub fn violation(what: String) -> ! {
    let _ = writeln!(std::io::stderr(), "stand-in violation: {what} (in {})", CALL.get());
    std::process::abort()
}

pub fn call(name: &'static str, body: &mut dyn FnMut(&mut Locked) -> Result) -> Code {
    CALL.set(name);
    if IN_CALLBACK.get() {
        violation("a callback called the driver".to_owned());
    }
    let mut world = Locked::new();
    world.admit(name).and_then(|()| body(&mut world)).err().unwrap_or(0)
}

impl World {
    fn admit(&mut self, name: &'static str) -> Result {
        let controls = &mut self.controls;
        *controls.calls.entry(name).or_default() += 1;
        let due = |failure: &mut Failure| {
            failure.countdown -= usize::from(name.starts_with(&failure.prefix));
            failure.countdown == 0
        };
        if let Some(Failure { code, .. }) = controls.failure.take_if(due) {
            controls.failed = Some(name);
            if matches!(code, ILLEGAL_ADDRESS | LAUNCH_FAILED) {
                let all: Vec<_> = self.contexts.0.keys().copied().collect();
                all.into_iter().for_each(|context| self.fault(context, code));
            }
            return Err(code);
        }
        if name.starts_with("nvrtc") || matches!(name, "cuInit" | "cuDriverGetVersion") {
            return Ok(());
        }
        require(self.started, NOT_INITIALIZED)?;
        require(!self.exiting, DEINITIALIZED)
    }

    /// Notes that the call in progress is one that can hold up its thread.
    pub fn note_stall(&mut self) {
        unsafe extern "C" {
            fn pthread_self() -> usize;
            fn pthread_getname_np(thread: usize, name: *mut c_char, size: usize) -> i32;
        }
        // This library's own copy of `std` does not know the names of the program's threads.
        let mut name = [0; 16];
        let name = unsafe {
            pthread_getname_np(pthread_self(), name.as_mut_ptr(), name.len());
            text(name.as_ptr())
        };
        *self.controls.stalls.entry((CALL.get(), name)).or_default() += 1;
    }

    fn report(&self) -> String {
        let Controls { calls, stalls, blocked, failed, .. } = &self.controls;
        let live = [
            ("context", self.contexts.0.len()),
            ("stream", self.streams.0.values().filter(|stream| stream.is_owned).count()),
            ("event", self.events.0.len()),
            ("module", self.modules.0.len()),
            ("graph", self.graphs.0.len()),
            ("executable", self.executables.0.len()),
            ("program", self.programs.0.len()),
            ("blas", self.blas.0.len()),
            ("memory", self.heap.count(false)),
            ("pinned", self.heap.count(true)),
        ];
        let mut report = format!("blocked\t\t{blocked}\n");
        let mut row =
            |table, key: &str, count| writeln!(report, "{table}\t{key}\t{count}").unwrap();
        live.iter().for_each(|(kind, count)| row("live", kind, *count));
        calls.iter().for_each(|(name, count)| row("calls", name, *count));
        failed.iter().for_each(|name| row("failed", name, 1));
        for ((name, thread), count) in stalls {
            row("stalls", &format!("{name} on {thread}"), *count);
        }
        report
    }
}

pub unsafe fn text(pointer: *const c_char) -> String {
    CStr::from_ptr(pointer).to_string_lossy().into_owned()
}

/// Fails the `nth` next call whose name starts with `prefix`, counting from 1; 0 fails none. Codes
/// 700 and 719 also fault every context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn standInFail(prefix: *const c_char, nth: usize, code: Code) {
    let controls = &mut Locked::new().controls;
    controls.failure = (nth > 0).then(|| Failure { prefix: text(prefix), countdown: nth, code });
    controls.failed = None;
}

#[unsafe(no_mangle)]
pub extern "C" fn standInMuteCallbacks() {
    Locked::new().controls.callbacks_muted = true;
}

#[unsafe(no_mangle)]
pub extern "C" fn standInSetVersion(version: i32) {
    Locked::new().controls.version = Some(version);
}

/// Lines of a table's name, a key and a count, between tabs. Valid until this thread asks again.
#[unsafe(no_mangle)]
pub extern "C" fn standInReport() -> *const c_char {
    thread_local!(static REPORT: RefCell<CString> = RefCell::default());
    REPORT.set(CString::new(Locked::new().report()).unwrap());
    REPORT.with_borrow(|report| report.as_ptr())
}
