// Helpers of forward and backward: row copies between global and shared memory, masking and `rel_shift`.
// Scores are in units of log2, as in the Triton kernels.
#pragma once

#include "../common/dropout.cuh"
#include "../common/tile.cuh"
#include "masks.cuh"
#include "sequences.cuh"

namespace sublayers {

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;
constexpr int kLoopTile = 32;  // rows per main loop step: kBlockN in forward, kBlockM in backward

// Calls `function` with the element type, kHeadDim and `is_extended` as template arguments.
template <typename Function>
void dispatch_variant(const Attention& attention, Function function) {
  dispatch_16bit_dtype(attention.dtype, [&]<typename T>(T) {
    if (attention.padded_head_dim() == 64) {
      attention.is_extended ? function.template operator()<T, 64, true>()
                            : function.template operator()<T, 64, false>();
    } else {
      attention.is_extended ? function.template operator()<T, 128, true>()
                            : function.template operator()<T, 128, false>();
    }
  });
}

// Whether `count` rows from `first` on are all clamped to one of the table's ends.
SUBLAYERS_DEVICE bool is_window_clamped(const Attention& a, int first, int count) {
  return first + count <= 1 || first >= a.table_length - 1;
}

// The warp index in a form that the compiler knows to be warp-uniform. Values derived from it use uniform
// registers, and branches on it need no reconvergence.
SUBLAYERS_DEVICE unsigned get_uniform_warp_idx() { return shuffle(unsigned(get_warp_idx()), 0); }

// Loads two adjacent columns with any strides. Returns zeros from column `size` on, or if `tensor` is null.
template <typename T>
SUBLAYERS_DEVICE float2 load_pair(const Tensor4& tensor, HeadIndex head, int row, int col, int size) {
  const auto load = [&](int i) { return tensor.data && i < size ? float(*tensor.at<T>(head, row, i)) : 0.f; };
  return {load(col), load(col + 1)};
}

// The softmax scale and log2(e) are folded into the queries.
template <typename T>
SUBLAYERS_DEVICE uint32_t scale_query_pair(float2 query, float2 bias, float scale) {
  const float factor = scale * kLog2E;
  return pack_pair<T>((query.x + bias.x) * factor, (query.y + bias.y) * factor);
}

template <typename T>
SUBLAYERS_DEVICE void mma_n16(Accumulator* halves, const FragmentA& a, const FragmentsB& b) {
  mma<T>(halves[0], a, b.halves[0]);
  mma<T>(halves[1], a, b.halves[1]);
}

// Keys and table rows are fed to the tensor cores in the order 0 4 1 5 2 6 3 7, so that a lane holds every
// fourth column of a tile of scores. Returns the row at position `index` of that order.
SUBLAYERS_DEVICE unsigned interleave(unsigned index) {
  return (index & ~7u) | (index >> 1 & 3) | (index & 1) << 2;
}

// The key of `scores[n].values[i]`, relative to the tile.
SUBLAYERS_DEVICE int get_score_col(int n, int i) { return 8 * n + i % 2 * 4 + get_lane_idx() % 4; }

// Sets the 16 x 16 `scores[a, b]` to `[lower | upper][a, 15 - a + b]`, the rounded matmul of their queries
// with 32 interleaved table rows. A row stays within its four lanes, and both values of a register go to the
// same lane, so a register costs one funnel shift and one shuffle.
template <typename T>
SUBLAYERS_DEVICE void rel_shift(Accumulator* scores, const FragmentA& lower, const FragmentA& upper) {
  const unsigned lane = get_lane_idx(), distance = 7 - lane / 4;
  const unsigned source = (lane & ~3u) | (lane + distance) % 4, receiver = (lane - distance) % 4;
  const unsigned skipped_bits = (receiver + distance) / 4 * 16;
  const uint32_t rows[2][3] = {{lower.pairs[2], upper.pairs[0], upper.pairs[2]},
                               {lower.pairs[1], lower.pairs[3], upper.pairs[1]}};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int half = i % 2, n = i / 2;
    const uint64_t pairs = uint64_t(rows[half][n + 1]) << 32 | rows[half][n];
    const float2 pair = unpack_pair<T>(shuffle(uint32_t(pairs >> skipped_bits), source));
    scores[n].values[2 * half] = pair.x;
    scores[n].values[2 * half + 1] = pair.y;
  }
}

// Sets the masked scores of 16 queries to -inf. The lanes from `first_lane` on hold their `row_masks`.
template <int kTiles>
SUBLAYERS_DEVICE void apply_mask(Accumulator (&scores)[kTiles], uint32_t row_masks, int first_lane) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    const uint32_t bits = shuffle(row_masks, first_lane + get_acc_row(i)) >> get_lane_idx() % 4;
#pragma unroll
    for (int j = 0; j < 2 * kTiles; ++j) {
      if (!(bits >> 4 * j & 1)) scores[j / 2].values[i + j % 2] = -INFINITY;
    }
  }
}

