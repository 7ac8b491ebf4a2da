//! A graph leaves out nothing that its closure queued, and nobody sees a state that never existed.

use gpu_futures::testing::Gate;
use gpu_futures::{Buffer, Result, ops};

use super::assert_refused;
use crate::support::{Rig, cpu_stream, poll_once};

#[tokio::test]
async fn work_on_a_stream_that_never_waited_for_the_root_is_recorded() -> Result<()> {
    let rig = Rig::new().await;
    let [root, side] = rig.streams();
    let [mut x, mut doubled, mut sum] = [1, 0, 0].map(|value| Buffer::full(1, value).unwrap());
    let graph = root.capture(|| {
        side.in_scope(|| ops::scale(&mut doubled, &x, 2))?;
        ops::add(&mut sum, &doubled, &doubled).map(drop)
    })?;
    x.fill(10)?;
    graph.launch()?;
    assert_eq!(sum.to_vec().await?, [40]);
    Ok(())
}

#[tokio::test]
async fn what_cannot_be_recorded_is_refused_on_every_stream() -> Result<()> {
    let rig = Rig::new().await;
    let ([root, side, held], elsewhere) = (rig.streams(), cpu_stream(5));
    let mut remote = elsewhere.in_scope(|| Buffer::<u8>::zeros(1))?;
    let _gate = Gate::hold(&held)?;
    let graph = root.capture(|| {
        assert_eq!([&root, &side, &elsewhere].map(|it| it.is_capturing()), [true, true, false]);
        assert!(!std::thread::scope(|scope| scope.spawn(|| root.is_capturing()).join().unwrap()));
        assert_refused(remote.fill(1));
        assert_refused(side.launch_host(|| ()));
        assert_refused(side.wait_stream(&held));
        Ok(())
    })?;
    assert!(graph.is_empty() && !root.is_capturing());
    assert_eq!(remote.to_vec().await?, [0]);
    Ok(())
}

fn assert_one_state(values: &[u8]) {
    assert!(values[1..] == values[..values.len() - 1], "two states are mixed");
}

#[tokio::test]
async fn a_download_sees_one_state_of_a_buffer_that_a_graph_writes() -> Result<()> {
    let rig = Rig::new().await;
    // The buffer has more chunks than one download queues at a time.
    let ([reader, writer], mut buffer) = (rig.streams(), Buffer::full(17 << 20, 1u8)?);
    let graph = writer.capture(|| buffer.fill(2).map(drop))?;
    // This leaves pinned blocks in the pool, so that the next download queues chunks at once.
    buffer.to_vec().await?;
    let gate = Gate::hold(&reader)?;
    let mut download = Box::pin(reader.scope(buffer.to_vec()));
    assert!(poll_once(&mut download).is_pending());
    writer.in_scope(|| graph.launch())?;
    gate.open();
    assert_one_state(&download.await?);
    Ok(())
}

#[tokio::test]
async fn a_graph_sees_all_of_an_upload_or_none_of_it() -> Result<()> {
    let rig = Rig::new().await;
    let (_guard, twos) = (rig.stream().enter(), vec![2u8; 1 << 20]);
    let (mut input, mut seen) = (Buffer::full(twos.len(), 1)?, Buffer::zeros(twos.len())?);
    let graph = rig.stream().capture(|| seen.copy_from(&input).map(drop))?;
    let mut upload = Box::pin(input.copy_from_slice(&twos));
    while poll_once(&mut upload).is_pending() {
        graph.launch()?;
        assert_one_state(&seen.to_vec().await?);
    }
    graph.launch()?;
    assert!(seen.to_vec().await? == twos);
    Ok(())
}
