//! The current stream: guards, scopes and setters.

use std::panic::{AssertUnwindSafe, catch_unwind};

use gpu_futures::testing::Gate;
use gpu_futures::{
    Buffer, Device, DeviceGuard, Error, MultiStreamGuard, OptionalStreamGuard, Stream, StreamGuard,
    current_device, current_stream, set_device, set_stream,
};
use tokio::task::yield_now;

use crate::support::{Rig, cpu_stream, poll_once};

/// Three devices of which the first is the default one, with their default streams as stream 0.
struct Grid([[Stream; 4]; 3]);

impl Grid {
    fn new() -> Self {
        let devices =
            [Device::best(), Device::open("cpu:1"), Device::open("cpu:2")].map(Result::unwrap);
        Self(devices.map(|device| {
            std::array::from_fn(|s| {
                if s == 0 { device.default_stream() } else { Stream::new(&device).unwrap() }
            })
        }))
    }

    fn device(&self, d: usize) -> Device {
        self.0[d][0].device().clone()
    }

    /// Checks the current device, and each device's current stream, on both sides of an await.
    async fn expect(&self, device: usize, streams: [usize; 3]) {
        for _ in 0..2 {
            assert_eq!(current_device().unwrap(), self.device(device));
            assert_eq!(current_stream().unwrap(), self.0[device][streams[device]]);
            for (d, s) in streams.into_iter().enumerate() {
                assert_eq!(self.device(d).current_stream(), self.0[d][s]);
            }
            yield_now().await;
        }
    }

    fn expect_report(&self, guard: &StreamGuard, d: usize, s: usize) {
        assert_eq!(
            (guard.original_stream(), guard.original_device()),
            (Ok(self.0[0][0].clone()), Ok(self.device(0)))
        );
        assert_eq!(
            (guard.current_stream(), guard.current_device()),
            (self.0[d][s].clone(), self.device(d))
        );
    }
}

/// Runs `test` on a plain thread, in a bare task and in a scope, and checks that it leaves nothing.
fn everywhere<F: Future<Output = Grid> + Send + 'static>(test: fn(Grid) -> F) {
    let whole = || async move { test(Grid::new()).await.expect(0, [0; 3]).await };
    futures::executor::block_on(whole());
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        tokio::spawn(whole()).await.unwrap();
        gpu_futures::spawn(whole()).await.unwrap();
    });
}

#[test]
fn a_stream_guard_sets_reports_and_resets() {
    everywhere(|grid| async {
        let mut guard = grid.0[1][2].enter();
        for (d, s, streams) in [
            (1, 2, [0, 2, 0]),
            (1, 3, [0, 3, 0]),
            (2, 3, [0, 0, 3]),
            (0, 2, [2, 0, 0]),
            (0, 3, [3, 0, 0]),
        ] {
            if (d, s) != (1, 2) {
                guard.reset_stream(&grid.0[d][s]);
            }
            grid.expect(d, streams).await;
            grid.expect_report(&guard, d, s);
        }
        grid
    });
}

#[test]
fn an_optional_guard_may_be_empty() {
    everywhere(|grid| async {
        let stream = &grid.0[1][2];
        let mut empty = OptionalStreamGuard::new(None);
        grid.expect(0, [0; 3]).await;
        assert_eq!((empty.original_stream(), empty.current_stream()), (Ok(None), None));
        assert_eq!((empty.original_device(), empty.current_device()), (Ok(None), None));
        for way in 0..3 {
            let guard = match way {
                0 => OptionalStreamGuard::new(stream),
                1 => OptionalStreamGuard::new(Some(stream)),
                _ => {
                    empty.reset_stream(stream);
                    std::mem::take(&mut empty)
                }
            };
            grid.expect(1, [0, 2, 0]).await;
            assert_eq!(guard.original_stream(), Ok(Some(grid.0[0][0].clone())));
            assert_eq!(guard.current_stream().as_ref(), Some(stream));
        }
        grid
    });
}

#[test]
fn a_multi_stream_guard_leaves_the_device_alone() {
    everywhere(|grid| async {
        let (a, b) = (&grid.0[0][2], &grid.0[1][3]);
        for (chosen, streams) in [
            (vec![], [0, 0, 0]),
            (vec![a], [2, 0, 0]),
            (vec![b], [0, 3, 0]),
            (vec![a, b], [2, 3, 0]),
        ] {
            let _guard = MultiStreamGuard::new(chosen);
            grid.expect(0, streams).await;
        }
        grid
    });
}

#[test]
fn a_device_guard_leaves_the_streams_alone() {
    everywhere(|grid| async {
        let _streams = MultiStreamGuard::new([&grid.0[1][1]]);
        let mut guard = DeviceGuard::new(&grid.device(1));
        grid.expect(1, [0, 1, 0]).await;
        guard.reset_device(&grid.device(2));
        grid.expect(2, [0, 1, 0]).await;
        assert_eq!(
            (guard.original_device(), guard.current_device()),
            (Ok(grid.device(0)), grid.device(2))
        );
        grid
    });
}

