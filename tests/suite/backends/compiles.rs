//! Many compiles at once, with a toolchain that waits for the test.

use std::sync::atomic::Ordering::SeqCst;

use futures::future::try_join_all;
use gpu_futures::{Buffer, Device, Kernel, Result};

use super::names::Names;
use crate::support::{cpu_stream, eventually, isolated_with, poll_once};

#[tokio::test]
#[expect(clippy::await_holding_lock, reason = "only the crate's threads wait for the lock")]
async fn compiles_take_a_thread_for_each_core_and_delay_nothing_else() -> Result<()> {
    if !isolated_with(&[("GPU_FUTURES_CACHE", "off")]) {
        return Ok(());
    }
    let (slow, cores) = (Names::default(), std::thread::available_parallelism().unwrap().get());
    let (device, count) = (Device::from_backend("slow", slow.clone())?, cores + 100);
    let load =
        async |n: usize| Kernel::builder("k").source("names", format!("k {n}")).load(&device).await;
    load(0).await?;
    let (lookups, pause) = (slow.lookups.load(SeqCst), slow.pause.write().unwrap());
    let mut all = Box::pin(try_join_all((1..=count).map(load)));
    let mut is_under_way = || {
        assert!(poll_once(&mut all).is_pending());
        slow.lookups.load(SeqCst) == lookups + count && slow.compiles.load(SeqCst) > cores
    };
    eventually("the compiles are under way", &mut is_under_way).await;

    let copy = cpu_stream(0).scope(async { Buffer::full(1 << 22, 7u8)?.to_vec().await });
    assert!(copy.await? == [7; 1 << 22]);
    load(0).await?;
    assert_eq!(slow.compiles.load(SeqCst), 1 + cores);

    // A load that has started goes on without its future.
    drop((all, pause));
    eventually("all are compiled", || slow.compiles.load(SeqCst) == 1 + count).await;
    Ok(())
}
