// The keep mask of _ops/common/dropout.py.
#pragma once

#include <cstdint>

#include "params.h"
#include "ptx.cuh"

namespace sublayers {

SUBLAYERS_DEVICE uint32_t mix_bits(uint32_t bits) {
  bits = (bits ^ (bits >> 16)) * 0x85EBCA6Bu;
  bits = (bits ^ (bits >> 13)) * 0xC2B2AE35u;
  return bits ^ (bits >> 16);
}

SUBLAYERS_DEVICE bool get_keep_bit(const Dropout& dropout, uint64_t seed, uint32_t row, uint32_t col) {
  const uint32_t bits = mix_bits(mix_bits(row + uint32_t(seed)) + mix_bits(col + uint32_t(seed >> 32)));
  return (bits >> 8) >= dropout.threshold;
}

// `keep_scale` for a kept element, and zero for a dropped one.
SUBLAYERS_DEVICE float get_dropout_scale(const Dropout& dropout, uint64_t seed, uint32_t row, uint32_t col) {
  return get_keep_bit(dropout, seed, row, col) ? dropout.keep_scale : 0.f;
}

}  // namespace sublayers
