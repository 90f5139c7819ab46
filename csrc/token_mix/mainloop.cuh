// The main loop and the epilogue helpers that all token mixing matmuls share:
//
//   y[b, i, c] = sum over j of  W[head(c), i, j] * x[b, j, c]  + bias[head(c), i]
//
// A block computes kBlockM output tokens and kBlockN channels of one head and sequence. It stores them
// rounded in shared memory, from which the epilogue reads whole chunks.
#pragma once

#include "chunk.cuh"

namespace sublayers {

// Two blocks fit on an SM, even with 100 KB, so that one's epilogue overlaps the other's main loop.
constexpr int kStages = 3;
constexpr int kWarpM = 64, kWarpN = 32, kThreads = 8 * kWarpSize;

// The coordinates of this block's output tile.
struct TileCoord {
  int batch_idx, head, m_tile;
  int off_m, off_n, channel;  // `channel` is `off_n` without the padding of earlier heads
  int valid_m, valid_n;       // rows and columns in bounds, from the offsets to the end of the head

  // Consecutive blocks read the same inputs. For a triangular W, the longest main loop is scheduled first.
  SUBLAYERS_DEVICE TileCoord(const Extent& extent, Triangle triangle) {
    const unsigned n_tile = blockIdx.x / extent.num_m_tiles, batch_head = n_tile / extent.num_n_tiles();
    const int m_index = blockIdx.x % extent.num_m_tiles, off_head = n_tile % extent.num_n_tiles() * kBlockN;
    batch_idx = batch_head / extent.heads.num_heads;
    head = batch_head % extent.heads.num_heads;
    m_tile = triangle == Triangle::kLower ? extent.num_m_tiles - 1 - m_index : m_index;
    off_m = extent.first_row + m_tile * kBlockM;
    off_n = head * extent.heads.padded_dim() + off_head;
    channel = head * extent.heads.dim + off_head;
    valid_m = extent.seqlen_out - off_m;
    valid_n = extent.heads.padded_dim() - off_head;
  }
};

// A kBlockM x kBlockK tile of a dense W, which is packed as [heads, M tiles, inputs / 8, 128] chunks. A tile
// is therefore contiguous, as are the eight rows of an ldmatrix, so it needs no swizzle.
struct DenseTile {
  static constexpr int kChunks = kBlockK / kChunkSize * kBlockM, kStepStride = kChunks;
  Chunk<uint16_t> chunks[kChunks];

  SUBLAYERS_HOST_DEVICE static int64_t count_head_chunks(const Extent& extent, const Layer& layer) {
    return int64_t(extent.num_m_tiles) * layer.num_k_tiles() * kChunks;
  }

  SUBLAYERS_DEVICE static int64_t get_first_chunk(const Extent&, const Layer& layer, int m_tile) {
    return int64_t(m_tile) * layer.num_k_tiles() * kChunks;
  }

  SUBLAYERS_DEVICE void* at(unsigned row, unsigned col) { return chunks + col / kChunkSize * kBlockM + row; }

  // The fragments of a warp's rows at column k.
  SUBLAYERS_DEVICE void load(FragmentA (&fragments)[kWarpM / 16], int first_row, int k) {
#pragma unroll
    for (int m = 0; m < kWarpM / 16; ++m) fragments[m] = load_a(*this, first_row + 16 * m, k);
  }
};

// A tile of a Toeplitz W: its vector, starting at the diagonal j - i = -128. A lane's eight values of a
// fragment depend only on the diagonal of the first, so each entry is packed with the other seven, and a
// fragment is one load.
struct ToeplitzTile {
  static constexpr int kChunks = kBlockM + kBlockK, kStepStride = kBlockK;
  Chunk<uint16_t> chunks[kChunks];

  SUBLAYERS_HOST_DEVICE static int64_t count_head_chunks(const Extent& extent, const Layer& layer) {
    return int64_t(extent.num_m_tiles) * kBlockM + layer.num_k_tiles() * kBlockK;
  }

  SUBLAYERS_DEVICE static int64_t get_first_chunk(const Extent& extent, const Layer&, int m_tile) {
    return (extent.num_m_tiles - 1 - m_tile) * kBlockM;
  }

  // For k = 0, 16 ... in turn: the fragments at k are those at k - 16, moved down by one.
  SUBLAYERS_DEVICE void load(FragmentA (&fragments)[kWarpM / 16], int first_row, int k) {
    const auto* src = chunks + kBlockM - first_row + get_acc_col(0) - get_acc_row(0);
#pragma unroll
    for (int m = kWarpM / 16 - 1; m >= 0; --m) {
      if (k > 0 && m > 0) {
        fragments[m] = fragments[m - 1];
      } else {
        const uint4 pairs = load_shared<uint4>(src + k - 16 * m);
        fragments[m] = {pairs.x, pairs.y, pairs.z, pairs.w};
      }
    }
  }
};

template <typename T>
using OutputTile = SharedTile<T, kBlockM, kBlockN>;

template <typename T>
union MatmulStorage {
  struct {
    SharedTile<T, kBlockK, kBlockN> x;
    DenseTile weight;  // or a ToeplitzTile
    float2 stats[kBlockK];
  } stages[kStages];
  OutputTile<T> output;
};

static_assert(can_fit_two_blocks<MatmulStorage<__half>>());

// The accumulators of a warp's kWarpM x kWarpN subtile.
struct WarpAcc {
  Accumulator tiles[kWarpM / 16][kWarpN / 8] = {};

