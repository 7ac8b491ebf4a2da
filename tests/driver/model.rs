//! The stand-in itself: other tests pass for nothing unless it computes, and objects, as it should.

use cudarc::cublas::{CudaBlas, Gemm, GemmConfig, sys::cublasOperation_t::*};
use cudarc::driver::{CudaContext, DevicePtr, result, sys};
use gpu_futures::testing::Gate;
use gpu_futures::{Buffer, Error, Kernel, LaunchConfig, cuda};

use crate::stand_in::{self, Libraries};
use crate::support::{gpu, streams};

#[test]
fn a_kernel_that_leaves_its_allocation_loses_the_device() {
    let ptx = ".version 8.0\n.target sm_90\n.entry k(.param .u64 x, .param .u64 at) {
        .reg .u64 a, b; ld.param.u64 a, [x]; ld.param.u64 b, [at]; add.u64 a, a, b; st.u8 [a], 7; }";
    stand_in::run(async {
        let kernel = Kernel::builder("k").ptx(ptx).load(&gpu()).await.unwrap();
        let mut x = Buffer::<u8>::zeros(2).unwrap();
        // SAFETY: the stand-in checks the memory before it writes.
        let poke = |x: &mut Buffer<u8>, at: u64| unsafe {
            kernel.launch(LaunchConfig::for_len(1), (x, at))
        };
        poke(&mut x, 1).unwrap();
        assert_eq!(x.to_vec().await.unwrap(), [0, 7]);
        assert!(matches!(poke(&mut x, 1 << 30).unwrap().await, Err(Error::DeviceLost { .. })));
    });
}

#[test]
fn cublas_multiplies_by_columns() {
    stand_in::run(async {
        let stream = CudaContext::new(0).unwrap().default_stream();
        let [a, b, mut c] = [&[1., 2., 3., 4., 5., 6.][..], &[1., 10., 100.], &[1f32, 2.]]
            .map(|values| stream.clone_htod(values).unwrap());
        let (transa, transb, [m, n, k], [lda, ldb, ldc]) =
            (CUBLAS_OP_N, CUBLAS_OP_N, [2, 1, 3], [2, 3, 2]);
        let config = GemmConfig { transa, transb, m, n, k, alpha: 2., lda, ldb, beta: -1., ldc };
        // SAFETY: the matrices have those sizes.
        unsafe { CudaBlas::new(stream.clone()).unwrap().gemm(config, &a, &b, &mut c) }.unwrap();
        assert_eq!(stream.clone_dtoh(&c).unwrap(), [2. * 531. - 1., 2. * 642. - 2.]);
    });
}

#[test]
fn undefined_behaviour_aborts() {
    extern "C" fn calls_the_driver(_: *mut std::ffi::c_void) {
        let _ = result::device::get_count();
    }
    fn destroyed_event() {
        let event = CudaContext::new(0).unwrap().new_event(None).unwrap().cu_event();
        // SAFETY: the stand-in's handles are only numbers.
        let _ = unsafe { result::event::query(event) };
    }
    fn call_in_callback() {
        let stream = CudaContext::new(0).unwrap().default_stream();
        let null = std::ptr::null_mut();
        // SAFETY: the function takes no data.
        unsafe { sys::cuLaunchHostFunc(stream.cu_stream(), Some(calls_the_driver), null) };
        stream.synchronize().unwrap();
    }
    fn use_after_free() {
        let ([held], stream) = (streams(), CudaContext::new(0).unwrap().default_stream());
        let (gate, slice) = (Gate::hold(&held).unwrap(), stream.alloc_zeros::<u8>(8).unwrap());
        let (address, raw) = (slice.device_ptr(&stream).0, cuda::raw_stream(&held).unwrap());
        // SAFETY: the stand-in checks the memory before it writes.
        unsafe { result::memset_d8_async(address, 1, 8, raw) }.unwrap();
        drop(slice);
        stream.synchronize().unwrap();
        gate.open();
        held.synchronize().unwrap();
    }
    fn held_at_exit() {
        let stream = CudaContext::new(0).unwrap().default_stream();
        let word = stream.alloc_zeros::<u32>(1).unwrap();
        stream.synchronize().unwrap();
        // SAFETY: the word is never freed.
        unsafe { sys::cuStreamWaitValue32_v2(stream.cu_stream(), word.leak(), 1, 0) };
        // Releasing the context would wait for the stream.
        std::mem::forget(stream);
    }
    let cases: [(fn(), _); 4] = [
        (held_at_exit, "still waits for a value"),
        (destroyed_event, "is no live"),
        (call_in_callback, "a callback called the driver"),
        (use_after_free, "memory that has been freed"),
    ];
    if let Some(case) = stand_in::case() {
        return cases[case].0();
    }
    for (case, (_, complaint)) in cases.into_iter().enumerate() {
        let Some((status, output)) = stand_in::rerun(Libraries::All, case) else { return };
        assert!(!status.success() && output.contains(complaint), "{status}\n{output}");
    }
}
