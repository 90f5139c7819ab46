// Dispatch on the dtype, and vectors of elements that are loaded or stored in one access.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <stdexcept>

#include "params.h"

namespace sublayers {

template <typename T, int kSize>
struct alignas(sizeof(T) * kSize) Pack {
  static_assert(sizeof(T) * kSize <= 16, "one access moves at most 16 bytes");
  T values[kSize];
};

// These call `function` with a value of the element type.
template <typename Function>
void dispatch_16bit_dtype(DType dtype, Function function) {
  if (dtype == DType::kFloat32) throw std::invalid_argument("expected a 16-bit dtype, got float32");
  dtype == DType::kFloat16 ? function(__half{}) : function(__nv_bfloat16{});
}

template <typename Function>
void dispatch_dtype(DType dtype, Function function) {
  dtype == DType::kFloat32 ? function(float{}) : dispatch_16bit_dtype(dtype, function);
}

}  // namespace sublayers
