// Each lane's fragments of the operands of mma.m16n8k16. With g = lane / 4 and t = 2 * (lane % 4):
#pragma once

#include <cstdint>

namespace sublayers {

// 16 x 16 (m x k): columns t and t + 1 of rows g and g + 8, then columns t + 8 and t + 9 of the same.
struct FragmentA {
  uint32_t pairs[4];
};

// 16 x 8 (k x n): rows t and t + 1 of column g, then rows t + 8 and t + 9.
struct FragmentB {
  uint32_t pairs[2];
};

// 16 x 8 (m x n): columns t and t + 1 of row g, then of row g + 8.
struct Accumulator {
  float values[4];
};

}  // namespace sublayers
