//! An ordinary cudarc and cuBLAS program, made async.

use anyhow::{Result, ensure};
use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use cudarc::driver::CudaContext;
use gpu_futures::cuda::{self, CompletedExt, ForeignCall};
use gpu_futures::{Buffer, Device};

const N: usize = 128;

fn square_product() -> GemmConfig<f32> {
    let n = N as i32;
    let transa = CUBLAS_OP_N;
    let transb = CUBLAS_OP_N;
    GemmConfig { transa, transb, m: n, n, k: n, alpha: 1.0, lda: n, ldb: n, beta: 0.0, ldc: n }
}

#[tokio::main]
async fn main() -> Result<()> {
    // cudarc would panic without a driver, or without cuBLAS on the library path.
    if let Err(error) = Device::open("cuda:0") {
        println!("skipped: this example needs a GPU: {error}");
        return Ok(());
    }
    // SAFETY: the call only loads the library.
    if !unsafe { cudarc::cublas::sys::is_culib_present() } {
        println!("skipped: this example needs cuBLAS on the library path");
        return Ok(());
    }

    // This part is plain cudarc code, except for the line that awaits the stream.
    let stream = CudaContext::new(0)?.new_stream()?;
    let blas = CudaBlas::new(stream.clone())?;
    let ones = stream.clone_htod(&vec![1.0f32; N * N])?;
    let mut square = stream.alloc_zeros::<f32>(N * N)?;
    // SAFETY: all three matrices are N by N.
    unsafe { blas.gemm(square_product(), &ones, &ones, &mut square) }?;
    stream.completed().await?;

    // Next, gpu-futures adopts cudarc's stream and memory, and cuBLAS works on `Buffer`s.
    let adopted = cuda::adopt_stream(&stream)?;
    let square = cuda::from_slice(square).map_err(|(error, _)| error)?;
    let mut fourth = adopted.in_scope(|| Buffer::<f32>::zeros(N * N))?;
    let mut call = ForeignCall::new(&adopted)?;
    // SAFETY: the slice is used only by the call below.
    let input = unsafe { call.reads(&square) }?;
    // SAFETY: as above.
    let mut output = unsafe { call.writes(&mut fourth) }?;
    // SAFETY: all three matrices are N by N.
    let product = |_: &_| unsafe { blas.gemm(square_product(), &input, &input, &mut output) };
    // SAFETY: `blas` queues on the adopted stream, and touches only what was declared.
    unsafe { call.queue(product) }?;

    // The download runs on another stream, which waits for cuBLAS automatically.
    let values = fourth.to_vec().await?;
    ensure!(values == [N.pow(3) as f32; N * N], "the product is wrong");
    println!("every element of the fourth power is {}", values[0]);
    Ok(())
}
