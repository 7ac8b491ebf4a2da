//! Other libraries' work in a graph.

use std::sync::{Arc, Barrier};

use cudarc::cublas::sys::{cublasOperation_t, cublasSetWorkspace_v2};
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use cudarc::driver::{CudaContext, CudaStream, DriverError, result, sys};
use futures::executor::block_on;
use gpu_futures::cuda::{self, ForeignCall};
use gpu_futures::testing::Gate;
use gpu_futures::{Buffer, Error, GraphPool, Parameter, Result, Stream, ops};

use crate::on_cuda;

const SIDE: usize = 16;
const LEN: usize = SIDE * SIDE;

/// cuBLAS on one of this crate's streams.
struct Blas {
    handle: CudaBlas,
    stream: Stream,
    _workspace: Buffer<u8>,
}

impl Blas {
    fn new(stream: &Stream, has_workspace: bool) -> Result<Self> {
        // SAFETY: no `CudaSlice` is used.
        let handle = CudaBlas::new(unsafe { cuda::cudarc_stream(stream) }?).unwrap();
        let workspace = stream.in_scope(|| Buffer::zeros(4 << 20))?;
        if has_workspace {
            let (address, bytes) = (workspace.address() as _, workspace.len());
            // SAFETY: the workspace lives as long as the handle.
            unsafe { cublasSetWorkspace_v2(*handle.handle(), address, bytes) }.result().unwrap();
        }
        Ok(Self { handle, stream: stream.clone(), _workspace: workspace })
    }

    /// `to += left × right`.
    fn multiply(
        &self,
        to: &mut Buffer<f32>,
        left: &Buffer<f32>,
        right: &Buffer<f32>,
    ) -> Result<()> {
        let (plain, n) = (cublasOperation_t::CUBLAS_OP_N, SIDE as i32);
        let (transa, transb, alpha, beta) = (plain, plain, 1.0, 1.0);
        let config =
            GemmConfig { transa, transb, m: n, n, k: n, alpha, lda: n, ldb: n, beta, ldc: n };
        let mut call = ForeignCall::new(&self.stream)?;
        #[allow(clippy::multiple_unsafe_ops_per_block, reason = "they have one contract")]
        // SAFETY: the product uses these buffers only, on the call's stream.
        unsafe {
            let (left, right, mut to) = (call.reads(left)?, call.reads(right)?, call.writes(to)?);
            call.queue(|_| self.handle.gemm(config, &left, &right, &mut to)).map(drop)
        }
    }
}

/// A product with it leaves a matrix of equal elements as it is.
fn mean() -> Result<Buffer<f32>> {
    Buffer::full(LEN, 1.0 / SIDE as f32)
}

/// A copy that the crate knows nothing of.
fn copy(stream: sys::CUstream, to: &Buffer<f32>, from: &Buffer<f32>) -> Result<(), DriverError> {
    // SAFETY: the tests keep both buffers, and order their other uses on this stream.
    unsafe { result::memcpy_dtod_async(to.address(), from.address(), 4 * LEN, stream) }
}

/// The same copy, through a `ForeignCall`.
fn declared_copy(stream: &Stream, to: &mut Buffer<f32>, from: &Buffer<f32>) -> Result<()> {
    let mut call = ForeignCall::new(stream)?;
    // SAFETY: only the copy uses it.
    let source = unsafe { call.reads(from) }?;
    // SAFETY: as above.
    let mut target = unsafe { call.writes(to) }?;
    // SAFETY: as above, and the copy is queued on the given stream.
    unsafe { call.queue(|stream| stream.memcpy_dtod(&source, &mut target)) }.map(drop)
}

async fn value(buffer: &Buffer<f32>) -> f32 {
    let values = buffer.to_vec().await.unwrap();
    assert_eq!(values, [values[0]; LEN]);
    values[0]
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, cause: &str) {
    assert!(matches!(&result, Err(Error::Capture { what }) if what.contains(cause)), "{result:?}");
}

/// A created stream, the per-thread stream, and one that is ordered with the null stream.
fn capturable(context: &Arc<CudaContext>) -> Result<[Arc<CudaStream>; 3]> {
    let blocking = result::stream::create(result::stream::StreamKind::Default)?;
    // SAFETY: the stream is of this context, and is never destroyed.
    let blocking = unsafe { context.wrap_borrowed_stream(blocking) };
    Ok([context.new_stream()?, context.per_thread_stream(), blocking])
}

#[test]
fn cublas_is_replayed_in_order_updated_around_and_nested() {
    on_cuda(async |device, _| {
        for has_workspace in [true, false] {
            let (stream, mean) = (Stream::new(&device)?, mean()?);
            let (blas, factor) = (Blas::new(&stream, has_workspace)?, Parameter::new(2.0));
            let [mut x, mut y, mut out, mut other] =
                [1.0; 4].map(|one| Buffer::full(LEN, one).unwrap());
            let step = stream.capture(|| {
                factor.scale(&mut y, &x)?;
                blas.multiply(&mut x, &y, &mean)?;
                out.copy_from(&x).map(drop)
            })?;
            assert!(step.to_string().contains("1 [label=\"foreign call\"]"), "{step}");
            assert_eq!((step.len(), value(&x).await), (3, 1.0));
            step.launch().and(step.launch())?;
            step.set(&factor, 1.0)?;
            step.rebind(&out, &mut other)?;
            assert!(matches!(step.rebind(&x, &mut out), Err(Error::Invalid { .. })));
            let twice = stream.capture(|| step.launch().and(step.launch()).map(drop))?;
            drop(step);
            twice.launch()?;
            assert_eq!((value(&out).await, value(&other).await), (9.0, 36.0));
        }
        Ok(())
    });
}

