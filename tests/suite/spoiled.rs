//! Memory that failed work should have written is never read as good, and good memory never as bad.

use gpu_futures::ops::{self, MatMulOptions, MatMulShape};
use gpu_futures::testing::Gate;
use gpu_futures::{Buffer, Copy2d, Result};

use crate::support::{Rig, assert_fault, fault_behind_a_gate, poll_once};

/// Reads on a stream of its own, which the read may fault.
async fn read(rig: &Rig, buffer: &Buffer<f32>) -> Result<Vec<f32>> {
    rig.stream().scope(buffer.to_vec()).await
}

async fn spoiled(rig: &Rig, len: usize) -> Result<Buffer<f32>> {
    let stream = rig.stream();
    let gate = fault_behind_a_gate(&stream);
    let buffer = stream.in_scope(|| Buffer::full(len, 1.0))?;
    gate.open();
    assert_fault(read(rig, &buffer).await, "injected");
    Ok(buffer)
}

#[tokio::test]
async fn failing_pending_work_reaches_its_waiters_and_all_that_follows_its_data() -> Result<()> {
    let rig = Rig::new().await;
    let [stuck, reader, follower, overwriter] = rig.streams();
    let [mut output, mut copy, mut input] = [(); 3].map(|()| Buffer::full(2, 0.0f32).unwrap());
    let finished = stuck.in_scope(|| input.fill(1.0))?;
    finished.clone().await?;

    let gate = Gate::hold(&stuck)?;
    let mut pending = stuck.in_scope(|| output.copy_from(&input))?;
    let copied = reader.in_scope(|| copy.copy_from(&output))?;
    follower.wait_stream(&reader)?;
    overwriter.in_scope(|| input.fill(2.0))?;
    assert!(poll_once(&mut pending).is_pending());

    stuck.fail_pending("the peer has died");
    assert_fault(pending.await, "the peer has died");
    gate.open();
    for waiter in [copied, follower.completed()] {
        assert_fault(waiter.await, "the peer has died");
    }
    assert_fault(read(&rig, &copy).await, "the peer has died");
    assert_eq!((finished.await, read(&rig, &input).await), (Ok(()), Ok(vec![2.0; 2])));

    stuck.clear_fault()?;
    stuck.in_scope(|| output.fill(3.0))?;
    assert_eq!(read(&rig, &output).await?, [3.0; 2]);
    Ok(())
}

#[tokio::test]
async fn failing_pending_work_covers_work_behind_a_queued_clear() -> Result<()> {
    let rig = Rig::new().await;
    let (stream, mut buffer) = (rig.stream(), Buffer::<f32>::zeros(1)?);
    let gate = Gate::hold(&stream)?;
    stream.clear_fault()?;
    let filled = stream.in_scope(|| buffer.fill(1.0))?;
    stream.fail_pending("given up");
    gate.open();
    assert_fault(filled.await, "given up");
    Ok(())
}

#[tokio::test]
async fn a_borrowed_range_fails_with_the_work_that_should_have_filled_it() -> Result<()> {
    let rig = Rig::new().await;
    let (stream, mut owner) = (rig.stream(), Buffer::<f32>::zeros(2)?);
    let gate = fault_behind_a_gate(&stream);
    stream.in_scope(|| owner.fill(1.0))?;
    // SAFETY: the owner has two elements, and its last use was queued on the stream.
    let mut borrowed = unsafe { Buffer::from_raw_parts(&stream, owner.address(), 2, owner) }?;
    gate.open();
    assert_fault(read(&rig, &borrowed).await, "injected");
    rig.stream().in_scope(|| borrowed.fill(2.0))?;
    assert_eq!(read(&rig, &borrowed).await?, [2.0; 2]);
    Ok(())
}

#[tokio::test]
async fn ranges_rows_and_products_heal_a_buffer_only_if_they_cover_it() -> Result<()> {
    type Write = fn(&mut Buffer<f32>, &Buffer<f32>) -> Result<()>;
    fn rows(to: &mut Buffer<f32>, from: &Buffer<f32>, columns: usize) -> Result<()> {
        to.copy_2d(from, Copy2d { rows: 2, columns, to_pitch: 2, from_pitch: 3 }).map(drop)
    }
    fn product(to: &mut Buffer<f32>, from: &Buffer<f32>, start: usize) -> Result<()> {
        let shape = MatMulShape { rows: 1, inner: 1, columns: 2 };
        let options = MatMulOptions::new().alpha(0.5);
        ops::matmul_with(&mut to.view_mut(start..)?, from, from, shape, options).map(drop)
    }

    let rig = Rig::new().await;
    let _guard = rig.stream().enter();
    let from = Buffer::full(6, 2.0f32)?;
    let mut cases: Vec<(Write, bool)> = vec![
        (|to, from| to.copy_ranges(from, [(0..3, 1), (5..6, 0)]).map(drop), true),
        (|to, from| to.copy_ranges(from, [(0..2, 2), (5..6, 0)]).map(drop), false),
        (|to, from| rows(to, from, 2), true),
        (|to, from| rows(to, from, 1), false),
    ];
    if ops::prepare_matmul(&rig.device).await.is_ok() {
        cases.push((|to, from| product(to, from, 0).and_then(|()| product(to, from, 2)), true));
        cases.push((|to, from| product(to, from, 0), false));
    }
    for (index, (write, covers)) in cases.into_iter().enumerate() {
        let mut buffer = spoiled(&rig, 4).await?;
        write(&mut buffer, &from)?;
        assert_eq!(read(&rig, &buffer).await.ok(), covers.then(|| vec![2.0; 4]), "case {index}");
    }
    Ok(())
}
