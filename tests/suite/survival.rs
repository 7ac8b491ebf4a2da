//! Nothing takes the process or the reactor down.

use std::cell::RefCell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, RwLock, mpsc};
use std::task::{Context, Wake, Waker};

use gpu_futures::testing::Gate;
use gpu_futures::{Buffer, Device, Error, Kernel, Stream, StreamPool, WaitMode};

use crate::backends::polled_device;
use crate::support::{PATIENCE, Rig, cpu_stream, eventually, isolated};

/// Panics when a thread of the crate's wakes it, with a payload whose destructor does the same, and so on.
struct Bomb(Arc<AtomicUsize>);

struct Payload;

impl Drop for Payload {
    fn drop(&mut self) {
        std::panic::resume_unwind(Box::new(Payload));
    }
}

impl Wake for Bomb {
    fn wake(self: Arc<Self>) {
        if std::thread::current().name().is_some_and(|name| name.starts_with("gpu-")) {
            self.0.fetch_add(1, SeqCst);
            drop(Payload);
        }
    }
}

#[tokio::test]
async fn a_waker_or_destructor_that_panics_strands_nobody() {
    let (rig, polled) = (Rig::new().await, polled_device());
    for device in [&rig.device, &polled] {
        let builder = Stream::builder(device).wait_mode(WaitMode::Poll);
        let pool = StreamPool::new(builder, 1).unwrap();
        let lease = pool.lease().await.unwrap();
        let (stream, guard) = (lease.clone(), lease.enter());
        let buffer = Buffer::full(2, 7u8).unwrap();
        // Warm, so that the download needs no helper thread before it is queued.
        buffer.to_vec().await.unwrap();
        let gate = Gate::hold(&stream).unwrap();
        stream.keep_alive(Payload).unwrap();
        drop((guard, lease));

        let wakes = Arc::new(AtomicUsize::new(0));
        let waker = Waker::from(Arc::new(Bomb(Arc::clone(&wakes))));
        let cx = &mut Context::from_waker(&waker);
        let (mut leasing, mut waiting) = (Box::pin(pool.lease()), Box::pin(stream.completed()));
        let mut download = Box::pin(stream.scope(buffer.to_vec()));
        assert!(leasing.as_mut().poll(cx).is_pending() && waiting.as_mut().poll(cx).is_pending());
        assert!(download.as_mut().poll(cx).is_pending());
        gate.open();
        eventually("the wakers have panicked", || wakes.load(SeqCst) >= 2).await;

        // Nobody polls for this, so only a live reactor can release it.
        let (gate, (kept, released)) = (Gate::hold(&stream).unwrap(), mpsc::channel::<()>());
        stream.keep_alive(kept).unwrap();
        gate.open();
        assert_eq!(released.recv_timeout(PATIENCE), Err(mpsc::RecvTimeoutError::Disconnected));
        assert_eq!(*leasing.await.unwrap(), stream);
        assert_eq!((waiting.await, download.await), (Ok(()), Ok(vec![7, 7])));
    }
}

#[cfg(unix)]
#[test]
fn a_forked_child_gets_an_error_at_once() {
    use futures::executor::block_on;

    if !isolated() {
        return;
    }
    let rig = Rig::blocking();
    let (stream, pool) = (rig.stream(), StreamPool::new(Stream::builder(&rig.device), 1).unwrap());
    let buffer = stream.in_scope(|| Buffer::<u8>::zeros(1)).unwrap();
    let (_lease, gate) = (block_on(pool.lease()).unwrap(), Gate::hold(&stream).unwrap());
    let mut pending = stream.completed();
    assert!(crate::support::poll_once(&mut pending).is_pending());

    // SAFETY: the child only allocates, which the C library allows, and then exits.
    let child = unsafe { libc::fork() };
    if child == 0 {
        // SAFETY: it takes a number.
        unsafe { libc::alarm(PATIENCE.as_secs() as u32) };
        let results = [
            block_on(pending),
            stream.synchronize(),
            rig.device.synchronize(),
            stream.launch_host(|| ()).map(drop),
            block_on(buffer.to_vec()).map(drop),
            block_on(pool.lease()).map(drop),
            block_on(Kernel::builder("k").cpu(|| ()).load(&rig.device)).map(drop),
            block_on(rig.device.trim()),
            Device::open("cpu:3").map(drop),
        ];
        let is_told = |result: &Result<(), Error>| matches!(result, Err(Error::DeviceLost { message, .. }) if message.contains("forked"));
        let first_wrong = results.iter().position(|result| !is_told(result));
        drop((buffer, stream));
        // SAFETY: it takes a number.
        unsafe { libc::_exit(first_wrong.map_or(0, |index| index as i32 + 1)) };
    }
    let mut status = -1;
    // SAFETY: the pointer is to a local.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    gate.open();
    assert_eq!(block_on(pending), Ok(()));
}

#[test]
fn a_capture_works_in_the_destructor_of_a_thread_local() {
    struct AtExit(Box<dyn Fn()>);

    impl Drop for AtExit {
        fn drop(&mut self) {
            (self.0)();
        }
    }

    thread_local!(static SLOT: RefCell<Option<AtExit>> = const { RefCell::new(None) });

    let rig = Rig::blocking();
    let (stream, (sender, answers)) = (rig.stream(), mpsc::channel());
    let replay = move || {
        let answer = stream.in_scope(|| {
            let mut buffer = Buffer::<u8>::zeros(2)?;
            let graph = stream.capture(|| buffer.fill(7).map(drop))?;
            graph.launch()?.synchronize()?;
            Ok::<_, Error>((graph.len(), buffer))
        });
        sender.send(answer).unwrap();
    };
    let thread = std::thread::spawn(move || {
        // Destructors run in the reverse order of first use, so the crate's come before this one.
        SLOT.set(Some(AtExit(Box::new(replay.clone()))));
        replay();
    });
    thread.join().unwrap();
    for answer in [(); 2].map(|()| answers.recv().unwrap()) {
        let (nodes, buffer) = answer.unwrap();
        assert_eq!((nodes, futures::executor::block_on(buffer.to_vec())), (1, Ok(vec![7, 7])));
    }
}

#[tokio::test]
async fn slow_jobs_past_the_cap_wait_their_turn() {
    if !isolated() {
        return;
    }
    let (running, turnstile) = (Arc::new(AtomicUsize::new(0)), Arc::new(RwLock::new(())));
    let jobs = {
        let _closed = turnstile.write().unwrap();
        let job = |_| {
            let (running, turnstile) = (Arc::clone(&running), Arc::clone(&turnstile));
            let block = move || {
                running.fetch_add(1, SeqCst);
                drop(turnstile.read());
            };
            cpu_stream(0).launch_host(block).unwrap()
        };
        let jobs: Vec<_> = (0..600).map(job).collect();
        let start = std::time::Instant::now();
        while running.load(SeqCst) < 256 && start.elapsed() < PATIENCE {
            std::thread::yield_now();
        }
        // The crate's own jobs have threads of their own.
        let (kernel, device) = (Kernel::builder("k").cpu(|| ()), Device::open("cpu").unwrap());
        (0..20).for_each(|_| drop(futures::executor::block_on(kernel.load(&device)).unwrap()));
        assert_eq!(running.load(SeqCst), 256);
        jobs
    };
    futures::future::try_join_all(jobs).await.unwrap();
    assert_eq!(running.load(SeqCst), 600);
}
