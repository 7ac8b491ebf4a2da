//! Reports where the crate's futures suspend and resume, for the guards that set the current
//! stream.
//!
//! A guard cannot see its own task suspend, so it cannot tell a nested guard from a guard in
//! another branch of a `join!`. The crate's futures do see when they suspend, and the `current`
//! module uses their reports to tell the two cases apart. This module is separate because `current`
//! depends on those futures.

use std::cell::Cell;
use std::future::poll_fn;
use std::panic::Location;
use std::pin::pin;
use std::sync::OnceLock;
use std::task::Poll;

/// The innermost guard of a context at some moment. A context is a scope's, task's or thread's list
/// of stream choices, not a CUDA context.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Innermost {
    /// The address of the context.
    pub(crate) context: usize,
    pub(crate) guard: u64,
}

pub(crate) struct Observer {
    /// Returns the innermost guard, if the current context has any.
    pub(crate) suspend: fn() -> Option<Innermost>,
    /// Receives what `suspend` returned, when the future is polled again from the same `Site`.
    pub(crate) resume: fn(Innermost),
}

/// The first guard sets the observer, so a program that uses only scopes does not pay for these
/// reports.
pub(crate) static OBSERVER: OnceLock<Observer> = OnceLock::new();

/// A line of source code at one depth of the call stack.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Site {
    /// This field is compared first, since it is the cheaper one.
    stack_depth: usize,
    /// For a guard, the address of the instruction that made it.
    instruction: usize,
    pub(crate) line: &'static Location<'static>,
}

impl Site {
    /// Returns the site at which the caller creates a guard. An optimizer may inline a function
    /// into itself, so nested guards can have the same line and the same stack depth. The inlined
    /// copies still have different instruction addresses, provided that `of_guard` is inlined all
    /// the way into the user's function.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn of_guard() -> Self {
        Self { stack_depth: stack_depth(), instruction: instruction(), line: Location::caller() }
    }

    /// Returns the site of a poll. The instruction address is left out, because an `await` often
    /// compiles to one call for its first poll and another call for later polls.
    #[inline]
    #[track_caller]
    fn of_poll() -> Self {
        Self { stack_depth: stack_depth(), instruction: 0, line: Location::caller() }
    }
}

/// The guard under which a future last returned `Pending`, and the site of that poll.
#[derive(Default)]
pub(crate) struct Suspension(Option<(Innermost, Site)>);

thread_local!(static IS_WATCHING: Cell<bool> = const { Cell::new(false) });

impl Suspension {
    /// Calls `poll`, which polls the future that owns this value, and reports to the observer when
    /// that future suspends or resumes.
    #[inline]
    #[track_caller]
    pub(crate) fn watch<T>(&mut self, poll: impl FnOnce() -> Poll<T>) -> Poll<T> {
        struct Outermost;

        impl Drop for Outermost {
            fn drop(&mut self) {
                IS_WATCHING.set(false);
            }
        }

        // When watched futures are nested, only the outermost one reports, because only its call
        // site is the user's `await`.
        let Some(observer) = OBSERVER.get().filter(|_| !IS_WATCHING.replace(true)) else {
            return poll();
        };
        let _outermost = Outermost;
        let site = Site::of_poll();
        // Guards are checked only if the future resumes at the `await` where it suspended.
        // Otherwise the future's owner may have continued, created a properly nested guard, and
        // awaited the future again under that guard.
        if let Some((innermost, _)) = self.0.take().filter(|(_, suspended)| *suspended == site) {
            (observer.resume)(innermost);
        }
        let polled = poll();
        if polled.is_pending() {
            self.0 = (observer.suspend)().map(|innermost| (innermost, site));
        }
        polled
    }
}

impl Clone for Suspension {
    /// The clone of a future has never been polled.
    fn clone(&self) -> Self {
        Self::default()
    }
}

/// Awaits `future`, and reports where it suspends and resumes.
pub(crate) async fn watched<F: Future>(future: F) -> F::Output {
    let mut future = pin!(future);
    let mut suspension = Suspension::default();
    poll_fn(|cx| suspension.watch(|| future.as_mut().poll(cx))).await
}

/// Returns a number that is equal for two calls from equally deep in the call stack.
#[inline(never)]
fn stack_depth() -> usize {
    let local = 0u8;
    stack_base().wrapping_sub(std::ptr::from_ref(std::hint::black_box(&local)).addr())
}

/// Returns an address at a fixed distance from the start of this thread's stack. Measuring from there
/// gives a task the same depth on each worker of its runtime.
#[cfg(unix)]
fn stack_base() -> usize {
    // SAFETY: the function has no preconditions.
    (unsafe { libc::pthread_self() }) as usize
}

#[cfg(windows)]
fn stack_base() -> usize {
    #[link(name = "kernel32")]
    unsafe extern "system" {
        safe fn GetCurrentThreadStackLimits(low: &mut usize, high: &mut usize);
    }
    let mut high = 0;
    GetCurrentThreadStackLimits(&mut 0, &mut high);
    high
}

/// Returns the program counter at the point where this function is inlined.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline(always)]
fn instruction() -> usize {
    let address;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the instruction only reads the program counter.
    unsafe {
        std::arch::asm!("lea {}, [rip]", out(reg) address, options(nomem, nostack, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the instruction only reads the program counter.
    unsafe {
        std::arch::asm!("adr {}, .", out(reg) address, options(nomem, nostack, preserves_flags));
    }
    address
}

/// Returns 0 on other architectures, where CUDA does not run. A guard's site then consists only of
/// its line and its stack depth.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn instruction() -> usize {
    0
}
