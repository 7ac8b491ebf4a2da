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

extern "C" __global__ void copy(u8* to, const u8* from, u64 bytes) {
  u64 packs = ((u64)to | (u64)from) % 16 == 0 ? bytes / 16 : 0;
  EACH(i, packs) ((Pack<u64>*)to)[i] = ((const Pack<u64>*)from)[i];
  EACH(i, bytes - packs * 16) to[packs * 16 + i] = from[packs * 16 + i];
}
