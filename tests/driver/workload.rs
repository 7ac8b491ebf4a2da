//! One program that takes every path to the driver.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use gpu_futures::cuda::SharedEvent;
use gpu_futures::testing::Gate;
use gpu_futures::{
    Buffer, Device, Event, Kernel, LaunchConfig, PinnedBuffer, Priority, Result, Stream, WaitMode,
};

use crate::support::{KERNELS, gpu};

/// Too long to be uploaded without a helper thread.
const LEN: usize = 70_000;

/// Returns the first error, and panics on a wrong answer.
pub async fn workload() -> Result<()> {
    let device = gpu();
    let add = Kernel::builder("add").cuda(KERNELS).load(&device).await?;
    let add = |from: &Buffer<i32>, to: &mut Buffer<i32>, amount: i32| {
        // SAFETY: both buffers have that length.
        unsafe { add.launch(LaunchConfig::for_len(LEN), (from, to, amount, LEN as u32)) }.map(drop)
    };
    let a = Stream::builder(&device).priority(Priority::High).build()?;
    let b = Stream::builder(&device).wait_mode(WaitMode::Callback).build()?;
    let cpu = Stream::new(&Device::open("cpu")?)?;

    let input = a.scope(Buffer::from_vec((0..LEN as i32).collect())).await?;
    let mut pinned = a.scope(PinnedBuffer::<i32>::zeros(LEN)).await?;
    let (mut x, mut y) = (b.in_scope(|| Buffer::zeros(LEN))?, a.in_scope(|| Buffer::zeros(LEN))?);
    let graph = a.capture(|| {
        b.in_scope(|| add(&input, &mut y, 10))?;
        a.in_scope(|| add(&x, &mut y, 100))
    })?;

    // Held, so that none of the ordering below can be skipped as already done.
    let gate = Gate::hold(&a)?;
    let (start, end, ran) = (Event::timed(), Event::timed(), Arc::new(AtomicBool::new(false)));
    // The second record destroys the event of the first.
    (0..2).try_for_each(|_| start.record_on(&a))?;
    a.in_scope(|| x.fill(-1))?;
    b.in_scope(|| add(&input, &mut x, 1))?;
    let flag = Arc::clone(&ran);
    let host = b.launch_host(move || flag.store(true, Relaxed))?;
    cpu.wait_stream(&b)?;
    a.wait_stream(&cpu)?;
    a.in_scope(|| graph.launch())?;
    b.in_scope(|| x.copy_from(&y))?;
    a.in_scope(|| pinned.copy_from(&x))?;
    end.record_on(&a)?;
    let shared = SharedEvent::new(&device)?;
    shared.record_on(&a)?;
    a.keep_alive(input)?;
    assert!(!host.query()? && !ran.load(Relaxed), "work ran ahead of the gate");
    gate.open();

    shared.completed().await?;
    assert!(ran.load(Relaxed), "the event came before the host function");
    assert!(start.await_elapsed_ms(&end).await? >= 0.0);
    let expected: Vec<i32> = (101..).take(LEN).collect();
    assert!(b.scope(y.to_vec()).await? == expected, "a wrong download");
    assert!(*pinned.read().await? == *expected, "a wrong copy to pinned memory");
    Ok(())
}
