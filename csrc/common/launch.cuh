// The only kernel launch site. The emulator in tests/host_cuda defines the same names for the CPU.
#pragma once

#ifndef SUBLAYERS_HOST_EMULATION

#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

#include "params.h"

namespace sublayers {

inline void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report this error again
  throw std::runtime_error(std::string(cudaGetErrorName(status)) + ": " + cudaGetErrorString(status));
}

// This runtime is linked statically, but shares the thread's current context with PyTorch's.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check_cuda(cudaGetDevice(&previous_));
    if (previous_ != device_) check_cuda(cudaSetDevice(device_));
  }
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int device_;
  int previous_;
};

// Each block gets one `Storage` of shared memory: see `get_shared_storage`.
template <typename Storage = NoSharedMemory, typename Params>
void launch(void (*kernel)(Params), int64_t num_blocks, int num_threads, LaunchContext ctx,
            const Params& params) {
  if (num_blocks > INT32_MAX) throw std::length_error("the problem needs more than 2^31 blocks");
  const DeviceGuard guard(ctx.device);
  constexpr size_t kBytes = get_shared_bytes<Storage>();
  if constexpr (kBytes > 48 * 1024) {
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes));
  }
  kernel<<<unsigned(num_blocks), num_threads, kBytes, reinterpret_cast<cudaStream_t>(ctx.stream)>>>(params);
  check_cuda(cudaGetLastError());
}

// Throws unless the driver is new enough and the binary holds code of `kernel` that the device can run.
template <typename Params>
void check_runnable(void (*kernel)(Params), int device) {
  const DeviceGuard guard(device);
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, kernel));
}

}  // namespace sublayers

#endif
