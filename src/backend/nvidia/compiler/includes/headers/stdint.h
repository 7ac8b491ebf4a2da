// The types are those that libcu++ declares under NVRTC, so that a file may include both.
#pragma once

#define GPU_FUTURES_TYPE(type, name) typedef type name; namespace std { using ::name; }
#define GPU_FUTURES_PAIR(type, name) \
  GPU_FUTURES_TYPE(signed type, name) GPU_FUTURES_TYPE(unsigned type, u##name)
#define GPU_FUTURES_WIDTH(bits, type) \
  GPU_FUTURES_PAIR(type, int##bits##_t) \
  GPU_FUTURES_PAIR(type, int_least##bits##_t) GPU_FUTURES_PAIR(type, int_fast##bits##_t)
GPU_FUTURES_WIDTH(8, char)
GPU_FUTURES_WIDTH(16, short)
GPU_FUTURES_WIDTH(32, int)
GPU_FUTURES_WIDTH(64, long long)
GPU_FUTURES_PAIR(long long, intptr_t)
GPU_FUTURES_PAIR(long long, intmax_t)
namespace std { using ::size_t; }

#define INT8_MIN (-128)
#define INT8_MAX 127
#define UINT8_MAX 255
#define INT16_MIN (-32768)
#define INT16_MAX 32767
#define UINT16_MAX 65535
#define INT32_MIN (-INT32_MAX - 1)
#define INT32_MAX 2147483647
#define UINT32_MAX 4294967295U
#define INT64_MIN (-INT64_MAX - 1)
#define INT64_MAX 9223372036854775807LL
#define UINT64_MAX 18446744073709551615ULL
#define INTPTR_MIN INT64_MIN
#define INTPTR_MAX INT64_MAX
#define UINTPTR_MAX UINT64_MAX
#define INTMAX_MIN INT64_MIN
#define INTMAX_MAX INT64_MAX
#define UINTMAX_MAX UINT64_MAX
#define PTRDIFF_MIN INT64_MIN
#define PTRDIFF_MAX INT64_MAX
#define SIZE_MAX UINT64_MAX

#define INT8_C(value) value
#define UINT8_C(value) value
#define INT16_C(value) value
#define UINT16_C(value) value
#define INT32_C(value) value
#define UINT32_C(value) value##U
#define INT64_C(value) value##LL
#define UINT64_C(value) value##ULL
#define INTMAX_C(value) value##LL
#define UINTMAX_C(value) value##ULL

// From <inttypes.h>, for printf.
#define PRId32 "d"
#define PRIu32 "u"
#define PRIx32 "x"
#define PRId64 "lld"
#define PRIu64 "llu"
#define PRIx64 "llx"
