// One release of NVRTC and cuBLAS. Linked against the stand-in, it sets the stand-in's release
// before each call that depends on it, so that several can be installed side by side.

#define _GNU_SOURCE
#include <dlfcn.h>

void standInSet(const char* name, unsigned long value);

#define FORWARD(name)                                                          \
    int name(void* a, void* b, void* c) {                                      \
        standInSet("toolkit", RELEASE);                                        \
        return ((int (*)(void*, void*, void*))dlsym(RTLD_NEXT, #name))(a, b, c); \
    }

FORWARD(nvrtcVersion)
FORWARD(nvrtcGetNumSupportedArchs)
FORWARD(nvrtcGetSupportedArchs)
FORWARD(nvrtcCompileProgram)
FORWARD(cublasGetProperty)
FORWARD(cublasCreate_v2)
