//! The counters of streams and devices.

use std::time::{Duration, Instant};

use gpu_futures::testing::{self, Gate};
use gpu_futures::{Buffer, Device, Result, Stream, WaitMode, WorkStats};

use crate::support::{Rig, cpu_stream, eventually, isolated, poll_once};

#[tokio::test]
async fn a_held_stream_shows_its_work_its_age_and_its_waits() -> Result<()> {
    let rig = Rig::new().await;
    let stream = Stream::builder(&rig.device).name("counted").wait_mode(WaitMode::Spin).build()?;
    assert_eq!(stream.stats(), WorkStats::default());
    let (_guard, mut buffer) = (stream.enter(), Buffer::<u8>::zeros(1)?);
    buffer.fill(0)?.await?;
    let (before, start, gate) = (stream.stats(), Instant::now(), Gate::hold(&stream)?);
    let (held_at, held) = (Instant::now(), stream.stats());
    tokio::time::sleep(Duration::from_millis(5)).await;
    buffer.fill(1)?;
    let mut filled = buffer.fill(2)?;
    assert!(poll_once(&mut filled).is_pending() && poll_once(&mut filled).is_pending());

    let (least, stats, most) = (held_at.elapsed(), stream.stats(), start.elapsed());
    assert_eq!((stats.submissions, stats.in_flight), (held.submissions + 2, 3));
    assert!(
        (least..=most + Duration::from_millis(1)).contains(&stats.oldest.unwrap()),
        "{stats:?}"
    );
    assert_eq!(stats.waits, before.waits + 1);
    let listed =
        rig.device.stream_stats().into_iter().find(|(name, _)| *name == stream.to_string());
    assert_eq!(listed.unwrap().1.in_flight, 3);
    assert!(tokio::time::timeout(Duration::from_millis(5), filled).await.is_err());
    assert!(stream.stats().spun > before.spun);

    // Nobody waits now, so the snapshot itself has to see the end.
    gate.open();
    eventually("the work has ended", || stream.stats().in_flight == 0).await;
    assert_eq!((stream.stats().oldest, stream.stats().submissions), (None, stats.submissions));
    Ok(())
}

#[tokio::test]
async fn a_device_keeps_the_counts_of_its_dropped_streams() -> Result<()> {
    if !isolated() {
        return Ok(());
    }
    let (device, [faulty, dependent]) = (Device::open("cpu:3")?, [3; 2].map(cpu_stream));
    for _ in 0..2 {
        testing::fault(&faulty)?;
        dependent.wait_stream(&faulty)?;
        assert!(dependent.completed().await.is_err());
        faulty.clear_fault().and(dependent.clear_fault())?;
        tokio::try_join!(faulty.completed(), dependent.completed())?;
    }
    let (first, second, total) = (faulty.stats(), dependent.stats(), device.stats());
    assert_eq!((first.faults, second.faults, total.faults), (2, 2, 4));
    assert_eq!(total.submissions, first.submissions + second.submissions);
    drop((faulty, dependent));
    eventually("only the default stream is left", || device.stream_stats().len() == 1).await;
    assert_eq!(device.stats(), total);
    Ok(())
}
