//! The crate inside a tokio runtime: host functions that spawn, and paused time.

use std::time::Duration;

use gpu_futures::testing::Gate;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};

use crate::support::{Rig, poll_once};

#[tokio::test]
async fn a_host_function_spawns_on_the_runtime_of_the_task_that_queued_it() {
    let rig = Rig::new().await;
    let (stream, (sender, receiver)) = (rig.stream(), oneshot::channel());
    let spawn = || drop(tokio::spawn(async { sender.send(std::thread::current().id()) }));
    stream.launch_host(spawn).unwrap().await.unwrap();
    assert_eq!(receiver.await, Ok(std::thread::current().id()));

    // The helper thread must not stay inside that runtime.
    let outside = std::thread::spawn(move || {
        stream.launch_host(|| assert!(tokio::runtime::Handle::try_current().is_err()))
    });
    outside.join().unwrap().unwrap().await.unwrap();
}

#[tokio::test]
async fn a_host_function_outlives_its_runtime() {
    let rig = Rig::new().await;
    let stream = rig.stream();
    let gate = Gate::hold(&stream).unwrap();
    let queued = std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(async { stream.launch_host(|| drop(tokio::spawn(async {}))) })
    });
    let launched = queued.join().unwrap().unwrap();
    gate.open();
    assert_eq!(launched.await, Ok(()));
}

#[tokio::test(start_paused = true)]
async fn paused_time_skips_to_a_deadline_unless_a_blocking_task_runs() {
    const HOUR: Duration = Duration::from_secs(3600);
    let rig = Rig::new().await;
    let stream = rig.stream();
    let gate = Gate::hold(&stream).unwrap();
    assert!(timeout(HOUR, stream.completed()).await.is_err());

    let (still, thaw) = std::sync::mpsc::channel::<()>();
    tokio::task::spawn_blocking(move || thaw.recv());
    let start = Instant::now();
    let slow = stream.launch_host(|| std::thread::sleep(Duration::from_millis(20))).unwrap();
    gate.open();
    assert_eq!(timeout(HOUR, slow).await, Ok(Ok(())));
    assert_eq!(start.elapsed(), Duration::ZERO);
    drop(still);
}

#[tokio::test]
async fn a_stream_s_fault_is_no_loss_of_its_device() {
    let stream = crate::support::cpu_stream(6);
    let mut lost = Box::pin(stream.device().lost());
    assert!(poll_once(&mut lost).is_pending());
    gpu_futures::testing::fault(&stream).unwrap();
    assert!(stream.completed().await.is_err() && poll_once(&mut lost).is_pending());
}
