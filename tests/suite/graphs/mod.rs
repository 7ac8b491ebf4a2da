//! Capture and replay.

#[cfg(feature = "ops")]
mod random;
#[cfg(feature = "ops")]
mod states;
mod temporaries;
#[cfg(feature = "ops")]
mod updates;

use std::panic::{AssertUnwindSafe, catch_unwind};

use futures::executor::block_on;
use gpu_futures::testing::{self, Gate};
use gpu_futures::{
    Buffer, Completion, Device, Error, Event, Graph, Kernel, LaunchConfig, PinnedBuffer, Result,
};

use crate::support::{Rig, cpu_stream, isolated, poll_once};

const LEN: usize = 300;

fn add(kernel: &Kernel, from: &Buffer<i32>, to: &mut Buffer<i32>, n: i32) -> Result<Completion> {
    // SAFETY: both buffers have `LEN` elements.
    unsafe { kernel.launch(LaunchConfig::for_len(LEN), (from, to, n, LEN as u32)) }
}

fn zeros<const N: usize>() -> [Buffer<i32>; N] {
    std::array::from_fn(|_| Buffer::zeros(LEN).unwrap())
}

async fn value(buffer: &Buffer<i32>) -> i32 {
    let values = buffer.to_vec().await.unwrap();
    assert_eq!(values, [values[0]; LEN]);
    values[0]
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>) {
    assert!(matches!(result, Err(Error::Capture { .. })), "{result:?}");
}

#[tokio::test]
async fn nothing_runs_until_the_launch_and_each_launch_runs_it_all() -> Result<()> {
    fn is_handle<T: Clone + Send + Sync + 'static>(_: &T) {}

    let rig = Rig::new().await;
    let (kernel, [mut a, mut b]) = (rig.add_kernel().await, zeros());
    let graph = rig.stream().capture(|| {
        add(&kernel, &a, &mut b, 1)?;
        add(&kernel, &b, &mut a, 10).map(drop)
    })?;
    is_handle(&graph);
    assert_eq!((graph.len(), graph.device()), (2, &rig.device));
    assert_eq!(value(&a).await, 0);
    for _ in 0..3 {
        graph.launch()?;
    }
    assert_eq!((value(&a).await, value(&b).await), (33, 23));

    let empty = rig.stream().capture(|| Ok(()))?;
    assert!(empty.is_empty());
    empty.launch()?.await
}

#[tokio::test]
async fn forks_join_by_events_and_by_buffers() -> Result<()> {
    let rig = Rig::new().await;
    let kernel = rig.add_kernel().await;
    let [root, by_event, by_buffer, bystander] = rig.streams();
    let [mut a, mut b, mut c, mut d, mut outside] = zeros();
    let graph = root.capture(|| {
        a.fill(1)?;
        by_event.wait_event(&root.record_event()?)?;
        by_event.in_scope(|| b.fill(2))?;
        by_buffer.in_scope(|| add(&kernel, &a, &mut c, 100))?;
        bystander.in_scope(|| outside.fill(7))?;
        root.wait_stream(&by_event)?;
        add(&kernel, &b, &mut d, 1000)?;
        // Must follow the read on the fork that is never joined by hand.
        a.fill(5).map(drop)
    })?;
    assert_eq!(graph.len(), 6);
    assert_eq!((value(&b).await, value(&c).await, value(&outside).await), (0, 0, 0));
    graph.launch()?.await?;
    assert_eq!((value(&a).await, value(&c).await, value(&d).await), (5, 101, 1002));
    assert_eq!(value(&outside).await, 7);
    Ok(())
}

#[tokio::test]
async fn a_replay_is_ordered_against_other_streams() -> Result<()> {
    let rig = Rig::new().await;
    let (kernel, [mut a, mut b, mut c]) = (rig.add_kernel().await, zeros());
    let [before, during, after] = rig.streams();
    let graph = during.capture(|| add(&kernel, &a, &mut b, 1).map(drop))?;

    let gate = Gate::hold(&before)?;
    before.in_scope(|| a.fill(10))?;
    let replayed = during.in_scope(|| graph.launch())?;
    let overwritten = after.in_scope(|| a.fill(0))?;
    after.in_scope(|| add(&kernel, &b, &mut c, 100))?;
    drop(graph);
    assert!(!replayed.query()? && !overwritten.query()?);
    gate.open();
    assert_eq!(value(&c).await, 111);
    Ok(())
}

