// GPT-2's kernels, apart from its matrix products. kernels.rs has the same ones for the CPU.
// Each block works on one row, or on one head of a row, and its size is a multiple of 32.
#include <math.h>
#include <stdint.h>

constexpr uint32_t PAGE = 16;

struct Row {
  uint32_t token, position, table;
};

struct Sample {
  uint32_t row;
  float temperature;
  uint64_t noise;
  float top_p;
};

#define EACH(i, n) for (uint32_t i = threadIdx.x; i < (n); i += blockDim.x)

// Combines one value of each thread, and gives the result to all of them.
template <typename Combine>
__device__ float reduce(float value, Combine combine) {
  __shared__ float warps[32];
  for (int distance = 16; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(~0u, value, distance));
  }
  __syncthreads();
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  value = warps[0];
  for (uint32_t warp = 1; warp < blockDim.x / 32; warp++) value = combine(value, warps[warp]);
  return value;
}

__device__ float sum(float value) { return reduce(value, [](float a, float b) { return a + b; }); }
__device__ float greatest(float value) { return reduce(value, [](float a, float b) { return fmaxf(a, b); }); }

// Where a position's key starts in a layer's cache. Its value follows it.
__device__ size_t slot(const uint32_t* table, uint32_t position, uint32_t width) {
  return ((size_t)table[position / PAGE] * PAGE + position % PAGE) * 2 * width;
}

__global__ void embed(float* x, const Row* rows, const float* tokens, const float* positions, uint32_t width) {
  Row row = rows[blockIdx.x];
  EACH(i, width) x[blockIdx.x * width + i] = tokens[row.token * width + i] + positions[row.position * width + i];
}

__global__ void layer_norm(float* out, const float* x, const float* weight, const float* bias, uint32_t width,
                           float epsilon) {
  x += blockIdx.x * width;
  float total = 0, squares = 0;
  EACH(i, width) total += x[i];
  float mean = sum(total) / width;
  EACH(i, width) squares += (x[i] - mean) * (x[i] - mean);
  float scale = rsqrtf(sum(squares) / width + epsilon);
  EACH(i, width) out[blockIdx.x * width + i] = (x[i] - mean) * scale * weight[i] + bias[i];
}

__global__ void add_bias(float* x, const float* bias, uint32_t width, bool gelu) {
  x += blockIdx.x * width;
  EACH(i, width) {
    float v = x[i] + bias[i];
    x[i] = gelu ? v / (1 + expf(-1.5957691f * (v + 0.044715f * v * v * v))) : v;
  }
}

// Only the first `live` rows belong to a sequence, and have pages.
__global__ void store(float* cache, const float* qkv, const Row* rows, const uint32_t* tables, uint32_t live,
                      uint32_t width) {
  if (blockIdx.x >= live) return;
  Row row = rows[blockIdx.x];
  cache += slot(tables + row.table, row.position, width);
  EACH(i, 2 * width) cache[i] = qkv[(3 * blockIdx.x + 1) * width + i];
}

__global__ void attend(float* out, const float* qkv, const float* cache, const Row* rows, const uint32_t* tables,
                       uint32_t live, uint32_t width, uint32_t size) {
  extern __shared__ float scores[];
  Row row = rows[blockIdx.x];
  uint32_t head = blockIdx.y * size, count = blockIdx.x < live ? row.position + 1 : 0;
  const float* query = qkv + 3 * blockIdx.x * width + head;
  float top = -INFINITY, total = 0;
  EACH(position, count) {
    const float* key = cache + slot(tables + row.table, position, width) + head;
    float dot = 0;
    for (uint32_t i = 0; i < size; i++) dot += query[i] * key[i];
    top = fmaxf(top, scores[position] = dot * rsqrtf(size));
  }
  top = greatest(top);
  EACH(position, count) total += scores[position] = expf(scores[position] - top);
  total = sum(total);
  EACH(i, size) {
    float mixed = 0;
    for (uint32_t position = 0; position < count; position++) {
      mixed += scores[position] * cache[slot(tables + row.table, position, width) + width + head + i];
    }
    out[blockIdx.x * width + head + i] = count ? mixed / total : 0;
  }
}

__global__ void gather(float* out, const float* x, const Sample* samples, uint32_t width) {
  EACH(i, width) out[blockIdx.x * width + i] = x[samples[blockIdx.x].row * width + i];
}

// Gumbel noise from SplitMix64. The greatest of the noisy logits is a sample of their softmax.
__device__ float gumbel(uint64_t noise, uint32_t token) {
  uint64_t z = noise + token * 0x9E3779B97F4A7C15ull;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9ull;
  z = (z ^ z >> 27) * 0x94D049BB133111EBull;
  return -logf(-logf(((uint32_t)(z >> 41) + 0.5f) * 0x1p-23f));
}

// Returns the least weight that a token needs to be sampled. The tokens that have it are the fewest whose
// weights add up to `top_p` of the total. Positive floats are ordered like their bits, so those are bisected.
template <typename Weight>
__device__ float least_weight(Weight weight, uint32_t vocabulary, float top_p) {
  auto total_from = [&](float least) {
    float total = 0;
    EACH(token, vocabulary) total += weight(token) >= least ? weight(token) : 0;
    return sum(total);
  };
  float wanted = top_p * total_from(0);
  uint32_t bits = 0;
  for (uint32_t bit = 1 << 29; bit > 0; bit /= 2) {
    float least = __uint_as_float(bits | bit);
    if (least <= 1 && total_from(least) >= wanted) bits |= bit;
  }
  return __uint_as_float(bits);
}

__global__ void pick(uint32_t* tokens, const float* logits, const Sample* samples, uint32_t vocabulary) {
  __shared__ uint32_t first;
  if (threadIdx.x == 0) first = vocabulary - 1;
  Sample sample = samples[blockIdx.x];
  logits += blockIdx.x * vocabulary;
  float top = -INFINITY, least = 0;
  auto weight = [&](uint32_t token) { return expf((logits[token] - top) / sample.temperature); };
  if (sample.temperature > 0 && sample.top_p < 1) {
    EACH(token, vocabulary) top = fmaxf(top, logits[token]);
    top = greatest(top);
    least = least_weight(weight, vocabulary, sample.top_p);
  }
  float best = -INFINITY;
  uint32_t choice = 0;
  EACH(token, vocabulary) {
    if (least > 0 && weight(token) < least) continue;
    float score = logits[token];
    if (sample.temperature > 0) score += sample.temperature * gumbel(sample.noise, token);
    if (score > best) best = score, choice = token;
  }
  if (best == greatest(best)) atomicMin(&first, choice);
  __syncthreads();
  if (threadIdx.x == 0) tokens[blockIdx.x] = first;
}
