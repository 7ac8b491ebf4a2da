//! The current stream in concurrent branches of one task, and in futures that outlive their call.

use std::pin::Pin;

use futures::StreamExt;
use gpu_futures::testing::Gate;
use gpu_futures::{
    Buffer, Device, DeviceGuard, Error, Event, MultiStreamGuard, OptionalStreamGuard, PinnedBuffer,
    Result, Stream, StreamPool, current_stream,
};
use tokio::task::yield_now;

use crate::support::{Rig, cpu_stream, fault_behind_a_gate, poll_once};

#[track_caller]
fn assert_ambiguous<T: std::fmt::Debug>(result: Result<T>) -> [u32; 2] {
    let Err(error @ Error::AmbiguousStream { first, second, .. }) = &result else {
        panic!("{result:?}")
    };
    assert!(error.to_string().contains("scope") && first.file() == file!(), "{error}");
    [first.line(), second.line()]
}

type Branch<'a> = Pin<Box<dyn Future<Output = ()> + 'a>>;

/// Runs both bodies concurrently, each under a guard that `enter` makes for its stream.
async fn join_guarded<G>(enter: fn(&Stream) -> G, streams: [&Stream; 2], bodies: [Branch<'_>; 2]) {
    let both_done = tokio::sync::Barrier::new(2);
    let branch = async |(stream, body): (&Stream, Branch<'_>)| {
        let _guard = enter(stream);
        yield_now().await;
        body.await;
        both_done.wait().await;
    };
    futures::future::join_all(streams.into_iter().zip(bodies).map(branch)).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn no_job_of_a_buffered_stream_gets_another_job_s_stream() {
    async fn job(pool: StreamPool, turns: usize) -> Result<bool> {
        let lease = pool.lease().await?;
        let _guard = lease.enter();
        for _ in 0..turns {
            // The task often resumes on another worker after this.
            tokio::task::spawn_blocking(|| ()).await.unwrap();
        }
        Ok(current_stream()? == *lease)
    }

    let pool = StreamPool::new(Stream::builder(&Device::open("cpu:1").unwrap()), 4).unwrap();
    let jobs = futures::stream::iter(0..100).map(move |index| job(pool.clone(), 1 + index % 3));
    let results = tokio::spawn(jobs.buffer_unordered(4).collect::<Vec<_>>()).await.unwrap();
    assert!(results.iter().any(Result::is_err));
    for result in results.into_iter().filter(|result| *result != Ok(true)) {
        let [first, second] = assert_ambiguous(result);
        assert_eq!(first, second);
    }
}

#[tokio::test]
async fn every_use_of_an_ambiguous_stream_is_refused() -> Result<()> {
    let rig = Rig::new().await;
    let ([a, b, c], mut buffer) = (rig.streams(), Buffer::full(2, 1u8)?);
    let uses = async {
        assert_ambiguous(Event::new().record());
        assert_ambiguous(Buffer::<u8>::zeros(1));
        assert_ambiguous(buffer.fill(2));
        assert_ambiguous(buffer.to_vec().await);
        assert_ambiguous(rig.device.current_stream().await);
        assert_ambiguous(c.wait_stream(&rig.device.current_stream()));
        assert_ambiguous(gpu_futures::spawn(async { current_stream() }).await.unwrap());
        // A scope names its stream, and so is never in doubt.
        assert_eq!(c.in_scope(current_stream), Ok(c.clone()));
        assert_eq!(c.scope(buffer.to_vec()).await, Ok(vec![1, 1]));
    };
    join_guarded(|stream| stream.enter(), [&a, &b], [Box::pin(uses), Box::pin(async {})]).await;
    assert_eq!(current_stream()?, rig.device.default_stream());
    Ok(())
}

#[tokio::test]
async fn each_kind_of_guard_is_checked_and_guards_that_agree_are_not_refused() {
    async fn check<G>(enter: fn(&Stream) -> G, look_up: impl AsyncFn(&Device) -> Result<()>) {
        let (a, b) = (cpu_stream(1), cpu_stream(2));
        let refused = || Box::pin(async { _ = assert_ambiguous(look_up(b.device()).await) });
        join_guarded(enter, [&a, &b], [refused(), refused()]).await;
        let allowed = || Box::pin(async { look_up(a.device()).await.unwrap() });
        join_guarded(enter, [&a, &a], [allowed(), allowed()]).await;
    }

    let stream_on = async |device: &Device| device.current_stream().wait_stream(&cpu_stream(1));
    check(|stream| OptionalStreamGuard::new(stream), stream_on).await;
    check(|stream| MultiStreamGuard::new([stream]), stream_on).await;
    check(|stream| DeviceGuard::new(stream.device()), async |_| current_stream().map(drop)).await;
}

#[tokio::test]
async fn a_future_that_resumes_under_a_newer_guard_exposes_the_other_branch() -> Result<()> {
    let rig = Rig::new().await;
    let [a, b] = rig.streams();
    let (gate, (sender, receiver)) = (Gate::hold(&a)?, tokio::sync::oneshot::channel::<()>());
    let first = async {
        let (_sender, _guard, line) = (sender, a.enter(), line!());
        a.completed().await.unwrap();
        (assert_ambiguous(Event::new().record()), line)
    };
    let second = async {
        let (_guard, line) = (b.enter(), line!());
        gate.open();
        receiver.await.unwrap_err();
        assert_eq!(current_stream(), Ok(b.clone()), "the other guard is gone");
        line
    };
    let ((reported, first), second) = futures::join!(first, second);
    assert_eq!(reported, [first, second]);
    Ok(())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn nested_guards_work_across_any_await() {
    async fn nest(depth: usize) {
        let stream = cpu_stream(depth % 8);
        let _guard = stream.enter();
        tokio::task::spawn_blocking(|| ()).await.unwrap();
        if depth > 0 {
            Box::pin(nest(depth - 1)).await;
        }
        assert_eq!(Buffer::full(1, 7u8).unwrap().to_vec().await, Ok(vec![7]));
        assert_eq!(current_stream(), Ok(stream));
    }
    tokio::spawn(nest(20)).await.unwrap();

    let (outer, inner) = (cpu_stream(1), cpu_stream(2));
    let (_outer, gate) = (outer.enter(), Gate::hold(&outer).unwrap());
    let mut begun = outer.completed();
    assert!(tokio::time::timeout(std::time::Duration::ZERO, &mut begun).await.is_err());
    let _inner = inner.enter();
    gate.open();
    begun.await.unwrap();
    assert_eq!(current_stream(), Ok(inner));
}

#[tokio::test]
async fn completions_of_earlier_rounds_can_be_polled_under_each_round_s_guard() -> Result<()> {
    let (outer, mut pending) = (cpu_stream(1), Vec::new());
    let (_outer, _gate) = (outer.enter(), Gate::hold(&outer)?);
    for stream in [cpu_stream(2), cpu_stream(3), cpu_stream(4)] {
        let _guard = stream.enter();
        pending.push(outer.completed());
        assert!(pending.iter_mut().all(|completion| poll_once(completion).is_pending()));
        assert_eq!(current_stream()?, stream);
    }
    Ok(())
}

#[tokio::test]
async fn an_async_method_uses_the_stream_of_its_call() -> Result<()> {
    let (called, awaited) = (cpu_stream(1), cpu_stream(2));
    let upload = || Buffer::from_slice(&[1u8]);
    let _guard = awaited.enter();
    assert_eq!(called.in_scope(upload).await?.device(), called.device());
    assert_eq!(awaited.scope(called.in_scope(upload)).await?.device(), called.device());
    let escaped = called.scope(async { Some(upload()) }).await.unwrap();
    assert_eq!(escaped.await?.device(), called.device());
    let pinned = called.in_scope(|| PinnedBuffer::<u8>::zeros(1)).await?;
    let spawned = gpu_futures::spawn(called.in_scope(|| Buffer::from_vec(vec![1u8])));
    assert_eq!([pinned.device(), spawned.await.unwrap()?.device()], [called.device(); 2]);

    // A scope around the future is the more recent choice.
    assert_eq!(called.scope(upload()).await?.device(), called.device());
    assert_eq!(awaited.in_scope(|| called.scope(upload())).await?.device(), called.device());
    let made_outside = upload();
    let nested = awaited.scope(async { called.scope(made_outside).await });
    assert_eq!(nested.await?.device(), called.device());
    Ok(())
}

#[tokio::test]
async fn a_download_goes_to_the_stream_of_its_call_or_of_its_scope() -> Result<()> {
    let rig = Rig::new().await;
    let ([faulted, healthy], mut buffer) = (rig.streams(), Buffer::full(2, 1u8)?);
    fault_behind_a_gate(&faulted).open();
    let _guard = faulted.enter();
    healthy.in_scope(|| buffer.copy_from_slice(&[2, 3])).await?;
    assert_eq!(healthy.in_scope(|| buffer.to_vec()).await?, [2, 3]);
    assert_eq!(healthy.scope(buffer.to_vec()).await?, [2, 3]);
    Ok(())
}

#[tokio::test]
async fn guards_nest_through_a_helper_that_is_inlined_into_itself() {
    #[inline(always)]
    fn on<R>(stream: &Stream, f: impl FnOnce() -> R) -> R {
        let _guard = stream.enter();
        f()
    }

    let (a, b) = (cpu_stream(1), cpu_stream(2));
    let inner = on(
        &a,
        #[inline(always)]
        || on(&b, current_stream),
    );
    assert_eq!(inner, Ok(b));
}

#[tokio::test]
async fn an_async_method_keeps_its_device_when_a_reset_or_a_setter_follows() -> Result<()> {
    let devices = [1, 2, 3].map(|index| cpu_stream(index).device().clone());
    let (mut guard, mut uploads) = (DeviceGuard::new(&devices[0]), Vec::new());
    for device in &devices {
        guard.reset_device(device);
        uploads.push(Buffer::from_slice(&[1u8]));
    }
    for device in &devices {
        gpu_futures::set_device(device)?;
        uploads.push(Buffer::from_slice(&[1u8]));
    }
    let buffers = futures::future::try_join_all(uploads).await?;
    assert!(buffers.iter().map(Buffer::device).eq(devices.iter().chain(&devices)));
    Ok(())
}
