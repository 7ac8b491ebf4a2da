// Kernels for the tests of tensor cores.
#include <cuda_bf16.h>
#include <mma.h>

using namespace nvcuda;

// Computes D = A B + C with one warp. A has its rows and B its columns `K` apart. Both are copied to shared
// memory in the layouts that are asked for, with gaps.
template <int M, int N, int K, typename Factor, typename Stored, typename Sum, typename Layout, wmma::layout_t layout>
__device__ void product(const float* a, const float* b, const float* c, float* d) {
  constexpr int STRIDE = 48;
  constexpr bool flipped = layout == wmma::mem_col_major;
  __shared__ __align__(32) Stored left[32 * STRIDE], right[32 * STRIDE];
  __shared__ __align__(32) Sum sums[32 * STRIDE];
  auto at = [](int row, int column) { return flipped ? column * STRIDE + row : row * STRIDE + column; };
  for (int i = threadIdx.x; i < M * K; i += 32) left[at(i / K, i % K)] = Stored(a[i]);
  for (int i = threadIdx.x; i < N * K; i += 32) right[at(i % K, i / K)] = Stored(b[i]);
  for (int i = threadIdx.x; i < M * N; i += 32) sums[at(i / N, i % N)] = Sum(c[i]);
  __syncwarp();

  wmma::fragment<wmma::matrix_a, M, N, K, Factor, Layout> x;
  wmma::fragment<wmma::matrix_b, M, N, K, Factor, Layout> y;
  wmma::fragment<wmma::accumulator, M, N, K, Sum> z;
  wmma::load_matrix_sync(x, left, STRIDE);
  wmma::load_matrix_sync(y, right, STRIDE);
  wmma::load_matrix_sync(z, sums, STRIDE, layout);
  wmma::mma_sync(z, x, y, z);
  wmma::store_matrix_sync(sums, z, STRIDE, layout);
  __syncwarp();
  for (int i = threadIdx.x; i < M * N; i += 32) d[i] = float(sums[at(i / N, i % N)]);
}

#define PRODUCT(name, ...)                                                                          \
  extern "C" __global__ void name(const float* a, const float* b, const float* c, float* d) {       \
    product<__VA_ARGS__>(a, b, c, d);                                                               \
  }

PRODUCT(f16_16x16x16, 16, 16, 16, half, half, float, wmma::row_major, wmma::mem_row_major)
PRODUCT(f16_32x8x16, 32, 8, 16, half, half, half, wmma::col_major, wmma::mem_col_major)
PRODUCT(f16_8x32x16, 8, 32, 16, half, half, float, wmma::row_major, wmma::mem_row_major)
PRODUCT(bf16_8x32x16, 8, 32, 16, __nv_bfloat16, __nv_bfloat16, float, wmma::col_major, wmma::mem_col_major)
PRODUCT(s8_32x8x16, 32, 8, 16, signed char, signed char, int, wmma::row_major, wmma::mem_row_major)
PRODUCT(tf32_16x16x8, 16, 16, 8, wmma::precision::tf32, float, float, wmma::col_major, wmma::mem_col_major)
PRODUCT(f64_8x8x4, 8, 8, 4, double, double, double, wmma::row_major, wmma::mem_row_major)

// Only the first three rows of A are written, and `rows` rows of the product are used.
extern "C" __global__ void ragged(float* out, int rows) {
  __shared__ __align__(32) half left[256], right[256];
  __shared__ __align__(32) float sums[256];
  for (int i = threadIdx.x; i < 256; i += 32) {
    if (i < 3 * 16) left[i] = 1;
    right[i] = 2;
  }
  __syncwarp();
  wmma::fragment<wmma::matrix_a, 16, 16, 16, half, wmma::row_major> x;
  wmma::fragment<wmma::matrix_b, 16, 16, 16, half, wmma::row_major> y;
  wmma::fragment<wmma::accumulator, 16, 16, 16, float> z;
  wmma::fill_fragment(z, 0);
  wmma::load_matrix_sync(x, left, 16);
  wmma::load_matrix_sync(y, right, 16);
  wmma::mma_sync(z, x, y, z);
  wmma::mma_sync(z, x, y, z);
  wmma::store_matrix_sync(sums, z, 16, wmma::mem_row_major);
  __syncwarp();
  if (threadIdx.x < rows) out[threadIdx.x] = sums[16 * threadIdx.x];
}

extern "C" __global__ void overrun(float* out, int stride) {
  wmma::fragment<wmma::accumulator, 16, 16, 16, float> z;
  wmma::fill_fragment(z, 1);
  wmma::store_matrix_sync(out, z, stride, wmma::mem_row_major);
}
