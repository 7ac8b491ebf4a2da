//! `Generator`: what it draws, and how it moves.

mod mapping;
mod statistics;

use std::ops::Bound::{Excluded, Included, Unbounded};

use gpu_futures::testing::Gate;
use gpu_futures::{
    Buffer, Completion, Device, Element, Error, Generator, PinnedBuffer, Result, Stream, ViewMut,
    Writable, bf16, f16,
};
use rand::rngs::StdRng;
use rand::{Rng, RngExt, SeedableRng};

use crate::real::{Real, for_types};
use crate::support::{Rig, cpu_stream, is_gpu};

/// What `fill` makes of `len` elements with seed 42, on the current stream.
async fn drawn<T: Element>(
    len: usize,
    fill: impl FnOnce(&mut Generator, &mut ViewMut<'_, T>) -> Result<Completion>,
) -> Vec<T> {
    let mut buffer = Buffer::zeros(len).unwrap();
    fill(&mut Generator::new(42), &mut buffer.as_view_mut()).unwrap();
    buffer.to_vec().await.unwrap()
}

#[tokio::test]
async fn e4_a_fill_for_benchmarks_leaves_no_zero_and_squares_finitely() {
    async fn nonzero<T: Element>() -> Vec<T> {
        let values = drawn::<T>(512 * 512, |rng, to| rng.fill_nonzero(to)).await;
        assert!(!values.contains(&T::default()), "{}", T::TYPE);
        assert!(size_of::<T>() == 1 || values.iter().any(|value| *value != values[0]));
        values
    }
    async fn finite<T: Real>() {
        let squared = |x: f64| T::of(T::of(x * x).wide() + x).wide();
        assert!(nonzero::<T>().await.iter().all(|x| squared(x.wide()).is_finite()));
    }

    let _rig = Rig::new().await;
    for_types!(nonzero: bool, i8, u8, i16, u16, i32, u32, i64, u64);
    for_types!(finite: f16, bf16, f32, f64);
}

#[test]
fn e7_a_fresh_thread_and_one_worker_give_the_same_numbers() {
    let fills = |device: Device| {
        futures::executor::block_on(Stream::new(&device).unwrap().scope(async {
            let mut all = Vec::new();
            for len in [10 * 10, 1024 * 1024 + 3] {
                let integers = drawn::<i32>(len, |rng, to| rng.integers(to, -127..128)).await;
                let uniform = drawn::<f32>(len, |rng, to| rng.uniform(to, 0.0..1.0)).await;
                let normal = drawn::<f32>(len, |rng, to| rng.normal(to, 3.0, 4.0)).await;
                let nonzero = drawn::<u64>(len, |rng, to| rng.fill_nonzero(to)).await;
                all.push((integers, uniform, normal, nonzero));
            }
            all
        }))
    };
    let (device, expected) = (cpu_stream(6).device().clone(), fills(Device::open("cpu").unwrap()));
    for workers in [1, 5] {
        device.set_workers(workers).unwrap();
        let device = device.clone();
        assert!(std::thread::spawn(move || fills(device)).join().unwrap() == expected);
    }
}

#[test]
fn a_worker_count_must_be_sensible_and_for_a_cpu() {
    let (rig, cpu) = (Rig::blocking(), Device::open("cpu:6").unwrap());
    for count in [0, 1025, usize::MAX] {
        assert!(matches!(cpu.set_workers(count), Err(Error::Invalid { what: "worker count", .. })));
    }
    if is_gpu(&rig.device) {
        assert!(matches!(rig.device.set_workers(1), Err(Error::Unsupported { .. })));
    }
}

#[tokio::test]
async fn short_and_unaligned_views_get_a_prefix_and_spare_their_neighbours() {
    async fn check<T: Element>(
        fill: fn(&mut Generator, &mut ViewMut<'_, T>) -> Result<Completion>,
    ) {
        let long = drawn(1000, fill).await;
        for (start, len) in (0..5).flat_map(|start| [0, 1, 3, 4, 259].map(|len| (start, len))) {
            let around = drawn(270, |rng, to| fill(rng, &mut to.view_mut(start..start + len)?));
            let mut expected = vec![T::default(); 270];
            expected[start..][..len].copy_from_slice(&long[..len]);
            assert_eq!(around.await, expected, "{len} of {} from {start}", T::TYPE);
        }
    }
    async fn nonzero<T: Element>() {
        check::<T>(|rng, to| rng.fill_nonzero(to)).await;
    }
    async fn normal<T: Real>() {
        check::<T>(|rng, to| rng.normal(to, T::of(20.0), T::of(1.0))).await;
    }

    let _rig = Rig::new().await;
    for_types!(nonzero: bool, i8, u16, i32, u64, f16, bf16, f32, f64);
    for_types!(normal: f16, bf16, f32, f64);
    assert!(drawn::<f64>(0, |rng, to| rng.normal(to, 0.0, 1.0)).await.is_empty());
}

#[tokio::test]
async fn successive_fills_follow_on_and_a_saved_position_repeats_them() -> Result<()> {
    let _rig = Rig::new().await;
    let words = drawn::<u32>(16, |rng, to| rng.integers(to, ..)).await;
    let (mut rng, mut first, mut second) =
        (Generator::new(42), Buffer::zeros(5)?, Buffer::zeros(8)?);
    rng.integers::<u32>(&mut first, ..)?;
    let saved = (rng.seed(), rng.position());
    assert_eq!(saved, (42, 2));
    rng.integers::<u32>(&mut second, ..)?;
    assert_eq!([first.to_vec().await?, second.to_vec().await?], [&words[..5], &words[8..]]);

    let mut restored = Generator::new(saved.0);
    restored.set_position(saved.1);
    second.fill(0)?;
    restored.integers(&mut second, ..)?;
    assert_eq!((&second.to_vec().await?[..], &restored), (&words[8..], &rng));

    rng.fill_nonzero(&mut Buffer::<f64>::zeros(5)?)?;
    assert_eq!(rng.position(), 4 + 3);
    Ok(())
}

#[tokio::test]
async fn it_is_seeded_and_used_as_any_rand_generator() {
    let _rig = Rig::new().await;
    assert_eq!(Generator::seed_from_u64(42), Generator::new(42));
    assert_eq!(Generator::from_seed([42, 1, 0, 0, 0, 0, 0, 0]), Generator::new(298));
    let mut parent = StdRng::seed_from_u64(1);
    assert_ne!(Generator::from_rng(&mut parent), Generator::from_rng(&mut parent));
    assert_ne!(Generator::from_system().unwrap(), Generator::from_system().unwrap());

    let (words, mut host) =
        (drawn::<u32>(16, |rng, to| rng.integers(to, ..)).await, Generator::new(42));
    let mut bytes = [0; 20];
    host.fill_bytes(&mut bytes);
    assert!(bytes.into_iter().eq(words[..5].iter().flat_map(|word| word.to_le_bytes())));
    assert_eq!(host.next_u32(), words[8]);
    assert_eq!(host.next_u64(), u64::from(words[13]) << 32 | u64::from(words[12]));
    assert!((1..=6).contains(&host.random_range(1..=6)));
}

#[tokio::test]
async fn bad_parameters_are_refused_and_change_nothing() -> Result<()> {
    let _rig = Rig::new().await;
    let (mut rng, mut floats, mut bytes) =
        (Generator::new(1), Buffer::full(4, 9.0f32)?, Buffer::full(4, 9u8)?);
    let refused = |result: Result<Completion>, cause: &str| {
        let error = result.unwrap_err();
        assert!(
            matches!(error, Error::Invalid { .. }) && error.to_string().contains(cause),
            "{error}"
        );
    };
    for (low, high) in [(1.0, 1.0), (2.0, 1.0), (-0.0, 0.0)] {
        refused(rng.uniform(&mut floats, low..high), "is empty");
    }
    for wild in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        refused(rng.uniform(&mut floats, 0.0..wild), "is not finite");
        refused(rng.uniform(&mut floats, wild..0.0), "is not finite");
        refused(rng.normal(&mut floats, wild, 1.0), "mean");
        refused(rng.normal(&mut floats, 0.0, wild), "standard deviation");
    }
    refused(rng.normal(&mut floats, 0.0, -1e-30), "is negative");
    refused(rng.normal(&mut floats.view_mut(0..0)?, 0.0, -1.0), "is negative");
    for range in [
        (Included(5), Excluded(5)),
        (Included(6), Included(5)),
        (Excluded(5), Excluded(6)),
        (Unbounded, Excluded(0)),
        (Excluded(255), Unbounded),
    ] {
        refused(rng.integers(&mut bytes, range), "is empty");
    }
    assert_eq!((floats.to_vec().await?, bytes.to_vec().await?), (vec![9.0; 4], vec![9; 4]));
    assert_eq!(rng, Generator::new(1));
    Ok(())
}

#[tokio::test]
async fn a_fill_is_queued_on_the_current_stream_and_gives_the_same_anywhere() -> Result<()> {
    let rig = Rig::new().await;
    let expected = drawn::<u16>(99, |rng, to| rng.integers(to, 5..)).await;
    let (stream, mut pinned) = (rig.stream(), PinnedBuffer::<u16>::zeros(99).await?);
    let mut buffer = Buffer::<u16>::zeros(99)?;

    let gate = Gate::hold(&stream)?;
    let done = stream.in_scope(|| Generator::new(42).integers(&mut buffer, 5..))?;
    assert!(!done.query()?);
    gate.open();
    assert_eq!(buffer.to_vec().await?, expected);

    Generator::new(42).integers(&mut pinned, 5..)?;
    assert_eq!(*pinned.read().await?, expected);
    let mut generator = Generator::new(42);
    let graph = stream.capture(|| generator.integers(&mut buffer, 5..).map(drop))?;
    for _ in 0..2 {
        generator.set_position(0);
        buffer.fill(0)?;
        graph.launch()?;
        assert_eq!(buffer.to_vec().await?, expected);
    }
    Ok(())
}
