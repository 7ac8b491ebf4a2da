//! The memory of buffers that are made in a capture.

use futures::executor::block_on;
use gpu_futures::testing::{self, Gate};
use gpu_futures::{Buffer, Device, Error, GraphPool, Kernel, Result, Stream};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::{LEN, add, assert_refused, value, zeros};
use crate::support::{Rig, cpu_stream, isolated};

/// Passes `input` through a buffer of each length, adding 1 each time.
fn chain(
    kernel: &Kernel,
    input: &Buffer<i32>,
    lengths: impl IntoIterator<Item = usize>,
) -> Result<Buffer<i32>> {
    let mut last = None;
    for len in lengths {
        // SAFETY: only the first `LEN` elements are read, after `add` has written them.
        let mut next = unsafe { Buffer::uninit(len) }?;
        add(kernel, last.as_ref().unwrap_or(input), &mut next, 1)?;
        last = Some(next);
    }
    Ok(last.unwrap())
}

fn chain_to(
    kernel: &Kernel,
    input: &Buffer<i32>,
    lengths: impl IntoIterator<Item = usize>,
    out: &mut Buffer<i32>,
) -> Result<()> {
    add(kernel, &chain(kernel, input, lengths)?, out, 0).map(drop)
}

#[tokio::test]
async fn a_chain_needs_what_it_needs_when_launched() -> Result<()> {
    if !isolated() {
        return Ok(());
    }
    let rig = Rig::new().await;
    let (kernel, [input, mut out], stream) = (rig.add_kernel().await, zeros(), rig.stream());
    let (len, others) = (rig.size(512 << 10), rig.device.memory_stats().in_use);
    let growing = Vec::from_iter((1..=64).map(|step| LEN + step * 64));
    for lengths in [vec![len; 64], growing] {
        let peak = 4 * (lengths[62] + lengths[63]);
        rig.device.set_memory_limit(others + peak + 256);
        let graph = stream.capture(|| chain_to(&kernel, &input, lengths, &mut out))?;
        assert_eq!(graph.memory().temporaries, rig.device.memory_stats().in_use - others);
        assert!((peak..peak + 256).contains(&graph.memory().temporaries));
        out.fill(0).and(graph.launch())?;
        assert_eq!(value(&out).await, 64);
    }
    Ok(())
}

#[tokio::test]
async fn a_buffer_that_is_more_than_a_temporary_keeps_its_memory() -> Result<()> {
    let rig = Rig::new().await;
    let (kernel, [root, outside], [input, mut a, mut b]) =
        (rig.add_kernel().await, rig.streams(), zeros());
    let (pool, mut kept) = (GraphPool::new(&rig.device), None);
    let graph = pool.capture(&root, || {
        kept = Some(chain(&kernel, &input, [LEN; 3])?);
        let make = || outside.in_scope(|| Buffer::full(LEN, 10));
        add(&kernel, &std::thread::scope(|scope| scope.spawn(make).join().unwrap())?, &mut a, 1)?;
        // SAFETY: the other thread writes it first.
        let mut shared = unsafe { Buffer::uninit(LEN) }?;
        let fill = || block_on(root.in_scope(|| shared.fill(20))?);
        std::thread::scope(|scope| scope.spawn(fill).join().unwrap())?;
        add(&kernel, &shared, &mut b, 1)?;
        assert_ne!(Buffer::<i32>::zeros(LEN)?.address(), 0);
        Ok(())
    })?;
    assert_eq!(graph.memory().buffers, 7 * LEN * 4);
    let scribble = pool.capture(&root, || Buffer::full(4 * LEN, -1).map(drop))?;
    for _ in 0..2 {
        graph.launch().and(scribble.launch())?;
        let kept = kept.as_ref().unwrap();
        assert_eq!((value(kept).await, value(&a).await, value(&b).await), (3, 11, 21));
    }
    Ok(())
}

/// Each step reads a live buffer into a new one on a random stream, and some buffers are dropped.
#[tokio::test]
async fn temporaries_on_random_forks_give_the_eager_results() -> Result<()> {
    let rig = Rig::new().await;
    let (kernel, streams) = (rig.add_kernel().await, rig.streams::<3>());
    for seed in 0..8 {
        let (mut rng, mut outputs) = (StdRng::seed_from_u64(seed), Vec::new());
        let graph = streams[0].capture(|| {
            streams[1..].iter().try_for_each(|fork| fork.wait_stream(&streams[0]))?;
            let mut live = vec![(Buffer::full(LEN, 1)?, 1)];
            for step in 0..30 {
                let _guard = streams[rng.random_range(0..3)].enter();
                let (from, value) = &live[rng.random_range(0..live.len())];
                let mut to = Buffer::full(rng.random_range(LEN..4 * LEN), -1)?;
                add(&kernel, from, &mut to, step)?;
                live.push((to, value + step));
                while live.len() > rng.random_range(1..6) {
                    let (ended, value) = live.swap_remove(rng.random_range(0..live.len()));
                    outputs.push((Buffer::zeros(LEN)?, value));
                    add(&kernel, &ended, &mut outputs.last_mut().unwrap().0, 0)?;
                }
            }
            Ok(())
        })?;
        assert!(graph.memory().temporaries <= 9 * 16 * LEN, "{:?}", graph.memory());
        graph.launch()?;
        for (output, expected) in &outputs {
            assert_eq!(value(output).await, *expected, "seed {seed}");
        }
    }
    Ok(())
}

