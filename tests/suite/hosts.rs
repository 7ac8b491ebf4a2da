//! Hosts that limit a process's threads, address space and cores.

use std::error::Error as _;
use std::time::Duration;
use std::{fs, thread};

use gpu_futures::{Buffer, Device, Error, Kernel, Result, Stream};
use tokio::time::timeout;

use crate::support::{PATIENCE, SM_90, isolated};

/// No thread's stack fits into this much.
const TOO_LITTLE_FOR_A_THREAD: u64 = 3 << 19;

/// The value of a line of a `status` file under `/proc`.
fn field(status: &str, name: &str) -> String {
    let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    value.unwrap().trim().to_owned()
}

/// Lets the address space grow by `bytes` from now on, or without a limit.
fn allow_growth(bytes: Option<u64>) {
    let size = field(&fs::read_to_string("/proc/self/status").unwrap(), "VmSize");
    let used = size.trim_end_matches(" kB").parse::<u64>().unwrap() << 10;
    let rlim_cur = bytes.map_or(libc::RLIM_INFINITY, |bytes| used + bytes);
    let limit = libc::rlimit { rlim_cur, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: the pointer is to a local.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) }, 0);
}

fn cpu_stream() -> Stream {
    Stream::new(&Device::open("cpu").unwrap()).unwrap()
}

async fn download(stream: &Stream) -> Result<Vec<u8>> {
    stream.scope(async { Buffer::full(2, 7u8)?.to_vec().await }).await
}

fn refuse_threads() {
    allow_growth(Some(TOO_LITTLE_FOR_A_THREAD));
    assert!(thread::Builder::new().spawn(|| ()).is_err());
}

#[tokio::test]
async fn work_goes_on_when_the_system_gives_threads_again() {
    if !isolated() {
        return;
    }
    let stream = cpu_stream();
    refuse_threads();
    let mut pending = Box::pin(download(&stream));
    let early = timeout(Duration::from_millis(50), &mut pending).await;
    allow_growth(None);
    let values = if let Ok(early) = early { Ok(early) } else { timeout(PATIENCE, pending).await };
    assert_eq!(values.unwrap(), Ok(vec![7; 2]));
}

#[tokio::test]
async fn work_goes_on_if_the_system_never_gives_another_thread() {
    if !isolated() {
        return;
    }
    let stream = cpu_stream();
    refuse_threads();
    for _ in 0..3 {
        assert_eq!(timeout(PATIENCE, download(&stream)).await.unwrap(), Ok(vec![7; 2]));
    }
    allow_growth(None);
}

#[tokio::test]
async fn the_first_use_fails_without_threads_and_can_be_repeated() {
    if !isolated() {
        return;
    }
    refuse_threads();
    let compiled = Kernel::builder("k").cuda("").compile(SM_90).await;
    let errors = [Device::open("cpu").unwrap_err(), compiled.unwrap_err()];
    allow_growth(None);
    for error in errors {
        assert!(matches!(error, Error::System { what: "start a thread", .. }), "{error}");
        let cause = error.source().unwrap().downcast_ref::<std::io::Error>().unwrap();
        assert!(cause.raw_os_error().is_some(), "{cause}");
    }
    assert_eq!(download(&cpu_stream()).await, Ok(vec![7; 2]));
}

#[tokio::test]
async fn parts_that_the_host_has_no_room_for_are_refused() -> Result<()> {
    if !isolated() {
        return Ok(());
    }
    let stream = cpu_stream();
    let buffer = stream.in_scope(|| Buffer::full(1 << 22, 7u8))?;
    stream.completed().await?;
    allow_growth(Some(600 << 20));
    let (error, buffer) = buffer.into_chunks(1).unwrap_err();
    assert!(matches!(error, Error::OutOfMemory { .. }), "{error}");
    // These take two thirds of the room, at the documented size of a part.
    assert_eq!(buffer.into_chunks(4)?.len(), 1 << 20);
    allow_growth(None);
    Ok(())
}

#[test]
fn shared_threads_do_not_inherit_the_first_caller_s_core_or_policy() {
    if !isolated() {
        return;
    }
    let settings_of = |task: &std::path::Path| {
        let status = fs::read_to_string(task.join("status")).unwrap();
        let id = field(&status, "Pid").parse().unwrap();
        // SAFETY: the call takes no pointer.
        let policy = unsafe { libc::sched_getscheduler(id) };
        (field(&status, "Name"), (field(&status, "Cpus_allowed_list"), policy))
    };
    let (_, at_start) = settings_of("/proc/thread-self".as_ref());
    let cores = thread::available_parallelism().unwrap().get();
    confine_this_thread();
    let (_, confined) = settings_of("/proc/thread-self".as_ref());
    assert_ne!(confined, at_start);

    let stream = cpu_stream();
    let large = stream.scope(async { Buffer::full(1 << 22, 7u8)?.to_vec().await });
    assert_eq!(futures::executor::block_on(large).unwrap()[0], 7);
    assert_eq!(settings_of("/proc/thread-self".as_ref()).1, confined);
    let shared = || {
        let tasks =
            fs::read_dir("/proc/self/task").unwrap().map(|it| settings_of(&it.unwrap().path()));
        Vec::from_iter(tasks.filter(|(name, _)| name.starts_with("gpu-")))
    };
    // A thread names itself, and sets its policy, once it runs.
    let is_right = |all: Vec<(String, _)>| {
        let count = |wanted: &str| all.iter().filter(|(name, _)| name == wanted).count();
        (count("gpu-reactor"), count("gpu-worker")) == (1, cores)
            && all.iter().all(|(_, settings)| *settings == at_start)
    };
    let start = std::time::Instant::now();
    while !is_right(shared()) {
        assert!(start.elapsed() < PATIENCE, "{:?}", shared());
        thread::sleep(Duration::from_millis(1));
    }
}

/// Pins this thread to the core that it is on, and makes it a batch thread.
fn confine_this_thread() {
    // SAFETY: both structures hold only integers.
    let (mut cores, priority): (libc::cpu_set_t, libc::sched_param) = unsafe { std::mem::zeroed() };
    // SAFETY: the call takes no arguments.
    let core = unsafe { libc::sched_getcpu() } as usize;
    // SAFETY: the function checks the core's number against the size of the set.
    unsafe { libc::CPU_SET(core, &mut cores) };
    // SAFETY: the pointer is to a local of the size given.
    assert_eq!(unsafe { libc::sched_setaffinity(0, size_of_val(&cores), &cores) }, 0);
    // SAFETY: the pointer is to a local.
    assert_eq!(unsafe { libc::sched_setscheduler(0, libc::SCHED_BATCH, &priority) }, 0);
}
