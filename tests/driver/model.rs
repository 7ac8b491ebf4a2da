//! The stand-in itself: other tests pass for nothing unless it computes, and objects, as it should.

use cudarc::cublas::{CudaBlas, Gemm, GemmConfig, sys::cublasOperation_t::*};
use cudarc::driver::{CudaContext, DevicePtr, result, sys};
use gpu_futures::testing::Gate;
use gpu_futures::{Buffer, Kernel, LaunchConfig, cuda, f16};

use crate::stand_in::{self, Libraries};
use crate::support::{gpu, streams};

#[test]
fn blocks_share_memory_and_warps_shuffle() {
    let source = r#"
        #define SUM(name, T) extern "C" __global__ void __launch_bounds__(96) \
        name(const T* in, T* total, unsigned n) {                             \
            extern __shared__ T warps[];                                      \
            __shared__ T sum;                                                 \
            unsigned t = threadIdx.y * blockDim.x + threadIdx.x;              \
            unsigned i = blockIdx.x * 96 + t;                                 \
            T mine = i < n ? in[i] : 0;                                       \
            for (int by = 16; by > 0; by /= 2) mine += __shfl_down_sync(~0u, mine, by); \
            if (t % 32 == 0) warps[t / 32] = mine;                            \
            if (t == 95) return;                                              \
            __syncthreads();                                                  \
            if (t == 70) sum = warps[0] + warps[1] + warps[2];                \
            __syncthreads();                                                  \
            if (t == 0) atomicAdd(total, sum);                                \
        }
        SUM(sum_f32, float) SUM(sum_u64, unsigned long long)"#;
    stand_in::run(async {
        let sum = Kernel::builder("sum_u64").cuda(source).load(&gpu()).await.unwrap();
        let values: Vec<u64> = (0..10_000).map(|i| i * i * i).collect();
        let input = Buffer::from_slice(&values).await.unwrap();
        let mut total = Buffer::<u64>::zeros(1).unwrap();
        let config = LaunchConfig::new([105, 1, 1], [48, 2, 1]).shared_bytes(24);
        // SAFETY: the kernel stays within the length that it is given.
        unsafe { sum.launch(config, (&input, &mut total, 10_000u32)) }.unwrap();
        assert_eq!(total.to_vec().await.unwrap(), [values.iter().sum::<u64>()]);
    });
}

#[test]
fn half_conversions_agree_with_the_half_crate() {
    let source = r#"extern "C" { __global__ void scale(unsigned short* x, float by) {
        unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
        x[i] = __float_to_half_bits(__fmul_rn(__half_to_float_bits(x[i]), by));
    } }"#;
    stand_in::run(async {
        let scale = Kernel::builder("scale").cuda(source).load(&gpu()).await.unwrap();
        let all: Vec<_> = (0..=u16::MAX).map(f16::from_bits).collect();
        for by in [1.0f32, 0.5, 0.3, 1.5] {
            let mut x = Buffer::from_slice(&all).await.unwrap();
            // SAFETY: there is a thread for each element.
            unsafe { scale.launch(LaunchConfig::for_len(all.len()), (&mut x, by)) }.unwrap();
            for (found, given) in x.to_vec().await.unwrap().into_iter().zip(&all) {
                let expected = f16::from_f32(given.to_f32() * by);
                let agree = found.to_bits() == expected.to_bits();
                assert!(agree || found.is_nan() && expected.is_nan(), "{given} * {by}: {found}");
            }
        }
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
    }
    let cases: [(fn(), _); 4] = [
        (held_at_exit, "still waits for a value"),
        (destroyed_event, "is no live"),
        (call_in_callback, "a callback called the driver"),
        (use_after_free, "which is Freed"),
    ];
    if let Some(case) = stand_in::case() {
        return cases[case].0();
    }
    for (case, (_, complaint)) in cases.into_iter().enumerate() {
        let Some((status, output)) = stand_in::rerun(Libraries::All, case) else { return };
        assert!(!status.success() && output.contains(complaint), "{status}\n{output}");
    }
}
