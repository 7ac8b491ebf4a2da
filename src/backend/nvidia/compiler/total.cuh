// Stores the sum of the block's values, added in a fixed order.
template <class W, class T> __device__ inline void total(W value, T* out) {
    __shared__ W values[BLOCK];
    values[threadIdx.x] = value;
    for (unsigned half = BLOCK / 2; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) values[threadIdx.x] += values[threadIdx.x + half];
    }
    if (threadIdx.x == 0) *out = (T)values[0];
    __syncthreads();
}
