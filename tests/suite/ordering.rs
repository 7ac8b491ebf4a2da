//! Random programs on several streams give what they would give on one.

use std::collections::VecDeque;

use gpu_futures::testing::Gate;
use gpu_futures::{Buffer, Kernel, LaunchConfig, PinnedBuffer, Stream};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::support::{Rig, cpu_stream, poll_once};

const LEN: usize = 600;
const BUFFERS: usize = 4;
const STREAMS: usize = 3;

#[derive(Clone, Debug)]
enum Step {
    Fill {
        start: usize,
        value: i32,
    },
    Add {
        from: usize,
        amount: i32,
    },
    Copy {
        from: usize,
    },
    /// Out to another device and back.
    Travel {
        from: usize,
    },
    /// Drops the buffer, whose memory the new one may get.
    Replace {
        value: i32,
    },
    Wait {
        other: usize,
    },
    Hold,
    Open,
    /// Copies to pinned memory, which is checked at the end.
    Snapshot,
    AbandonDownload,
}

fn steps() -> impl Strategy<Value = Vec<(usize, usize, Step)>> {
    let step = prop_oneof![
        (0..LEN, any::<i32>()).prop_map(|(start, value)| Step::Fill { start, value }),
        (1..BUFFERS, any::<i32>()).prop_map(|(from, amount)| Step::Add { from, amount }),
        (1..BUFFERS).prop_map(|from| Step::Copy { from }),
        (1..BUFFERS).prop_map(|from| Step::Travel { from }),
        any::<i32>().prop_map(|value| Step::Replace { value }),
        (0..STREAMS).prop_map(|other| Step::Wait { other }),
        Just(Step::Hold),
        Just(Step::Open),
        Just(Step::Snapshot),
        Just(Step::AbandonDownload),
    ];
    prop::collection::vec((0..STREAMS, 0..BUFFERS, step), 1..60)
}

async fn run(
    add: &Kernel,
    streams: &[Stream; STREAMS],
    steps: Vec<(usize, usize, Step)>,
) -> gpu_futures::Result<()> {
    let _guards = (cpu_stream(2).enter(), streams[0].enter());
    let mut abroad = cpu_stream(2).in_scope(|| Buffer::zeros(LEN))?;
    let mut buffers =
        (0..BUFFERS).map(|_| Buffer::<i32>::zeros(LEN)).collect::<Result<Vec<_>, _>>()?;
    let mut model = vec![vec![0; LEN]; BUFFERS];
    let (mut gates, mut snapshots) = (VecDeque::new(), Vec::new());

    for (stream, to, step) in steps {
        let stream = &streams[stream];
        let _guard = stream.enter();
        let pair = |offset: usize| [to, (to + offset) % BUFFERS];
        match step {
            Step::Fill { start, value } => {
                buffers[to].view_mut(start..)?.fill(value)?;
                model[to][start..].fill(value);
            }
            Step::Add { from, amount } => {
                let [out, input] = buffers.get_disjoint_mut(pair(from)).unwrap();
                // SAFETY: both buffers have `LEN` elements.
                unsafe {
                    add.launch(LaunchConfig::for_len(LEN), (&*input, out, amount, LEN as u32))
                }?;
                model[to] =
                    model[pair(from)[1]].iter().map(|value| value.wrapping_add(amount)).collect();
            }
            Step::Copy { from } | Step::Travel { from } => {
                let [out, input] = buffers.get_disjoint_mut(pair(from)).unwrap();
                match step {
                    Step::Copy { .. } => out.copy_from(input)?,
                    _ => abroad.copy_from(input).and_then(|_| out.copy_from(&abroad))?,
                };
                model[to] = model[pair(from)[1]].clone();
            }
            Step::Replace { value } => {
                drop(buffers.remove(to));
                buffers.insert(to, Buffer::full(LEN, value)?);
                model[to].fill(value);
            }
            Step::Wait { other } => stream.wait_stream(&streams[other])?,
            Step::Hold => gates.push_back(Gate::hold(stream)?),
            Step::Open => drop(gates.pop_back()),
            Step::Snapshot => {
                let mut pinned = PinnedBuffer::zeros(LEN).await?;
                pinned.copy_from(&buffers[to])?;
                snapshots.push((pinned, model[to].clone()));
            }
            Step::AbandonDownload => drop(poll_once(&mut Box::pin(buffers[to].to_vec()))),
        }
    }

    // The latest first, so that later work gets every chance to overtake earlier work.
    while let Some(gate) = gates.pop_back() {
        gate.open();
        std::thread::yield_now();
    }
    for (pinned, expected) in snapshots {
        assert!(*pinned.read().await? == expected);
    }
    for (buffer, expected) in buffers.iter().zip(model) {
        assert!(buffer.to_vec().await? == expected);
    }
    Ok(())
}

#[test]
fn random_programs_match_a_sequential_model() {
    let rig = Rig::blocking();
    let (add, streams) = (futures::executor::block_on(rig.add_kernel()), rig.streams());
    let config = Config {
        cases: 300,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let test = |steps| Ok(futures::executor::block_on(run(&add, &streams, steps))?);
    TestRunner::new(config).run(&steps(), test).unwrap();
}

#[tokio::test]
async fn readers_wait_for_the_writer_but_not_for_each_other() {
    let rig = Rig::new().await;
    let [writer, slow, quick] = rig.streams();
    let [mut slow_copy, mut quick_copy] =
        [(); 2].map(|()| writer.in_scope(|| Buffer::zeros(8)).unwrap());
    let (writing, reading) = (Gate::hold(&writer).unwrap(), Gate::hold(&slow).unwrap());
    let mut shared = writer.in_scope(|| Buffer::full(8, 1u8)).unwrap();
    slow.in_scope(|| slow_copy.copy_from(&shared)).unwrap();
    let copied = quick.in_scope(|| quick_copy.copy_from(&shared)).unwrap();
    assert_eq!(copied.query(), Ok(false));

    writing.open();
    copied.await.unwrap();
    let overwritten = quick.in_scope(|| shared.fill(2)).unwrap();
    writer.launch_host(|| ()).unwrap().await.unwrap();
    assert_eq!(overwritten.query(), Ok(false), "a writer waits for every reader");
    reading.open();
    assert_eq!(slow_copy.to_vec().await.unwrap(), [1; 8]);
    assert_eq!(shared.to_vec().await.unwrap(), [2; 8]);
}
