//! Loading cuBLAS, and doing without it.

use gpu_futures::ops::{self, MatMulShape};
use gpu_futures::testing::Gate;
use gpu_futures::{Buffer, Device, Error, Generator, Stream};

use crate::stand_in::{self, Libraries};
use crate::support::{gpu, streams};

const SHAPE: MatMulShape = MatMulShape { rows: 2, inner: 2, columns: 2 };

#[test]
fn without_cublas_only_the_matrix_product_fails() {
    stand_in::run_with(Libraries::DriverOnly, async {
        let (mut from, mut to) = (Buffer::<f32>::zeros(4).unwrap(), Buffer::zeros(4).unwrap());
        let error = ops::matmul(&mut to, &from, &from, SHAPE).unwrap_err();
        assert!(matches!(error, Error::LibraryMissing { library: "cuBLAS", .. }), "{error}");
        assert_eq!(ops::prepare_matmul(to.device()).await, Err(error));

        Generator::new(1).normal(&mut from, 1.5, 0.0).unwrap();
        ops::add(&mut to, &from, &from).unwrap();
        assert_eq!(ops::sum(&to).unwrap().await, Ok(12.0));
    });
}

#[test]
fn a_failed_start_is_tried_again_and_then_all_streams_share_one_handle() {
    stand_in::run(async {
        let device = Device::best().unwrap();
        stand_in::fail("cublasCreate", 1, 1);
        assert_eq!(ops::prepare_matmul(&device).await.unwrap_err().code(), Some(1));
        // This code says that memory has run out, so the call is repeated at once.
        stand_in::fail("cublasCreate", 1, 3);
        ops::prepare_matmul(&device).await.unwrap();

        let from = Buffer::full(4, 3.0f32).unwrap();
        for stream in [(); 3].map(|()| Stream::new(&device).unwrap()) {
            let _guard = stream.enter();
            let mut to = Buffer::zeros(4).unwrap();
            ops::matmul(&mut to, &from, &from, SHAPE).unwrap();
            assert_eq!(to.to_vec().await.unwrap(), [18.0; 4]);
        }
        let stalls = stand_in::stalls().into_iter().filter(|(call, _)| call.starts_with("cublas"));
        let on_helper = |call| (format!("{call} on gpu-helper"), 1);
        assert_eq!(Vec::from_iter(stalls), ["cublasCreate_v2", "cublasGemmEx"].map(on_helper));
    });
}

/// The stand-in aborts if two products run in one workspace, or one in freed memory.
#[test]
fn a_workspace_is_one_stream_s_or_graph_s_until_its_work_has_passed() {
    stand_in::run(async {
        let [held, other] = streams();
        let from = Buffer::full(4, 3.0f32).unwrap();
        let [mut a, mut b] = [(); 2].map(|()| Buffer::zeros(4).unwrap());
        let graph = held.capture(|| ops::matmul(&mut a, &from, &from, SHAPE).map(drop)).unwrap();
        gpu().completed().await.unwrap();
        let gate = Gate::hold(&held).unwrap();
        held.in_scope(|| graph.launch()).unwrap();
        drop(graph);
        other.in_scope(|| ops::matmul(&mut b, &from, &from, SHAPE)).unwrap().await.unwrap();
        assert_eq!(stand_in::calls("cuMemAlloc_v2"), 2);
        gate.open();
        held.completed().await.unwrap();

        held.in_scope(|| ops::matmul(&mut b, &a, &from, SHAPE)).unwrap();
        assert_eq!(b.to_vec().await, Ok(vec![108.0; 4]));
        assert_eq!(stand_in::calls("cuMemAlloc_v2"), 2, "the graph's is reused");
        assert_eq!(stand_in::calls("cublasSetWorkspace_v2"), stand_in::calls("cublasGemmEx"));
    });
}

/// The stand-in aborts if a stream is still held when cuBLAS's handlers run.
#[test]
fn held_streams_are_let_go_before_cublas_unloads_at_exit() {
    stand_in::run(async {
        ops::prepare_matmul(&gpu()).await.unwrap();
        let (from, mut to) = (Buffer::full(4, 3.0f64).unwrap(), Buffer::zeros(4).unwrap());
        ops::matmul(&mut to, &from, &from, SHAPE).unwrap();
        std::mem::forget(Gate::hold(&gpu().default_stream()).unwrap());
    });
}
