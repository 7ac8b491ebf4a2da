//! Streams, events, holds and timing.

use std::sync::mpsc;

use tokio::sync::oneshot;

use super::{assert_contents, assert_held, checks, cpu_stream, new_stream, two_streams};
use crate::testing::{Gate, fault};
use crate::{
    Buffer, Device, Error, Event, Priority, Result, Stream, WaitMode, current_device,
    current_stream, set_stream,
};

checks! {
    required: [
        // This check runs first, since a stream that a later check faults would fail the whole
        // device's completion.
        a_device_covers_its_dropped_streams,
        nothing_queued_is_complete,
        streams_and_events_know_their_device,
        guards_and_setters_steer_work,
        every_wait_mode_ends,
        a_completion_covers_no_later_work,
        a_held_stream_holds_up_no_other,
        host_functions_run_in_order,
        streams_wait_for_streams_of_any_device,
        a_fault_passes_to_streams_that_wait,
        values_are_dropped_with_nobody_waiting,
        a_long_queue_drains,
    ],
    optional: [events_keep_time],
}

async fn nothing_queued_is_complete(device: &Device) -> Result<()> {
    let stream = new_stream(device)?;
    let event = Event::new();
    assert!(stream.query()? && event.query()?);
    stream.synchronize()?;
    stream.wait_event(&event)?;
    event.record_on(&stream)?;
    event.synchronize()?;
    assert!(event.query()?);
    Ok(())
}

async fn streams_and_events_know_their_device(device: &Device) -> Result<()> {
    let urgent = Stream::builder(device).priority(Priority::High).build()?;
    assert!(urgent != new_stream(device)? && urgent != device.default_stream());
    assert!(urgent.to_string().starts_with(&device.to_string()));
    assert_eq!((urgent.device(), urgent.record_event()?.device()), (device, Some(device)));
    for stream in [urgent, device.default_stream()] {
        assert_eq!(stream.scope(async { Buffer::full(2, 5u8)?.to_vec().await }).await?, [5, 5]);
    }
    Ok(())
}

async fn guards_and_setters_steer_work(device: &Device) -> Result<()> {
    let outer = current_stream()?;
    let inner = new_stream(device)?;
    let gate = Gate::hold(&inner)?;
    let event = Event::new();
    let buffer = {
        let _guard = inner.enter();
        let buffer = Buffer::full(1, 3u32)?;
        event.record()?;
        buffer
    };
    assert_eq!((buffer.device(), &current_device()?), (device, device));
    assert_eq!((set_stream(&inner)?, set_stream(&outer)?), (outer.clone(), inner));
    outer.await?;
    assert_held(&event.completed());
    gate.open();
    event.await
}

async fn every_wait_mode_ends(device: &Device) -> Result<()> {
    for mode in [WaitMode::Adaptive, WaitMode::Spin, WaitMode::Poll, WaitMode::Callback] {
        let stream = Stream::builder(device).wait_mode(mode).build()?;
        let gate = Gate::hold(&stream)?;
        let mut buffer = stream.in_scope(|| Buffer::<u8>::zeros(1))?;
        // `try_join3` polls in order, so both waits start before the gate opens.
        let open = async {
            gate.open();
            Ok(())
        };
        futures_util::future::try_join3(stream.completed(), stream.record_event()?, open).await?;
        for value in 0..20 {
            stream.in_scope(|| buffer.fill(value))?.await?;
        }
    }
    Ok(())
}

async fn a_completion_covers_no_later_work(device: &Device) -> Result<()> {
    let stream = new_stream(device)?;
    let first = Gate::hold(&stream)?;
    let before = stream.completed();
    let second = Gate::hold(&stream)?;
    let after = stream.completed();
    let third = Gate::hold(&stream)?;
    third.open();
    assert_held(&before);
    first.open();
    before.await?;
    assert_held(&after);
    assert_held(&stream.completed());
    second.open();
    stream.await
}

async fn a_held_stream_holds_up_no_other(device: &Device) -> Result<()> {
    let held = new_stream(device)?;
    let _gate = Gate::hold(&held)?;
    let _stuck = held.in_scope(|| Buffer::<u8>::zeros(1))?;
    assert_eq!(Buffer::from_slice(&[1u8, 2]).await?.to_vec().await?, [1, 2]);
    assert_held(&held.completed());
    Ok(())
}

