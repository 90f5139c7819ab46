// As much of libcuda.so.1 as Triton's launcher calls. A launch runs nothing: it is counted, and shown to a
// listener if there is one.
#include <cuda.h>
#include <stdint.h>
#include <string.h>

typedef void (*Listener)(const CUlaunchConfig* config, CUfunction function, void** parameters);

Listener stub_listener;
long stub_launches;
int stub_shared_bytes;
static uintptr_t last_module;

#define ANSWER(value) (*answer = (value), CUDA_SUCCESS)

CUresult cuInit(unsigned flags) { return CUDA_ERROR_NO_DEVICE; }  // PyTorch must not detect a device
CUresult cuGetErrorString(CUresult error, const char** answer) { return ANSWER("rejected by the stub"); }
CUresult cuDriverGetVersion(int* answer) { return ANSWER(CUDA_VERSION); }
CUresult cuDeviceGet(CUdevice* answer, int ordinal) { return ANSWER(ordinal); }
CUresult cuDeviceGetCount(int* answer) { return ANSWER(1); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* answer, CUdevice device) { return ANSWER((CUcontext)1); }
CUresult cuCtxGetCurrent(CUcontext* answer) { return ANSWER((CUcontext)1); }
CUresult cuCtxGetDevice(CUdevice* answer) { return ANSWER(0); }
CUresult cuCtxGetLimit(size_t* answer, CUlimit limit) { return ANSWER(0); }
CUresult cuCtxSetCurrent(CUcontext context) { return 0; }
CUresult cuCtxSetLimit(CUlimit limit, size_t value) { return 0; }
CUresult cuModuleLoadData(CUmodule* answer, const void* image) { return ANSWER((CUmodule)++last_module); }
CUresult cuModuleUnload(CUmodule module) { return 0; }
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) { return 0; }
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return 0; }

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* answer) {
  return ANSWER(CU_STREAM_CAPTURE_STATUS_NONE);
}

CUresult cuModuleGetFunction(CUfunction* answer, CUmodule module, const char* name) {
  return ANSWER((CUfunction)module);
}

CUresult cuFuncGetAttribute(int* answer, CUfunction_attribute attribute, CUfunction function) {
  return ANSWER(attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0);
}

CUresult cuDeviceGetAttribute(int* answer, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return ANSWER(stub_shared_bytes);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return ANSWER(stub_shared_bytes + 1024);
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
      return ANSWER(65536);
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
      return ANSWER(32);
    default:
      return ANSWER(1);
  }
}

CUresult cuPointerGetAttribute(void* answer, CUpointer_attribute attribute, CUdeviceptr pointer) {
  memcpy(answer, &pointer, sizeof pointer);
  return 0;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** answers,
                                CUdeviceptr pointer) {
  return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void** extra) {
  if (config->sharedMemBytes > stub_shared_bytes) return CUDA_ERROR_INVALID_VALUE;
  ++stub_launches;
  if (stub_listener) stub_listener(config, function, parameters);
  return 0;
}

// Enforces the rules that cuda.h states, and keeps every argument in the map so that two can be compared.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                CUtensorMapFloatOOBfill fill) {
  static const unsigned element_bytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
  const unsigned row_bytes = box[0] * element_bytes[type];
  if ((uintptr_t)map % 64 || (uintptr_t)address % 16 || rank < 1 || rank > 5 || row_bytes % 16 ||
      (swizzle && row_bytes > 16u << swizzle))
    return CUDA_ERROR_INVALID_VALUE;

  uint64_t words[16] = {(uintptr_t)address,
                        type | interleave << 8 | swizzle << 12 | promotion << 16 | fill << 20};
  for (unsigned axis = 0; axis < rank; ++axis) {
    if (sizes[axis] < 1 || sizes[axis] > 1ull << 32 || box[axis] < 1 || box[axis] > 256)
      return CUDA_ERROR_INVALID_VALUE;
    words[2 + axis] = sizes[axis];
    words[7 + axis] = box[axis];
    if (axis == 0) continue;
    if (strides[axis - 1] % 16 || strides[axis - 1] >= 1ull << 40) return CUDA_ERROR_INVALID_VALUE;
    words[11 + axis] = strides[axis - 1];
  }
  memcpy(map, words, sizeof words);
  return 0;
}
