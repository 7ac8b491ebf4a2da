#include "common.cuh"

// `pattern` repeats the element, and `to` is aligned to it, so a byte follows from its address.
extern "C" __global__ void fill(u8* to, u64 bytes, u64 pattern) {
  u64 head = (0 - (u64)to) % 16;
  if (head > bytes) head = bytes;
  u64 packs = (bytes - head) / 16;
  EACH(i, packs) ((Pack<u64>*)(to + head))[i] = {{pattern, pattern}};
  EACH(i, bytes - packs * 16) {
    u8* edge = to + (i < head ? i : i + packs * 16);
    *edge = (u8)(pattern >> 8 * ((u64)edge % 8));
  }
}

__device__ inline void copy_bytes(u8* to, const u8* from, u64 bytes) {
  u64 packs = ((u64)to | (u64)from) % 16 == 0 ? bytes / 16 : 0;
  EACH(i, packs) ((Pack<u64>*)to)[i] = ((const Pack<u64>*)from)[i];
  EACH(i, bytes - packs * 16) to[packs * 16 + i] = from[packs * 16 + i];
}

extern "C" __global__ void copy(u8* to, const u8* from, u64 bytes) { copy_bytes(to, from, bytes); }

template <typename T>
__device__ inline void rows_of(u8* to, const u8* from, u64 count, u64 bytes, u64 to_pitch, u64 from_pitch) {
  u64 width = bytes / sizeof(T);
  EACH(i, count * width) {
    u64 row = i / width, column = i - row * width;
    ((T*)(to + row * to_pitch))[column] = ((const T*)(from + row * from_pitch))[column];
  }
}

extern "C" __global__ void rows(u8* to, const u8* from, u64 count, u64 bytes, u64 to_pitch, u64 from_pitch) {
  u64 all = (u64)to | (u64)from | bytes | to_pitch | from_pitch;
  if (all % 16 == 0) rows_of<Pack<u64>>(to, from, count, bytes, to_pitch, from_pitch);
  else if (all % 4 == 0) rows_of<u32>(to, from, count, bytes, to_pitch, from_pitch);
  else rows_of<u8>(to, from, count, bytes, to_pitch, from_pitch);
}

struct Ranges {
  struct {
    u64 to, from, bytes;
  } each[128];
};

// Each row of the grid copies one range.
extern "C" __global__ void ranges(u8* to, const u8* from, const Ranges all) {
  copy_bytes(to + all.each[blockIdx.y].to, from + all.each[blockIdx.y].from, all.each[blockIdx.y].bytes);
}
