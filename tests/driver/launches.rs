//! Launch attributes as the driver gets them, and GPUs and drivers that lack them.

use gpu_futures::ops::{self, MatMulShape};
use gpu_futures::{Buffer, Error, Kernel, LaunchConfig, Result};

use crate::stand_in::{self, Libraries};
use crate::support::*;

/// Writes the attributes that it runs with as digits: cluster size, cooperative, programmatic.
const REPORT: &str = r#"__device__ int stand_in_attributes;
extern "C" __global__ void report(int* out) {
    *out = 100 * __clusterSizeInBlocks() + stand_in_attributes;
}"#;

const PLAIN: LaunchConfig = LaunchConfig::new([4, 1, 1], [32, 1, 1]);
const PAIR: [u32; 3] = [2, 1, 1];

const KINDS: [(LaunchConfig, i32); 6] = [
    (PLAIN, 100),
    (PLAIN.programmatic(), 101),
    (PLAIN.cooperative(), 110),
    (PLAIN.cluster(PAIR).programmatic(), 201),
    (PLAIN.cluster(PAIR).cooperative(), 210),
    (PLAIN.cooperative().programmatic(), 110),
];

async fn report() -> Kernel {
    Kernel::builder("report").cuda(REPORT).load(&gpu()).await.unwrap()
}

/// An empty kernel without parameters.
async fn ptx(target: &str, directives: &str, body: &str) -> Kernel {
    let ptx =
        format!(".version 8.0\n.target {target}\n.entry k()\n{directives}\n{{ {body} ret; }}");
    Kernel::builder("k").ptx(ptx).load(&gpu()).await.unwrap()
}

fn launch(kernel: &Kernel, config: LaunchConfig) -> Result<()> {
    // SAFETY: the kernels of `ptx` do nothing.
    unsafe { kernel.launch(config, ()) }.map(drop)
}

fn launch_each_kind(report: &Kernel, out: &mut Buffer<i32>) -> Result<()> {
    for (at, (config, _)) in KINDS.into_iter().enumerate() {
        // SAFETY: it writes one element, and the stand-in starts no kernel early.
        unsafe { report.launch(config, (out.view_mut(at..)?,)) }?;
    }
    Ok(())
}

#[track_caller]
fn assert_says(result: Result<()>, text: &str) -> Error {
    let error = result.unwrap_err();
    assert!(error.to_string().contains(text), "{error}");
    error
}

#[test]
fn attributes_reach_the_driver_however_the_launch_is_made() {
    stand_in::run(async {
        let (report, [stream]) = (report().await, streams());
        let (mut out, expected) = (Buffer::zeros(KINDS.len()).unwrap(), KINDS.map(|kind| kind.1));
        launch_each_kind(&report, &mut out).unwrap();
        assert_eq!(out.to_vec().await.unwrap(), expected);
        assert_eq!(stand_in::calls("cuLaunchKernelEx"), KINDS.len() - 1);

        let graph = stream.capture(|| launch_each_kind(&report, &mut out)).unwrap();
        out.fill(0).unwrap();
        graph.launch().unwrap();
        assert_eq!(out.to_vec().await.unwrap(), expected);
        assert_eq!(stand_in::calls("cuLaunchKernelEx"), KINDS.len() - 1);
    });
}

#[test]
fn a_graph_has_a_programmatic_edge_only_between_kernels() {
    stand_in::run(async {
        let (report, [stream]) = (report().await, streams());
        let (zeros, mut out) = (Buffer::zeros(3).unwrap(), Buffer::<i32>::zeros(3).unwrap());
        let early = |out: &mut Buffer<i32>, at| {
            // SAFETY: it writes one element, and the stand-in starts no kernel early.
            unsafe { report.launch(PLAIN.programmatic(), (out.view_mut(at..)?,)) }.map(drop)
        };
        let first = stream.capture(|| early(&mut out, 0)).unwrap();
        let after_a_copy = stream.capture(|| {
            out.copy_from(&zeros)?;
            early(&mut out, 1).and(early(&mut out, 2))
        });
        after_a_copy.unwrap().launch().and(first.launch()).unwrap();
        assert_eq!(out.to_vec().await.unwrap(), [100, 100, 101]);

        let (x, mut y) = (Buffer::full(1, 2.0f32).unwrap(), Buffer::zeros(1).unwrap());
        let with_cublas = stream.capture(|| {
            ops::matmul(&mut y, &x, &x, MatMulShape { rows: 1, inner: 1, columns: 1 })?;
            early(&mut out, 0)
        });
        with_cublas.unwrap().launch().unwrap();
        assert_eq!(out.to_vec().await.unwrap()[0], 100);
    });
}

