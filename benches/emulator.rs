//! The emulator, with all its checks, against plain Rust loops on one thread. It needs NVRTC and NVIDIA's headers.
//!
//!     cargo bench --features emulator --bench emulator

#[path = "support/heap.rs"]
mod heap;
mod support;

use std::hint::black_box;
use std::sync::atomic::Ordering::Relaxed;

use gpu_futures::{Buffer, Device, Error, LaunchConfig, Module, Result, Stream, f16};
use heap::{HELD, PEAK};
use support::Goal::AtMost;
use support::{median_seconds, report, rounds};

const ROUNDS: usize = 11;

const SOURCE: &str = r#"
#include <mma.h>

// Each warp computes a tile of 16 by 16.
__global__ void tensor_product(const half* a, const half* b, float* c, int n) {
  using namespace nvcuda::wmma;
  int row = blockIdx.y * 16, column = (blockIdx.x * blockDim.y + threadIdx.y) * 16;
  fragment<matrix_a, 16, 16, 16, half, row_major> left;
  fragment<matrix_b, 16, 16, 16, half, row_major> right;
  fragment<accumulator, 16, 16, 16, float> sum;
  fill_fragment(sum, 0);
  for (int k = 0; k < n; k += 16) {
    load_matrix_sync(left, a + row * n + k, n);
    load_matrix_sync(right, b + k * n + column, n);
    mma_sync(sum, left, right, sum);
  }
  store_matrix_sync(c + row * n + column, sum, n, mem_row_major);
}

__global__ void saxpy(float a, const float* x, float* y, unsigned n) {
  unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] += a * x[i];
}

__global__ void increment(unsigned* words) { words[blockIdx.x * blockDim.x + threadIdx.x]++; }

// This is the worst case for memory: four threads write each word, and attach a release to it.
__global__ void reverse_bytes(volatile unsigned char* bytes) {
  bytes += blockIdx.x * blockDim.x;
  unsigned char byte = bytes[blockDim.x - 1 - threadIdx.x];
  __syncthreads();
  if (threadIdx.x == 0) __threadfence();
  __syncthreads();
  bytes[threadIdx.x] = byte;
}

__global__ void product(const float* a, const float* b, float* c, int n) {
  __shared__ float left[16][16], right[16][16];
  int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * 16 + y, column = blockIdx.x * 16 + x;
  float sum = 0;
  for (int tile = 0; tile < n; tile += 16) {
    left[y][x] = a[row * n + tile + x];
    right[y][x] = b[(tile + y) * n + column];
    __syncthreads();
    for (int k = 0; k < 16; k++) sum += left[y][k] * right[k][x];
    __syncthreads();
  }
  c[row * n + column] = sum;
}"#;