#[test]
fn a_foreign_call_s_temporaries_are_reused_and_what_outlives_them_is_not() {
    on_cuda(async |device, _| {
        let (stream, mean, pool) = (Stream::new(&device)?, mean()?, GraphPool::new(&device));
        let blas = Blas::new(&stream, true)?;
        let chain = |start: f32| {
            (0..20).try_fold(Buffer::full(LEN, start)?, |last, _| {
                let mut next = Buffer::full(LEN, 1.0)?;
                blas.multiply(&mut next, &last, &mean).map(|()| next)
            })
        };
        let (mut kept, mut out) = (None, Buffer::zeros(LEN)?);
        let first = pool.capture(&stream, || chain(0.0).map(|last| kept = Some(last)))?;
        let second = pool.capture(&stream, || {
            let (last, mut doubled) = (chain(100.0)?, Buffer::zeros(LEN)?);
            ops::add(&mut doubled, &last, &last).and(out.copy_from(&doubled)).map(drop)
        })?;
        assert_eq!([&first, &second].map(|graph| graph.memory().temporaries), [2 * 4 * LEN; 2]);
        let kept = kept.unwrap();
        assert_eq!(value(&kept).await, 1.0);
        first.launch().and(second.launch())?;
        assert_eq!((value(&kept).await, value(&out).await), (20.0, 240.0));
        Ok(())
    });
}

#[test]
fn a_foreign_call_is_recorded_on_each_kind_of_stream() {
    on_cuda(async |_, context| {
        for theirs in capturable(&context)? {
            let stream = cuda::adopt_stream(&theirs)?;
            let _guard = stream.enter();
            let [mut a, mut b, mut c] = [1.0; 3].map(|one| Buffer::full(LEN, one).unwrap());
            let graph = stream.capture(|| {
                declared_copy(&stream, &mut b, &a)?;
                ops::scale(&mut a, &b, 2.0)?;
                b.copy_from(&Buffer::full(LEN, 0.0)?)?;
                declared_copy(&stream, &mut c, &a)
            })?;
            assert_eq!(value(&c).await, 1.0);
            (0..3).try_for_each(|_| graph.launch().map(drop))?;
            assert_eq!(value(&c).await, 8.0);
            copy(theirs.cu_stream(), &c, &b)?;
            assert_eq!(value(&c).await, 0.0);
        }
        Ok(())
    });
}

#[test]
fn undeclared_work_fails_the_capture_even_if_its_error_is_ignored() {
    on_cuda(async |device, context| {
        // SAFETY: each slice is used on one stream only.
        unsafe { context.disable_event_tracking() };
        // The default stream has not been adopted.
        let null = (device.default_stream(), context.default_stream());
        let others = capturable(&context)?.map(|it| (cuda::adopt_stream(&it).unwrap(), it));
        for (stream, theirs) in [null].into_iter().chain(others) {
            let (from, mut to) = (theirs.clone_htod(&[1u8])?, theirs.clone_htod(&[2u8])?);
            let captured = stream.capture(|| {
                let _ = theirs.memcpy_dtod(&from, &mut to);
                // The crate's own real work on the stream must not hide the copy.
                Buffer::<u8>::zeros(1).map(drop)
            });
            assert_refused(captured, "ForeignCall");
            assert_eq!(theirs.clone_dtoh(&to)?, [2]);
            stream.completed().await?;
        }
        Ok(())
    });
}

#[test]
fn other_threads_go_on_and_crossed_captures_do_not_wait_for_each_other() {
    on_cuda(async |device, context| {
        let streams = [cuda::adopt_stream(&context.new_stream()?)?, Stream::new(&device)?];
        let (both_inside, one) = (Barrier::new(2), Buffer::full(LEN, 1.0)?);
        let capture = |own: &Stream, other: &Stream| {
            let [mut a, mut b] = [0.0; 2].map(|zero| Buffer::full(LEN, zero).unwrap());
            let graph = own.capture(|| {
                declared_copy(own, &mut a, &one)?;
                both_inside.wait();
                declared_copy(other, &mut b, &a)
            });
            graph.and_then(|graph| graph.launch()).map(|_| block_on(value(&b)))
        };
        std::thread::scope(|scope| {
            let crossed = scope.spawn(|| capture(&streams[1], &streams[0]));
            assert_eq!(
                (capture(&streams[0], &streams[1]), crossed.join().unwrap()),
                (Ok(1.0), Ok(1.0))
            );
        });

        for stream in [&streams[0], &device.default_stream()] {
            let mut beside = Buffer::zeros(LEN)?;
            let mut copy =
                || declared_copy(stream, &mut beside, &one).map(|()| block_on(value(&beside)));
            let graph = stream.capture(|| {
                assert_eq!(
                    std::thread::scope(|scope| scope.spawn(&mut copy).join().unwrap()),
                    Ok(1.0)
                );
                Ok(())
            })?;
            assert!(graph.is_empty());
        }
        Ok(())
    });
}

