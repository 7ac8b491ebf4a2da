// Every number that a built-in kernel takes is 64 bits wide, and every block has 256 threads.
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;

// Sixteen bytes of T, which the device loads or stores in one instruction.
template <typename T>
struct alignas(16) Pack {
  static constexpr int LEN = 16 / sizeof(T);
  T lane[LEN];
};

// Shares the indices 0..n among all threads of the grid.
#define EACH(i, n) \
  _Pragma("unroll 1") for (u64 i = blockIdx.x * 256ull + threadIdx.x; i < (n); i += gridDim.x * 256ull)

// Counts to a constant, unrolled so that what it indexes stays in registers.
#define LANES(k, n) _Pragma("unroll") for (int k = 0; k < (n); k++)
