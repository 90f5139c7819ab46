// Types shared by the parameter structs of all ops. Python validates every value before it passes it.
//
// A kernel takes one struct, which Python fills from a NamedTuple with the same fields. These headers are
// also compiled without CUDA, for the bindings.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <tuple>
#include <type_traits>

// Lists the fields that Python fills, in its order. Any others start as zero.
#define SUBLAYERS_FIELDS(...)                         \
  static constexpr char kFieldNames[] = #__VA_ARGS__; \
  auto fields() { return std::tie(__VA_ARGS__); }

#ifdef __CUDACC__
#define SUBLAYERS_DEVICE __device__ __forceinline__
#define SUBLAYERS_HOST_DEVICE __host__ __device__
#else
#define SUBLAYERS_DEVICE inline
#define SUBLAYERS_HOST_DEVICE
#endif

struct float2;

namespace sublayers {

constexpr int kChunkSize = 8;  // 16-bit elements in a chunk, which is one 16-byte access

// _ops/common/cuda_params.py numbers these in the same order.
enum class DType : int { kFloat16, kBFloat16, kFloat32 };
enum class Activation : int { kSilu, kGelu, kGeluTanh, kRelu, kSigmoid, kIdentity, kQuickGelu, kRelu2 };

struct Dropout {
  const uint64_t* seed;  // null turns dropout off
  uint32_t threshold;
  float keep_scale;
  SUBLAYERS_FIELDS(seed, threshold, keep_scale)
};

template <typename Integer>
SUBLAYERS_HOST_DEVICE constexpr Integer cdiv(Integer value, int divisor) {
  return (value + divisor - 1) / divisor;
}

struct LaunchContext {
  int device;
  uintptr_t stream;
};

struct NoSharedMemory {};

template <typename Storage>
constexpr size_t get_shared_bytes() {
  static_assert(sizeof(Storage) <= 99 * 1024,
                "sm_86, sm_89 and sm_120 allow 99 KB of shared memory per block");
  return std::is_empty_v<Storage> ? 0 : sizeof(Storage);
}

// Why the kernels cannot run on a device; empty if they can.
std::string probe(int device);

}  // namespace sublayers
