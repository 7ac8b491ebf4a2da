// What generated kernels share. They define PACK and BLOCK.

typedef unsigned char u8;
typedef long long i64;
typedef unsigned long long u64;

// Moved by one 16-byte access, or two for 8-byte elements.
template <class T> struct alignas(sizeof(T) * PACK < 16 ? sizeof(T) * PACK : 16) Pack {
    T at[PACK];
};

template <class T> __device__ inline bool is_aligned(const T* array) {
    return (u64)array % alignof(Pack<T>) == 0;
}

template <class T> __device__ inline T negated(T a) { return (T)(0 - (u64)a); }

template <class T> __device__ inline T quotient(T a, T b) {
    return b == 0 ? 0 : b == -1 ? negated(a) : a / b;
}

// Rust's `as`, from a float to an integer.
template <class T, class F> __device__ inline T saturated(F a) {
    const u64 bound = 1ull << (sizeof(T) * 8 - 1);
    return a != a ? 0 : a >= (F)bound ? (T)(bound - 1) : a <= -(F)bound ? (T)bound : (T)a;
}