async fn host_functions_run_in_order(device: &Device) -> Result<()> {
    let stream = new_stream(device)?;
    let (sender, order) = mpsc::channel();
    for number in 0..20 {
        let sender = sender.clone();
        stream.launch_host(move || _ = sender.send(number))?;
    }
    // Unlike `panic!`, this prints nothing.
    let failed = stream.launch_host(|| std::panic::resume_unwind(Box::new("on purpose")))?;
    stream.launch_host(move || _ = sender.send(20))?.await?;
    assert!(matches!(failed.await, Err(Error::HostPanic { .. })));
    assert_eq!(Vec::from_iter(order.try_iter()), Vec::from_iter(0..=20));
    Ok(())
}

async fn streams_wait_for_streams_of_any_device(device: &Device) -> Result<()> {
    let (a, b) = two_streams(device)?;
    let cpu = cpu_stream()?;
    for (first, second) in [(&a, &b), (&a, &cpu), (&cpu, &a)] {
        for by_event in [true, false] {
            let gate = Gate::hold(first)?;
            if by_event {
                second.wait_event(&first.record_event()?)?
            } else {
                second.wait_stream(first)?
            }
            assert_held(&second.completed());
            gate.open();
            second.await?;
        }
    }
    Ok(())
}

async fn a_fault_passes_to_streams_that_wait(device: &Device) -> Result<()> {
    let (first, second) = two_streams(device)?;
    let cpu = cpu_stream()?;
    let gate = Gate::hold(&cpu)?;
    fault(&cpu)?;
    first.wait_stream(&cpu)?;
    second.wait_stream(&first)?;
    drop(second.in_scope(|| Buffer::full(64, 1u8))?);
    gate.open();
    assert!(matches!(second.completed().await, Err(Error::Fault { .. })));
    // Failed work must pass too, or its memory would never be free.
    let (value, dropped) = oneshot::channel::<()>();
    second.keep_alive(value)?;
    let _ = dropped.await;
    assert_contents(&Buffer::full(64, 2u8)?, &[2; 64]).await
}

async fn a_device_covers_its_dropped_streams(device: &Device) -> Result<()> {
    // Skip the check if the caller has faulted a stream, since the device's completion then fails
    // whichever other streams it covers.
    if device.completed().await.is_err() {
        return Ok(());
    }
    let stream = new_stream(device)?;
    let gate = Gate::hold(&stream)?;
    let end = stream.completed();
    drop(stream);
    let all = device.completed();
    assert_held(&all);
    gate.open();
    all.await.map(|()| assert_eq!(end.query(), Ok(true)))
}

async fn values_are_dropped_with_nobody_waiting(device: &Device) -> Result<()> {
    let stream = new_stream(device)?;
    let (value, mut dropped) = oneshot::channel::<()>();
    let gate = Gate::hold(&stream)?;
    stream.keep_alive(value)?;
    assert_held(&stream.completed());
    assert_eq!(dropped.try_recv(), Err(oneshot::error::TryRecvError::Empty));
    gate.open();
    let _ = dropped.await;
    Ok(())
}

async fn a_long_queue_drains(_: &Device) -> Result<()> {
    const COUNT: u32 = 3000;
    let stream = current_stream()?;
    let mut buffer = Buffer::zeros(COUNT as usize)?;
    for index in 0..COUNT {
        stream.ready().await?;
        buffer.view_mut(index as usize..)?.fill(index)?;
    }
    assert_contents(&buffer, &Vec::from_iter(0..COUNT)).await
}

async fn events_keep_time(device: &Device) -> Result<()> {
    let (stream, other) = two_streams(device)?;
    let sleeping = Event::builder().timing(true).wait_mode(WaitMode::Callback).build();
    let start = Event::timed();
    let stop = sleeping;
    start.record_on(&stream)?;
    start.completed().await?;
    let gate = Gate::hold(&other)?;
    stop.record_on(&other)?;
    assert_held(&stop.completed());
    assert_eq!(start.elapsed_ms(&stop), Err(Error::NotReady));
    assert_eq!(stop.elapsed_ms(&stop), Err(Error::NotReady));
    assert_eq!(stop.elapsed_ms(&Event::timed()), Err(Error::NotRecorded));
    assert_eq!(stop.elapsed_ms(&Event::new()), Err(Error::TimingDisabled));
    gate.open();

    let elapsed = start.await_elapsed_ms(&stop).await?;
    assert!(elapsed > 5.0, "a hold of at least 10 ms was timed as {elapsed}");
    assert_eq!((stop.elapsed_ms(&start)?, stop.elapsed_ms(&stop)?), (-elapsed, 0.0));
    Ok(())
}