#[test]
fn what_the_gpu_or_the_driver_lacks_is_unsupported() {
    type Case = (fn(), [bool; 3]);
    let lacking = Libraries::Lacking;
    let cases: [(Libraries, Case); 3] = [
        (Libraries::All, (|| stand_in::set_architecture(80), [true, false, false])),
        (Libraries::All, (stand_in::remove_cooperative_launches, [false, true, true])),
        (lacking(&["cuGraphAddDependencies_v2"]), (|| (), [true, true, false])),
    ];
    stand_in::run_each_with(&cases, async |(set_up, supported)| {
        set_up();
        let kernel = ptx(&gpu().target().unwrap().to_string(), "", "").await;
        let kinds = [
            (PLAIN.cooperative(), "cooperative"),
            (PLAIN.cluster(PAIR), "clusters"),
            (PLAIN.programmatic(), "programmatic"),
        ];
        for ((config, what), is_supported) in kinds.into_iter().zip(supported) {
            let result = launch(&kernel, config);
            if is_supported {
                result.unwrap()
            } else {
                assert!(matches!(assert_says(result, what), Error::Unsupported { .. }))
            }
        }
        let launches = supported.into_iter().filter(|&is_supported| is_supported).count();
        assert_eq!(stand_in::calls("cuLaunchKernelEx"), launches);
        launch(&kernel, PLAIN).unwrap();
    });
}

#[test]
fn a_launch_must_suit_what_its_kernel_was_compiled_for() {
    stand_in::run(async {
        let older = ptx("sm_80", "", "").await;
        assert_says(launch(&older, PLAIN.programmatic()), "code for compute capability 9.0");

        let fixed = ptx("sm_90", ".explicitcluster\n.reqnctapercluster 2, 1, 1", "").await;
        assert_says(launch(&fixed, LaunchConfig::for_len(1)), "[2, 1, 1] must divide the grid");
        assert_says(launch(&fixed, PLAIN.cluster([4, 1, 1])), "compiled for [2, 1, 1]");
        assert_eq!(fixed.occupancy(PLAIN).unwrap().clusters, Some(32));
        launch(&fixed, PLAIN).and(launch(&fixed, PLAIN.cluster(PAIR))).unwrap();

        let open = ptx("sm_90", ".explicitcluster", "").await;
        assert_says(launch(&open, PLAIN), "runs only in clusters");
        let sixteen = |threads| LaunchConfig::new([16, 1, 1], [threads, 1, 1]).cluster([16, 1, 1]);
        assert_says(launch(&open, sixteen(1024)), "no room for a cluster");
        let graph = streams::<1>()[0].capture(|| launch(&open, sixteen(32))).unwrap();
        graph.launch().unwrap().await.unwrap();
        assert_eq!(stand_in::calls("cuGraphLaunch"), 1);
    });
}

#[test]
fn a_kernel_tells_its_resources() {
    stand_in::run(async {
        let arrays = ".shared .b8 tile[40960]; .local .b8 spills[24]; st.shared.u8 [tile], 1;";
        let kernel = ptx("sm_90", ".maxnreg 40", arrays).await;
        let used = kernel.attributes().unwrap();
        assert_eq!((used.registers, used.shared_bytes, used.local_bytes), (40, 40 << 10, 24));
        assert_eq!(kernel.limits().shared_bytes, (227 - 40) << 10);
        let active = kernel.occupancy(PLAIN).unwrap();
        assert_eq!((active.blocks_per_multiprocessor, active.blocks), (5, 15));
    });
}

#[test]
fn only_a_new_shape_with_attributes_asks_for_its_occupancy() {
    stand_in::run(async {
        let kernel = ptx("sm_90", "", "").await;
        let queries = || stand_in::calls("cuOccupancyMaxActiveBlocksPerMultiprocessor");
        launch(&kernel, PLAIN).and(launch(&kernel, PLAIN.programmatic())).unwrap();
        assert_eq!(queries(), 0);
        for blocks in [2, 4, 6] {
            launch(&kernel, LaunchConfig::new([blocks, 1, 1], [32, 1, 1]).cluster(PAIR)).unwrap();
        }
        assert_eq!(queries(), 1);
        launch(&kernel, PLAIN.cluster(PAIR).shared_bytes(8)).unwrap();
        assert_eq!(queries(), 2);
    });
}
