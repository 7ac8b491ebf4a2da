//! Buffers, views and copies: values, and errors that name both sides.

use gpu_futures::testing::Gate;
use gpu_futures::{Buffer, Element, Error, PinnedBuffer, bf16, f16};

use crate::support::{Rig, cpu_stream, poll_once};

async fn fills_and_copies<T: Element>(value: T) {
    let zero = T::default();
    for (len, range) in [(0, 0..0), (1, 0..1), (5, 1..4), (100, 3..99), (300_001, 1..300_000)] {
        let mut expected = vec![zero; len];
        expected[range.clone()].fill(value);
        let mut buffer = Buffer::<T>::zeros(len).unwrap();
        buffer.view_mut(range.clone()).unwrap().fill(value).unwrap();
        assert_eq!(buffer.to_vec().await.unwrap(), expected);

        let (mut first, mut second) =
            (PinnedBuffer::zeros(len).await.unwrap(), PinnedBuffer::zeros(len).await.unwrap());
        first.view_mut(range.clone()).unwrap().fill(value).unwrap();
        second.view_mut(range.clone()).unwrap().copy_from(&first.view(range).unwrap()).unwrap();
        assert_eq!(*second.read().await.unwrap(), expected);
    }
}

#[tokio::test]
async fn every_element_type_fills_and_copies_unaligned_ranges() {
    let rig = Rig::new().await;
    let _guard = rig.stream().enter();
    macro_rules! each {
        ($($value:expr),*) => { $(fills_and_copies($value).await;)* };
    }
    each!(
        true,
        -2i8,
        200u8,
        -259i16,
        0x0102u16,
        -70_000i32,
        0x0102_0304u32,
        i64::MIN + 1,
        0x0102_0304_0506_0708u64
    );
    each!(f16::from_f32(1.5), bf16::from_f32(-2.5), std::f32::consts::PI, std::f64::consts::E);
}

#[tokio::test]
async fn ordinary_memory_round_trips_at_every_chunk_boundary() {
    let rig = Rig::new().await;
    let _guard = rig.stream().enter();
    for len in [0, 1, 4096, 4097, 65_536, 65_537, 524_288, 524_289, 6_000_001] {
        let values: Vec<u32> = (0..len).collect();
        assert!(
            Buffer::from_slice(&values).await.unwrap().to_vec().await.unwrap() == values,
            "{len}"
        );
        assert!(
            Buffer::from_vec(values.clone()).await.unwrap().to_vec().await.unwrap() == values,
            "{len}"
        );
    }
    let mut buffer = Buffer::<u8>::zeros(4).unwrap();
    buffer.view_mut(1..=2).unwrap().copy_from_slice(&[7, 8]).await.unwrap();
    assert_eq!(buffer.view(1..).unwrap().view(..2).unwrap().to_vec().await.unwrap(), [7, 8]);
}

#[tokio::test]
async fn copies_cross_devices_without_blocking() {
    let rig = Rig::new().await;
    let (home, away) = (rig.stream(), cpu_stream(3));
    let values: Vec<u32> = (0..5_000_000).collect();
    let _guards = (away.enter(), home.enter());
    let first = Buffer::from_vec(values.clone()).await.unwrap();
    let mut abroad = away.in_scope(|| Buffer::zeros(values.len())).unwrap();
    let mut pinned = away.scope(PinnedBuffer::zeros(values.len())).await.unwrap();
    let mut last = Buffer::zeros(values.len()).unwrap();

    let gate = Gate::hold(&away).unwrap();
    abroad.copy_from(&first).unwrap();
    pinned.copy_from(&abroad).unwrap();
    let mut back = last.copy_from(&pinned).unwrap();
    drop((first, abroad, pinned));
    assert!(poll_once(&mut back).is_pending());
    gate.open();
    assert!(last.to_vec().await.unwrap() == values);
}

#[tokio::test]
async fn the_host_s_access_to_pinned_memory_waits_for_the_device_s() {
    let rig = Rig::new().await;
    let stream = rig.stream();
    let _guard = stream.enter();
    let (mut pinned, mut buffer) =
        (PinnedBuffer::<u8>::zeros(2).await.unwrap(), Buffer::zeros(2).unwrap());
    pinned.write().await.unwrap().copy_from_slice(&[1, 2]);

    let gate = Gate::hold(&stream).unwrap();
    buffer.copy_from(&pinned).unwrap();
    assert!(poll_once(&mut Box::pin(pinned.read())).is_ready(), "two readers need no order");
    assert!(poll_once(&mut Box::pin(pinned.write())).is_pending());
    pinned.fill(3).unwrap();
    assert!(poll_once(&mut Box::pin(pinned.read())).is_pending());
    gate.open();
    assert_eq!(*pinned.read().await.unwrap(), [3, 3]);
    assert_eq!(buffer.to_vec().await.unwrap(), [1, 2]);
}

#[tokio::test]
async fn mismatched_lengths_and_ranges_name_both_sides() {
    let _rig = Rig::new().await;
    let (mut three, five) = (Buffer::full(3, 1u8).unwrap(), Buffer::full(5, 2u8).unwrap());
    for error in
        [three.copy_from(&five).unwrap_err(), three.copy_from_slice(&[0; 5]).await.unwrap_err()]
    {
        assert!(matches!(error, Error::LengthMismatch { expected: 3, found: 5, .. }), "{error}");
    }
    let out_of_range = |start, end| Error::OutOfRange { start, end, len: 3 };
    let (two, one) = (2, 1);
    assert_eq!(three.view(2..4).unwrap_err(), out_of_range(2, 4));
    assert_eq!(three.view(two..one).unwrap_err(), out_of_range(2, 1));
    assert_eq!(three.view_mut(4..).unwrap_err(), out_of_range(4, 3));
    assert_eq!(three.view(..=usize::MAX).unwrap_err(), out_of_range(0, usize::MAX));
    assert_eq!(three.to_vec().await.unwrap(), [1; 3]);
}

#[tokio::test]
async fn impossible_sizes_are_errors() {
    let _rig = Rig::new().await;
    assert!(matches!(
        Buffer::<u64>::zeros(usize::MAX / 4),
        Err(Error::SizeOverflow { element_size: 8, .. })
    ));
    assert!(matches!(
        PinnedBuffer::<u16>::zeros(usize::MAX).await,
        Err(Error::SizeOverflow { .. })
    ));
    assert!(matches!(Buffer::<u8>::zeros(isize::MAX as usize), Err(Error::OutOfMemory { .. })));
    assert!(matches!(PinnedBuffer::<u8>::zeros(1 << 50).await, Err(Error::OutOfMemory { .. })));
    assert_eq!(Buffer::full(1, 4u8).unwrap().to_vec().await, Ok(vec![4]));
}