#[tokio::test]
async fn replays_from_many_threads_never_race() -> Result<()> {
    let rig = Rig::new().await;
    let (kernel, [mut a, mut b]) = (rig.add_kernel().await, zeros());
    let graph = rig.stream().capture(|| {
        add(&kernel, &a, &mut b, 1)?;
        add(&kernel, &b, &mut a, 0).map(drop)
    })?;
    std::thread::scope(|scope| {
        for stream in rig.streams::<4>() {
            let graph = &graph;
            scope.spawn(move || stream.in_scope(|| (0..200).for_each(|_| _ = graph.launch())));
        }
    });
    assert_eq!(value(&a).await, 800);
    Ok(())
}

#[tokio::test]
async fn a_graph_keeps_its_buffers_and_kernels_and_no_longer() -> Result<()> {
    if !isolated() {
        return Ok(());
    }
    let rig = Rig::new().await;
    let (kernel, input, [mut out]) = (rig.add_kernel().await, Buffer::full(LEN, 4)?, zeros());
    let graph = rig.stream().capture(|| {
        let mut temporary = Buffer::zeros(LEN)?;
        add(&kernel, &input, &mut temporary, 1)?;
        add(&kernel, &temporary, &mut out, 1).map(drop)
    })?;
    drop((kernel, input));
    rig.device.trim().await?;
    assert_eq!(rig.device.memory_stats().in_use, 3 * LEN * 4);
    let others = [Buffer::full(LEN, -1)?, Buffer::full(LEN, -1)?];
    graph.launch()?;
    assert_eq!((value(&out).await, value(&others[0]).await, value(&others[1]).await), (6, -1, -1));
    drop((graph, others));
    assert_eq!(rig.device.memory_stats().in_use, LEN * 4);
    Ok(())
}

#[tokio::test]
async fn a_buffer_made_in_a_capture_has_its_value_before_any_launch() -> Result<()> {
    let rig = Rig::new().await;
    let (stream, mut made) = (rig.stream(), None);
    drop(stream.in_scope(|| Buffer::full(LEN, 42))?);
    let graph = stream.capture(|| Buffer::full(LEN, 7).map(|buffer| made = Some(buffer)))?;
    let mut made = made.unwrap();
    assert_eq!(value(&made).await, 7);
    made.fill(1)?;
    graph.launch()?;
    assert_eq!(value(&made).await, 7);
    Ok(())
}

#[tokio::test]
async fn what_cannot_be_recorded_is_a_typed_error() -> Result<()> {
    let rig = Rig::new().await;
    let ([root, busy, idle], [mut a]) = (rig.streams(), zeros());
    let (mut pinned, foreign) = (PinnedBuffer::<i32>::zeros(LEN).await?, cpu_stream(5));
    let mut elsewhere = foreign.in_scope(|| Buffer::<i32>::zeros(LEN))?;
    let (event, gate) = (Event::new(), Gate::hold(&busy)?);
    let mut inner = None;
    let graph = root.capture(|| {
        let mut filled = a.fill(1)?;
        assert!(matches!(poll_once(&mut filled), std::task::Poll::Ready(Err(_))));
        assert_refused(filled.synchronize());
        inner = Some(filled);
        event.record()?;
        pinned.copy_from(&a)?;
        assert_refused(event.query());
        assert_refused(root.synchronize());
        assert_refused(rig.device.synchronize());
        assert_refused(root.launch_host(|| ()));
        assert_refused(root.keep_alive(()));
        assert_refused(Gate::hold(&root));
        assert_refused(Event::timed().record());
        assert_refused(root.wait_stream(&busy));
        assert_refused(foreign.wait_event(&event));
        assert_refused(foreign.in_scope(|| elsewhere.copy_from(&a)));
        assert_refused(idle.capture(|| Ok(())));
        assert_refused(block_on(a.to_vec()));
        assert_refused(block_on(idle.scope(a.to_vec())));
        assert_refused(block_on(a.copy_from_slice(&[0; LEN])));
        assert_refused(block_on(pinned.read()));
        root.wait_stream(&idle)
    })?;
    gate.open();
    assert_eq!(graph.len(), 2);
    assert_refused(inner.unwrap().await);
    assert_refused(idle.wait_event(&event));
    idle.in_scope(|| graph.launch())?.await?;
    assert_eq!(*pinned.read().await?, [1; LEN]);
    event.record_on(&root)?;
    event.await
}

#[tokio::test]
async fn an_error_or_a_panic_ends_the_capture() -> Result<()> {
    let rig = Rig::new().await;
    let (stream, [mut a]) = (rig.stream(), zeros());
    let failed = stream.capture(|| a.fill(1).and(Err(Error::NotReady)));
    assert_eq!(failed.unwrap_err(), Error::NotReady);
    let panics = || stream.capture(|| a.fill(2).map(|_| panic!("in a capture")));
    assert!(catch_unwind(AssertUnwindSafe(panics)).is_err());

    assert_eq!(stream.scope(value(&a)).await, 0);
    stream.in_scope(|| a.fill(3))?.await?;
    assert_eq!(stream.capture(|| a.fill(4).map(drop))?.len(), 1);
    assert_eq!(value(&a).await, 3);
    Ok(())
}

