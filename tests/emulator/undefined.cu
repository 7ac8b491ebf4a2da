// Each kernel can get a value that CUDA does not define.
#define KERNEL extern "C" __global__ void
#define TID threadIdx.x
#define ALL 0xffffffffu

KERNEL number(int* out) { out[TID] = TID; }
KERNEL accumulate(int* total) { atomicAdd(total, 1); }
KERNEL replace(int* slot) { atomicExch(slot, 1); }

KERNEL increment(const int* in, int* out, int n) {
  int4 four = ((const int4*)in)[TID];
  int values[] = {four.x, four.y, four.z, four.w};
  for (int i = 0; i < 4; i++) out[4 * TID + i] = 4 * TID + i < n ? values[i] + 1 : -1;
}

struct alignas(16) Point {
  int x, y, z;
};
struct Fields {
  unsigned low : 4, high : 8;
};
KERNEL structures(Point* out, int at) {
  __shared__ Point points[2];
  __shared__ Fields fields[2];
  points[TID].x = points[TID].y = points[TID].z = TID;
  fields[TID].low = at, fields[TID].high = 200;
  __syncthreads();
  out[TID] = points[at];
  out[2 + TID].x = fields[at].low + fields[at].high;
}
KERNEL set_a_bit(int* word) { *word |= 1; }

__device__ __noinline__ int pick(int written, int at) {
  int own[16];
  for (int i = 0; i < written; i++) own[i] = i;
  return own[at];
}
KERNEL stale_frame(int* out, int written, int at) { *out = pick(16, at) * 100 + pick(written, at); }

__device__ __noinline__ void put(int* to, int at, int depth) {
  int own[2] = {depth, depth};
  if (depth > 0) put(depth == 2 ? to : own, depth == 2 ? at : 1, depth - 1);
  to[at] = own[depth & 1] + 7;
}
KERNEL two_arrays(int* out, int in_first, int in_second) {
  int first[8] = {}, second[8] = {};
  put(first, in_first, 2);
  second[in_second] = 1;
  *out = first[in_first & 7] + second[*out];
}

KERNEL warp_sum(int* out, int running, int counted) {
  if (TID >= running) return;
  int sum = 1;
  for (int step = 16; step > 0; step /= 2) {
    int other = __shfl_down_sync(ALL, sum, step);
    sum += TID + step < counted ? other : 0;
  }
  if (TID == 0) *out = sum;
}

KERNEL with_mask(int* out, unsigned mask, int callers, int operation) {
  if (TID >= callers) return;
  if (operation == 0) out[TID] = __shfl_xor_sync(mask, TID, 1);
  if (operation == 1) out[TID] = __ballot_sync(mask, 1);
  if (operation == 2) __syncwarp(mask);
}

KERNEL rounds(int* out, int n) {
  for (int i = TID; i < n; i += blockDim.x) {
    out[TID]++;
    __syncthreads();
  }
}
