// NVRTC has abs, malloc and free built in. The templates have no bodies, as in stdio.h.
#pragma once
#include <gpu-futures/stddef.h>

#define EXIT_SUCCESS 0
#define EXIT_FAILURE 1
#define RAND_MAX 2147483647

template <class... A> void abort(A...);
template <class... A> int atoi(A...);
template <class... A> void exit(A...);
template <class... A> char* getenv(A...);
template <class... A> int rand(A...);
template <class... A> void srand(A...);

namespace std {
using ::abort; using ::abs; using ::atoi; using ::exit; using ::getenv; using ::rand; using ::srand;
#ifdef __CUDACC_RTC__
using ::free; using ::labs; using ::llabs; using ::malloc;
#endif
}