  // Each warp scheduler gets one warp from each half of the rows, so an idle half relieves all four equally.
  SUBLAYERS_DEVICE static int off_m() { return get_warp_idx() / 4 * kWarpM; }
  SUBLAYERS_DEVICE static int off_n() { return get_warp_idx() % 4 * kWarpN; }
};

// A thread's column and first row in every tile of the copies and the epilogue.
constexpr int kRowsPerIter = kThreads * kChunkSize / kBlockN;
SUBLAYERS_DEVICE int get_thread_col() { return threadIdx.x % (kBlockN / kChunkSize) * kChunkSize; }
SUBLAYERS_DEVICE int get_thread_row() { return threadIdx.x / (kBlockN / kChunkSize); }

template <typename T, typename Weight>
SUBLAYERS_DEVICE void run_warp_mma(WarpAcc& acc, Weight& weight, SharedTile<T, kBlockK, kBlockN>& x) {
  FragmentA a[kWarpM / 16];
#pragma unroll
  for (int k = 0; k < kBlockK; k += 16) {
    const FragmentsB b[] = {load_b_transposed(x, WarpAcc::off_n(), k),
                            load_b_transposed(x, WarpAcc::off_n() + 16, k)};
    weight.load(a, WarpAcc::off_m(), k);
#pragma unroll
    for (int m = kWarpM / 16 - 1; m >= 0; --m) {
#pragma unroll
      for (int n = 0; n < kWarpN / 8; ++n) mma<T>(acc.tiles[m][n], a[m], b[n / 2].halves[n % 2]);
    }
  }
}

// acc += W x. With kNormalize, each thread normalises the chunks of x that it copied, before the barrier.
template <typename Weight, bool kNormalize, typename T>
SUBLAYERS_DEVICE void run_mainloop(WarpAcc& acc, MatmulStorage<T>& smem, const TileCoord& coord,
                                   const Extent& extent, const Layer& layer, const TensorRef& x,
                                   const Norm& norm) {
  const bool is_lower = layer.triangle == Triangle::kLower, is_upper = layer.triangle == Triangle::kUpper;
  const int first_token = is_upper ? coord.off_m : 0;
  const int num_tokens =
      (is_lower ? min(layer.seqlen_in, coord.off_m + kBlockM) : layer.seqlen_in) - first_token;
  // A warp skips the steps in which its rows of W are zero, and all steps if its subtile is out of bounds.
  const int warp_step_min = is_upper ? WarpAcc::off_m() / kBlockK : 0;
  int warp_step_max = is_lower ? (coord.off_m + WarpAcc::off_m() + kWarpM) / kBlockK : layer.num_k_tiles();
  if (WarpAcc::off_m() >= coord.valid_m || WarpAcc::off_n() >= coord.valid_n) warp_step_max = 0;

  const bool is_col_valid = get_thread_col() < coord.valid_n;
  const auto* weight_ptr = layer.packed + coord.head * Weight::count_head_chunks(extent, layer) +
                           Weight::get_first_chunk(extent, layer, coord.m_tile) +
                           int64_t(first_token / kBlockK) * Weight::kStepStride + threadIdx.x;
  const T* x_ptr = x.at<T>(coord.batch_idx, first_token + get_thread_row(), coord.off_n + get_thread_col());
  const int64_t stats_offset = int64_t(coord.batch_idx) * layer.seqlen_in + first_token;
  FloatChunk scale, shift;
  if constexpr (kNormalize) {
    scale = load_parameter<T>(norm.weight, coord.off_n + get_thread_col(), is_col_valid);
    shift = load_parameter<T>(norm.bias, coord.off_n + get_thread_col(), is_col_valid);
  }

  const auto get_weight_tile = [&](int stage) -> Weight& {
    return reinterpret_cast<Weight&>(smem.stages[stage].weight);
  };
  run_pipeline<kStages>(
      cdiv(num_tokens, kBlockK),
      [&](int step, int stage) {
#pragma unroll
        for (int first = 0; first < Weight::kChunks; first += kThreads) {
          if (Weight::kChunks % kThreads != 0 && first + threadIdx.x >= Weight::kChunks) break;
          cp_async<16>(get_weight_tile(stage).chunks + first + threadIdx.x, weight_ptr + first, 16);
        }
        weight_ptr += Weight::kStepStride;
#pragma unroll
        for (int first = 0; first < kBlockK; first += kRowsPerIter) {
          const int row = first + get_thread_row(), token = step * kBlockK + row;
          cp_async<16>(smem.stages[stage].x.at(row, get_thread_col()), x_ptr,
                       is_col_valid && token < num_tokens ? 16 : 0);
          x_ptr += kRowsPerIter * x.token_stride;
          if (kNormalize && get_thread_col() == 0) {
            cp_async<8>(&smem.stages[stage].stats[row], norm.stats + stats_offset + token,
                        token < num_tokens ? 8 : 0);
          }
        }
      },
      [&](int step, int stage) {
        if (step >= warp_step_min && step < warp_step_max)
          run_warp_mma(acc, get_weight_tile(stage), smem.stages[stage].x);
      },
      [&](int stage) {
        if constexpr (kNormalize) {
          sync_warp();  // one lane copied each row's statistics
#pragma unroll
          for (int first = 0; first < kBlockK; first += kRowsPerIter) {
            T* src = smem.stages[stage].x.at(first + get_thread_row(), get_thread_col());
            const float2 stats = load_shared<float2>(&smem.stages[stage].stats[first + get_thread_row()]);
            const Chunk<T> chunk(normalize_chunk(load_shared<Chunk<T>>(src).to_float(), stats, scale, shift));
            store_shared(src, stats.y == 0.f ? Chunk<T>{} : chunk);  // a masked token may hold NaN
          }
        }
      });
}

// Runs the main loop for a dense or a Toeplitz weight.
template <bool kNormalize, typename... Args>
SUBLAYERS_DEVICE void dispatch_mainloop(bool is_toeplitz, Args&... args) {
  is_toeplitz ? run_mainloop<ToeplitzTile, kNormalize>(args...)
              : run_mainloop<DenseTile, kNormalize>(args...);
}

// Adds the bias, and rounds `acc` into `tile`. Other warps may read it after a barrier.
template <typename T>
SUBLAYERS_DEVICE void store_output_tile(OutputTile<T>& tile, const WarpAcc& acc, const TileCoord& coord,
                                        const Extent& extent, const Layer& layer) {
  const int64_t bias_offset = int64_t(coord.head) * extent.seqlen_out + coord.off_m;
  float bias[kWarpM / 8];
#pragma unroll
  for (int i = 0; i < kWarpM / 8; ++i) {
    const int row = WarpAcc::off_m() + i * 8 + get_acc_row(0);
    bias[i] =
        layer.bias && row < coord.valid_m ? float(static_cast<const T*>(layer.bias)[bias_offset + row]) : 0.f;
  }
#pragma unroll
  for (int m = 0; m < kWarpM / 16; ++m) {
#pragma unroll
    for (int n = 0; n < kWarpN / 8; ++n) {
      Accumulator biased = acc.tiles[m][n];
#pragma unroll
      for (int i = 0; i < 4; ++i) biased.values[i] += bias[2 * m + i / 2];
      store_accumulator(tile, WarpAcc::off_m() + m * 16, WarpAcc::off_n() + n * 8, biased);
    }
  }
}

template <typename T>
SUBLAYERS_DEVICE FloatChunk load_output_chunk(OutputTile<T>& tile, int row) {
  return load_shared<Chunk<T>>(tile.at(row, get_thread_col())).to_float();
}

// Calls `function(row)` for every kStride-th of this thread's rows of the tile.
template <int kStride = 1, typename Function>
SUBLAYERS_DEVICE void for_each_row(const TileCoord& coord, Function function) {
  const int num_rows = get_thread_col() < coord.valid_n ? min(coord.valid_m, kBlockM) : 0;
#pragma unroll 1
  for (int row = get_thread_row(); row < num_rows; row += kStride * kRowsPerIter) function(row);
}

// Calls `epilogue(row, load(row, is_valid))` for this thread's rows, with two rows' loads in flight.
template <typename Load, typename Epilogue>
SUBLAYERS_DEVICE void run_epilogue(const TileCoord& coord, Load load, Epilogue epilogue) {
  for_each_row<2>(coord, [&](int row) {
    const int next = row + kRowsPerIter;
    const auto first = load(row, true), second = load(next, next < coord.valid_m);
    epilogue(row, first);
    if (next < coord.valid_m) epilogue(next, second);
  });
}

// Prefetches an epilogue operand into L2, so that its load overlaps the main loop.
template <typename X>
SUBLAYERS_DEVICE void prefetch_tile(const TensorRef& operand, const TileCoord& coord) {
  if (!operand.data) return;
  for_each_row(coord, [&](int row) {
    prefetch_to_l2(operand.at<X>(coord.batch_idx, coord.off_m + row, coord.off_n + get_thread_col()));
  });
}

}  // namespace sublayers