#[test]
fn work_beside_a_capture_stays_in_stream_order() {
    on_cuda(async |_, context| {
        let theirs = context.new_stream()?;
        let stream = cuda::adopt_stream(&theirs)?;
        let _guard = stream.enter();
        let [mut a, mut b, c] = [0.0; 3].map(|zero| Buffer::full(LEN, zero).unwrap());
        let gate = Gate::hold(&stream)?;
        a.fill(3.0)?;
        stream.capture(|| {
            let double = || stream.in_scope(|| ops::add(&mut b, &a, &a))?.query();
            assert!(!std::thread::scope(|scope| scope.spawn(double).join().unwrap())?);
            Ok(())
        })?;
        copy(theirs.cu_stream(), &c, &b)?;
        gate.open();
        assert_eq!(value(&c).await, 6.0);
        Ok(())
    });
}

#[test]
fn a_stream_that_is_handed_out_or_forked_inside_the_capture_is_watched_too() {
    on_cuda(async |device, context| {
        let (root, theirs) = (Stream::new(&device)?, context.new_stream()?);
        let [a, b] = [1.0, 2.0].map(|value| Buffer::full(LEN, value).unwrap());
        device.completed().await?;
        let forked = root.capture(|| {
            cuda::adopt_stream(&theirs)?.wait_stream(&root)?;
            Ok(copy(theirs.cu_stream(), &b, &a)?)
        });
        assert_refused(forked, "ForeignCall");
        assert_refused(root.capture(|| Ok(copy(cuda::raw_stream(&root)?, &b, &a)?)), "ForeignCall");
        assert_eq!(value(&b).await, 2.0);
        Ok(())
    });
}

#[test]
fn what_cuda_cannot_record_fails_the_capture_with_its_cause() {
    on_cuda(async |device, context| {
        let [mut a, b] = [1.0, 2.0].map(|value| Buffer::full(LEN, value).unwrap());
        let (null, theirs) =
            (cuda::adopt_stream(&context.default_stream())?, context.new_stream()?);
        let (stream, mut tracked) = (cuda::adopt_stream(&theirs)?, theirs.clone_htod(&[1u8])?);
        device.completed().await?;

        // SAFETY: the call queues nothing.
        let call = |stream| unsafe { ForeignCall::new(stream)?.queue(|_| Ok::<_, ()>(())) };
        assert_refused(null.capture(|| call(&null).map(drop)), "default stream");
        assert_refused(stream.capture(|| Ok(theirs.synchronize()?)), "synchronizes");
        // SAFETY: the graph is never launched.
        let mut clear =
            || unsafe { ForeignCall::new(&stream)?.queue(|it| it.memset_zeros(&mut tracked)) };
        assert_refused(stream.capture(|| clear().map(drop)), "tracking");
        let _ = context.check_err();
        let pair = || [&stream, &null].map(|stream| ForeignCall::new(stream).unwrap());
        // SAFETY: the group queues nothing.
        let group = || unsafe { ForeignCall::queue_group(pair(), |_| Ok::<_, ()>(())) };
        assert_refused(stream.capture(|| group().map(drop)), "group");

        assert_eq!(value(&a).await, 1.0);
        null.capture(|| a.fill(3.0).map(drop))?.launch()?.await?;
        copy(theirs.cu_stream(), &b, &a)?;
        assert_eq!(stream.scope(value(&b)).await, 3.0);
        Ok(())
    });
}

#[test]
fn a_call_that_asks_for_its_stream_again_is_one_node() {
    on_cuda(async |device, context| {
        let (stream, [a, b, c]) = (Stream::new(&device)?, [mean()?, mean()?, mean()?]);
        let raw = || cuda::raw_stream(&stream).unwrap();
        let twice = |_: &_| copy(raw(), &b, &a).and_then(|()| copy(raw(), &c, &b));
        // SAFETY: the graph is never launched.
        let call = || unsafe { ForeignCall::new(&stream)?.queue(twice) }.map(drop);
        assert_eq!(stream.capture(call)?.len(), 1);
        // SAFETY: the stream outlives the result.
        assert_eq!(unsafe { cuda::adopt_raw_stream(&device, raw()) }?, stream);

        let null = device.default_stream();
        // SAFETY: the call queues nothing.
        let on_null = || unsafe { ForeignCall::new(&null)?.queue(|_| Ok::<_, ()>(())) }.map(drop);
        let blocking = cuda::adopt_stream(&context.per_thread_stream())?;
        assert_refused(blocking.capture(on_null), "default stream");
        Ok(())
    });
}
