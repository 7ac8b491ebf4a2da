// As much of a toolkit's stub libcuda.so as is needed to tell it from a driver.

enum { CUDA_ERROR_STUB_LIBRARY = 34 };

int cuInit(unsigned flags) { return CUDA_ERROR_STUB_LIBRARY; }
int cuDriverGetVersion(int* version) { return CUDA_ERROR_STUB_LIBRARY; }
