// Each kernel has one mistake, or makes it for some arguments.
#define KERNEL extern "C" __global__ void
#define TID threadIdx.x

KERNEL off_by_one(const float* x, float* y, unsigned n) {
  unsigned i = blockIdx.x * blockDim.x + TID;
  if (i <= n) y[i] = x[i % n];
}

KERNEL poke(char* to, char* other, long long at) { to[at] = 1; }
KERNEL peek(const char* from, long long at, int* out) { *out = *(const int*)(from + at); }
KERNEL choose(int* a, int* b, int at) { (TID % 2 ? a : b)[at] = 1; }
KERNEL follow(int* const* table, int at) { table[TID][at] = 1; }
KERNEL count(int* total) { atomicAdd(total, 1); }

__device__ __noinline__ void set(int* to, long long at) { to[at] = 2; }
KERNEL through_a_call(int* to, int* other, long long at) { set(to, at); }

KERNEL through_a_shuffle(int* to, int* other, long long at) {
  int* volatile kept = TID ? to : other;
  ((int*)__shfl_sync(~0u, (unsigned long long)kept, 1))[at] = 3;
}

struct Span {
  int* start;
  long long at;
};
KERNEL in_a_structure(Span span) { span.start[span.at] = 4; }

__device__ int table[4];
__constant__ int limits[4];
KERNEL variable(int at) { table[at] = limits[0]; }
KERNEL constant(int at) { set(limits, at); }

KERNEL tile(int* out, int at) {
  __shared__ int first[32], second[32];
  first[TID] = second[TID] = TID;
  __syncthreads();
  out[TID] = first[at] + second[31 - TID];
}

KERNEL dynamic(int* out) {
  extern __shared__ int words[];
  words[TID] = TID;
  __syncthreads();
  out[TID] = words[TID ^ 1];
}

KERNEL stack(int* out, int at) {
  volatile int own[4] = {1, 2, 3, 4};
  *out = own[at];
}

KERNEL read_too_early(int* out) {
  __shared__ int reversed[64];
  reversed[TID] = TID;
  out[TID] = reversed[63 - TID];
}

KERNEL write_too_early(int* out, int rounds) {
  __shared__ int reused[64];
  for (int round = 0; round < rounds; round++) {
    reused[TID] = 1;
    __syncthreads();
    out[TID] += reused[63 - TID];
  }
}

KERNEL both_write(int* out) {
  __shared__ int winner;
  winner = TID / 32;
  __syncthreads();
  *out = winner;
}

KERNEL count_too_early(int* out) {
  __shared__ int bins[64];
  bins[TID] = 0;
  atomicAdd(&bins[TID % 32], 1);
  __syncthreads();
  out[TID] = bins[TID];
}

KERNEL half_written(int* out, int written) {
  __shared__ int sums[64];
  if (TID < written) sums[TID] = TID;
  __syncthreads();
  int other = sums[63 - TID];
  out[TID] = __shfl_xor_sync(~0u, other, 1) + 1;
}

KERNEL never_zeroed(int* out) {
  __shared__ int hits;
  atomicAdd(&hits, 1);
  __syncthreads();
  if (hits == 32) *out = 1;
}

KERNEL first_block_writes(int* out) {
  __shared__ int kept[32];
  if (blockIdx.x == 0) kept[TID] = 1;
  __syncthreads();
  out[TID] = kept[31 - TID];
}

KERNEL unwritten_use(int* out, int prints) {
  __shared__ volatile int stale[2];
  if (prints) printf("%d", stale[TID]);
  else out[stale[TID] & 1] = 1;
}

KERNEL too_few() { asm volatile("bar.sync 1, 128;"); }

KERNEL arrive(int threads) { asm volatile("bar.arrive 1, %0;" ::"r"(threads)); }

KERNEL two_barriers(int split) {
  if (TID < split) asm volatile("bar.sync 2;");
  else asm volatile("bar.sync 3;");
}

KERNEL half_a_shuffle(int* out) {
  int value = TID;
  if (TID < 16) value = __shfl_down_sync(~0u, value, 1);
  __syncthreads();
  out[TID] = value;
}

__device__ __noinline__ int descend(volatile int* depth) { return ++*depth < 0 ? 0 : descend(depth) ^ *depth; }
KERNEL overflow(int* depth) { *depth = descend(depth); }

KERNEL checked(int n) { assert(TID < n); }
KERNEL trapped() { if (blockIdx.y == 1 && threadIdx.z == 2) __trap(); }
