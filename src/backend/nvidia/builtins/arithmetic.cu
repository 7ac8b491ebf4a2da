// Elementwise operations and sums.
#include "common.cuh"
#include "floats.cuh"

// Narrow integers are combined as `u32`, since as `int` their product could overflow.
template <typename Wide, typename T>
__device__ inline T combine(bool multiplies, T left, T right) {
  Wide a = widen(left), b = widen(right);
  narrow(left, multiplies ? a * b : a + b);
  return left;
}

// If `right` is null, `repeated` stands for each of its elements.
template <typename Wide, typename T>
__device__ inline void elementwise(T* to, const T* left, const T* right, u64 len, bool multiplies,
                                   T repeated) {
  constexpr int LEN = Pack<T>::LEN;
  u64 packs = ((u64)to | (u64)left | (u64)right) % 16 == 0 ? len / LEN : 0;
  EACH(i, packs) {
    Pack<T> a = ((const Pack<T>*)left)[i], b;
    LANES(k, LEN) b.lane[k] = repeated;
    if (right) b = ((const Pack<T>*)right)[i];
    LANES(k, LEN) a.lane[k] = combine<Wide>(multiplies, a.lane[k], b.lane[k]);
    ((Pack<T>*)to)[i] = a;
  }
  EACH(i, len - packs * LEN) {
    u64 at = packs * LEN + i;
    to[at] = combine<Wide>(multiplies, left[at], right ? right[at] : repeated);
  }
}

#define ELEMENTWISE(T, Wide)                                                               \
  extern "C" __global__ void elementwise_##T(T* to, const T* left, const T* right, u64 len, \
                                             u64 multiplies, u64 repeated) {               \
    T value;                                                                               \
    memcpy(&value, &repeated, sizeof(T));                                                  \
    elementwise<Wide>(to, left, right, len, multiplies != 0, value);                       \
  }

ELEMENTWISE(u8, u32)
ELEMENTWISE(u16, u32)
ELEMENTWISE(u32, u32)
ELEMENTWISE(u64, u64)
ELEMENTWISE(f16, f32)
ELEMENTWISE(bf16, f32)
ELEMENTWISE(f32, f32)
ELEMENTWISE(f64, f64)

// An integer sum, which stands for `low + high * 2^32`.
struct Exact {
  i64 low, high;
};

__device__ inline void add(Exact& sum, Exact more) {
  sum = {sum.low + more.low, sum.high + more.high};
}

template <typename T>
__device__ inline void add(Exact& sum, T value) {
  if constexpr (sizeof(T) == 8) {
    add(sum, Exact{(u32)value, (i64)(value >> 32)});
  } else {
    sum.low += value;
  }
}

template <typename T>
__device__ inline void add(f64& sum, T value) {
  sum += widen(value);
}

// Each block writes one partial sum. There are no atomics, so the order is the same every time.
template <typename Sum, typename T>
__device__ inline void sum(Sum* to, const T* from, u64 len, Sum* shared) {
  constexpr int LEN = Pack<T>::LEN;
  u64 head = (0 - (u64)from) % 16 / sizeof(T);
  if (head > len) head = len;
  // Two loads at a time, since with so few blocks one would not keep the memory busy.
  u64 pairs = (len - head) / (2 * LEN);
  const Pack<T>* packs = (const Pack<T>*)(from + head);
  Sum own = {};
  EACH(i, pairs) {
    Pack<T> a = packs[i], b = packs[pairs + i];
    LANES(k, LEN) add(own, a.lane[k]);
    LANES(k, LEN) add(own, b.lane[k]);
  }
  EACH(i, len - pairs * 2 * LEN) add(own, from[i < head ? i : i + pairs * 2 * LEN]);

  shared[threadIdx.x] = own;
#pragma unroll 1
  for (u32 width = 128; width > 0; width /= 2) {
    __syncthreads();
    if (threadIdx.x < width) add(shared[threadIdx.x], shared[threadIdx.x + width]);
  }
  if (threadIdx.x == 0) to[blockIdx.x] = shared[0];
}

#define SUM(T, Sum)                                                   \
  extern "C" __global__ void sum_##T(Sum* to, const T* from, u64 len) { \
    __shared__ Sum shared[256];                                       \
    sum(to, from, len, shared);                                       \
  }

SUM(i8, Exact)
SUM(u8, Exact)
SUM(i16, Exact)
SUM(u16, Exact)
SUM(i32, Exact)
SUM(u32, Exact)
SUM(i64, Exact)
SUM(u64, Exact)
SUM(f16, f64)
SUM(bf16, f64)
SUM(f32, f64)
SUM(f64, f64)
