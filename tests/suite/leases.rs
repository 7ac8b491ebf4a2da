//! Leasing streams from a pool.

use gpu_futures::testing::{Gate, fault};
use gpu_futures::{Device, Error, Stream, StreamPool};

use crate::support::{Rig, poll_once};

#[tokio::test]
async fn a_lease_returns_when_its_work_is_done_to_whoever_asked_first() {
    let rig = Rig::new().await;
    let pool = StreamPool::new(Stream::builder(&rig.device), 1).unwrap();
    let lease = pool.lease().await.unwrap();
    let (stream, gate) = (lease.clone(), Gate::hold(&lease).unwrap());
    drop(lease);

    let [mut cancelled, mut first, mut second] = [(); 3].map(|()| Box::pin(pool.lease()));
    for waiter in [&mut cancelled, &mut first, &mut second] {
        assert!(poll_once(waiter).is_pending());
    }
    assert_eq!(pool.available(), 0);
    drop(cancelled);
    gate.open();
    let lease = first.await.unwrap();
    assert_eq!((&*lease, lease.query()), (&stream, Ok(true)));
    assert!(poll_once(&mut second).is_pending());
    drop(lease);
    drop(second.await.unwrap());
    assert_eq!(pool.available(), 1);
}

#[tokio::test]
async fn a_faulted_stream_is_replaced() {
    let pool =
        StreamPool::new(Stream::builder(&Device::open("cpu:6").unwrap()).name("lane"), 1).unwrap();
    fault(&pool.lease().await.unwrap()).unwrap();
    let lease = pool.lease().await.unwrap();
    assert_eq!(lease.launch_host(|| ()).unwrap().await, Ok(()));
    assert_eq!(lease.to_string(), "cpu:6/lane");
}

#[test]
fn a_pool_s_size_is_checked() {
    for size in [0, 4097, usize::MAX] {
        let refused = StreamPool::new(Stream::builder(&Device::open("cpu").unwrap()), size);
        assert!(matches!(refused, Err(Error::Invalid { what: "pool size", .. })));
    }
}

#[tokio::test]
async fn a_shared_stream_s_lease_can_be_dropped_inside_a_foreign_call() {
    let rig = Rig::new().await;
    if rig.skips_without_nvidia() {
        return;
    }
    let pool = StreamPool::new(Stream::builder(&rig.device), 1).unwrap();
    let lease = pool.lease().await.unwrap();
    let stream = lease.clone();
    let drop_it = |_: &_| {
        drop(lease);
        Ok::<(), Error>(())
    };
    // SAFETY: the call queues nothing.
    unsafe { gpu_futures::cuda::ForeignCall::new(&stream).unwrap().queue(drop_it) }.unwrap();
    assert_eq!(*pool.lease().await.unwrap(), stream);
}

#[tokio::test]
async fn a_scope_a_task_or_a_guard_prolongs_its_lease() {
    let pool = StreamPool::new(Stream::builder(&Device::open("cpu:6").unwrap()), 1).unwrap();
    for way in 0..4 {
        let (sender, receiver) = tokio::sync::oneshot::channel::<()>();
        let (lease, job) = (pool.lease().await.unwrap(), async { _ = receiver.await });
        let task = match way {
            0 => tokio::spawn(lease.scope(job)),
            1 => lease.spawn(job),
            2 => lease.in_scope(|| gpu_futures::spawn(job)),
            _ => {
                let guard = lease.enter();
                tokio::spawn(async {
                    let _guard = guard;
                    job.await;
                })
            }
        };
        drop(lease);
        assert_eq!(pool.available(), 0, "way {way}");
        drop(sender);
        task.await.unwrap();
        assert_eq!(pool.available(), 1, "way {way}");
    }

    let mut finished = Box::pin(pool.lease().await.unwrap().scope(async {}));
    (&mut finished).await;
    assert_eq!(pool.available(), 1, "a scope that has finished keeps no lease");
}

#[tokio::test]
async fn a_scope_keeps_its_lease_while_a_setter_chooses_another_stream() {
    let device = Device::open("cpu:1").unwrap();
    let pool = StreamPool::new(Stream::builder(&device), 1).unwrap();
    let job = async {
        for _ in 0..2 {
            let leased = gpu_futures::set_stream(&device.default_stream()).unwrap();
            gpu_futures::set_stream(&leased).unwrap();
            assert_eq!(gpu_futures::current_stream(), Ok(leased));
        }
        // A stream goes back to its pool on another thread.
        let second = tokio::time::timeout(std::time::Duration::from_millis(20), pool.lease());
        assert!(second.await.is_err());
    };
    let scoped = pool.lease().await.unwrap().scope(job);
    scoped.await;
    drop(pool.lease().await.unwrap());
}

#[tokio::test]
async fn a_task_keeps_a_lease_that_a_setter_chose_again() {
    let device = Device::open("cpu").unwrap();
    let pool = StreamPool::new(Stream::builder(&device), 1).unwrap();
    let (finish, finished) = tokio::sync::oneshot::channel::<()>();
    let mut task = None;
    let job = async {
        let leased = gpu_futures::set_stream(&device.default_stream()).unwrap();
        gpu_futures::set_stream(&leased).unwrap();
        task = Some(gpu_futures::spawn(finished));
    };
    let scoped = pool.lease().await.unwrap().scope(job);
    scoped.await;
    let second = tokio::time::timeout(std::time::Duration::from_millis(20), pool.lease());
    assert!(second.await.is_err());
    finish.send(()).unwrap();
    task.unwrap().await.unwrap().unwrap();
    drop(pool.lease().await.unwrap());
}
