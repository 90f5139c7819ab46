// ldmatrix.x4 and mma.m16n8k16, by the layouts of layouts.h.
#include <cuda_fp16.h>

#include <array>
#include <bit>
#include <cstring>

#include "emulator.h"
#include "layouts.h"

namespace emulator {

namespace {

struct MatrixLoad {
  const void* row;
  bool is_transposed;
  uint16_t values[8];
};

struct MmaOperands {
  sublayers::Accumulator& c;
  uint16_t a[8], b[4];
  bool is_bf16;
};

const auto kHalfToFloat = [] {
  std::array<float, 1 << 16> table;
  for (size_t bits = 0; bits < table.size(); ++bits) table[bits] = __ushort_as_half(bits);
  return table;
}();

void execute_ldmatrix(void* const* lanes, Site site) {
  const auto get_load = [&](int lane) -> MatrixLoad& { return *static_cast<MatrixLoad*>(lanes[lane]); };
  uint16_t matrices[4][8][8] = {};
  for (int matrix = 0; matrix < 4; ++matrix) {
    const void* rows[8];
    for (int i = 0; i < 8; ++i) rows[i] = get_load(8 * matrix + i).row;
    read_matrix(matrices[matrix], rows, site);
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 8; ++i) {
      const auto [row, col] = get_ldmatrix_coord(lane, i, get_load(lane).is_transposed);
      get_load(lane).values[i] = matrices[row / 8][row % 8][col];
    }
  }
}

void execute_mma(void* const* lanes, Site) {
  float a[16][16], b[16][8], c[16][8] = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    const MmaOperands& operands = *static_cast<MmaOperands*>(lanes[lane]);
    const auto to_float = [&](uint32_t bits) {
      return operands.is_bf16 ? std::bit_cast<float>(bits << 16) : kHalfToFloat[bits];
    };
    for (int i = 0; i < 8; ++i)
      a[get_a_coord(lane, i).row][get_a_coord(lane, i).col] = to_float(operands.a[i]);
    for (int i = 0; i < 4; ++i)
      b[get_b_coord(lane, i).row][get_b_coord(lane, i).col] = to_float(operands.b[i]);
  }
  for (int m = 0; m < 16; ++m) {
    for (int k = 0; k < 16; ++k) {
      for (int n = 0; n < 8; ++n) c[m][n] += a[m][k] * b[k][n];
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    float* values = static_cast<MmaOperands*>(lanes[lane])->c.values;
    for (int i = 0; i < 4; ++i) values[i] += c[get_c_coord(lane, i).row][get_c_coord(lane, i).col];
  }
}

}  // namespace

sublayers::FragmentA ldmatrix(const void* row, bool is_transposed, Site site) {
  MatrixLoad load{row, is_transposed};
  wait_for_warp(&load, execute_ldmatrix, site);
  return std::bit_cast<sublayers::FragmentA>(load.values);
}

void mma(sublayers::Accumulator& c, const sublayers::FragmentA& a, const sublayers::FragmentB& b,
         bool is_bf16, Site site) {
  MmaOperands operands{.c = c, .is_bf16 = is_bf16};
  std::memcpy(operands.a, &a, sizeof(a));
  std::memcpy(operands.b, &b, sizeof(b));
  wait_for_warp(&operands, execute_mma, site);
}

}  // namespace emulator
