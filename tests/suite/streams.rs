//! Devices, streams and events, as people from other frameworks expect them.

use std::collections::HashSet;
use std::sync::mpsc;
use std::task::Poll;

use gpu_futures::testing::Gate;
use gpu_futures::{Buffer, Device, Error, Event, Priority, Stream, WaitMode, current_device};

use crate::support::{PATIENCE, Rig, cpu_stream, isolated, isolated_with, poll_once};

#[test]
fn device_names_ignore_case_and_spaces() {
    let device = Device::open("cpu:1").unwrap();
    for name in ["CPU:1", "  cpu:1\r\n", "Cpu : 1"] {
        assert_eq!(name.parse::<Device>().unwrap(), device);
    }
    assert_eq!(Device::open("cpu").unwrap().to_string(), "cpu:0");
    assert_ne!(Device::open("cpu").unwrap(), device);
    assert_eq!(Device::open("GPU").ok(), Device::open("cuda:0").ok());
}

#[test]
fn unknown_devices_are_errors_that_list_the_known() {
    for name in ["invalid_device:0", "xpu:0", "", "cpu:", "cpu:-1", "cpu:one", "cpu:0:0"] {
        let error = Device::open(name).unwrap_err();
        assert!(matches!(error, Error::UnknownDevice { .. }), "{name:?}: {error}");
        assert!(error.to_string().contains("cpu, cuda"), "{error}");
    }
    assert!(Device::open("cpu:7").is_ok());
    assert!(Device::open("cpu:8").unwrap_err().to_string().contains("cpu:0 to cpu:7"));
    assert!(Device::open("cuda:4096").is_err());
}

#[test]
fn the_environment_picks_the_best_device() {
    if isolated_with(&[("GPU_FUTURES_DEVICE", " CPU:3 ")]) {
        assert_eq!(Device::best().unwrap().to_string(), "cpu:3");
        assert_eq!(current_device().unwrap().to_string(), "cpu:3");
    }
}

#[test]
fn a_bad_default_device_matters_only_to_those_who_use_it() {
    if isolated_with(&[("GPU_FUTURES_DEVICE", "tpu")]) {
        assert!(matches!(Buffer::<u8>::zeros(1), Err(Error::UnknownDevice { .. })));
        assert!(cpu_stream(0).in_scope(|| Buffer::<u8>::zeros(1)).is_ok());
        gpu_futures::set_default_device(&Device::open("cpu:2").unwrap());
        assert_eq!(current_device().unwrap().to_string(), "cpu:2");
    }
}

#[tokio::test]
async fn streams_have_identity_and_settings() {
    let rig = Rig::new().await;
    let builder = Stream::builder(&rig.device).priority(Priority::High).name("urgent");
    let (a, b) = (rig.stream(), builder.wait_mode(WaitMode::Poll).build().unwrap());
    assert_ne!(a, b);
    assert_eq!(HashSet::from([a.clone(), a.clone(), b.clone()]).len(), 2);
    assert_eq!(rig.device.default_stream(), rig.device.default_stream());
    assert_eq!(b.to_string(), format!("{}/urgent", rig.device));
    assert_eq!(
        (b.device(), b.priority(), b.wait_mode()),
        (&rig.device, Priority::High, WaitMode::Poll)
    );
}

#[tokio::test]
async fn nothing_queued_is_complete() {
    let rig = Rig::new().await;
    let stream = rig.stream();
    let sleeping = Event::builder().timing(true).wait_mode(WaitMode::Callback).build();
    assert_eq!((stream.query(), stream.synchronize()), (Ok(true), Ok(())));
    for event in [Event::new(), Event::timed(), sleeping] {
        assert_eq!((event.device(), event.query(), event.synchronize()), (None, Ok(true), Ok(())));
        stream.wait_event(&event).unwrap();
        event.record_on(&stream).unwrap();
        event.synchronize().unwrap();
        assert_eq!((event.device(), event.query()), (Some(&rig.device), Ok(true)));
    }
}

#[tokio::test]
async fn record_uses_the_current_stream_and_never_moves_a_completion() {
    let rig = Rig::new().await;
    let ([held, free], event) = (rig.streams(), Event::new());
    let gate = Gate::hold(&held).unwrap();
    held.in_scope(|| event.record()).unwrap();
    let first = event.completed();
    free.in_scope(|| event.record()).unwrap();
    event.completed().await.unwrap();
    assert_eq!(first.query(), Ok(false));
    gate.open();
    first.await.unwrap();
}

#[tokio::test]
async fn a_polled_event_latches_until_its_own_handle_records() {
    let rig = Rig::new().await;
    let [held, free] = rig.streams();
    let _gate = Gate::hold(&held).unwrap();
    let mut event = held.record_event().unwrap();
    assert!(poll_once(&mut event).is_pending());

    event.clone().record_on(&free).unwrap();
    assert!(poll_once(&mut event).is_pending(), "a clone's record must not move the latch");
    assert_eq!(poll_once(&mut event.clone()), Poll::Ready(Ok(())));
    event.record_on(&free).unwrap();
    assert_eq!(poll_once(&mut event), Poll::Ready(Ok(())));
    event.clone().record_on(&held).unwrap();
    assert!(poll_once(&mut event).is_pending(), "a ready handle lets go");
}

#[tokio::test]
async fn an_event_stays_on_its_device() {
    let rig = Rig::new().await;
    let event = Event::builder().device(&rig.device).build();
    assert!(matches!(event.record_on(&cpu_stream(5)), Err(Error::DeviceMismatch { .. })));
    event.record_on(&rig.stream()).unwrap();
}

