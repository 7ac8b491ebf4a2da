//! The settings of the main thread, as they were before the program could change them, and the
//! precision of a thread's timers.

use std::ffi::{c_int, c_ulong};
use std::mem::zeroed;
use std::sync::OnceLock;

use libc::cpu_set_t;

/// The stack size to assume when the main thread's stack is unlimited, since a new thread's stack
/// must have a size.
const UNLIMITED_STACK: libc::rlim_t = 256 << 20;

struct Settings {
    cores: Option<cpu_set_t>,
    policy: c_int,
    priority: libc::sched_param,
    nice: c_int,
    stack: Option<usize>,
}

static AT_START: OnceLock<Settings> = OnceLock::new();

/// The dynamic loader calls this before `main`. Reading the settings later would be too late,
/// because `main` may pin its own thread to a core.
#[used]
// SAFETY: the function only reads the process's settings, which needs no other initialization.
#[unsafe(link_section = ".init_array")]
static READ_AT_START: extern "C" fn() = {
    extern "C" fn read() {
        AT_START.get_or_init(Settings::of_main_thread);
    }
    read
};

impl Settings {
    fn of_main_thread() -> Self {
        let main = std::process::id();
        // SAFETY: both structures hold only integers.
        let (mut priority, mut stack): (libc::sched_param, libc::rlimit) = unsafe { zeroed() };
        // SAFETY: the pointer is to a local.
        unsafe { libc::sched_getparam(main.cast_signed(), &mut priority) };
        // SAFETY: the pointer is to a local.
        unsafe { libc::getrlimit(libc::RLIMIT_STACK, &mut stack) };
        let is_limited = stack.rlim_cur != libc::RLIM_INFINITY;
        let stack = if is_limited { stack.rlim_cur } else { UNLIMITED_STACK };
        Self {
            cores: cores_of(main.cast_signed()),
            // SAFETY: the call takes no pointer.
            policy: unsafe { libc::sched_getscheduler(main.cast_signed()) },
            priority,
            // SAFETY: the call takes no pointer.
            nice: unsafe { libc::getpriority(libc::PRIO_PROCESS, main) },
            stack: usize::try_from(stack).ok(),
        }
    }
}

/// The cores that a thread may run on. The id 0 stands for the calling thread.
fn cores_of(thread: libc::pid_t) -> Option<cpu_set_t> {
    // SAFETY: the set holds only integers.
    let mut cores = unsafe { zeroed() };
    // SAFETY: the pointer is to a local of the size given.
    let status = unsafe { libc::sched_getaffinity(thread, size_of::<cpu_set_t>(), &mut cores) };
    (status == 0).then_some(cores)
}

fn set_own_cores(cores: &cpu_set_t) {
    // SAFETY: the set has the size given. If the call fails, the thread keeps the cores that it
    // had.
    unsafe { libc::sched_setaffinity(0, size_of::<cpu_set_t>(), cores) };
}

/// Calls `f` with this thread's affinity set to all the cores that the process started with, so
/// that any threads which `f` starts inherit that affinity.
pub(crate) fn on_all_cores<T>(f: impl FnOnce() -> T) -> T {
    struct Restore(cpu_set_t);

    impl Drop for Restore {
        fn drop(&mut self) {
            set_own_cores(&self.0);
        }
    }

    let all = AT_START.get().and_then(|settings| settings.cores);
    // SAFETY: the function only compares the two sets.
    let differ = |(own, all): &(cpu_set_t, cpu_set_t)| !unsafe { libc::CPU_EQUAL(own, all) };
    let _restore = cores_of(0).zip(all).filter(differ).map(|(own, all)| {
        set_own_cores(&all);
        Restore(own)
    });
    f()
}

/// Whether [`precise_timers`] makes sleeps precise to a few microseconds.
pub(crate) const HAS_PRECISE_TIMERS: bool = true;

/// Makes this thread's sleeps end on time until the result is dropped. By default Linux may prolong
/// each sleep by 50 µs.
pub(crate) fn precise_timers() -> impl Sized {
    struct Restore(c_ulong);

    impl Drop for Restore {
        fn drop(&mut self) {
            set_timer_slack(self.0);
        }
    }

    fn set_timer_slack(nanos: c_ulong) {
        // SAFETY: this option takes a number, and changes only the calling thread's timers.
        unsafe { libc::prctl(libc::PR_SET_TIMERSLACK, nanos) };
    }

    // SAFETY: this option takes no argument, and changes nothing.
    let previous = unsafe { libc::prctl(libc::PR_GET_TIMERSLACK) };
    c_ulong::try_from(previous).ok().map(|previous| {
        set_timer_slack(1);
        Restore(previous)
    })
}

/// Gives this thread the priority that the process began with. Linux may refuse to raise the
/// priority of an unprivileged thread, which then keeps the one that it inherited.
pub(super) fn restore_priority() {
    let Some(Settings { policy, priority, nice, .. }) = AT_START.get() else { return };
    // SAFETY: the pointer is to a static.
    unsafe { libc::sched_setscheduler(0, *policy, priority) };
    // SAFETY: the call takes no pointer. On Linux it changes only the calling thread.
    unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, *nice) };
}

pub(super) fn main_stack() -> Option<usize> {
    AT_START.get()?.stack
}