#[tokio::main]
async fn main() -> Result<()> {
    let device = Device::open("emulator")?;
    let _guard = Stream::new(&device)?.enter();
    let module = match Module::builder().cuda(SOURCE).load(&device).await {
        Err(error @ Error::LibraryMissing { .. }) => {
            println!("skipped: {error}");
            return Ok(());
        }
        loaded => loaded?,
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    for workers in if cores == 1 { vec![1] } else { vec![cores, 1] } {
        println!("{workers} of {cores} cores, the median of {} rounds", rounds(ROUNDS));
        device.set_workers(workers)?;
        compare("saxpy of 2^22", workers, saxpy(&module).await?);
        compare("tiled 256² product", workers, product(&module).await?);
        let seconds = tensor_product(&module).await?;
        report(
            &format!("512³ product on tensor cores, {workers} workers: seconds"),
            seconds,
            AtMost(5.0),
        );
    }
    device.set_workers(cores)?;
    for (name, threads) in [("increment", 1 << 20), ("reverse_bytes", 1 << 22)] {
        let what = format!("{name}: the launch's memory over the buffer's");
        report(&what, memory(&module, name, threads).await?, AtMost(10.0));
    }
    Ok(())
}

/// Returns the most memory that a launch allocates at one time, over the size of its one buffer.
async fn memory(module: &Module, name: &str, threads: usize) -> Result<f64> {
    const BYTES: usize = 1 << 22;
    let kernel = module.kernel(name)?;
    let mut buffer = Buffer::<u8>::zeros(BYTES)?;
    buffer.fill(1)?.await?;
    let before = HELD.load(Relaxed);
    PEAK.store(before, Relaxed);
    // SAFETY: the buffer has an element for each thread.
    unsafe { kernel.launch(LaunchConfig::for_len(threads), (&mut buffer,)) }?.await?;
    Ok((PEAK.load(Relaxed) - before) as f64 / BYTES as f64)
}

fn compare(what: &str, workers: usize, [emulated, plain]: [f64; 2]) {
    let times = format!("{:.1} ms over {:.2} ms", emulated * 1e3, plain * 1e3);
    report(&format!("{what}, {workers} workers: {times}"), emulated / plain, AtMost(100.0));
}

/// Small whole numbers, whose sums are exact in any order.
fn values(len: usize) -> Vec<f32> {
    (0..len).map(|i| (i % 13) as f32).collect()
}

async fn saxpy(module: &Module) -> Result<[f64; 2]> {
    const LEN: usize = 1 << 22;
    let kernel = module.kernel("saxpy")?;
    let x = values(LEN);
    let mut y = values(LEN);
    let on_x = Buffer::from_slice(&x).await?;
    let mut on_y = Buffer::from_slice(&y).await?;
    let emulated = median_seconds(ROUNDS, async || {
        let args = (2.0f32, &on_x, &mut on_y, LEN as u32);
        // SAFETY: both buffers have `LEN` elements.
        unsafe { kernel.launch(LaunchConfig::for_len(LEN), args) }.unwrap().await.unwrap();
    });
    let emulated = emulated.await;
    let plain = async || black_box(&mut y).iter_mut().zip(&x).for_each(|(y, x)| *y += 2.0 * x);
    let plain = median_seconds(ROUNDS, plain).await;
    assert!(on_y.to_vec().await? == y);
    Ok([emulated, plain])
}

async fn product(module: &Module) -> Result<[f64; 2]> {
    const N: usize = 256;
    let kernel = module.kernel("product")?;
    let a = values(N * N);
    let mut c = vec![0.0; N * N];
    let on_a = Buffer::from_slice(&a).await?;
    let mut on_c = Buffer::<f32>::zeros(N * N)?;
    let emulated = median_seconds(ROUNDS, async || {
        let config = LaunchConfig::new([N as u32 / 16, N as u32 / 16, 1], [16, 16, 1]);
        // SAFETY: each buffer is a square of `N`, which the tiles divide.
        unsafe { kernel.launch(config, (&on_a, &on_a, &mut on_c, N as i32)) }
            .unwrap()
            .await
            .unwrap();
    });
    let emulated = emulated.await;
    // The textbook loop: a row times a column for each element.
    let plain = median_seconds(ROUNDS, async || {
        let (a, b) = black_box((&a, &a));
        for (at, c) in black_box(&mut c).iter_mut().enumerate() {
            *c = (0..N).map(|k| a[at / N * N + k] * b[k * N + at % N]).sum();
        }
    });
    let plain = plain.await;
    assert!(on_c.to_vec().await? == c);
    Ok([emulated, plain])
}

async fn tensor_product(module: &Module) -> Result<f64> {
    const N: usize = 512;
    let kernel = module.kernel("tensor_product")?;
    let a = values(N * N);
    let on_a = Buffer::from_vec(a.iter().copied().map(f16::from_f32).collect()).await?;
    let mut on_c = Buffer::<f32>::zeros(N * N)?;
    let seconds = median_seconds(rounds(ROUNDS).min(3), async || {
        let config = LaunchConfig::new([N as u32 / 64, N as u32 / 16, 1], [32, 4, 1]);
        // SAFETY: each buffer is a square of `N`, which the tiles divide.
        unsafe { kernel.launch(config, (&on_a, &on_a, &mut on_c, N as i32)) }
            .unwrap()
            .await
            .unwrap();
    });
    let seconds = seconds.await;
    let element = |at: usize| (0..N).map(|k| a[at / N * N + k] * a[k * N + at % N]).sum::<f32>();
    assert!(on_c.to_vec().await?.into_iter().eq((0..N * N).map(element)));
    Ok(seconds)
}
