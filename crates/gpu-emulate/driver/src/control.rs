//! The controls by which tests cause failures and stalls, and count calls.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CString, c_char};
use std::fmt::Write;
use std::mem::ManuallyDrop;

use crate::code::{Code, ILLEGAL_ADDRESS, LAUNCH_FAILED, Result};
use crate::export::{CALL, text};
use crate::world::{Locked, World};

#[derive(Default)]
pub struct Controls {
    pub callbacks_muted: bool,
    /// How many threads are waiting for room in a queue.
    pub blocked: usize,
    /// How many threads are waiting for another's stall.
    pub stalled: usize,
    calls: BTreeMap<&'static str, usize>,
    /// The keys of `callers` and `stalls` are the names of a function and of a thread.
    callers: BTreeSet<(&'static str, &'static str)>,
    stalls: BTreeMap<(&'static str, &'static str), usize>,
    failure: Option<(Trigger, Code)>,
    stall: Option<Trigger>,
    failed: Option<&'static str>,
}

/// Picks the nth next call whose name has a prefix.
struct Trigger {
    prefix: String,
    countdown: usize,
}

impl Trigger {
    unsafe fn new(prefix: *const c_char, nth: usize) -> Option<Self> {
        (nth > 0).then(|| Self { prefix: text(prefix), countdown: nth })
    }

    fn is_due(&mut self, call: &str) -> bool {
        self.countdown -= usize::from(call.starts_with(&self.prefix));
        self.countdown == 0
    }
}

impl Locked {
    /// Starts the stall that a test has asked for at the end of this call, if there is one.
    pub fn note_return(&mut self, name: &str) {
        if self.controls.stall.take_if(|stall| stall.is_due(name)).is_some() {
            self.stall_in_background();
        }
    }
}

impl World {
    /// Counts a call, and fails if a test has asked for that.
    pub fn note_call(&mut self, name: &'static str) -> Result {
        let controls = &mut self.controls;
        *controls.calls.entry(name).or_default() += 1;
        controls.callers.insert((name, thread_name()));
        if let Some((_, code)) = controls.failure.take_if(|(trigger, _)| trigger.is_due(name)) {
            controls.failed = Some(name);
            if matches!(code, ILLEGAL_ADDRESS | LAUNCH_FAILED) {
                let all: Vec<_> = self.contexts.0.keys().copied().collect();
                all.into_iter().for_each(|context| self.fault(context, code));
            }
            return Err(code);
        }
        Ok(())
    }

    /// Notes that the call in progress is one that can hold up its thread.
    pub fn note_stall(&mut self) {
        *self.controls.stalls.entry((CALL.get(), thread_name())).or_default() += 1;
    }

    fn report(&self) -> String {
        let Controls { calls, callers, stalls, blocked, stalled, failed, .. } = &self.controls;
        let live = [
            ("context", self.contexts.0.values().filter(|context| context.is_active).count()),
            ("stream", self.streams.0.values().filter(|stream| stream.is_owned).count()),
            ("event", self.events.0.len()),
            ("module", self.modules.0.len()),
            ("graph", self.graphs.0.len()),
            ("executable", self.executables.0.len()),
            ("program", self.programs.0.len()),
            ("blas", self.blas.handles.0.len()),
            ("memory", self.heap.count(false)),
            ("pinned", self.heap.count(true)),
        ];
        let mut report = format!("blocked\t\t{blocked}\nstalled\t\t{stalled}\n");
        let mut row =
            |table, key: &str, count| writeln!(report, "{table}\t{key}\t{count}").unwrap();
        live.iter().for_each(|(kind, count)| row("live", kind, *count));
        calls.iter().for_each(|(name, count)| row("calls", name, *count));
        callers.iter().for_each(|(name, thread)| row("callers", &format!("{name} on {thread}"), 1));
        failed.iter().for_each(|name| row("failed", name, 1));
        for ((name, thread), count) in stalls {
            row("stalls", &format!("{name} on {thread}"), *count);
        }
        report
    }
}

/// Asks the system for the thread's name, since this library has its own copy of `std`, which does
/// not know the program's threads.
fn thread_name() -> &'static str {
    thread_local! {
        static NAME: &'static str = unsafe {
            let mut name = [0; 16];
            libc::pthread_getname_np(libc::pthread_self(), name.as_mut_ptr(), name.len());
            text(name.as_ptr()).leak()
        };
    }
    NAME.with(|name| *name)
}

/// Fails the `nth` next call whose name starts with `prefix`, counting from 1; 0 fails none. Codes
/// 700 and 719 also fault every context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn standInFail(prefix: *const c_char, nth: usize, code: Code) {
    let controls = &mut Locked::new().controls;
    controls.failure = Trigger::new(prefix, nth).map(|trigger| (trigger, code));
    controls.failed = None;
}

#[unsafe(no_mangle)]
pub extern "C" fn standInMuteCallbacks() {
    Locked::new().controls.callbacks_muted = true;
}

/// Has another thread start a stall just as the `nth` next such call returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn standInStallAfter(prefix: *const c_char, nth: usize) {
    Locked::new().controls.stall = Trigger::new(prefix, nth);
}

/// Returns lines that have a table's name, a key and a count, between tabs. The text is valid until
/// this thread asks again.
#[unsafe(no_mangle)]
pub extern "C" fn standInReport() -> *const c_char {
    thread_local!(static REPORT: RefCell<ManuallyDrop<CString>> = RefCell::default());
    REPORT.with_borrow_mut(|report| {
        **report = CString::new(Locked::new().report()).unwrap();
        report.as_ptr()
    })
}
