//! Buffers from readers, to writers, and as the bodies of responses.

use std::io;

use bytes::Bytes;
use gpu_futures::testing::Gate;
use gpu_futures::{Buffer, Error, PinnedBuffer};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufWriter, duplex, repeat};

use crate::support::{Rig, assert_fault, cpu_stream, poll_once};

/// This many `u32` are a little more than four of a copy's chunks.
const LEN: usize = (2 << 20) + 3;

fn numbers(len: usize) -> Vec<u32> {
    (0..len as u32).collect()
}

#[tokio::test]
async fn a_file_fills_several_buffers_and_is_written_back() {
    let rig = Rig::new().await;
    let _guard = rig.stream().enter();
    let (values, folder) = (numbers(LEN + 5), tempfile::tempdir().unwrap());
    let (weights, copy) = (folder.path().join("weights"), folder.path().join("copy"));
    std::fs::write(&weights, bytemuck::cast_slice(&values)).unwrap();

    let mut from = tokio::fs::File::open(&weights).await.unwrap();
    // The buffered writer shows whether each call flushes.
    let mut to = BufWriter::new(tokio::fs::File::create(&copy).await.unwrap());
    for range in [0..LEN, LEN..LEN, LEN..LEN + 5] {
        let buffer = Buffer::<u32>::from_reader(&mut from, range.len()).await.unwrap();
        assert!(buffer.to_vec().await.unwrap() == values[range]);
        buffer.write_to(&mut to).await.unwrap();
    }
    assert!(std::fs::read(copy).unwrap() == std::fs::read(weights).unwrap());
}

#[tokio::test]
async fn elements_may_be_split_between_reads_and_writes() {
    let rig = Rig::new().await;
    let _guard = rig.stream().enter();
    let buffer = Buffer::from_vec(numbers(100)).await.unwrap();
    let (part, (writer, reader)) = (buffer.view(10..).unwrap(), duplex(7));
    let (written, read) =
        tokio::join!(part.write_to(writer), Buffer::<u32>::from_reader(reader, 90));
    assert_eq!((written, read.unwrap().to_vec().await), (Ok(()), Ok(Vec::from_iter(10..100))));
}

#[tokio::test]
async fn a_short_read_gives_both_lengths() {
    let rig = Rig::new().await;
    let _guard = rig.stream().enter();
    for found in [0, 5, 2 << 20, 4 * LEN - 1] {
        let error =
            Buffer::<u32>::from_reader(repeat(1).take(found as u64), LEN).await.unwrap_err();
        assert_eq!(error, Error::ShortRead { expected: 4 * LEN, found });
    }
}

#[tokio::test]
async fn errors_of_the_reader_and_the_writer_are_passed_on() {
    let rig = Rig::new().await;
    let _guard = rig.stream().enter();
    let buffer = Buffer::<u8>::zeros(10).unwrap();
    let kind = |error| match error {
        Error::System { source, .. } => source.kind(),
        other => panic!("{other}"),
    };
    let (closed, _) = duplex(1);
    assert_eq!(kind(buffer.write_to(closed).await.unwrap_err()), io::ErrorKind::BrokenPipe);
    let full = io::Cursor::new(Box::<[u8]>::from([0; 9]));
    assert_eq!(kind(buffer.write_to(full).await.unwrap_err()), io::ErrorKind::WriteZero);
    let folder = tokio::fs::File::open(env!("CARGO_MANIFEST_DIR")).await;
    if let Ok(folder) = folder {
        let error = Buffer::<u8>::from_reader(folder, 1).await.unwrap_err();
        assert_eq!(kind(error), io::ErrorKind::IsADirectory);
    }
}

#[tokio::test]
async fn nothing_is_read_for_a_buffer_that_is_too_large() {
    let rig = Rig::new().await;
    let _guard = rig.stream().enter();
    let mut reader = &[1u8, 2][..];
    let refused = Buffer::<u8>::from_reader(&mut reader, 1 << 50).await;
    assert!(matches!(refused, Err(Error::OutOfMemory { .. })));
    assert_eq!(reader, [1, 2]);
}

#[tokio::test]
async fn nothing_is_written_of_a_failed_result() {
    let stream = cpu_stream(6);
    let _guard = stream.enter();
    let mut buffer = Buffer::<u32>::zeros(LEN).unwrap();
    gpu_futures::testing::fault(&stream).unwrap();
    buffer.fill(1).unwrap();
    let mut written = Vec::new();
    assert_fault(buffer.write_to(&mut written).await, "");
    assert!(written.is_empty());
}

#[tokio::test]
async fn a_held_stream_lets_a_reader_run_ahead_but_not_far() {
    const TOTAL: usize = 64 << 20;
    let rig = Rig::new().await;
    let stream = rig.stream();
    let _guard = stream.enter();
    // Pinning memory may wait for a held stream, so the pool is filled first.
    let blocks = futures::future::try_join_all((0..12).map(|_| PinnedBuffer::<u8>::zeros(2 << 20)));
    drop(blocks.await.unwrap());

    let gate = Gate::hold(&stream).unwrap();
    let (mut writer, reader) = duplex(1 << 20);
    let mut upload = Box::pin(Buffer::<u8>::from_reader(reader, TOTAL));
    let chunk = vec![7; 1 << 20];
    let send = async |writer: &mut tokio::io::DuplexStream, mebibytes: usize| {
        for _ in 0..mebibytes {
            writer.write_all(&chunk).await.unwrap();
        }
    };
    tokio::select! {
        _ = &mut upload => panic!("the upload has not had its bytes"),
        () = send(&mut writer, 4) => {}
    }
    {
        let mut rest = Box::pin(send(&mut writer, 60));
        for _ in 0..200 {
            assert!(poll_once(&mut upload).is_pending() && poll_once(&mut rest).is_pending());
            tokio::task::yield_now().await;
        }
        gate.open();
        let buffer = tokio::join!(upload, rest).0.unwrap();
        assert!(buffer.to_vec().await.unwrap() == vec![7; TOTAL]);
    }
}

#[tokio::test]
async fn a_pinned_buffer_becomes_bytes_without_a_copy() {
    let rig = Rig::new().await;
    let stream = rig.stream();
    let _guard = stream.enter();
    let mut host = PinnedBuffer::<u16>::zeros(2).await.unwrap();
    let address = host.read().await.unwrap().as_ptr().addr();
    let values = Buffer::full(2, 0x0101).unwrap();
    let gate = Gate::hold(&stream).unwrap();
    host.copy_from(&values).unwrap();
    let mut read = Box::pin(host.read_owned());
    assert!(poll_once(&mut read).is_pending());
    gate.open();

    let mut host = read.await.unwrap().into_inner();
    assert_eq!(*host.read().await.unwrap(), [0x0101; 2]);
    host.fill(0x0202).unwrap();
    let body = Bytes::from_owner(host.read_owned().await.unwrap());
    assert_eq!((&body[..], body.as_ptr().addr()), (&[2; 4][..], address));
    std::thread::spawn(|| drop(body)).join().unwrap();
}