#[tokio::test]
async fn the_graphs_of_a_pool_share_its_memory_and_run_in_turn() -> Result<()> {
    if !isolated() {
        return Ok(());
    }
    let rig = Rig::new().await;
    let (kernel, streams, [input]) = (rig.add_kernel().await, rig.streams::<4>(), zeros());
    let (mut outputs, pool) = (zeros::<4>(), GraphPool::new(&rig.device));
    let (others, mut graphs) = (rig.device.memory_stats().in_use, Vec::new());
    for (batch, out) in [1, 4, 8, 2].into_iter().zip(&mut outputs) {
        let step = || chain_to(&kernel, &input, vec![batch * 512; batch + 1], out);
        graphs.push(pool.capture(&streams[0], step)?);
    }
    assert_eq!(rig.device.memory_stats().in_use - others, 2 * 8 * 512 * 4);

    let gate = Gate::hold(&streams[0])?;
    let launch =
        |(stream, graph): (&Stream, &gpu_futures::Graph)| stream.in_scope(|| graph.launch());
    let launches = streams.iter().zip(&graphs).map(launch).collect::<Result<Vec<_>>>()?;
    assert!(!launches[3].query()?);
    gate.open();
    for (out, expected) in outputs.iter().zip([2, 5, 9, 3]) {
        assert_eq!(value(out).await, expected);
    }
    drop((pool, graphs));
    assert_eq!(rig.device.memory_stats().in_use, others);
    Ok(())
}

#[tokio::test]
async fn a_graph_inside_a_capture_needs_another_pool() -> Result<()> {
    let rig = Rig::new().await;
    let (kernel, stream, [input, mut a, mut b]) = (rig.add_kernel().await, rig.stream(), zeros());
    let pool = GraphPool::new(&rig.device);
    let inner = pool.capture(&stream, || chain_to(&kernel, &input, [LEN; 2], &mut a))?;
    let mut outer = || {
        let before = Buffer::full(LEN, 50)?;
        inner.launch()?;
        add(&kernel, &before, &mut b, 1).map(drop)
    };
    assert_refused(pool.capture(&stream, &mut outer));
    let outer = stream.capture(outer)?;
    assert_eq!(outer.memory().temporaries, inner.memory().temporaries + LEN * 4);
    outer.launch()?;
    assert_eq!((value(&a).await, value(&b).await), (2, 51));
    let elsewhere = pool.capture(&cpu_stream(5), || Ok(()));
    assert!(matches!(elsewhere, Err(Error::DeviceMismatch { .. })));
    Ok(())
}

#[tokio::test]
async fn a_fault_does_not_pass_through_a_pool() -> Result<()> {
    let (faulty, sound) = (cpu_stream(4), cpu_stream(4));
    let pool = GraphPool::new(&Device::open("cpu:4")?);
    let graph = pool.capture(&sound, || Buffer::full(4, 1).map(drop))?;
    testing::fault(&faulty)?;
    assert!(matches!(faulty.in_scope(|| graph.launch())?.await, Err(Error::Fault { .. })));
    sound.in_scope(|| graph.launch())?.await
}

#[tokio::test]
async fn hundreds_of_temporaries_on_hundreds_of_forks_give_the_eager_results() -> Result<()> {
    const COUNT: i32 = 700;
    let rig = Rig::new().await;
    let (kernel, [input], root) = (rig.add_kernel().await, zeros(), rig.stream());
    let forks = Vec::from_iter((0..100).map(|_| rig.stream()));
    let mut outs = Vec::from_iter((0..2 * COUNT).map(|_| Buffer::zeros(LEN).unwrap()));
    let graph = root.capture(|| {
        // All of a wave are alive at once, and the second wave takes the memory of the first.
        for (wave, outs) in (0..).zip(outs.chunks_mut(COUNT as usize)) {
            let mut live = Vec::new();
            for (n, fork) in (wave * COUNT..).zip(forks.iter().cycle().take(outs.len())) {
                // SAFETY: only the first `LEN` elements are read, after `add` has written them.
                let mut temporary = unsafe { Buffer::uninit(LEN + 64 * (n as usize % 7)) }?;
                fork.in_scope(|| add(&kernel, &input, &mut temporary, n))?;
                live.push(temporary);
            }
            for ((temporary, out), fork) in live.iter().zip(outs).zip(forks.iter().rev().cycle()) {
                fork.in_scope(|| add(&kernel, temporary, out, 1))?;
            }
        }
        Ok(())
    })?;
    assert!(graph.memory().temporaries <= COUNT as usize * 4 * (LEN + 64 * 5));
    graph.launch()?;
    for (out, expected) in outs.iter().zip(1..) {
        assert_eq!(value(out).await, expected);
    }
    Ok(())
}

#[tokio::test]
async fn a_graph_follows_its_pool_before_a_rebound_buffer_can_take_the_old_addresses() -> Result<()>
{
    let rig = Rig::new().await;
    let (kernel, [input, mut out], stream) = (rig.add_kernel().await, zeros(), rig.stream());
    let pool = GraphPool::new(&rig.device);
    let small = pool.capture(&stream, || chain_to(&kernel, &input, [LEN], &mut out))?;
    let _large = pool.capture(&stream, || chain_to(&kernel, &input, [8 * LEN], &mut out))?;
    // The pool's first memory is spare now, and fits these.
    let others = Vec::from_iter((1..=8).map(|n| stream.in_scope(|| Buffer::full(LEN, n)).unwrap()));
    let mut bound = &input;
    for (other, n) in others.iter().zip(1..) {
        small.rebind(bound, other)?;
        small.launch()?;
        assert_eq!((value(&out).await, value(other).await), (n + 1, n));
        bound = other;
    }
    Ok(())
}
