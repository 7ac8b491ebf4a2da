// Random fills, by the mapping of docs/random.md. A thread takes one Philox block at a time.
#include "common.cuh"
#include "floats.cuh"

// The elements that one block makes, which the device stores in one instruction.
template <typename T>
struct alignas(sizeof(T) == 8 ? 16 : 4 * sizeof(T)) Block {
  static constexpr int LEN = sizeof(T) == 8 ? 2 : 4;
  T lane[LEN];
};

#ifdef __AMDGCN__
__device__ inline u64 product(u32 a, u32 b) { return (u64)a * b; }
__device__ inline float fast_log2(float value) { return __log2f(value); }
__device__ inline float fast_root(float value) { return sqrtf(value); }
#else
// Left to itself, the compiler spends a second instruction on a constant's empty high half.
__device__ inline u64 product(u32 a, u32 b) {
  u64 wide;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(wide) : "r"(a), "r"(b));
  return wide;
}

__device__ inline float fast_log2(float value) {
  float logarithm;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(logarithm) : "f"(value));
  return logarithm;
}

__device__ inline float fast_root(float value) {
  float root;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(value));
  return root;
}
#endif

__device__ inline void philox(Block<u32>& words, u64 seed, u64 position, u32 attempt) {
  u32 c0 = (u32)position, c1 = (u32)(position >> 32), c2 = attempt, c3 = 0;
#pragma unroll
  for (u32 round = 0; round < 10; round++) {
    u64 p0 = product(c0, 0xD2511F53u), p1 = product(c2, 0xCD9E8D57u);
    c0 = (u32)(p1 >> 32) ^ c1 ^ ((u32)seed + round * 0x9E3779B9u);
    c2 = (u32)(p0 >> 32) ^ c3 ^ ((u32)(seed >> 32) + round * 0xBB67AE85u);
    c1 = (u32)p1;
    c3 = (u32)p0;
  }
  words = {{c0, c1, c2, c3}};
}

__device__ inline void philox(Block<u64>& words, u64 seed, u64 position, u32 attempt) {
  Block<u32> w;
  philox(w, seed, position, attempt);
  words = {{(u64)w.lane[1] << 32 | w.lane[0], (u64)w.lane[3] << 32 | w.lane[2]}};
}

// Takes the seed and the position from a generator in memory, if there is one. Its third word counts
// the blocks that have read it, and the last of them moves the position.
template <typename T>
__device__ inline void resume(u64* generator, u64 len, u64& seed, u64& position) {
  if (!generator) return;
  seed = generator[0];
  position = generator[1];
  __syncthreads();
  if (threadIdx.x != 0) return;
  __threadfence();
  if (atomicAdd(&generator[2], 1ull) != gridDim.x - 1) return;
  __threadfence();
  generator[1] = position + (len + Block<T>::LEN - 1) / Block<T>::LEN;
  generator[2] = 0;
}

// `draw(values, position)` makes the elements of a block.
template <typename T, typename Draw>
__device__ inline void generate(T* to, u64 len, u64 position, Draw draw) {
  constexpr int LEN = Block<T>::LEN;
  u64 whole = (u64)to % sizeof(Block<T>) == 0 ? len / LEN : 0;
  EACH(i, (len + LEN - 1) / LEN) {
    Block<T> values;
    draw(values, position + i);
    if (i < whole) {
      ((Block<T>*)to)[i] = values;
    } else {
      LANES(k, LEN) if (i * LEN + k < len) to[i * LEN + k] = values.lane[k];
    }
  }
}

__device__ inline float unit(u32 word) { return times((float)(word >> 8), 0x1p-24f); }
__device__ inline double unit(u64 word) { return times((double)(word >> 11), 0x1p-53); }

__device__ inline float least(float a, float b) { return fminf(a, b); }
__device__ inline double least(double a, double b) { return fmin(a, b); }
__device__ inline float most(float a, float b) { return fmaxf(a, b); }
__device__ inline double most(double a, double b) { return fmax(a, b); }

__device__ inline void box_muller(float& x, float& y, u32 first, u32 second) {
  float u = fmaf((float)first, 0x1p-32f, 0x1p-33f), far = fast_log2(u);
  // The fast logarithm's error is absolute, and near 1 the root would magnify it.
  float t = 1.0f - u, near = t * fmaf(t, fmaf(t, 2.0f / 3.0f, 1.0f), 2.0f);
  float square = t < 1.0f / 64 ? near : far * -1.38629436f;
  float radius = fast_root(square);
  // As a signed number the angle is between -pi and pi, where the fast sine is accurate.
  __sincosf((float)(int)second * (3.14159265f * 0x1p-31f), &y, &x);
  x *= radius;
  y *= radius;
}

