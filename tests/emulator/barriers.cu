// Kernels for the tests of `mbarrier`, through libcu++ and directly. Each has 64 threads.
#include <cooperative_groups.h>
#include <cuda/barrier>
#include <cuda/pipeline>

namespace cg = cooperative_groups;
using Barrier = cuda::barrier<cuda::thread_scope_block>;

#pragma nv_diag_suppress static_var_with_dynamic_init

// Each round reverses the values and adds 1. The second warp leaves after the first of them.
extern "C" __global__ void rounds(const int* in, int* out) {
  __shared__ Barrier barrier;
  __shared__ int values[64];
  int t = threadIdx.x, value = in[t];
  if (t == 0) init(&barrier, 64);
  __syncthreads();
  for (int size = 64; size > 61; size--) {
    values[t] = value;
    barrier.arrive_and_wait();
    value = values[(size == 64 ? 63 : 31) - t] + 1;
    if (t >= 32) {
      barrier.arrive_and_drop();
      break;
    }
    barrier.wait(barrier.arrive());
  }
  out[t] = value;
}

// This sums four tiles, each reversed. An alignment of 16 makes the copies bulk copies.
template <int alignment>
__device__ void sum_tiles(const int* in, int* out) {
  __shared__ Barrier barrier;
  __shared__ __align__(16) int tile[64];
  auto block = cg::this_thread_block();
  if (threadIdx.x == 0) init(&barrier, 64);
  block.sync();
  for (int index = 0; index < 4; index++) {
    cuda::memcpy_async(block, tile, in + 64 * index, cuda::aligned_size_t<alignment>(256), barrier);
    barrier.arrive_and_wait();
    out[threadIdx.x] += tile[63 - threadIdx.x];
    barrier.arrive_and_wait();
  }
}

extern "C" __global__ void small_copies(const int* in, int* out) { sum_tiles<4>(in, out); }
extern "C" __global__ void bulk_copies(const int* in, int* out) { sum_tiles<16>(in, out); }

// This has the same result, but one warp copies while the other sums.
extern "C" __global__ void pipeline(const int* in, int* out) {
  __shared__ cuda::pipeline_shared_state<cuda::thread_scope_block, 2> state;
  __shared__ int2 tiles[2][32];
  int t = threadIdx.x;
  auto role = t >= 32 ? cuda::pipeline_role::producer : cuda::pipeline_role::consumer;
  auto stages = cuda::make_pipeline(cg::this_thread_block(), &state, role);
  for (int index = 0; index < 4; index++) {
    if (t >= 32) {
      stages.producer_acquire();
      cuda::memcpy_async(&tiles[index % 2][t - 32], (const int2*)in + 32 * index + t - 32, sizeof(int2), stages);
      stages.producer_commit();
    } else {
      stages.consumer_wait();
      out[2 * t] += tiles[index % 2][31 - t].y;
      out[2 * t + 1] += tiles[index % 2][31 - t].x;
      stages.consumer_release();
    }
  }
}

extern "C" __global__ void bulk_store(const int* in, int* out, int start, int bytes) {
  __shared__ __align__(16) int tile[64];
  tile[63 - threadIdx.x] = in[threadIdx.x];
  asm volatile("fence.proxy.async.shared::cta;");
  __syncthreads();
  if (threadIdx.x != 0) return;
  unsigned from = __cvta_generic_to_shared(tile);
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(out + start), "r"(from), "r"(bytes));
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;");
}

extern "C" __global__ void arrives_without_waiting(int* out) {
  __shared__ Barrier barrier;
  __shared__ int values[64];
  if (threadIdx.x == 0) init(&barrier, 64);
  values[threadIdx.x] = 0;
  __syncthreads();
  values[threadIdx.x] = threadIdx.x + 1;
  (void)barrier.arrive();
  out[threadIdx.x] = values[63 - threadIdx.x];
}

extern "C" __global__ void misused(int initializer, int count, int arrivals) {
  __shared__ Barrier barrier;
  if (threadIdx.x == initializer) init(&barrier, count);
  __syncwarp();
  (void)barrier.arrive(arrivals);
}
