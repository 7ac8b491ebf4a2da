// NVRTC has printf built in. The rest have no bodies: host code that calls them compiles and is
// dropped, and a kernel that does fails to link.
#pragma once
#include <gpu-futures/stddef.h>

typedef struct gpu_futures_file FILE;
#define stdout ((FILE*)1)
#define stderr ((FILE*)2)
#define EOF (-1)

template <class... A> int fflush(A...);
template <class... A> int fprintf(A...);
template <class... A> int fputs(A...);
template <class... A> int puts(A...);
template <class... A> int snprintf(A...);

namespace std {
using ::FILE; using ::fflush; using ::fprintf; using ::fputs; using ::printf; using ::puts;
using ::snprintf;
}