__device__ inline void box_muller(double& x, double& y, u64 first, u64 second) {
  double radius = sqrt(-2.0 * log(fma((double)first, 0x1p-64, 0x1p-65)));
  sincospi((double)(i64)second * 0x1p-63, &y, &x);
  x *= radius;
  y *= radius;
}

template <typename Word, typename T, typename Real>
__device__ inline void uniform(T* to, u64 len, u64 seed, u64 position, Real offset, Real span,
                               Real scale, Real top) {
  generate(to, len, position, [=](Block<T>& values, u64 at) {
    Block<Word> words;
    philox(words, seed, at, 0);
    LANES(k, Block<T>::LEN) {
      Real value = times(plus(offset, times(unit(words.lane[k]), span)), scale);
      narrow(values.lane[k], least(value, top));
    }
  });
}

template <typename Word, typename T, typename Real>
__device__ inline void normal(T* to, u64 len, u64 seed, u64 position, Real mean, Real deviation,
                              Real limit) {
  generate(to, len, position, [=](Block<T>& values, u64 at) {
    Block<Word> words;
    philox(words, seed, at, 0);
    LANES(pair, Block<T>::LEN / 2) {
      Real z[2];
      box_muller(z[0], z[1], words.lane[2 * pair], words.lane[2 * pair + 1]);
      LANES(k, 2) {
        Real value = least(plus(mean, times(z[k], deviation)), limit);
        narrow(values.lane[2 * pair + k], most(value, -limit));
      }
    }
  });
}

// The high half of `word * (range + 1)`. The low half is left in `word`.
__device__ inline u32 spread(u32& word, u32 range) {
  u64 wide = product(word, range) + word;
  word = (u32)wide;
  return (u32)(wide >> 32);
}

__device__ inline u64 spread(u64& word, u64 range) {
  u64 high = __umul64hi(word, range), low = word * range;
  word += low;
  return high + (word < low);
}

template <typename Word, typename T>
__device__ inline void integers(T* to, u64 len, u64 seed, u64 position, Word low, Word range,
                                Word threshold) {
  generate(to, len, position, [=](Block<T>& values, u64 at) {
    // Each lane keeps the low half of its product, and is drawn again while that is too small.
    Block<Word> kept, words;
    bool unsettled = false;
    philox(kept, seed, at, 0);
    LANES(k, Block<T>::LEN) {
      values.lane[k] = (T)(low + spread(kept.lane[k], range));
      unsettled |= kept.lane[k] < threshold;
    }
    for (u32 attempt = 1; unsettled; attempt++) {
      unsettled = false;
      philox(words, seed, at, attempt);
      LANES(k, Block<T>::LEN) if (kept.lane[k] < threshold) {
        kept.lane[k] = words.lane[k];
        values.lane[k] = (T)(low + spread(kept.lane[k], range));
        unsettled |= kept.lane[k] < threshold;
      }
    }
  });
}

#define SOURCE u64* generator, u64 len, u64 seed, u64 position

#define FLOATS(T, Real, Word)                                                                      \
  extern "C" __global__ void uniform_##T(T* to, SOURCE, f64 offset, f64 span, f64 scale, f64 top) { \
    resume<T>(generator, len, seed, position);                                                     \
    uniform<Word, T, Real>(to, len, seed, position, offset, span, scale, top);                     \
  }                                                                                                \
  extern "C" __global__ void normal_##T(T* to, SOURCE, f64 mean, f64 deviation, f64 limit) {       \
    resume<T>(generator, len, seed, position);                                                     \
    normal<Word, T, Real>(to, len, seed, position, mean, deviation, limit);                        \
  }

FLOATS(f16, f32, u32)
FLOATS(bf16, f32, u32)
FLOATS(f32, f32, u32)
FLOATS(f64, f64, u64)

#define INTEGERS(T, Word)                                                                     \
  extern "C" __global__ void integers_##T(T* to, SOURCE, u64 low, u64 range, u64 threshold) { \
    resume<T>(generator, len, seed, position);                                                \
    integers<Word, T>(to, len, seed, position, low, range, threshold);                        \
  }

INTEGERS(u8, u32)
INTEGERS(u16, u32)
INTEGERS(u32, u32)
INTEGERS(u64, u64)
