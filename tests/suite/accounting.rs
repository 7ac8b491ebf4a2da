//! How much memory is held. Each test has a process of its own, and so a device's counters too.

use std::pin::Pin;

use gpu_futures::testing::Gate;
use gpu_futures::{Buffer, Error, PinnedBuffer, Stream};

use crate::support::{Rig, cpu_stream, eventually, isolated, poll_once};

const MIB: usize = 1 << 20;

#[tokio::test]
async fn a_loop_far_ahead_of_the_device_reuses_its_memory() {
    let rig = Rig::new().await;
    if !isolated() {
        return;
    }
    let [own, other] = rig.streams();
    let mut last = Buffer::<u8>::zeros(MIB).unwrap();
    for reader in [&own, &other] {
        let gate = Gate::hold(reader).unwrap();
        for round in 0..100 {
            let fresh = own.in_scope(|| Buffer::full(MIB, round)).unwrap();
            reader.in_scope(|| last.copy_from(&fresh)).unwrap();
        }
        assert!(rig.device.memory_stats().reserved <= 5 * MIB, "{:?}", rig.device.memory_stats());
        gate.open();
        assert!(last.to_vec().await.unwrap() == [99; MIB]);
    }
}

#[tokio::test]
async fn dropping_a_buffer_holds_up_no_stream() {
    let rig = Rig::new().await;
    let [own, held] = rig.streams();
    let (source, mut copy) =
        own.in_scope(|| (Buffer::full(999, 1u8).unwrap(), Buffer::zeros(999).unwrap()));
    let gate = Gate::hold(&held).unwrap();
    held.in_scope(|| copy.copy_from(&source)).unwrap();
    drop(source);
    let next = own.scope(async { Buffer::full(999, 2u8)?.to_vec().await });
    assert_eq!(next.await.unwrap(), [2; 999]);
    gate.open();
    assert_eq!(copy.to_vec().await.unwrap(), [1; 999]);
}

#[tokio::test]
async fn the_limit_refuses_and_smaller_allocations_go_on() {
    let rig = Rig::new().await;
    if !isolated() {
        return;
    }
    let stream = rig.stream();
    let _guard = stream.enter();
    rig.device.set_memory_limit(10_000_001);
    let gate = Gate::hold(&stream).unwrap();
    let first = Buffer::<u8>::zeros(6_000_000).unwrap();
    let error = Buffer::<u8>::zeros(6_000_000).unwrap_err();
    assert!(
        matches!(error, Error::OutOfMemory { requested: 6_000_000, .. })
            && error.to_string().contains("10000001")
    );
    let small = Buffer::<u8>::zeros(1000).unwrap();
    assert_eq!(rig.device.memory_stats().in_use, 6_001_000);

    // Their work is still pending, but they are freed in stream order.
    drop((first, small));
    let whole = Buffer::full(10_000_001, 3u8).unwrap();
    let stats = rig.device.memory_stats();
    assert_eq!([stats.in_use, stats.peak, stats.reserved, stats.limit], [10_000_001; 4]);
    gate.open();
    assert!(whole.to_vec().await.unwrap().iter().all(|&value| value == 3));
}

#[tokio::test]
async fn growing_sizes_do_not_pile_up_and_trim_returns_all() {
    let rig = Rig::new().await;
    if !isolated() {
        return;
    }
    for size in 1..=64 {
        Buffer::<u8>::zeros(size * MIB).unwrap();
    }
    assert!(rig.device.memory_stats().reserved <= 3 * 64 * MIB, "{:?}", rig.device.memory_stats());
    let kept = Buffer::full(256, 5u8).unwrap();
    PinnedBuffer::<u8>::zeros(MIB).await.unwrap().fill(1).unwrap();
    rig.device.trim().await.unwrap();
    assert_eq!((rig.device.memory_stats().reserved, rig.device.pinned_stats().reserved), (256, 0));
    assert_eq!(kept.to_vec().await.unwrap(), [5; 256]);
}

/// Every kind of future that moves memory, on buffers of its own.
fn transfer(
    kind: usize,
    len: usize,
) -> Pin<Box<dyn Future<Output = gpu_futures::Result<()>> + Send>> {
    Box::pin(async move {
        let buffer = match kind {
            0 => Buffer::from_slice(&vec![1u8; len]).await?,
            1 => Buffer::from_vec(vec![1u8; len]).await?,
            2 => Buffer::full(len, 1u8)?,
            _ => {
                let mut pinned = PinnedBuffer::zeros(len).await?;
                pinned.copy_from(&Buffer::full(len, 1u8)?)?;
                return pinned.write().await.map(drop);
            }
        };
        buffer.to_vec().await.map(drop)
    })
}

#[derive(Clone, Copy, PartialEq, Debug)]
enum Ending {
    Timeout,
    Abort,
    Forget,
}

/// Lets a transfer pass `wakes` of its await points behind a gate, and ends it there.
async fn interrupt(stream: &Stream, kind: usize, len: usize, wakes: usize, ending: Ending) {
    let mut future = Box::pin(stream.scope(transfer(kind, len)));
    for _ in 0..wakes {
        assert!(poll_once(&mut future).is_pending());
        // Only gives helper threads a chance: the test holds wherever the future has got to.
        tokio::time::sleep(std::time::Duration::from_millis(1)).await;
    }
    match ending {
        Ending::Timeout => {
            assert!(tokio::time::timeout(std::time::Duration::ZERO, future).await.is_err())
        }
        Ending::Forget => std::mem::forget(future),
        Ending::Abort => {
            let task = tokio::spawn(future);
            tokio::task::yield_now().await;
            task.abort();
            assert!(task.await.unwrap_err().is_cancelled());
        }
    }
}

