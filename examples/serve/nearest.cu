// For each query, the row with the highest score, and of equals the first. One block of 256 threads
// takes one query.
extern "C" __global__ void nearest(const float* scores, unsigned rows, unsigned* best) {
  __shared__ unsigned leader[256];
  const float* mine = scores + (unsigned long long)blockIdx.x * rows;
  unsigned top = 0;
  for (unsigned row = threadIdx.x; row < rows; row += 256) {
    if (mine[row] > mine[top]) top = row;
  }
  leader[threadIdx.x] = top;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (unsigned i = 1; i < 256; i++) {
    unsigned row = leader[i];
    if (mine[row] > mine[top] || (mine[row] == mine[top] && row < top)) top = row;
  }
  best[blockIdx.x] = top;
}
