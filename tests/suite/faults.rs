//! A fault reaches every waiter, and nobody else.

use gpu_futures::testing::{Gate, fault};
use gpu_futures::{Buffer, Device, Error, Kernel, LaunchConfig, PinnedBuffer, Stream};

use crate::support::{
    MODES, PATIENCE, Rig, assert_fault, cpu_stream, isolated, poll_once, with_cuda,
};

#[tokio::test]
async fn a_kernel_s_panic_fails_what_follows_it_in_every_mode() {
    let device = Device::open("cpu:6").unwrap();
    let kernel =
        Kernel::builder("bad").cpu(|n: u32| panic!("bad {n}")).load(&device).await.unwrap();
    for mode in MODES {
        let stream = Stream::builder(&device).wait_mode(mode).build().unwrap();
        let (gate, before) = (Gate::hold(&stream).unwrap(), stream.completed());
        // SAFETY: a CPU body.
        let launch = stream
            .in_scope(|| unsafe { kernel.launch(LaunchConfig::for_len(1), (7u32,)) })
            .unwrap();
        let _never_opened = Gate::hold(&stream).unwrap();
        let behind_a_gate = tokio::spawn(stream.record_event().unwrap());
        tokio::task::yield_now().await;
        gate.open();

        assert_fault(launch.await, "bad 7");
        assert_fault(behind_a_gate.await.unwrap(), "bad 7");
        assert_fault(stream.query(), "bad 7");
        assert_fault(stream.synchronize(), "bad 7");
        assert_eq!(before.await, Ok(()));
    }
    cpu_stream(6).launch_host(|| ()).unwrap().await.unwrap();
}

#[tokio::test]
async fn a_fault_spreads_along_waits_and_buffers() {
    let rig = Rig::new().await;
    let (source, [near, far, reader, bystander]) = (cpu_stream(6), rig.streams());
    let gate = Gate::hold(&source).unwrap();
    fault(&source).unwrap();
    near.wait_stream(&source).unwrap();
    far.wait_stream(&near).unwrap();
    let (ran, answer) = tokio::sync::oneshot::channel();
    near.launch_host(|| ran.send(()).unwrap()).unwrap();
    let tainted = far.in_scope(|| Buffer::full(4, 1u8)).unwrap();
    gate.open();

    assert_fault(far.completed().await, "injected");
    assert_fault(near.completed().await, "injected");
    assert_fault(reader.scope(tainted.to_vec()).await, "injected");
    assert!(answer.await.is_err(), "a host function behind a fault is dropped");
    drop(tainted);
    let reused = bystander.scope(async { Buffer::full(4, 2u8)?.to_vec().await });
    assert_eq!(reused.await, Ok(vec![2; 4]));
}

#[tokio::test]
async fn a_faulted_stream_skips_host_functions_and_still_releases() {
    let stream = cpu_stream(6);
    let _guard = stream.enter();
    let mut pinned = PinnedBuffer::<u8>::zeros(1).await.unwrap();
    fault(&stream).unwrap();
    let (ran, answer) = tokio::sync::oneshot::channel();
    let (kept, released) = tokio::sync::oneshot::channel::<()>();
    assert_fault(stream.launch_host(|| ran.send(()).unwrap()).unwrap().await, "injected");
    stream.keep_alive(kept).unwrap();
    pinned.fill(1).unwrap();
    assert_fault(pinned.read().await, "injected");
    assert_fault(Buffer::<u8>::zeros(0).unwrap().to_vec().await, "injected");
    answer.await.unwrap_err();
    tokio::time::timeout(PATIENCE, released).await.unwrap().unwrap_err();
}

#[tokio::test]
async fn memory_is_not_reused_under_work_that_a_faulted_stream_waited_for() {
    let (slow, faulted, next) = (cpu_stream(7), cpu_stream(7), cpu_stream(7));
    fault(&faulted).unwrap();
    let gate = Gate::hold(&slow).unwrap();
    let mut buffer = slow.in_scope(|| Buffer::full(77_777, 1u8)).unwrap();
    assert_fault(faulted.in_scope(|| buffer.fill(2)).unwrap().await, "injected");
    drop(buffer);
    let fresh = next.in_scope(|| Buffer::full(77_777, 3u8)).unwrap();
    next.await.unwrap();
    gate.open();
    slow.await.unwrap();
    assert_eq!(cpu_stream(7).scope(fresh.to_vec()).await.unwrap(), [3; 77_777]);
}

#[tokio::test]
async fn a_trap_on_a_gpu_reaches_every_waiter() {
    let rig = Rig::new().await;
    if rig.skips_without_gpu() || !isolated() {
        return;
    }
    assert!(matches!(fault(&rig.stream()), Err(Error::Unsupported { .. })));
    let source = r#"
        #ifdef __HIP__
        #define __trap __builtin_trap
        #endif
        extern "C" __global__ void bad() { __trap(); }"#;
    let kernel = with_cuda(Kernel::builder("bad"), source).load(&rig.device).await.unwrap();
    let (stream, buffer) = (rig.stream(), Buffer::<u8>::zeros(1).unwrap());
    let gate = Gate::hold(&stream).unwrap();
    // SAFETY: the kernel touches no memory.
    stream.in_scope(|| unsafe { kernel.launch(LaunchConfig::new([1; 3], [1; 3]), ()) }).unwrap();
    let mut waiters = MODES.map(|mode| {
        let event = gpu_futures::Event::builder().wait_mode(mode).build();
        event.record_on(&stream).unwrap();
        event
    });
    // A CPU stream and this one wait for each other in turn, and neither may stay stuck.
    let cpu = cpu_stream(1);
    cpu.wait_stream(&stream).unwrap();
    stream.wait_stream(&cpu).unwrap();
    let (kept, released) = tokio::sync::oneshot::channel::<()>();
    stream.keep_alive(kept).unwrap();
    assert!(waiters.iter_mut().all(|waiter| poll_once(waiter).is_pending()));
    gate.open();
    for waiter in waiters {
        assert!(matches!(waiter.await, Err(Error::DeviceLost { code: Some(_), .. })));
    }
    assert_fault(tokio::time::timeout(PATIENCE, cpu.completed()).await.unwrap(), "lost");
    tokio::time::timeout(PATIENCE, released).await.unwrap().unwrap_err();
    assert!(matches!(buffer.to_vec().await, Err(Error::DeviceLost { .. })));
    assert!(matches!(Stream::new(&rig.device), Err(Error::DeviceLost { .. })));
    assert!(matches!(stream.clear_fault(), Err(Error::DeviceLost { .. })));
}
