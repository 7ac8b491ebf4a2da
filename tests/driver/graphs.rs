//! Graphs beside other threads, and on drivers that lack or refuse calls.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::{CudaContext, result};
use gpu_futures::ops::{self, MatMulShape};
use gpu_futures::testing::Gate;
use gpu_futures::{Buffer, LaunchConfig, Parameter, cuda};

use crate::stand_in::{self, Libraries};
use crate::support::*;

/// The stand-in aborts if two threads are in `cuGraphLaunch` of one graph.
#[test]
fn two_threads_launch_one_graph() {
    stand_in::run(async {
        let (add, streams) = (kernel("add").await, streams::<2>());
        // With no buffer, nothing else makes the launches take turns.
        // SAFETY: the kernel touches no element.
        let idle = || unsafe { add.launch(LaunchConfig::for_len(1), (0u64, 0u64, 0, 0u32)) };
        let graph = streams[0].capture(|| idle().map(drop)).unwrap();
        std::thread::scope(|scope| {
            for stream in &streams {
                scope.spawn(|| stream.in_scope(|| (0..400).for_each(|_| drop(graph.launch()))));
            }
        });
        gpu().completed().await.unwrap();
        assert_eq!(stand_in::calls("cuGraphLaunch"), 800);
    });
}

#[test]
fn making_a_graph_and_synchronizing_the_context_disturb_each_other_only_with_cublas() {
    stand_in::run_each(&[false, true], async |multiplies| {
        let (context, [stream], stop) =
            (CudaContext::new(0).unwrap(), streams(), AtomicBool::new(false));
        let _guard = stream.enter();
        let (from, mut to) = (Buffer::full(1, 3.0f32).unwrap(), Buffer::zeros(1).unwrap());
        let mut work = || {
            if multiplies {
                ops::matmul(&mut to, &from, &from, MatMulShape { rows: 1, inner: 1, columns: 1 })
            } else {
                ops::multiply(&mut to, &from, &from)
            }
        };
        let (graphs, refused) = std::thread::scope(|scope| {
            let synchronize = || (!stop.load(Relaxed)).then(|| context.synchronize().is_err());
            let neighbour =
                scope.spawn(move || std::iter::from_fn(synchronize).filter(|&r| r).count());
            let make = |_| stream.capture(|| (0..50).try_for_each(|_| work().map(drop)));
            let graphs: Vec<_> = (0..50).map(make).collect();
            stop.store(true, Relaxed);
            (graphs, neighbour.join().unwrap())
        });
        assert!(multiplies || (refused == 0 && stand_in::calls("cuStreamBeginCapture_v2") == 0));
        for graph in graphs {
            to.fill(0.0).and_then(|_| graph?.launch()).unwrap();
            assert_eq!(to.to_vec().await, Ok(vec![9.0]));
        }
    });
}

#[test]
fn an_update_changes_nodes_in_place_or_else_makes_the_graph_again() {
    const UPDATES: &[&str] = &[
        "cuGraphExecKernelNodeSetParams_v2",
        "cuGraphExecMemcpyNodeSetParams",
        "cuGraphExecChildGraphNodeSetParams",
    ];
    let cases = [(Libraries::Lacking(&[]), 1), (Libraries::Lacking(UPDATES), 3)];
    stand_in::run_each_with(&cases, async |instances| {
        let ([stream], factor) = (streams(), Parameter::new(1.0f32));
        let [from, mut old, mut new, mut to, mut out] =
            [3.0; 5].map(|n| Buffer::full(1, n).unwrap());
        let shape = MatMulShape { rows: 1, inner: 1, columns: 1 };
        let graph = stream.capture(|| {
            factor.scale(&mut old, &from).and(ops::matmul(&mut to, &old, &from, shape))?;
            out.copy_from(&old).map(drop)
        });
        let graph = graph.unwrap();
        graph.set(&factor, 2.0).and(graph.rebind(&old, &mut new)).and(graph.launch()).unwrap();
        let values = tokio::try_join!(old.to_vec(), to.to_vec(), out.to_vec()).unwrap();
        assert_eq!(values, (vec![3.0], vec![18.0], vec![6.0]));
        assert_eq!(stand_in::calls("cuGraphInstantiateWithFlags"), instances);
    });
}