#[tokio::test]
async fn an_interrupted_transfer_releases_its_staging_and_starves_no_other() {
    let rig = Rig::new().await;
    if !isolated() {
        return;
    }
    let [held, other] = rig.streams();
    for ending in [Ending::Timeout, Ending::Abort, Ending::Forget] {
        // A leaked future does keep the pinned buffer that it owns, as it keeps any local.
        for kind in 0..if ending == Ending::Forget { 3 } else { 4 } {
            for (len, wakes) in
                [100, 5 * MIB].into_iter().flat_map(|len| [1, 2, 3, 5, 8].map(|wakes| (len, wakes)))
            {
                let gate = Gate::hold(&held).unwrap();
                interrupt(&held, kind, len, wakes, ending).await;
                let beside =
                    other.scope(async { Buffer::from_vec(vec![2u8; len]).await?.to_vec().await });
                assert!(beside.await.unwrap() == vec![2; len]);
                gate.open();
                eventually("staging is released", || rig.device.pinned_stats().in_use == 0).await;
                if ending != Ending::Forget {
                    eventually("buffers are released", || rig.device.memory_stats().in_use == 0)
                        .await;
                }
            }
        }
    }
}

#[tokio::test]
async fn staging_is_bounded_behind_a_held_stream() {
    let rig = Rig::new().await;
    if !isolated() {
        return;
    }
    let stream = rig.stream();
    let gate = Gate::hold(&stream).unwrap();
    let copy = stream.spawn(async { Buffer::from_vec(vec![1u8; 200 * MIB]).await?.to_vec().await });
    eventually("the budget is used", || rig.device.pinned_stats().reserved >= 16 * MIB).await;
    assert!(!copy.is_finished());
    gate.open();
    assert!(copy.await.unwrap().unwrap().iter().all(|&value| value == 1));
    assert!(rig.device.pinned_stats().reserved <= 48 * MIB, "{:?}", rig.device.pinned_stats());
}

#[tokio::test]
async fn a_steady_backlog_of_uploads_reuses_its_staging() {
    const BACKLOG: usize = 80;
    let rig = Rig::new().await;
    if !isolated() {
        return;
    }
    let stream = rig.stream();
    let _guard = stream.enter();
    let (mut buffer, mut backlog) =
        (Buffer::<u8>::zeros(1024).unwrap(), std::collections::VecDeque::new());
    for round in 0..=255 {
        let gate = Gate::hold(&stream).unwrap();
        buffer.copy_from_slice(&[round; 1024]).await.unwrap();
        backlog.push_back((gate, stream.completed()));
        if backlog.len() == BACKLOG {
            let (gate, copied) = backlog.pop_front().unwrap();
            gate.open();
            copied.await.unwrap();
        }
    }
    assert_eq!(rig.device.pinned_stats().reserved, BACKLOG * 1024);
}

#[tokio::test]
async fn many_streams_far_ahead_each_reuse_their_own_block() {
    let _rig = Rig::new().await;
    if !isolated() {
        return;
    }
    let streams = [(); 100].map(|()| cpu_stream(1));
    let _gates = streams.each_ref().map(|stream| Gate::hold(stream).unwrap());
    for stream in streams.iter().cycle().take(1000) {
        stream.in_scope(|| Buffer::<u8>::zeros(1024)).unwrap();
    }
    assert_eq!(streams[0].device().memory_stats().reserved, 100 * 1024);
}

#[tokio::test]
async fn memory_that_is_freed_to_make_room_waits_for_its_readers() {
    let rig = Rig::new().await;
    if !isolated() {
        return;
    }
    let [own, reader] = rig.streams();
    let _guard = own.enter();
    rig.device.set_memory_limit(4 * MIB);
    let (source, mut copy) = (Buffer::full(MIB, 1u8).unwrap(), Buffer::zeros(MIB).unwrap());
    let gate = Gate::hold(&reader).unwrap();
    reader.in_scope(|| copy.copy_from(&source)).unwrap();
    drop(source);
    let _large = Buffer::full(3 * MIB, 2u8).unwrap();
    // It only gives a stream that fails to wait the time to show it.
    tokio::time::sleep(std::time::Duration::from_millis(50)).await;
    assert_eq!(own.query(), Ok(false));
    gate.open();
    assert!(copy.to_vec().await.unwrap() == [1; MIB]);
}

#[tokio::test]
async fn reused_memory_waits_for_its_old_readers_without_taking_their_fault() {
    if !isolated() {
        return;
    }
    for faults in [false, true] {
        let (own, reader) = (cpu_stream(0), cpu_stream(0));
        let mut copies = [(); 4].map(|()| own.in_scope(|| Buffer::zeros(MIB)).unwrap());
        let gate = Gate::hold(&reader).unwrap();
        if faults {
            gpu_futures::testing::fault(&reader).unwrap();
        }
        for (copy, value) in copies.iter_mut().zip(1u8..) {
            let source = own.in_scope(|| Buffer::full(MIB, value)).unwrap();
            reader.in_scope(|| copy.copy_from(&source)).unwrap();
        }
        // It only gives a stream that fails to wait the time to show it.
        tokio::time::sleep(std::time::Duration::from_millis(50)).await;
        assert_eq!(own.query(), Ok(false), "the fourth source has the memory of the first");
        gate.open();
        assert_eq!(own.completed().await, Ok(()));
        if !faults {
            assert!(own.scope(copies[0].to_vec()).await.unwrap() == [1; MIB]);
        }
        drop(copies);
        own.device().trim().await.unwrap();
    }
}
