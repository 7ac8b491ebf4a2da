//! Sticky faults, lost callbacks, and the end of the process.

use std::sync::Arc;
use std::task::Poll;

use futures::FutureExt;
use gpu_futures::testing::Gate;
use gpu_futures::{
    Buffer, Completion, Device, Error, Kernel, LaunchConfig, PinnedBuffer, Result, Stream,
    WaitMode, cuda,
};

use crate::stand_in;
use crate::support::*;

fn launch_trap(trap: &Kernel, stream: &Stream) -> Completion {
    // SAFETY: the kernel touches no memory.
    stream.in_scope(|| unsafe { trap.launch(LaunchConfig::for_len(1), ()) }).unwrap()
}

#[track_caller]
fn assert_lost<T>(what: &str, result: Result<T>) {
    let error = result.err();
    assert!(matches!(error, Some(Error::DeviceLost { code: Some(719), .. })), "{what}: {error:?}");
}

/// Starts a task that awaits `future`, which must be pending.
fn waiter<T: Send + 'static>(
    future: impl Future<Output = Result<T>> + Send + 'static,
) -> tokio::task::JoinHandle<Result<()>> {
    let mut future = future.map(|result| result.map(drop)).boxed();
    assert!(poll_once(&mut future).is_pending());
    tokio::spawn(future)
}

#[test]
fn a_trap_reaches_every_waiter_in_every_mode() {
    stand_in::run_each(&MODES, async |mode| {
        let (trap, other_gpu) = (kernel("trap").await, Device::open("cuda:1").unwrap());
        let [stream, behind, held] = [mode; 3].map(stream_in);
        let buffer = stream.in_scope(|| Buffer::<u8>::zeros(100)).unwrap();
        let (gate, _never_opened) = (Gate::hold(&stream).unwrap(), Gate::hold(&held).unwrap());
        let launch = launch_trap(&trap, &stream);
        let host = stream.launch_host(|| std::process::abort()).unwrap();
        behind.wait_stream(&stream).unwrap();
        let kept = Arc::new(());
        held.keep_alive(Arc::clone(&kept)).unwrap();

        let blocking = stream.completed();
        let waiters = [
            ("the launch", waiter(launch.clone())),
            ("its second waiter", waiter(launch)),
            ("a host function", waiter(host)),
            ("an event", waiter(stream.record_event().unwrap())),
            ("a download", waiter(stream.scope(async move { buffer.to_vec().await }))),
            ("a stream behind it", waiter(behind.completed())),
            ("a held stream", waiter(held.completed())),
            ("the device", waiter(gpu().completed())),
            ("a thread", tokio::task::spawn_blocking(move || blocking.synchronize())),
        ];
        let elsewhere = [Device::open("cpu").unwrap(), other_gpu].map(|device| {
            let follower = Stream::builder(&device).wait_mode(mode).build().unwrap();
            follower.wait_stream(&stream).unwrap();
            (device, waiter(follower.completed()))
        });
        gate.open();

        for (what, waiter) in waiters {
            assert_lost(what, waiter.await.unwrap());
        }
        for (device, waiter) in elsewhere {
            let error = waiter.await.unwrap().unwrap_err();
            assert!(matches!(error, Error::Fault { .. }) && error.to_string().contains("719"));
            let download = async { Buffer::full(2, 7u8)?.to_vec().await };
            assert_eq!(Stream::new(&device).unwrap().scope(download).await, Ok(vec![7, 7]));
        }
        eventually("the kept value is dropped", || Arc::strong_count(&kept) == 1).await;
    });
}

#[test]
fn a_lone_waiter_learns_of_a_trap_on_another_stream() {
    stand_in::run_each(&MODES, async |mode| {
        let (trap, [faulty], held) = (kernel("trap").await, streams(), stream_in(mode));
        let _never_opened = Gate::hold(&held).unwrap();
        let waiter = waiter(held.completed());
        launch_trap(&trap, &faulty);
        assert_lost("the held stream", waiter.await.unwrap());
    });
}

#[test]
fn a_trap_reaches_those_who_await_cudarc_s_types() {
    use cuda::CompletedExt;
    stand_in::run(async {
        let trap = kernel("trap").await;
        let theirs = cudarc::driver::CudaContext::new(0).unwrap().new_stream().unwrap();
        let stream = cuda::adopt_stream(&theirs).unwrap();
        let gate = Gate::hold(&stream).unwrap();
        launch_trap(&trap, &stream);
        let [owned, lent] = [(); 2].map(|()| theirs.record_event(None).unwrap());
        let waiters = [
            waiter(theirs.completed()),
            waiter(cuda::event_completed(owned)),
            waiter(async move { lent.completed().await }),
        ];
        gate.open();
        for waiter in waiters {
            assert_lost("a waiter", waiter.await.unwrap());
        }
    });
}

