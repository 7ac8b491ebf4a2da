// Each kernel gives the right result in most orders of its threads. `variant` chooses how it synchronizes.
#define KERNEL extern "C" __global__ void
#define TID threadIdx.x
#define ALL 0xffffffffu

KERNEL total_of_blocks(int* out, int variant) {
  if (TID != 0) return;
  if (variant == 0) atomicAdd(out, 1);
  if (variant == 1) out[0] += 1;
  if (variant == 2) atomicAdd_block(out, 1);
}

KERNEL reverse_in_place(int* out, int variant) {
  out[TID] = TID;
  if (variant == 0) __syncthreads();
  if (variant == 1) __syncwarp();
  out[64 + TID] = out[blockDim.x - 1 - TID];
}

// The block that ends last adds up what all threads have written.
KERNEL last_block(int* out, int variant) {
  __shared__ bool is_last;
  int *count = out + 1, *parts = out + 2;
  parts[blockIdx.x * blockDim.x + TID] = 1;
  if (variant == 0) __threadfence();
  if (variant == 3) __threadfence_block();
  if (variant == 4 && TID == 0) __threadfence();
  __syncthreads();
  if (TID == 0) {
    if (variant == 1) __threadfence();
    is_last = atomicAdd(count, 1) == gridDim.x - 1;
  }
  __syncthreads();
  for (int i = TID; is_last && i < gridDim.x * blockDim.x; i += blockDim.x) atomicAdd(out, parts[i]);
  if (is_last && TID == 0) *count = 0;
}

// Each block waits for the one before it, and reads what the first block has written.
KERNEL chain(int* out, int variant) {
  int *data = out + 1, *flags = out + 2, flag = 0;
  if (blockIdx.x == 0) *data = 7;
  while (blockIdx.x > 0 && !flag) {
    int* before = flags + blockIdx.x - 1;
    if (variant == 1) asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(flag) : "l"(before) : "memory");
    else flag = *(volatile int*)before;
  }
  if (variant == 0 || variant == 3) __threadfence();
  if (variant == 4) __threadfence_block();
  int value;
  if (variant == 5) asm volatile("ld.volatile.u32 %0, [%1];" : "=r"(value) : "l"(data) : "memory");
  else value = *data;
  atomicAdd(out, value);
  if (blockIdx.x > 0) flags[blockIdx.x - 1] = 0;
  if (variant == 1) asm volatile("st.release.gpu.u32 [%0], 1;" ::"l"(flags + blockIdx.x) : "memory");
  else {
    if (variant != 3) __threadfence();
    *(volatile int*)(flags + blockIdx.x) = 1;
  }
}

// A flag orders only what its own writer has released.
KERNEL two_flags(int* out, int variant) {
  int *data = out + 1, *flags = out + 3;
  if (blockIdx.x < 2) {
    data[blockIdx.x] = 7;
    __threadfence();
    atomicExch(flags + blockIdx.x, 1);
  } else {
    while (!atomicAdd(flags, 0)) {}
    *out = data[variant] * 2;
  }
}

KERNEL unlocks(int* out, int variant) {
  int* lock = out + 1;
  while (atomicCAS(lock, 0, 1) != 0) {}
  __threadfence();
  *out = *out + 1;
  if (variant == 0) __threadfence();
  atomicExch(lock, 0);
}

KERNEL neighbours(int* out, int variant) {
  __shared__ int slots[32];
  unsigned own_half = TID < 16 ? 0xffff : 0xffff0000;
  slots[TID] = TID;
  if (variant == 0) __syncwarp();
  if (variant == 1 || variant == 3) __syncwarp(own_half);
  if (variant == 4) out[32] = __any_sync(ALL, TID);
  asm volatile("" ::: "memory");
  out[TID] = slots[TID ^ (variant == 3 ? 16 : 1)];
}

// Lane 2 learns of lane 0's write through lane 1.
KERNEL hearsay(int* out, int variant) {
  if (TID == 0) out[1] = 7;
  if (TID < 2 && variant == 0) __syncwarp(0b011);
  if (TID > 0) __syncwarp(0b110);
  if (TID == 2) out[0] = out[1];
}

KERNEL histogram(int* out, int variant) {
  __shared__ int bins[4];
  if (TID < 4) bins[TID] = 0;
  __syncthreads();
  if (variant == 1) bins[TID % 4]++;
  else atomicAdd(bins + TID % 4, 1);
  if (variant != 2) __syncthreads();
  if (TID < 4) atomicAdd(out, bins[TID]);
}

// All lanes read the value before the shuffle that they pass it to.
KERNEL read_shuffle_write(int* out, int variant) {
  int value = out[1] + TID;
  if (variant == 0) value = __shfl_sync(ALL, value, 7);
  if (TID == 0) out[1] = value + 1;
  out[2 + TID] = value;
}

