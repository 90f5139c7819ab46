// Swizzled shared-memory tiles of 16-bit values: copies from global memory, fragment loads and stores, and
// the multistage cp.async pipeline.
#pragma once

#include <cstdint>
#include <cstring>
#include <numeric>

#include "element.cuh"
#include "fragments.h"
#include "ptx.cuh"

namespace sublayers {

constexpr int kWarpSize = 32;

SUBLAYERS_DEVICE int get_lane_idx() { return threadIdx.x % kWarpSize; }
SUBLAYERS_DEVICE int get_warp_idx() { return threadIdx.x / kWarpSize; }

// The coordinates of `Accumulator::values[i]` in its 16 x 8 tile.
SUBLAYERS_DEVICE int get_acc_row(int i) { return get_lane_idx() / 4 + i / 2 * 8; }
SUBLAYERS_DEVICE int get_acc_col(int i) { return get_lane_idx() % 4 * 2 + i % 2; }

// Row-major, with the chunks of each row permuted so that a column of 8 chunks touches every bank once.
template <typename T, int kRows, int kCols>
struct alignas(128) SharedTile {
  static_assert(sizeof(T) == 2 && kCols % kChunkSize == 0);
  static constexpr unsigned kSwizzle = std::gcd(kCols / kChunkSize, 8);

  T values[kRows * kCols];

  SUBLAYERS_DEVICE T* at(unsigned row, unsigned col) {
    return values + row * kCols + (col ^ (row / (8 / kSwizzle) % kSwizzle * kChunkSize));
  }
};

// Calls `function(row, column)` for this thread's chunks of a tile that kThreads threads share.
template <int kThreads, int kRows, int kCols, typename Function>
SUBLAYERS_DEVICE void for_each_chunk(Function function) {
  constexpr unsigned kChunksPerRow = kCols / kChunkSize, kChunks = kRows * kChunksPerRow;
  const unsigned thread = threadIdx.x % kThreads;
#pragma unroll
  for (unsigned first = 0; first < kChunks; first += kThreads) {
    if (kChunks % kThreads != 0 && first + thread >= kChunks) break;
    if constexpr (kThreads % kChunksPerRow == 0) {
      // In this form the compiler infers that a thread stays in its column.
      function(int(first / kChunksPerRow + thread / kChunksPerRow), int(thread % kChunksPerRow * kChunkSize));
    } else {
      function(int((first + thread) / kChunksPerRow), int((first + thread) % kChunksPerRow * kChunkSize));
    }
  }
}

// Copies the matrix at `src` into `tile` asynchronously, and zero-fills beyond [num_rows, num_cols]. Every
// row must be 16-byte aligned.
template <int kThreads, typename T, int kRows, int kCols>
SUBLAYERS_DEVICE void cp_async_tile(SharedTile<T, kRows, kCols>& tile, const T* src, int64_t stride,
                                    int num_rows, int num_cols) {
  for_each_chunk<kThreads, kRows, kCols>([&](int row, int col) {
    const int num_valid = row < num_rows ? min(max(num_cols - col, 0), kChunkSize) : 0;
    cp_async<16>(tile.at(row, col), src + row * stride + col, num_valid * int(sizeof(T)));
  });
}

// The A operand at offset (m, k) of a tile stored [m, k].
template <typename Tile>
SUBLAYERS_DEVICE FragmentA load_a(Tile& tile, int m, int k) {
  const int lane = get_lane_idx();
  return ldmatrix<false>(tile.at(m + lane % 16, k + lane / 16 * 8));
}

// The same from a tile stored [k, m].
template <typename Tile>
SUBLAYERS_DEVICE FragmentA load_a_transposed(Tile& tile, int m, int k) {
  const int lane = get_lane_idx();
  return ldmatrix<true>(tile.at(k + lane % 8 + lane / 16 * 8, m + lane / 8 % 2 * 8));
}

// The B operands of columns n to n + 7 and n + 8 to n + 15.
struct FragmentsB {
  FragmentB halves[2];

