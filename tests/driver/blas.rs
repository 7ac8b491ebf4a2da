//! Loading cuBLAS, and doing without it.

use gpu_futures::ops::{self, MatMulShape};
use gpu_futures::{Buffer, Device, Error, Generator, Stream};

use crate::stand_in::{self, Libraries};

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
        stand_in::fail("cublasCreate", 1, 3);
        assert_eq!(ops::prepare_matmul(&device).await.unwrap_err().code(), Some(3));
        ops::prepare_matmul(&device).await.unwrap();

        let from = Buffer::full(4, 3.0f32).unwrap();
        for stream in [(); 3].map(|()| Stream::new(&device).unwrap()) {
            let _guard = stream.enter();
            let mut to = Buffer::zeros(4).unwrap();
            ops::matmul(&mut to, &from, &from, SHAPE).unwrap();
            assert_eq!(to.to_vec().await.unwrap(), [18.0; 4]);
        }
        let stalls = stand_in::stalls().into_iter().filter(|(call, _)| call.starts_with("cublas"));
        assert_eq!(Vec::from_iter(stalls), [("cublasCreate_v2 on gpu-helper".to_owned(), 1)]);
    });
}
