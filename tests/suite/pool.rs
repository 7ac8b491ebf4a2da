//! What the pool keeps of dropped buffers. Each test has a process, and so a device's pool too.

use std::time::Duration;

use gpu_futures::testing::Gate;
use gpu_futures::{Buffer, Error, PinnedBuffer, Result};
use rand::prelude::*;

use crate::support::{Rig, eventually, isolated};

const MIB: usize = 1 << 20;

/// No test here reads its buffers, so they need no fill.
fn bytes(len: usize) -> Result<Buffer<u8>> {
    // SAFETY: nothing reads it.
    unsafe { Buffer::uninit(len) }
}

#[tokio::test]
async fn whatever_fits_beside_the_live_bytes_is_allocated() -> Result<()> {
    let rig = Rig::new().await;
    if !isolated() {
        return Ok(());
    }
    rig.device.set_memory_limit(100 * MIB);
    drop(bytes(60 * MIB)?);
    drop((bytes(41 * MIB)?, bytes(41 * MIB)?));

    rig.device.set_memory_limit(MIB);
    let (mut random, mut live) = (StdRng::seed_from_u64(1), Vec::new());
    for _ in 0..2000 {
        let left = MIB - rig.device.memory_stats().in_use;
        assert!(matches!(bytes(left + 1), Err(Error::OutOfMemory { .. })));
        if left > 0 {
            let len = if random.random_ratio(1, 4) { left } else { random.random_range(1..=left) };
            live.push(bytes(len)?);
        }
        assert!(rig.device.memory_stats().reserved <= MIB, "{:?}", rig.device.memory_stats());
        live.retain(|_| random.random_ratio(2, 3));
    }
    Ok(())
}

#[tokio::test]
async fn a_refused_request_leaves_the_peak_alone() -> Result<()> {
    let rig = Rig::new().await;
    if !isolated() {
        return Ok(());
    }
    // The second is within the limit, so it is the back end that refuses it.
    for (limit, len) in [(1 << 30, 10 << 30), (usize::MAX, 1 << 60)] {
        rig.device.set_memory_limit(limit);
        assert!(matches!(bytes(len), Err(Error::OutOfMemory { .. })));
        assert_eq!(rig.device.memory_stats().peak, 0);
    }
    (1..=40).try_for_each(|size| bytes(size * MIB).map(drop))?;
    assert!(rig.device.memory_stats().reserved <= 3 * 40 * MIB, "{:?}", rig.device.memory_stats());
    Ok(())
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn the_cpu_device_s_limit_holds_behind_a_backlog() -> Result<()> {
    fn resident() -> usize {
        let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
        4096 * pages.split(' ').nth(1).unwrap().parse::<usize>().unwrap()
    }
    if !isolated() {
        return Ok(());
    }
    let stream = crate::support::cpu_stream(0);
    let _guard = stream.enter();
    stream.device().set_memory_limit(96 << 10);
    let (gate, before) = (Gate::hold(&stream)?, resident());
    for size in [40 << 10, 90 << 10].repeat(1000) {
        Buffer::full(size, 1u8)?;
    }
    let last = Buffer::full(64 << 10, 2u8)?;
    // What grows is the queue's own entries. The buffers were 127 MiB.
    assert!(resident() < before + 8 * MIB, "it grew by {}", resident() - before);
    gate.open();
    assert!(last.to_vec().await? == [2; 64 << 10]);
    assert!(resident() < before + 16 * MIB, "it grew by {}", resident() - before);
    Ok(())
}

#[tokio::test]
async fn pinned_sizes_that_keep_rising_do_not_pile_up() -> Result<()> {
    let rig = Rig::new().await;
    if !isolated() {
        return Ok(());
    }
    for step in 1..=127 {
        PinnedBuffer::<u8>::zeros(step * (MIB / 16)).await?;
    }
    let stats = rig.device.pinned_stats();
    assert!(stats.reserved <= 3 * stats.peak, "{stats:?}");
    Ok(())
}

#[tokio::test]
async fn spare_memory_over_the_cap_is_freed_once_it_is_idle() -> Result<()> {
    let rig = Rig::new().await;
    if !isolated() {
        return Ok(());
    }
    let reserved = || rig.device.memory_stats().reserved;
    rig.device.set_spare_timeout(None);
    drop((bytes(MIB)?, bytes(MIB)?, bytes(MIB)?));
    assert_eq!(reserved(), 3 * MIB);
    rig.device.set_spare_limit(MIB);
    eventually("two blocks are freed", || reserved() == MIB).await;

    rig.device.set_spare_limit(0);
    eventually("the last is freed", || reserved() == 0).await;
    let held = rig.stream();
    let (source, mut copy) = (Buffer::full(MIB, 1u8)?, Buffer::zeros(MIB)?);
    let gate = Gate::hold(&held)?;
    held.in_scope(|| copy.copy_from(&source))?;
    drop(source);
    // It only gives an early free the time to show.
    tokio::time::sleep(Duration::from_millis(20)).await;
    assert_eq!(reserved(), 2 * MIB);
    gate.open();
    eventually("the source is freed with no further call", || reserved() == MIB).await;
    assert!(copy.to_vec().await? == [1; MIB]);
    Ok(())
}

#[tokio::test]
async fn spare_memory_is_given_back_after_its_timeout() -> Result<()> {
    let rig = Rig::new().await;
    if !isolated() {
        return Ok(());
    }
    let _kept = bytes(256)?;
    rig.device.set_spare_timeout(Some(Duration::MAX));
    drop(bytes(MIB)?);
    tokio::time::sleep(Duration::from_millis(20)).await;
    assert_eq!(rig.device.memory_stats().reserved, MIB + 256);
    rig.device.set_spare_timeout(Some(Duration::from_millis(2)));
    for _ in 0..3 {
        eventually("it is freed", || rig.device.memory_stats().reserved == 256).await;
        // Long enough for the thread to end, so that a drop has to start another.
        tokio::time::sleep(Duration::from_millis(10)).await;
        Buffer::<u8>::zeros(MIB)?;
    }
    Ok(())
}