#[test]
fn waits_end_even_if_callbacks_never_fire() {
    stand_in::run(async {
        let (trap, stream) = (kernel("trap").await, stream_in(WaitMode::Callback));
        stand_in::mute_callbacks();
        let gate = Gate::hold(&stream).unwrap();
        let healthy = waiter(stream.completed());
        gate.open();
        assert_eq!(healthy.await.unwrap(), Ok(()));

        let gate = Gate::hold(&stream).unwrap();
        let faulty = waiter(launch_trap(&trap, &stream));
        gate.open();
        assert_lost("the launch", faulty.await.unwrap());
        assert!(stand_in::calls("cuStreamAddCallback") >= 2);
    });
}

#[test]
fn after_a_fault_calls_fail_and_drops_are_clean() {
    stand_in::run(async {
        abort_on_panic();
        let (trap, [stream, idle]) = (kernel("trap").await, streams());
        let guard = stream.enter();
        let mut buffer = Buffer::<i32>::zeros(100).unwrap();
        let pinned = PinnedBuffer::<i32>::zeros(100).await.unwrap();
        let graph = stream.capture(|| buffer.fill(1).map(drop)).unwrap();
        let mut earlier = stream.completed();
        earlier.clone().await.unwrap();
        let gate = Gate::hold(&idle).unwrap();
        assert_lost("the launch", launch_trap(&trap, &stream).await);

        assert_eq!(poll_once(&mut earlier), Poll::Ready(Ok(())), "a result has changed");
        assert_lost("a fill", buffer.fill(2));
        assert_lost("a copy", buffer.copy_from(&pinned));
        assert_lost("a download", buffer.to_vec().await);
        assert_lost("an allocation", Buffer::<u8>::zeros(1 << 20));
        assert_lost("a replay", graph.launch());
        assert_lost("a new stream", Stream::new(&gpu()));
        assert_lost("a query", gpu().default_stream().query());
        assert_lost("a load", Kernel::builder("add").cuda(KERNELS).load(&gpu()).await);
        drop((guard, gate, graph, trap, pinned, buffer, stream, idle));
        assert_lost("a trim", gpu().trim().await);
        assert_eq!(gpu().memory_stats().in_use + gpu().pinned_stats().in_use, 0);
    });
}

/// The stand-in aborts if a stream is still held at exit.
#[test]
fn exiting_with_held_streams_and_waiters_is_clean() {
    stand_in::run_each(&[true, false], async |returns| {
        abort_on_panic();
        let ([gated, hosting, bridged], cpu) = (streams(), Device::open("cpu").unwrap());
        std::mem::forget(Gate::hold(&gated).unwrap());
        gated.in_scope(|| Buffer::full(1 << 20, 1u8)).unwrap();
        let park = || loop {
            std::thread::park()
        };
        hosting.launch_host(park).unwrap();
        std::mem::forget(Gate::hold(&cpu.default_stream()).unwrap());
        bridged.wait_stream(&cpu.default_stream()).unwrap();
        for stream in [gated, hosting, bridged] {
            waiter(stream.completed());
        }
        if !returns {
            std::process::exit(0);
        }
    });
}

#[test]
fn a_loss_is_noticed_though_nobody_awaits_the_work() {
    stand_in::run_each(&[false, true], async |is_foreign| {
        let (trap, other_gpu) = (kernel("trap").await, Device::open("cuda:1").unwrap());
        let [first, second] = [(); 2].map(|()| waiter(gpu().lost().map(Err::<(), _>)));
        let mut other = other_gpu.lost().boxed();
        assert!(poll_once(&mut other).is_pending());
        if is_foreign {
            let context = cudarc::driver::CudaContext::new(0).unwrap();
            let ptx = ".version 7.0\n.target sm_52\n.address_size 64\n.entry fail() { trap; }";
            let fail = context.load_module(ptx.into()).unwrap().load_function("fail").unwrap();
            let config = cudarc::driver::LaunchConfig::for_num_elems(1);
            // SAFETY: the kernel touches no memory.
            unsafe { context.default_stream().launch_builder(&fail).launch(config) }.unwrap();
            std::mem::forget(fail);
        } else {
            drop(launch_trap(&trap, &streams::<1>()[0]));
        }
        assert_lost("the first waiter", first.await.unwrap());
        assert_lost("the second waiter", second.await.unwrap());
        assert_lost("a later waiter", Err::<(), _>(gpu().lost().now_or_never().unwrap()));
        assert!(poll_once(&mut other).is_pending());
    });
}

#[test]
fn the_checks_for_a_loss_end_with_the_wait() {
    let is_watched = || {
        let names = std::fs::read_dir("/proc/self/task").unwrap().flatten();
        let mut names = names.filter_map(|task| std::fs::read(task.path().join("comm")).ok());
        names.any(|name| name == b"gpu-watcher\n")
    };
    stand_in::run(async {
        let mut lost = gpu().lost().boxed();
        assert!(poll_once(&mut lost).is_pending());
        eventually("the checks start", is_watched).await;
        drop(lost);
        eventually("the checks end", || !is_watched()).await;
    });
}