#[tokio::test]
async fn other_threads_use_a_captured_stream_undisturbed() -> Result<()> {
    let rig = Rig::new().await;
    let (stream, [mut a]) = (rig.stream(), zeros());
    let graph = stream.capture(|| {
        a.fill(1)?;
        let other = || block_on(stream.scope(async { Buffer::full(3, 8u8)?.to_vec().await }));
        assert_eq!(std::thread::scope(|scope| scope.spawn(other).join().unwrap())?, [8; 3]);
        a.fill(2).map(drop)
    })?;
    assert_eq!(graph.len(), 2);
    Ok(())
}

#[tokio::test]
async fn a_replay_cannot_race_with_the_host() -> Result<()> {
    let rig = Rig::new().await;
    let (mut up, mut down) = (PinnedBuffer::zeros(LEN).await?, PinnedBuffer::zeros(LEN).await?);
    let [mut a] = zeros();
    let graph = rig.stream().capture(|| a.copy_from(&up).and(down.copy_from(&a)).map(drop))?;
    let is_refused = |graph: &Graph| matches!(graph.launch(), Err(Error::Invalid { .. }));

    let mut input = up.write().await?;
    assert!(is_refused(&graph));
    input.fill(6);
    drop(input);
    let input = up.read().await?;
    graph.launch()?;
    let output = down.read().await?;
    assert!(is_refused(&graph));
    assert_eq!((&*output, &*input), (&[6; LEN][..], &[6; LEN][..]));
    drop(output);
    graph.launch()?.await
}

#[tokio::test]
async fn a_launch_inside_a_capture_is_recorded() -> Result<()> {
    let rig = Rig::new().await;
    let (kernel, [mut a, mut b]) = (rig.add_kernel().await, zeros());
    let step = rig.stream().capture(|| {
        add(&kernel, &a, &mut b, 1)?;
        a.copy_from(&b).map(drop)
    })?;
    let steps = rig.stream().capture(|| (0..5).try_for_each(|_| step.launch().map(drop)))?;
    drop(step);
    steps.launch()?;
    assert_eq!((steps.len(), value(&a).await), (10, 5));
    Ok(())
}

#[tokio::test]
async fn a_fault_reaches_the_replay_and_spares_the_graph() -> Result<()> {
    let device = Device::open("cpu:4")?;
    let (faulty, sound) = (cpu_stream(4), device.default_stream());
    let graph = faulty.capture(|| Ok(()))?;
    testing::fault(&faulty)?;
    assert!(matches!(faulty.in_scope(|| graph.launch())?.await, Err(Error::Fault { .. })));
    sound.in_scope(|| graph.launch())?.await
}

#[tokio::test]
async fn a_graph_prints_its_kernels_its_needed_edges_and_its_memory() -> Result<()> {
    let rig = Rig::new().await;
    let (kernel, [root, fork], [mut a, mut b]) = (rig.add_kernel().await, rig.streams(), zeros());
    let mut pinned = PinnedBuffer::zeros(LEN).await?;
    let graph = root.capture(|| {
        a.fill(1)?;
        fork.in_scope(|| add(&kernel, &a, &mut b, 1))?;
        Buffer::<u8>::zeros(10)?;
        pinned.copy_from(&a)?;
        a.copy_from(&b).map(drop)
    })?;
    let expected = r#"digraph {
  label="DEVICE: 2400 bytes of buffers, 10 of temporaries, 1200 pinned";
  node [shape=box];
  0 [label="fill\n300 i32"];
  1 [label="add\ngrid [2, 1, 1], block [256, 1, 1]"];
  0 -> 1;
  2 [label="fill\n10 u8"];
  0 -> 2;
  3 [label="download\n300 i32"];
  2 -> 3;
  4 [label="copy\n300 i32"];
  1 -> 4;
  3 -> 4;
}"#;
    assert_eq!(graph.to_string(), expected.replace("DEVICE", &rig.device.to_string()));
    Ok(())
}

#[tokio::test]
async fn a_kernel_s_name_stays_text_in_graphviz() -> Result<()> {
    let stream = cpu_stream(0);
    let kernel = Kernel::builder(r#"a"];\N &lt;"#).cpu(|| ()).load(stream.device()).await?;
    // SAFETY: the kernel has only a CPU body.
    let graph =
        stream.capture(|| unsafe { kernel.launch(LaunchConfig::for_len(1), ()) }.map(drop))?;
    assert!(graph.to_string().contains(r#"0 [label="a\"];\\N &amp;lt;\ngrid"#), "{graph}");
    Ok(())
}
