// The matrix coordinates of a lane's i-th value. compare_with_cute.cpp checks them against CuTe's layouts.
#pragma once

namespace emulator {

struct Coord {
  int row, col;
};

// m x k
constexpr Coord get_a_coord(int lane, int i) {
  return {lane / 4 + i / 2 % 2 * 8, lane % 4 * 2 + i % 2 + i / 4 * 8};
}

// k x n
constexpr Coord get_b_coord(int lane, int i) { return {lane % 4 * 2 + i % 2 + i / 2 * 8, lane / 4}; }

// m x n
constexpr Coord get_c_coord(int lane, int i) { return {lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2}; }

// For ldmatrix.x4, where row r is the 8 values at the address that lane r supplies.
constexpr Coord get_ldmatrix_coord(int lane, int i, bool is_transposed) {
  const int group = lane / 4, offset = lane % 4 * 2 + i % 2, first_row = i / 2 * 8;
  return is_transposed ? Coord{first_row + offset, group} : Coord{first_row + group, offset};
}

}  // namespace emulator