// Copies one head's rows, which consist of 16-byte-aligned chunks. A thread always copies the same column.
template <typename T, int kHeadDim>
struct RowLoader {
  const char* thread_ptr;
  int stride_bytes;
  bool is_col_valid;

  SUBLAYERS_DEVICE RowLoader(const Tensor4& tensor, HeadIndex head, int size)
      : stride_bytes(tensor.row_bytes) {
    const int col = threadIdx.x % (kHeadDim / kChunkSize) * kChunkSize;
    thread_ptr = make_opaque(reinterpret_cast<const char*>(tensor.at<T>(head) + col));
    is_col_valid = col < size;
  }

  // Copies rows from `first` on into `tile` asynchronously, and zero-fills where `is_valid(row)` is false.
  template <int kThreads, bool kInterleaved, int kRows, typename Predicate>
  SUBLAYERS_DEVICE void copy_to(SharedTile<T, kRows, kHeadDim>& tile, int first, Predicate is_valid) const {
    for_each_chunk<kThreads, kRows, kHeadDim>([&](int index, int col) {
      const int row = first + (kInterleaved ? int(interleave(index)) : index);
      cp_async<16>(tile.at(index, col), thread_ptr + int64_t(row) * stride_bytes,
                   is_valid(row) && is_col_valid ? 16 : 0);
    });
  }

  // The same, with each row index clamped to `[0, length)`.
  template <int kThreads, int kRows>
  SUBLAYERS_DEVICE void copy_clamped_to(SharedTile<T, kRows, kHeadDim>& tile, int first, int length) const {
    for_each_chunk<kThreads, kRows, kHeadDim>([&](int index, int col) {
      const int row = min(max(first + index, 0), length - 1);
      cp_async<16>(tile.at(index, col), thread_ptr + int64_t(row) * stride_bytes, is_col_valid ? 16 : 0);
    });
  }
};

// Stores the tile's rows below `length` to `tensor`, as zeros where `is_valid(row)` is false.
template <int kThreads, bool kInterleaved, typename T, int kRows, int kHeadDim, typename Predicate>
SUBLAYERS_DEVICE void store_rows(SharedTile<T, kRows, kHeadDim>& tile, const Tensor4& tensor, HeadIndex head,
                                 int first, int length, int size, Predicate is_valid) {
  constexpr int kChunksPerRow = kHeadDim / kChunkSize;
  const int col = threadIdx.x % kChunksPerRow * kChunkSize;
#pragma unroll 1
  for (int index = threadIdx.x / kChunksPerRow; index < kRows; index += kThreads / kChunksPerRow) {
    uint4 chunk = load_shared<uint4>(tile.at(index, col));
    const int row = first + (kInterleaved ? int(interleave(index)) : index);
    if (row >= length || col >= size) continue;
    if (!is_valid(row)) chunk = {};
    uint16_t* dst = tensor.at<uint16_t>(head, row) + col;
    if (col + kChunkSize <= size && uintptr_t(dst) % 16 == 0) {
      *reinterpret_cast<uint4*>(dst) = chunk;
      continue;
    }
    const uint32_t pairs[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
    for (int i = 0; i < kChunkSize; ++i) {
      if (col + i < size) dst[i] = uint16_t(pairs[i / 2] >> i % 2 * 16);
    }
  }
}

// A ring buffer of the window of table rows that a step reads, and the rows that the next step adds. Indices
// count groups of 16 rows, and may wrap around once.
template <typename T, int kHeadDim, int kWindowRows>
struct TableRing {
  static constexpr unsigned kGroups = (kWindowRows + kLoopTile) / 16;

  SharedTile<T, kLoopTile, kHeadDim> tiles[kGroups / 2];

  template <bool kInterleaved>
  struct Group {
    SharedTile<T, kLoopTile, kHeadDim>& first_tile;
    unsigned offset;

    SUBLAYERS_DEVICE T* at(unsigned row, unsigned col) {
      return first_tile.at(kInterleaved ? interleave(row) : row, col) + offset;
    }
  };

  SUBLAYERS_DEVICE static unsigned wrap(unsigned index) { return min(index, index - kGroups); }

  template <bool kInterleaved>
  SUBLAYERS_DEVICE Group<kInterleaved> get_group(unsigned index) {
    return {tiles[0], wrap(index) * 16 * kHeadDim};
  }

  // Copies two groups asynchronously. Only masked or clamped distances are outside the table.
  template <int kThreads, bool kClamp>
  SUBLAYERS_DEVICE void fill(unsigned index, const RowLoader<T, kHeadDim>& table, int first, int length) {
    auto& tile = tiles[wrap(index) / 2];
    if constexpr (kClamp) {
      table.template copy_clamped_to<kThreads>(tile, first, length);
    } else {
      table.template copy_to<kThreads, false>(tile, first,
                                              [&](int row) { return unsigned(row) < unsigned(length); });
    }
  }
};

}  // namespace sublayers