#[tokio::test]
async fn completed_covers_earlier_work_and_none_later() {
    let rig = Rig::new().await;
    let stream = rig.stream();
    let first = Gate::hold(&stream).unwrap();
    let before = stream.completed();
    let _second = Gate::hold(&stream).unwrap();
    assert_eq!(before.query(), Ok(false));
    first.open();
    before.await.unwrap();
    assert_eq!(stream.query(), Ok(false));
}

#[tokio::test]
async fn streams_wait_for_events_and_streams_on_any_device() {
    let rig = Rig::new().await;
    let pairs = [
        (rig.stream(), rig.stream()),
        (rig.stream(), cpu_stream(1)),
        (cpu_stream(1), rig.stream()),
    ];
    for (first, second) in pairs {
        for by_event in [true, false] {
            let (sender, order) = mpsc::channel();
            let gate = Gate::hold(&first).unwrap();
            let early = sender.clone();
            first.launch_host(move || early.send(1).unwrap()).unwrap();
            if by_event {
                second.wait_event(&first.record_event().unwrap()).unwrap()
            } else {
                second.wait_stream(&first).unwrap()
            }
            let late = second.launch_host(move || sender.send(2).unwrap()).unwrap();
            assert_eq!(late.query(), Ok(false));
            gate.open();
            late.await.unwrap();
            assert_eq!(order.try_iter().collect::<Vec<_>>(), [1, 2]);
        }
    }
}

#[tokio::test]
async fn a_device_covers_all_its_streams_even_dropped_ones() {
    let rig = Rig::new().await;
    if isolated() {
        let gate = Gate::hold(&rig.stream()).unwrap();
        let mut all = rig.device.completed();
        assert!(poll_once(&mut all).is_pending());
        assert_eq!(rig.device.query(), Ok(false));
        gate.open();
        all.await.unwrap();
        rig.device.synchronize().unwrap();
    }
}

#[tokio::test]
async fn a_blocked_stream_holds_up_no_other() {
    let rig = Rig::new().await;
    let [blocked, other] = rig.streams();
    let (sender, receiver) = mpsc::channel();
    let waiting = blocked.launch_host(move || receiver.recv_timeout(PATIENCE).unwrap()).unwrap();
    other.launch_host(move || sender.send(()).unwrap()).unwrap();
    waiting.await.unwrap();
}

#[tokio::test]
async fn many_cpu_streams_block_at_once() {
    let barrier = std::sync::Arc::new(std::sync::Barrier::new(100));
    let arrivals = (0..100).map(|_| {
        let barrier = barrier.clone();
        cpu_stream(0).launch_host(move || _ = barrier.wait()).unwrap()
    });
    tokio::time::timeout(PATIENCE, futures::future::try_join_all(arrivals)).await.unwrap().unwrap();
}

#[tokio::test]
async fn a_host_function_s_panic_fails_only_its_completion() {
    let rig = Rig::new().await;
    let stream = rig.stream();
    let failed = stream.launch_host(|| panic!("number {}", 7)).unwrap();
    stream.completed().await.unwrap();
    assert_eq!(failed.query(), Err(Error::HostPanic { message: "number 7".into() }));
    assert_eq!(failed.await, Err(Error::HostPanic { message: "number 7".into() }));
    stream.launch_host(|| ()).unwrap().await.unwrap();
}

#[tokio::test]
async fn keep_alive_drops_after_the_work_with_nobody_waiting() {
    let rig = Rig::new().await;
    let stream = rig.stream();
    let (value, mut dropped) = tokio::sync::oneshot::channel::<()>();
    let gate = Gate::hold(&stream).unwrap();
    stream.keep_alive(value).unwrap();
    drop(stream);
    rig.stream().launch_host(|| ()).unwrap().await.unwrap();
    assert!(poll_once(&mut dropped).is_pending());
    gate.open();
    tokio::time::timeout(PATIENCE, dropped).await.unwrap().unwrap_err();
}

#[tokio::test]
async fn ready_pushes_back_on_a_long_queue() {
    let rig = Rig::new().await;
    let stream = rig.stream();
    let _guard = stream.enter();
    let mut buffer = Buffer::<u32>::zeros(1).unwrap();
    let gate = Gate::hold(&stream).unwrap();
    let mut queued = 0;
    while poll_once(&mut Box::pin(stream.ready())).is_ready() {
        queued += 1;
        buffer.fill(queued).unwrap();
        assert!(queued < 700, "a CUDA queue would have too little room left");
    }
    assert!(queued > 200);
    gate.open();
    stream.ready().await.unwrap();
    assert_eq!(buffer.to_vec().await.unwrap(), [queued]);
}

#[tokio::test]
async fn a_device_s_completion_outlives_a_dropped_shared_stream() {
    let rig = Rig::new().await;
    if rig.skips_without_nvidia() || !isolated() {
        return;
    }
    let stream = rig.stream();
    gpu_futures::cuda::raw_stream(&stream).unwrap();
    let gate = Gate::hold(&stream).unwrap();
    let last = stream.completed();
    drop(stream);
    let all = rig.device.completed();
    gate.open();
    last.await.unwrap();
    tokio::time::timeout(PATIENCE, all).await.unwrap().unwrap();
}

#[tokio::test]
async fn one_poll_finds_that_many_streams_are_idle() {
    let device = Device::open("cpu:7").unwrap();
    if !isolated() {
        return;
    }
    let streams = [(); 100].map(|()| Stream::new(&device).unwrap());
    for stream in &streams {
        stream.launch_host(|| ()).unwrap().await.unwrap();
    }
    assert!(poll_once(&mut device.completed()).is_ready());
}
