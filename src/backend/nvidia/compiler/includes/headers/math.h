// NVRTC has the functions built in, for float and double. This adds the constants, the names in
// namespace std, and the overloads for integer and mixed arguments.
#pragma once
#include <gpu-futures/stddef.h>

#ifdef __CUDACC_RTC__
#define INFINITY __INFINITY__
#define NAN __NAN__
#else
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#endif
#define HUGE_VALF INFINITY
#define HUGE_VAL ((double)INFINITY)

#define M_E 2.718281828459045
#define M_LOG2E 1.4426950408889634
#define M_LOG10E 0.4342944819032518
#define M_LN2 0.6931471805599453
#define M_LN10 2.302585092994046
#define M_PI 3.141592653589793
#define M_PI_2 1.5707963267948966
#define M_PI_4 0.7853981633974483
#define M_1_PI 0.3183098861837907
#define M_2_PI 0.6366197723675814
#define M_2_SQRTPI 1.1283791670955126
#define M_SQRT2 1.4142135623730951
#define M_SQRT1_2 0.7071067811865476

namespace gpu_futures {
// Only integers have `integer`, and only they, float and double have `number`.
template <class T> struct kind {};
template <> struct kind<float> { typedef double number; };
template <> struct kind<double> { typedef double number; };
#define GPU_FUTURES_INTEGER(type) template <> struct kind<type> { typedef double number, integer; };
#define GPU_FUTURES_SIGNS(type) GPU_FUTURES_INTEGER(signed type) GPU_FUTURES_INTEGER(unsigned type)
GPU_FUTURES_INTEGER(bool) GPU_FUTURES_INTEGER(char) GPU_FUTURES_SIGNS(char) GPU_FUTURES_SIGNS(short)
GPU_FUTURES_SIGNS(int) GPU_FUTURES_SIGNS(long) GPU_FUTURES_SIGNS(long long)
}

#define GPU_FUTURES_STD(name) namespace std { using ::name; using ::name##f; }
#define GPU_FUTURES_1(name)                                                 \
  template <class T, class D = typename gpu_futures::kind<T>::integer>      \
  auto name(T x) -> decltype(name(D())) { return name((D)x); }              \
  GPU_FUTURES_STD(name)
#define GPU_FUTURES_2(name)                                                 \
  template <class A, class B, class = typename gpu_futures::kind<A>::number, \
            class = typename gpu_futures::kind<B>::number>                  \
  double name(A x, B y) { return name((double)x, (double)y); }              \
  GPU_FUTURES_STD(name)

GPU_FUTURES_1(acos) GPU_FUTURES_1(asin) GPU_FUTURES_1(atan) GPU_FUTURES_1(cbrt) GPU_FUTURES_1(ceil)
GPU_FUTURES_1(cos) GPU_FUTURES_1(cosh) GPU_FUTURES_1(erf) GPU_FUTURES_1(erfc) GPU_FUTURES_1(exp)
GPU_FUTURES_1(exp2) GPU_FUTURES_1(expm1) GPU_FUTURES_1(fabs) GPU_FUTURES_1(floor)
GPU_FUTURES_1(lgamma) GPU_FUTURES_1(log) GPU_FUTURES_1(log10) GPU_FUTURES_1(log1p)
GPU_FUTURES_1(log2) GPU_FUTURES_1(rint) GPU_FUTURES_1(round) GPU_FUTURES_1(sin) GPU_FUTURES_1(sinh)
GPU_FUTURES_1(sqrt) GPU_FUTURES_1(tan) GPU_FUTURES_1(tanh) GPU_FUTURES_1(tgamma) GPU_FUTURES_1(trunc)
GPU_FUTURES_2(atan2) GPU_FUTURES_2(copysign) GPU_FUTURES_2(fmax) GPU_FUTURES_2(fmin)
GPU_FUTURES_2(fmod) GPU_FUTURES_2(hypot) GPU_FUTURES_2(nextafter) GPU_FUTURES_2(pow)
GPU_FUTURES_STD(fma) GPU_FUTURES_STD(ldexp)
namespace std { using ::abs; using ::isfinite; using ::isinf; using ::isnan; using ::signbit; }

#ifdef __CUDACC_RTC__
GPU_FUTURES_1(acosh) GPU_FUTURES_1(asinh) GPU_FUTURES_1(atanh) GPU_FUTURES_1(ilogb)
GPU_FUTURES_1(llrint) GPU_FUTURES_1(llround) GPU_FUTURES_1(logb) GPU_FUTURES_1(lrint)
GPU_FUTURES_1(lround) GPU_FUTURES_1(nearbyint) GPU_FUTURES_2(fdim) GPU_FUTURES_2(remainder)
GPU_FUTURES_STD(frexp) GPU_FUTURES_STD(modf) GPU_FUTURES_STD(nan) GPU_FUTURES_STD(remquo)
GPU_FUTURES_STD(scalbln) GPU_FUTURES_STD(scalbn)
#endif