#[test]
fn an_update_that_fails_half_way_leaves_the_graph_as_it_was() {
    stand_in::run_with(Libraries::Lacking(&["cuGraphExecMemcpyNodeSetParams"]), async {
        let [mut old, mut new, mut out] = [0; 3].map(|n| Buffer::full(1, n).unwrap());
        let graph = streams::<1>()[0].capture(|| old.fill(7).and(out.copy_from(&old)).map(drop));
        let graph = graph.unwrap();
        stand_in::fail("cuGraphInstantiate", 1, 999);
        assert_eq!(graph.rebind(&old, &mut new).unwrap_err().code(), Some(999));
        graph.launch().unwrap();
        assert_eq!(tokio::try_join!(new.to_vec(), out.to_vec()), Ok((vec![0], vec![7])));
    });
}

#[test]
fn a_refused_call_fails_a_capture_of_foreign_work_or_leaves_it_whole() {
    stand_in::run(async {
        abort_on_panic();
        let [stream] = streams();
        let _guard = stream.enter();
        let [mut a, mut b] = [0u8; 2].map(|n| Buffer::full(1, n).unwrap());
        cuda::raw_stream(&stream).unwrap();
        for nth in 1..=u8::MAX {
            let before = b.to_vec().await.unwrap();
            stand_in::fail("cu", nth.into(), 999);
            let graph = stream.capture(|| {
                a.fill(nth)?;
                let mut call = cuda::ForeignCall::new(&stream)?;
                // SAFETY: only the copy uses it.
                let from = unsafe { call.reads(&a) }?;
                // SAFETY: as above.
                let mut to = unsafe { call.writes(&mut b) }?;
                // SAFETY: as above, and the copy is queued on the given stream.
                unsafe { call.queue(|stream| stream.memcpy_dtod(&from, &mut to)) }.map(drop)
            });
            let failed = stand_in::failed();
            stand_in::fail("", 0, 0);
            assert_eq!(b.to_vec().await.as_ref(), Ok(&before), "{failed:?}");
            if let Ok(graph) = graph {
                graph.launch().unwrap();
                assert_eq!(b.to_vec().await, Ok(vec![nth]), "{failed:?}");
            }
            if failed.is_none() {
                return assert!(nth > 20);
            }
        }
        panic!("the capture made more calls than were refused");
    });
}

#[test]
fn a_stream_that_the_driver_left_capturing_works_again() {
    stand_in::run(async {
        let [stream] = streams();
        let (_guard, raw) = (stream.enter(), cuda::raw_stream(&stream).unwrap());
        let [mut a, b] = [0u8; 2].map(|n| Buffer::full(1, n).unwrap());
        let refuse = || {
            stand_in::fail("cuStreamEndCapture", 1, 999);
            Ok(())
        };
        assert_eq!(stream.capture(refuse).unwrap_err().code(), Some(999));
        let gate = Gate::hold(&stream).unwrap();
        a.fill(5).unwrap();
        // SAFETY: both buffers outlive the copy, and are used on this stream only.
        unsafe { result::memcpy_dtod_async(b.address(), a.address(), 1, raw) }.unwrap();
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        gate.open();
        assert_eq!(b.to_vec().await, Ok(vec![5]));
    });
}

#[test]
fn a_product_whose_operand_changes_its_alignment_is_built_again() {
    stand_in::run(async {
        // These parts are aligned to 256, 64, 128, 64 and 256 bytes.
        let values = Vec::from_iter((0..80).map(|index| (index / 16) as f32));
        let parts = Buffer::from_slice(&values).await.unwrap().into_chunks(16).unwrap();
        let (ones, mut sum) = (Buffer::full(16, 1.0f32).unwrap(), Buffer::zeros(1).unwrap());
        let (shape, [stream]) = (MatMulShape { rows: 1, inner: 16, columns: 1 }, streams());
        let product = || ops::matmul(&mut sum, &parts[0], &ones, shape).map(drop);
        let graph = stream.capture(product).unwrap();
        for (old, new, builds) in [(0, 4, 1), (4, 1, 2), (1, 3, 2), (3, 2, 3)] {
            graph.rebind(&parts[old], &parts[new]).unwrap();
            graph.launch().unwrap();
            assert_eq!(sum.to_vec().await.unwrap(), [16.0 * new as f32]);
            assert_eq!(stand_in::calls("cuGraphInstantiateWithFlags"), builds, "part {new}");
        }
    });
}