#[test]
fn guards_drop_in_any_order_on_any_thread_and_in_a_panic() {
    everywhere(|grid| async {
        let (first, second, third) =
            (grid.0[1][1].enter(), grid.0[1][2].enter(), grid.0[2][3].enter());
        drop(second);
        grid.expect(2, [0, 1, 3]).await;
        std::thread::spawn(|| drop(first)).join().unwrap();
        grid.expect(2, [0, 0, 3]).await;
        drop(third);
        catch_unwind(AssertUnwindSafe(|| grid.0[1][1].in_scope(|| panic!("on purpose"))))
            .unwrap_err();
        grid
    });
}

#[test]
fn setters_return_what_was_and_end_with_their_guard() {
    everywhere(|grid| async {
        let _guard = grid.0[0][1].enter();
        grid.0[2][2].in_scope(|| set_stream(&grid.0[0][3])).unwrap();
        grid.expect(0, [1, 0, 0]).await;
        assert_eq!(set_stream(&grid.0[1][2]), Ok(grid.0[0][1].clone()));
        grid.expect(1, [1, 2, 0]).await;
        assert_eq!(set_device(&grid.device(2)), Ok(grid.device(1)));
        grid.expect(2, [1, 2, 0]).await;
        assert_eq!(set_device(&grid.device(0)), Ok(grid.device(2)));
        grid.expect(0, [1, 2, 0]).await;
        grid
    });
}

#[tokio::test]
async fn setters_need_an_owner_in_a_spawned_task() {
    let stream = cpu_stream(1);
    let bare = stream.clone();
    let refused = tokio::spawn(async move {
        let before = set_stream(&bare);
        drop(bare.enter());
        (before, set_device(bare.device()))
    });
    assert_eq!(refused.await.unwrap(), (Err(Error::NoScope), Err(Error::NoScope)));
    assert!(Error::NoScope.to_string().contains("scope"));

    set_stream(&stream).unwrap();
    assert_eq!(current_stream(), Ok(stream));
}

#[tokio::test]
async fn only_the_crate_s_own_spawns_inherit() {
    let (stream, default) = (cpu_stream(1), current_stream());
    let _guard = stream.enter();
    assert_eq!(tokio::spawn(async { current_stream() }).await.unwrap(), default);
    assert_eq!(gpu_futures::spawn(async { current_stream() }).await.unwrap(), Ok(stream.clone()));
    assert_eq!(gpu_futures::spawn_blocking(current_stream).await.unwrap(), Ok(stream.clone()));

    let local = tokio::task::LocalSet::new();
    let inner =
        local.run_until(async { tokio::task::spawn_local(async { current_stream() }).await });
    assert_eq!(stream.scope(inner).await.unwrap(), default);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn tasks_never_see_each_other_s_guards() {
    let tasks = (0..200).map(|index| {
        tokio::spawn(async move {
            for _ in 0..20 {
                let stream = cpu_stream(index % 8);
                let _guard = stream.enter();
                yield_now().await;
                assert_eq!(current_stream(), Ok(stream));
            }
        })
    });
    futures::future::try_join_all(tasks).await.unwrap();
}

#[test]
fn each_branch_of_a_join_has_its_own_scope_under_any_executor() {
    let branch = |stream: Stream| {
        stream.clone().scope(async move {
            let other = cpu_stream(3);
            assert_eq!(set_stream(&other), Ok(stream));
            yield_now().await;
            assert_eq!(current_stream(), Ok(other));
        })
    };
    let before = current_stream();
    futures::executor::block_on(futures::future::join(
        branch(cpu_stream(1)),
        branch(cpu_stream(2)),
    ));
    assert_eq!(current_stream(), before);
}

#[tokio::test]
async fn an_aborted_scope_drops_its_future_inside_itself() {
    struct Witness(std::sync::mpsc::Sender<Stream>);
    impl Drop for Witness {
        fn drop(&mut self) {
            self.0.send(current_stream().unwrap()).unwrap();
        }
    }

    let (stream, (sender, seen)) = (cpu_stream(1), std::sync::mpsc::channel());
    let task = stream.spawn(async move {
        let _witness = Witness(sender);
        let _guard = cpu_stream(2).enter();
        std::future::pending::<()>().await;
    });
    yield_now().await;
    task.abort();
    task.await.unwrap_err();
    assert_eq!(seen.try_recv(), Ok(stream));
}

#[tokio::test]
async fn work_goes_to_the_guarded_stream() {
    let rig = Rig::new().await;
    let [held, free] = rig.streams();
    let mut old = free.in_scope(|| Buffer::<u8>::zeros(4)).unwrap();
    let gate = Gate::hold(&held).unwrap();
    let (new, mut filled) = held.in_scope(|| (Buffer::full(4, 2u8).unwrap(), old.fill(1).unwrap()));
    free.await.unwrap();
    assert!(poll_once(&mut filled).is_pending());
    gate.open();
    assert_eq!((old.to_vec().await, new.to_vec().await), (Ok(vec![1; 4]), Ok(vec![2; 4])));
}
