// Prints how many coordinates of layouts.h match CuTe's, and how many do not.
#include <cstdio>
#include <cute/tensor.hpp>

#include "layouts.h"

int num_matches = 0, num_mismatches = 0;

void expect_equal(int actual, int expected) { ++(actual == expected ? num_matches : num_mismatches); }

// CuTe numbers A as m + 16 k, B as n + 8 k, and C as m + 16 n.
template <typename Instruction>
void check_mma(int lane) {
  using Traits = cute::MMA_Traits<Instruction>;
  for (int i = 0; i < 8; ++i) {
    const auto [m, k] = emulator::get_a_coord(lane, i);
    expect_equal(m + 16 * k, typename Traits::ALayout{}(lane, i));
  }
  for (int i = 0; i < 4; ++i) {
    const auto [k, n] = emulator::get_b_coord(lane, i);
    expect_equal(n + 8 * k, typename Traits::BLayout{}(lane, i));
    const auto [row, col] = emulator::get_c_coord(lane, i);
    expect_equal(row + 16 * col, typename Traits::CLayout{}(lane, i));
  }
}

// Its copies map a lane's bits, in memory and in registers, to one numbering.
template <typename Instruction>
void check_ldmatrix(int lane, bool is_transposed) {
  using Traits = cute::Copy_Traits<Instruction>;
  for (int i = 0; i < 8; ++i) {
    const auto [row, col] = emulator::get_ldmatrix_coord(lane, i, is_transposed);
    expect_equal(typename Traits::SrcLayout{}(row, 16 * col), typename Traits::DstLayout{}(lane, 16 * i));
  }
}

int main() {
  for (int lane = 0; lane < 32; ++lane) {
    check_mma<cute::SM80_16x8x16_F32F16F16F32_TN>(lane);
    check_mma<cute::SM80_16x8x16_F32BF16BF16F32_TN>(lane);
    check_ldmatrix<cute::SM75_U32x4_LDSM_N>(lane, false);
    check_ldmatrix<cute::SM75_U16x8_LDSM_T>(lane, true);
  }
  std::printf("%d matches, %d mismatches\n", num_matches, num_mismatches);
}