  SUBLAYERS_DEVICE explicit FragmentsB(const FragmentA& f)
      : halves{{f.pairs[0], f.pairs[1]}, {f.pairs[2], f.pairs[3]}} {}
};

// From a tile stored [n, k], as keys and `nn.Linear` weights are.
template <typename Tile>
SUBLAYERS_DEVICE FragmentsB load_b(Tile& tile, int n, int k) {
  const int lane = get_lane_idx();
  return FragmentsB(ldmatrix<false>(tile.at(n + lane % 8 + lane / 16 * 8, k + lane / 8 % 2 * 8)));
}

// From a tile stored [k, n], as values are.
template <typename Tile>
SUBLAYERS_DEVICE FragmentsB load_b_transposed(Tile& tile, int n, int k) {
  const int lane = get_lane_idx();
  return FragmentsB(ldmatrix<true>(tile.at(k + lane % 16, n + lane / 16 * 8)));
}

// Rounds two adjacent values to T, and packs them into one fragment register.
template <typename T>
SUBLAYERS_DEVICE uint32_t pack_pair(float first, float second) {
  uint32_t bits;
  if constexpr (std::is_same_v<T, __half>) {
    const __half2 pair = __floats2half2_rn(first, second);
    memcpy(&bits, &pair, sizeof(bits));
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    memcpy(&bits, &pair, sizeof(bits));
  }
  return bits;
}

template <typename T>
SUBLAYERS_DEVICE float2 unpack_pair(uint32_t bits) {
  Pack<T, 2> pair;
  memcpy(static_cast<void*>(&pair), &bits, sizeof(bits));
  return {float(pair.values[0]), float(pair.values[1])};
}

// Rounds two adjacent accumulators into the A operand of the next matmul.
template <typename T>
SUBLAYERS_DEVICE FragmentA convert_to_a(const Accumulator& left, const Accumulator& right) {
  return {pack_pair<T>(left.values[0], left.values[1]), pack_pair<T>(left.values[2], left.values[3]),
          pack_pair<T>(right.values[0], right.values[1]), pack_pair<T>(right.values[2], right.values[3])};
}

// Rounds an accumulator into the 16 x 8 subtile at offset (m, n) of `tile`.
template <typename T, int kRows, int kCols>
SUBLAYERS_DEVICE void store_accumulator(SharedTile<T, kRows, kCols>& tile, int m, int n,
                                        const Accumulator& c) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    store_shared(tile.at(m + get_acc_row(i), n + get_acc_col(i)), pack_pair<T>(c.values[i], c.values[i + 1]));
  }
}

struct NoTransform {
  SUBLAYERS_DEVICE void operator()(int) const {}
};

// A main loop over kStages circular buffers, with one barrier per step and one on exit. `copy(step, stage)`
// issues a step's cp.async, which are complete when `compute(step, stage)` runs. `transform(stage)` may
// modify the data that this thread copied, before the barrier.
template <int kStages, typename Copy, typename Compute, typename Transform = NoTransform>
SUBLAYERS_DEVICE void run_pipeline(int num_steps, Copy copy, Compute compute, Transform transform = {}) {
#pragma unroll
  for (int step = 0; step < kStages - 1; ++step) {
    if (step < num_steps) copy(step, step);
    cp_async_commit();  // even if empty, so that the number of pending groups is constant
  }
  int stage = 0, write_stage = kStages - 1;
#pragma unroll 1
  for (int step = 0; step < num_steps; ++step) {
    cp_async_wait<kStages - 2>();
    transform(stage);
    sync_block();  // this step's tiles are visible, and no warp still reads the previous step's
    if (step + kStages - 1 < num_steps) copy(step + kStages - 1, write_stage);
    cp_async_commit();
    compute(step, stage);
    write_stage = stage;
    stage = stage + 1 == kStages ? 0 : stage + 1;
  }
  sync_block();
}

}  // namespace sublayers
