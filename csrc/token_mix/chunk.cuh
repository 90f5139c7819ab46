// Chunks of 8 channels, the unit of token mixing's loads and stores, and elementwise operations on them.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "../common/activations.cuh"
#include "../common/tile.cuh"
#include "params.h"

namespace sublayers {

// Whether two blocks fit on an SM with 100 KB of shared memory, of which the driver reserves 1 KB per block.
template <typename Storage>
constexpr bool can_fit_two_blocks() {
  return 2 * (sizeof(Storage) + 1024) <= 100 * 1024;
}

struct FloatChunk {
  float values[kChunkSize];

  SUBLAYERS_DEVICE float& operator[](int i) { return values[i]; }
  SUBLAYERS_DEVICE float operator[](int i) const { return values[i]; }
};

// The values `function(0)` to `function(7)`.
template <typename Function>
SUBLAYERS_DEVICE FloatChunk tabulate(Function function) {
  FloatChunk result;
#pragma unroll
  for (int i = 0; i < kChunkSize; ++i) result[i] = function(i);
  return result;
}

// A chunk in its storage dtype. A load stalls only when `to_float` uses its result.
template <typename X>
struct alignas(16) Chunk {
  uint32_t words[kChunkSize * sizeof(X) / 4];

  Chunk() = default;

  SUBLAYERS_DEVICE explicit Chunk(const FloatChunk& values) {
    if constexpr (std::is_same_v<X, float>) {
      memcpy(words, &values, sizeof(words));
    } else {
#pragma unroll
      for (int i = 0; i < kChunkSize; i += 2) words[i / 2] = pack_pair<X>(values[i], values[i + 1]);
    }
  }

  SUBLAYERS_DEVICE FloatChunk to_float() const {
    FloatChunk values;
    if constexpr (std::is_same_v<X, float>) {
      memcpy(&values, words, sizeof(words));
    } else {
#pragma unroll
      for (int i = 0; i < kChunkSize; i += 2) {
        const float2 pair = unpack_pair<X>(words[i / 2]);
        values[i] = pair.x;
        values[i + 1] = pair.y;
      }
    }
    return values;
  }
};

template <typename T>
SUBLAYERS_DEVICE FloatChunk load_parameter(const TensorRef& vector, int col, bool is_valid) {
  if (vector.is_fp32) return vector.load<float>(0, 0, col, is_valid).to_float();
  return vector.load<T>(0, 0, col, is_valid).to_float();
}

// Every kernel normalises with this function, so that backward recomputes forward's values bitwise.
SUBLAYERS_DEVICE FloatChunk normalize_chunk(const FloatChunk& x, float2 stats, const FloatChunk& weight,
                                            const FloatChunk& bias) {
  return tabulate([&](int i) { return fmaf((x[i] - stats.x) * stats.y, weight[i], bias[i]); });
}

// Applies the activation to `values` in place, and returns its derivative.
SUBLAYERS_DEVICE FloatChunk activate_chunk(Activation activation, FloatChunk& values) {
  FloatChunk dact = {};
  dispatch_activation(activation, [&](auto constant) {
#pragma unroll
    for (int i = 0; i < kChunkSize; ++i) {
      const ActivationResult result = activate<decltype(constant)::value>(values[i]);
      values[i] = result.value;
      dact[i] = result.dact;
    }
  });
  return dact;
}

SUBLAYERS_DEVICE float warp_reduce_sum(float value) {
#pragma unroll
  for (int bit = kWarpSize / 2; bit > 0; bit /= 2) value += shuffle_xor(value, bit);
  return value;
}

}  // namespace sublayers
