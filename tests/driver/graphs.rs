//! Graphs beside other threads.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::CudaContext;
use gpu_futures::ops::{self, MatMulShape};
use gpu_futures::{Buffer, LaunchConfig};

use crate::stand_in::{self, Libraries};
use crate::support::*;
use crate::workload::workload;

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
        let mut work = || match multiplies {
            true => {
                ops::matmul(&mut to, &from, &from, MatMulShape { rows: 1, inner: 1, columns: 1 })
            }
            false => ops::multiply(&mut to, &from, &from),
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
fn a_driver_that_cannot_add_nodes_captures() {
    stand_in::run_with(Libraries::Lacking(&["cuGraphAddKernelNode_v2"]), async {
        workload().await.unwrap();
        assert_eq!(["cuStreamBeginCapture_v2", "cuGraphLaunch"].map(stand_in::calls), [1, 1]);
    });
}
