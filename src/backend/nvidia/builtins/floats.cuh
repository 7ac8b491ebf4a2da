// The 16-bit floats, without the toolkit's headers. Arithmetic on them is done in `float`.
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};
typedef float f32;
typedef double f64;

template <typename T>
__device__ inline T widen(T value) {
  return value;
}

__device__ inline float widen(f16 value) {
#ifdef __AMDGCN__
  return __builtin_bit_cast(_Float16, value.bits);
#else
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
#endif
}

__device__ inline float widen(bf16 value) { return __uint_as_float((u32)value.bits << 16); }

// Floats round to the nearest, ties to even, and integers wrap.
template <typename T, typename Wide>
__device__ inline void narrow(T& to, Wide value) {
  to = (T)value;
}

__device__ inline void narrow(f16& to, float value) {
#ifdef __AMDGCN__
  to.bits = __builtin_bit_cast(u16, (_Float16)value);
#else
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(value));
#endif
}

__device__ inline void narrow(bf16& to, float value) {
  u32 bits = __float_as_uint(value);
  to.bits = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// These are never fused, so they round as the CPU's do. On HIP that takes an option too.
__device__ inline float plus(float a, float b) { return __fadd_rn(a, b); }
__device__ inline double plus(double a, double b) { return __dadd_rn(a, b); }
__device__ inline float times(float a, float b) { return __fmul_rn(a, b); }
__device__ inline double times(double a, double b) { return __dmul_rn(a, b); }