KERNEL bytes_of_a_word(int* out, int variant) {
  char* bytes = (char*)(out + 1);
  bytes[TID] = TID;
  if (variant == 1) __syncthreads();
  asm volatile("" ::: "memory");
  atomicAdd(out, variant == 0 ? ((volatile char*)bytes)[TID] : out[1 + TID / 4] & 1);
}

KERNEL same_value(int* out, int variant) {
  out[1] = variant == 0 ? 7 : 7 + blockIdx.x;
  asm volatile("" ::: "memory");
  atomicAdd(out, out[1]);
}

// Several threads store one value, which all threads need.
KERNEL broadcast(int* out, int variant) {
  __shared__ int value;
  if (variant == 2 ? TID % 32 == 0 && TID < 64 : TID < 32) value = out[1] + 7;
  if (variant == 0) __syncthreads();
  asm volatile("" ::: "memory");
  out[2 + TID] = value;
}

KERNEL largest(int* out, int variant) {
  __shared__ int best;
  best = 0;
  __syncthreads();
  if (TID > best) atomicMax(&best, TID);
  if (variant == 0) __syncthreads();
  if (variant < 2) out[TID] = best;
  else if (TID == 0) atomicMax(out, best);
}

KERNEL reduce_through_volatile(int* out, int variant) {
  __shared__ volatile int sums[64];
  sums[TID] = 1;
  __syncthreads();
  for (int step = blockDim.x / 2; step > 0; step /= 2) {
    if (TID >= blockDim.x - step) sums[TID] += sums[TID - step];
    if (variant == 0) __syncthreads();
  }
  if (TID == blockDim.x - 1) *out = sums[TID];
}

KERNEL reverse_through_volatile(int* out, int variant) {
  __shared__ volatile int slots[64];
  slots[TID] = 0;
  __syncthreads();
  slots[TID] = TID;
  if (variant == 0) __syncthreads();
  out[TID] = slots[63 - TID];
}

KERNEL shift_through_volatile(int* out, int variant) {
  __shared__ volatile int slots[65];
  slots[TID] = 0;
  slots[64] = 0;
  __syncthreads();
  int next = slots[TID + 1];
  if (variant == 0) __syncthreads();
  if (variant == 1) __syncwarp();
  slots[TID] = TID + 1;
  out[TID] = next;
}

// The lower lanes shuffle among themselves, while the upper lanes wait at the next shuffle.
KERNEL nested_shuffles(int* out, int variant) {
  int value = TID;
  if (TID < 16) value = __shfl_xor_sync(0xffff, value, 1) + 100;
  out[31 - TID] = __shfl_xor_sync(ALL, value, 16);
}

__device__ void copy(int* to, const int* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"((unsigned)__cvta_generic_to_shared(to)), "l"(from)
               : "memory");
  asm volatile("cp.async.commit_group;" ::: "memory");
}

KERNEL two_stages(int* out, int variant) {
  __shared__ int stages[2][64];
  for (int stage = 0; stage < 2; stage++) copy(&stages[stage][TID], out + 64 + TID);
  if (variant == 3) __syncthreads();
  if (variant == 1) asm volatile("cp.async.wait_all;" ::: "memory");
  else asm volatile("cp.async.wait_group 1;" ::: "memory");
  if (variant != 3) __syncthreads();
  if (variant == 4) stages[1][TID] = 1;
  int early = ((volatile int*)stages[1])[63 - TID];
  out[TID] = stages[0][63 - TID] + (variant == 1 || variant == 2 ? early : 0);
}

KERNEL bulk_store(int* out, int variant) {
  __shared__ alignas(16) int staged[4];
  for (int i = 0; i < 4; i++) staged[i] = 7;
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 16;" ::"l"(__cvta_generic_to_global(out + 4)),
               "r"((unsigned)__cvta_generic_to_shared(staged)) : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
  if (variant == 0) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  if (variant == 1) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  ((volatile int*)staged)[0] = 0;
  out[0] = out[5];
}

KERNEL bulk_load(int* out, int variant) {
  __shared__ alignas(16) int staged[4];
  __shared__ unsigned long long barrier;
  unsigned object = __cvta_generic_to_shared(&barrier), is_done = variant;
  asm volatile("mbarrier.init.shared.b64 [%0], 1; mbarrier.arrive.expect_tx.shared.b64 _, [%0], 16;" ::"r"(object)
               : "memory");
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 16, [%2];"
               ::"r"((unsigned)__cvta_generic_to_shared(staged)), "l"(__cvta_generic_to_global(out + 4)), "r"(object)
               : "memory");
  while (!is_done) {
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
                 : "=r"(is_done) : "r"(object) : "memory");
  }
  out[0] = staged[3] + 7;
}
