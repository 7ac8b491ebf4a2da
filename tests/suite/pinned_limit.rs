//! The limit on pinned memory, and its statistics. Each test has a process of its own.

use futures::FutureExt;
use futures::future::{select_all, try_join, try_join_all};
use gpu_futures::testing::Gate;
use gpu_futures::{Buffer, Device, Error, PinnedBuffer, Result, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

use crate::support::{eventually, isolated, poll_once};

const MIB: usize = 1 << 20;

fn stream_with_limit(bytes: usize) -> Stream {
    let device = Device::best().unwrap();
    device.set_pinned_limit(bytes);
    Stream::new(&device).unwrap()
}

#[tokio::test]
async fn an_upload_loop_behind_a_stuck_stream_is_counted_and_stops_at_the_limit() -> Result<()> {
    if !isolated() {
        return Ok(());
    }
    let stream = stream_with_limit(8 * MIB);
    let (_guard, device) = (stream.enter(), stream.device());
    let mut to = Buffer::<u8>::zeros(MIB)?;
    // Pinning memory may wait for a held stream, so the pool is filled first.
    drop(try_join_all((0..8).map(|_| PinnedBuffer::<u8>::zeros(MIB))).await?);
    assert_eq!(device.pinned_stats().in_use, 0);

    let gate = Gate::hold(&stream)?;
    let mut uploads = Box::pin(async {
        for value in 1..=40 {
            let mut host = PinnedBuffer::zeros(MIB).await?;
            host.write().await?.fill(value);
            to.copy_from(&host)?;
        }
        Ok::<_, Error>(())
    });
    let before = stream.stats().submissions;
    eventually("the limit is reached", || {
        assert!(poll_once(&mut uploads).is_pending());
        stream.stats().submissions == before + 8
    })
    .await;
    assert!(poll_once(&mut uploads).is_pending());
    assert_eq!(device.pinned_stats().in_use, 8 * MIB);

    gate.open();
    uploads.await?;
    stream.completed().await?;
    let stats = device.pinned_stats();
    assert_eq!((stats.in_use, stats.peak, stats.reserved), (0, 8 * MIB, 8 * MIB));
    assert!(to.to_vec().await? == vec![40; MIB]);
    Ok(())
}

#[tokio::test]
async fn a_request_fails_at_once_if_live_buffers_leave_no_room() -> Result<()> {
    if !isolated() {
        return Ok(());
    }
    let _guard = stream_with_limit(4 * MIB).enter();
    let live = PinnedBuffer::<u8>::zeros(3 * MIB).await?;
    for bytes in [2 * MIB, 5 * MIB] {
        let error = PinnedBuffer::<u8>::zeros(bytes).await.unwrap_err();
        assert!(matches!(error, Error::OutOfMemory { requested, .. } if requested == bytes));
    }
    drop(live);
    // The spare block is too small, so it must be freed.
    assert_eq!(PinnedBuffer::<u8>::zeros(4 * MIB).await?.len(), 4 * MIB);
    Ok(())
}

#[tokio::test]
async fn raising_the_limit_ends_a_wait() -> Result<()> {
    if !isolated() {
        return Ok(());
    }
    let device = Device::open("cpu")?;
    device.set_pinned_limit(MIB);
    let stream = Stream::new(&device)?;
    let _guard = stream.enter();
    let _gate = Gate::hold(&stream)?;
    PinnedBuffer::<u8>::zeros(MIB).await?.fill(1)?;
    let mut second = Box::pin(PinnedBuffer::<u8>::zeros(MIB));
    assert!(poll_once(&mut second).is_pending());
    device.set_pinned_limit(2 * MIB);
    assert_eq!(second.await?.len(), MIB);
    Ok(())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn many_copies_of_every_kind_share_a_small_limit() -> Result<()> {
    if !isolated() {
        return Ok(());
    }
    let device = stream_with_limit(MIB).device().clone();
    let copies = |task: u8| async move {
        let values = vec![task; 300_000 * usize::from(task) + 1];
        let mut written = Vec::new();
        Buffer::from_slice(&values).await?.write_to(&mut written).await?;
        let read = Buffer::<u8>::from_reader(&written[..], values.len()).await?.to_vec().await?;
        assert!(Buffer::from_vec(read).await?.to_vec().await? == values);
        Ok::<_, Error>(())
    };
    let spawn = |task: u8| tokio::spawn(Stream::new(&device).unwrap().scope(copies(task % 8)));
    try_join_all((0..24).map(spawn)).await.unwrap().into_iter().collect::<Result<()>>()?;
    assert!(device.pinned_stats().reserved <= MIB, "{:?}", device.pinned_stats());
    Ok(())
}

#[tokio::test]
async fn stalled_readers_and_writers_hold_up_no_other_copy() -> Result<()> {
    if !isolated() {
        return Ok(());
    }
    let _guard = stream_with_limit(MIB).enter();
    let buffer = Buffer::full(MIB, 5u8)?;
    let (mut peers, mut stalled) = (Vec::new(), Vec::new());
    for _ in 0..40 {
        let (ours, mut theirs) = duplex(16);
        theirs.write_all(&[1; 3]).await.unwrap();
        peers.push(theirs);
        let (reader, writer) = tokio::io::split(ours);
        stalled.push(try_join(Buffer::<u8>::from_reader(reader, MIB), buffer.write_to(writer)));
    }
    let others = async {
        // A byte from any writer shows that the stalled copies have started.
        select_all(peers.iter_mut().map(|peer| Box::pin(peer.read_u8()))).await.0.unwrap();
        for _ in 0..20 {
            let values = buffer.to_vec().await?;
            assert!(Buffer::<u8>::from_reader(&values[..], MIB).await?.to_vec().await? == [5; MIB]);
        }
        Ok(())
    };
    tokio::select! {
        ended = try_join_all(stalled) => panic!("the stalled copies ended: {:?}", ended.err()),
        result = others => result,
    }
}

#[tokio::test]
async fn a_writer_feeds_a_reader_in_the_room_that_live_buffers_leave() -> Result<()> {
    if !isolated() {
        return Ok(());
    }
    let _guard = stream_with_limit(16 * MIB).enter();
    let _live = PinnedBuffer::<u8>::zeros(13 * MIB).await?;
    let (from, (writer, reader)) = (Buffer::full(8 * MIB, 3u8)?, duplex(64 << 10));
    let ((), to) =
        try_join(from.write_to(writer), Buffer::<u8>::from_reader(reader, 8 * MIB)).await?;
    assert!(to.to_vec().await? == vec![3; 8 * MIB]);
    Ok(())
}

#[tokio::test]
async fn a_large_buffer_gets_room_though_a_writer_has_stalled() -> Result<()> {
    if !isolated() {
        return Ok(());
    }
    let _guard = stream_with_limit(16 * MIB).enter();
    drop(try_join_all((0..16).map(|_| PinnedBuffer::<u8>::zeros(MIB))).await?);
    let (from, (writer, mut reader)) = (Buffer::full(8 * MIB, 3u8)?, duplex(1));
    tokio::select! {
        _ = from.write_to(writer) => panic!("nothing reads the bytes"),
        large = reader.read_u8().then(|_| PinnedBuffer::<u8>::zeros(8 * MIB)) => large.map(drop),
    }
}

#[tokio::test]
async fn a_small_buffer_does_not_take_the_room_of_a_large_one() -> Result<()> {
    if !isolated() {
        return Ok(());
    }
    let _guard = stream_with_limit(16 * MIB).enter();
    drop(PinnedBuffer::<u8>::zeros(10 * MIB).await?);
    let _small = PinnedBuffer::<u8>::zeros(5 * MIB).await?;
    assert_eq!(PinnedBuffer::<u8>::zeros(8 * MIB).await?.len(), 8 * MIB);
    Ok(())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn copies_at_the_limit_do_not_fail_beside_a_stuck_stream() -> Result<()> {
    if !isolated() {
        return Ok(());
    }
    let device = Device::open("cpu")?;
    device.set_pinned_limit(64 << 10);
    let _gate = Gate::hold(&Stream::new(&device)?)?;
    let copies = |task: u8| async move {
        let values = vec![task; 256 << 10];
        assert!(Buffer::from_slice(&values).await?.to_vec().await? == values);
        Ok::<_, Error>(())
    };
    let spawn = |task| tokio::spawn(Stream::new(&device).unwrap().scope(copies(task)));
    try_join_all((0..40).map(spawn)).await.unwrap().into_iter().collect()
}
