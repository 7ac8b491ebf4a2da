//! `StreamPool::map`.

use std::cell::RefCell;

use futures::{StreamExt, TryStreamExt, stream};
use gpu_futures::testing::{Gate, fault};
use gpu_futures::{Buffer, Device, Error, Result, Stream, StreamPool, current_stream};

use crate::support::{Rig, eventually, poll_once};

fn pool(device: &Device, size: usize) -> StreamPool {
    StreamPool::new(Stream::builder(device), size).unwrap()
}

async fn through_the_device(value: u32) -> Result<u32> {
    Ok(Buffer::full(1, value)?.to_vec().await?[0])
}

#[tokio::test]
async fn results_keep_their_order_and_the_pool_bounds_the_work() {
    let rig = Rig::new().await;
    let (pool, started) = (pool(&rig.device, 3), RefCell::new(Vec::new()));
    let mut results = pool.map(stream::iter(0..20), |value| {
        let (stream, started) = (current_stream().unwrap(), &started);
        started.borrow_mut().push((stream.clone(), (value == 0).then(|| Gate::hold(&stream))));
        async move {
            let found = through_the_device(value).await;
            assert_eq!(current_stream()?, stream);
            found
        }
    });
    eventually("the later items end", || {
        assert!(poll_once(&mut results.next()).is_pending());
        started.borrow().len() == 3 && pool.available() == 2
    })
    .await;
    let streams = Vec::from_iter(started.take().into_iter().map(|(stream, _gate)| stream));
    assert!(matches!(&streams[..], [a, b, c] if a != b && a != c), "{streams:?}");
    assert_eq!(results.try_collect::<Vec<_>>().await, Ok(Vec::from_iter(0..20)));
}

#[tokio::test]
async fn a_failed_item_fails_no_other() {
    let pool = pool(&Device::open("cpu:6").unwrap(), 1);
    let results = pool.map(stream::iter(0..3), async |value| {
        if value == 1 {
            fault(&current_stream()?)?;
        }
        through_the_device(value).await
    });
    let results: Vec<_> = results.collect().await;
    assert!(matches!(results[..], [Ok(0), Err(Error::Fault { .. }), Ok(2)]), "{results:?}");
}

#[tokio::test]
async fn dropping_the_results_starts_nothing_more_and_returns_each_stream_after_its_work() {
    let rig = Rig::new().await;
    let (pool, gates) = (pool(&rig.device, 2), RefCell::new(Vec::new()));
    let mut results = pool.map(stream::iter(0..), async |value| {
        gates.borrow_mut().push(Gate::hold(&current_stream()?)?);
        through_the_device(value).await
    });
    assert!(poll_once(&mut results.next()).is_pending());
    drop(results);
    assert_eq!((gates.borrow().len(), pool.available()), (2, 0));
    gates.take();
    eventually("the streams return", || pool.available() == 2).await;
}

#[tokio::test]
async fn maps_of_one_pool_can_be_chained_in_a_spawned_task() {
    let rig = Rig::new().await;
    for size in [1, 2, 5] {
        let pool = pool(&rig.device, size);
        let task = tokio::spawn(async move {
            let first = pool.map(stream::iter(0..30), through_the_device);
            let second = pool.map(first, |value| async { through_the_device(value? * 2).await });
            second.try_collect::<Vec<_>>().await
        });
        assert_eq!(task.await.unwrap(), Ok(Vec::from_iter((0..60).step_by(2))));
    }
}
