// Adds the counts of `bytes` to `counts`. Blocks have 256 threads.
extern "C" __global__ void histogram(const unsigned char* bytes, unsigned long long len,
                                     unsigned long long* counts) {
  __shared__ unsigned local[256];
  local[threadIdx.x] = 0;
  __syncthreads();
  unsigned long long first = blockIdx.x * 256ull + threadIdx.x;
  for (unsigned long long i = first; i < len; i += gridDim.x * 256ull) atomicAdd(&local[bytes[i]], 1u);
  __syncthreads();
  atomicAdd(&counts[threadIdx.x], (unsigned long long)local[threadIdx.x]);
}
