//! Nothing holds up a worker or the reactor.

use std::pin::pin;

use cudarc::driver::CudaContext;
use gpu_futures::testing::Gate;
use gpu_futures::{Buffer, WaitMode, cuda};

use crate::stand_in;
use crate::support::*;
use crate::workload::workload;

/// The stand-in also aborts if one of the workload's callbacks calls it.
#[test]
fn stalling_calls_are_made_on_helper_threads_only() {
    stand_in::run(async {
        gpu();
        let opening = stand_in::stalls();
        let work = async {
            workload().await?;
            Buffer::from_slice(&vec![1u8; 3 << 20]).await?.to_vec().await?;
            drop(streams::<64>());
            gpu().trim().await
        };
        tokio::spawn(work).await.unwrap().unwrap();

        let mut stalls = stand_in::stalls();
        stalls.retain(|key, count| opening.get(key) != Some(count));
        let helpers = ["gpu-helper", "gpu-compiler", "gpu-loader"];
        assert!(stalls.keys().all(|key| helpers.iter().any(|it| key.ends_with(it))), "{stalls:?}");
        for call in ["nvrtcCompile", "cuModuleLoad", "cuMemHostAlloc", "cuMemFreeHost"] {
            assert!(stalls.keys().any(|key| key.starts_with(call)), "no {call} in {stalls:?}");
        }
        assert!(stand_in::calls("cuStreamAddCallback") > 0);
    });
}

#[test]
fn ready_keeps_a_producer_from_blocking() {
    stand_in::run_each(&MODES, async |mode| {
        let stream = stream_in(mode);
        let mut buffer = stream.in_scope(|| Buffer::<i32>::zeros(1)).unwrap();
        let gate = Gate::hold(&stream).unwrap();
        let mut producer = pin!(stream.scope(async {
            for value in 0..3000 {
                if value % 100 == 0 {
                    stream.ready().await?;
                }
                buffer.fill(value)?;
            }
            buffer.to_vec().await
        }));
        assert!(poll_once(&mut producer).is_pending());
        gate.open();
        assert_eq!(producer.await.unwrap(), [2999]);
        assert_no_launch_has_blocked();
    });
}

#[test]
fn ready_for_keeps_a_long_forward_pass_from_blocking() {
    let cases = MODES.into_iter().flat_map(|mode| [1, 300, 500].map(|layer| (mode, layer)));
    stand_in::run_each(&Vec::from_iter(cases), async |(mode, layer)| {
        let stream = stream_in(mode);
        let mut buffer = stream.in_scope(|| Buffer::<i32>::zeros(1)).unwrap();
        let gate = Gate::hold(&stream).unwrap();
        let mut pass = pin!(stream.scope(async {
            for value in 0..1500 {
                if value % layer == 0 {
                    stream.ready_for(layer as usize).await?;
                }
                buffer.fill(value)?;
            }
            buffer.to_vec().await
        }));
        assert!(poll_once(&mut pass).is_pending());
        gate.open();
        assert_eq!(pass.await.unwrap(), [1499]);
        assert_no_launch_has_blocked();
    });
}

#[test]
fn ready_for_counts_the_launches_of_another_library() {
    stand_in::run_each(&[100, 400, 1000], async |layer| {
        let theirs = CudaContext::new(0).unwrap().new_stream().unwrap();
        let (stream, mut slice) =
            (cuda::adopt_stream(&theirs).unwrap(), theirs.alloc_zeros::<u8>(1).unwrap());
        let gate = Gate::hold(&stream).unwrap();
        let mut pass = pin!(async {
            for _ in 0..3000 / layer {
                stream.ready_for(layer).await.unwrap();
                (0..layer).for_each(|_| theirs.memset_zeros(&mut slice).unwrap());
            }
        });
        assert!(poll_once(&mut pass).is_pending());
        gate.open();
        pass.await;
        assert_no_launch_has_blocked();
    });
}

#[test]
fn more_launches_than_a_queue_holds_are_refused() {
    stand_in::run(async {
        for (mode, most) in [(WaitMode::Adaptive, 1000), (WaitMode::Callback, 500)] {
            let stream = stream_in(mode);
            assert_eq!(stream.ready_for(most).await, Ok(()));
            for launches in [most + 1, usize::MAX] {
                let error = stream.ready_for(launches).await.unwrap_err().to_string();
                assert!(error.contains(&format!("room for {most}")), "{error}");
            }
        }
    });
}

#[track_caller]
fn assert_no_launch_has_blocked() {
    let is_queueing =
        |key: &String| ["cuLaunch", "cuMemset", "cuEvent"].iter().any(|it| key.starts_with(it));
    assert!(!stand_in::stalls().keys().any(is_queueing), "{:?}", stand_in::stalls());
}

#[test]
fn a_blocked_submitter_holds_up_neither_waiters_nor_the_reactor() {
    stand_in::run(async {
        let [full, other] = [WaitMode::Poll; 2].map(stream_in);
        let mut buffer = full.in_scope(|| Buffer::<i32>::zeros(1)).unwrap();
        let gate = Gate::hold(&full).unwrap();
        let flooded = full.clone();
        let submitter = std::thread::spawn(move || {
            let _guard = flooded.enter();
            (0..2000).try_for_each(|value| buffer.fill(value).map(drop)).map(|()| buffer)
        });
        eventually("the submitter blocks", || stand_in::blocked() == 1).await;

        // From here on the reactor looks at the full stream in each sweep.
        let mut stuck = full.completed();
        assert!(poll_once(&mut stuck).is_pending() && !gpu().query().unwrap());
        for _ in 0..10 {
            let gate = Gate::hold(&other).unwrap();
            let (end, ()) = tokio::join!(biased; other.completed(), async { gate.open() });
            end.unwrap();
        }
        assert_eq!(stand_in::blocked(), 1);

        gate.open();
        stuck.await.unwrap();
        assert_eq!(submitter.join().unwrap().unwrap().to_vec().await.unwrap(), [1999]);
    });
}
