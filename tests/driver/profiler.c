// An NVTX injection library that prints what a profiler would show. NVIDIA's headers give it the layout of
// the tables, so it does not share the crate's reading of them.
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>
#include <stdatomic.h>
#include <stdio.h>

static atomic_ulong ranges;

static nvtxRangeId_t start_range(const char* name) {
  nvtxRangeId_t id = ranges++;
  dprintf(2, "nvtx: start %lu %s\n", id, name);
  return id;
}

static void end_range(nvtxRangeId_t id) { dprintf(2, "nvtx: end %lu\n", id); }

static void name_stream(void* stream, const char* name) { dprintf(2, "nvtx: stream %p %s\n", stream, name); }

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t export_table) {
  const NvtxExportTableVersionInfo* version = export_table(NVTX_ETID_VERSIONINFO);
  const NvtxExportTableCallbacks* callbacks = export_table(NVTX_ETID_CALLBACKS);
  if (version->struct_size != sizeof *version || version->version != NVTX_VERSION) return 0;
  if (callbacks->struct_size != sizeof *callbacks) return 0;
  version->SetInjectionNvtxVersion(NVTX_VERSION);

  // A profiler fills in every module, so each must have all its slots.
  unsigned sizes[] = {
      [NVTX_CB_MODULE_CORE] = NVTX_CBID_CORE_SIZE,     [NVTX_CB_MODULE_CUDA] = NVTX_CBID_CUDA_SIZE,
      [NVTX_CB_MODULE_OPENCL] = NVTX_CBID_OPENCL_SIZE, [NVTX_CB_MODULE_CUDART] = NVTX_CBID_CUDART_SIZE,
      [NVTX_CB_MODULE_CORE2] = NVTX_CBID_CORE2_SIZE,   [NVTX_CB_MODULE_SYNC] = NVTX_CBID_SYNC_SIZE,
  };
  NvtxFunctionTable tables[NVTX_CB_MODULE_SIZE];
  for (int module = 1; module < NVTX_CB_MODULE_SIZE; module++) {
    unsigned size;
    if (!callbacks->GetModuleFunctionTable(module, &tables[module], &size) || size != sizes[module]) return 0;
    for (unsigned function = 1; function < size; function++) *tables[module][function] = NULL;
  }
  *tables[NVTX_CB_MODULE_CORE][NVTX_CBID_CORE_RangeStartA] = (NvtxFunctionPointer)start_range;
  *tables[NVTX_CB_MODULE_CORE][NVTX_CBID_CORE_RangeEnd] = (NvtxFunctionPointer)end_range;
  *tables[NVTX_CB_MODULE_CUDA][NVTX_CBID_CUDA_NameCuStreamA] = (NvtxFunctionPointer)name_stream;
  return 1;
}
