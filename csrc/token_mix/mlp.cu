// MLP-Mixer's token MLP, for up to 256 tokens:  y = [x +] W2 dropout(act(W1 norm(x) + b1)) + b2.
//
// A block computes 64 channels of one head and sequence. A warp holds all input and output tokens of 16
// channels in registers, and loops over the hidden dimension as flash attention loops over keys. The first
// matmul is transposed, so that its accumulator has the layout of the second's B operand.
#include "../common/dropout.cuh"
#include "../common/launch.cuh"
#include "chunk.cuh"

namespace sublayers {

constexpr int kMlpStages = 3;
constexpr int kMlpThreads = kMlpBlockN / 16 * kWarpSize;
constexpr int kMlpRowsPerIter = kMlpThreads * kChunkSize / kMlpBlockN;

// Column-major in chunks, so that the eight rows of an ldmatrix are contiguous and need no swizzle.
template <int kRows, int kCols>
struct PackedTile {
  Chunk<uint16_t> chunks[kCols / kChunkSize * kRows];

  SUBLAYERS_DEVICE void* at(unsigned row, unsigned col) { return chunks + col / kChunkSize * kRows + row; }
};

// The operands of one main loop step. They are packed in this layout, so the copy is contiguous.
template <int kMaxTokens>
struct MlpStage {
  PackedTile<kMlpBlockK, kMaxTokens> w1;
  PackedTile<kMaxTokens, kMlpBlockK> w2;
  float b1[kMlpBlockK];
};

template <typename T, int kMaxTokens>
union MlpStorage {
  MlpStage<kMaxTokens> stages[kMlpStages];
  SharedTile<T, kMaxTokens, kMlpBlockN> staging;  // the inputs before the main loop, and the outputs after it
};

static_assert(can_fit_two_blocks<MlpStorage<__half, 256>>());

// Out-of-bounds elements are zero.
SUBLAYERS_DEVICE Chunk<uint16_t> load_chunk(const TokenWeight& weight, int head, int i, int j, int num_rows,
                                            int num_cols) {
  Chunk<uint16_t> chunk = {};
#pragma unroll
  for (int k = 0; k < kChunkSize; ++k) {
    if (i < num_rows && j + k < num_cols)
      chunk.words[k / 2] |= weight.load_bits(head, i, j + k) << k % 2 * 16;
  }
  return chunk;
}

// A block packs one `MlpStage` of one head.
template <typename T>
__global__ void __launch_bounds__(kMlpThreads) pack_token_mlp_kernel(const MlpParams p) {
  const int head = blockIdx.x / p.num_steps(), off_hidden = blockIdx.x % p.num_steps() * kMlpBlockK;
  const int tile_chunks = p.max_tokens * kMlpBlockK / kChunkSize;
  Chunk<uint16_t>* step = p.packed + blockIdx.x * int64_t(2 * tile_chunks + kMlpBlockK * sizeof(float) / 16);
  for (int i = threadIdx.x; i < tile_chunks; i += kMlpThreads) {
    step[i] = load_chunk(p.w1, head, off_hidden + i % kMlpBlockK, i / kMlpBlockK * kChunkSize, p.hidden_size,
                         p.seqlen_in);
    step[tile_chunks + i] =
        load_chunk(p.w2, head, i % p.max_tokens, off_hidden + i / p.max_tokens * kChunkSize, p.seqlen_out,
                   p.hidden_size);
  }
  const auto load_bias = [&](const void* vector, int i, int length) {
    return vector && i < length ? float(static_cast<const T*>(vector)[int64_t(head) * length + i]) : 0.f;
  };
  for (int i = threadIdx.x; off_hidden == 0 && i < p.max_tokens; i += kMlpThreads) {
    p.padded_b2[int64_t(head) * p.max_tokens + i] = load_bias(p.b2, i, p.seqlen_out);
  }
  if (threadIdx.x >= kMlpBlockK) return;
  reinterpret_cast<float*>(step + 2 * tile_chunks)[threadIdx.x] =
      load_bias(p.b1, off_hidden + threadIdx.x, p.hidden_size);
}

// The coordinates of this block's channels, and of the chunks that this thread loads and stores.
struct MlpTileCoord {
  int batch_idx, head, channel;  // `channel` is without the padding of earlier heads
  int thread_row, thread_col, col;
  bool is_col_valid;

  SUBLAYERS_DEVICE explicit MlpTileCoord(const MlpParams& p) {
    const unsigned batch_head = blockIdx.x / p.num_n_tiles();
    const int off_head = blockIdx.x % p.num_n_tiles() * kMlpBlockN;
    batch_idx = batch_head / p.heads.num_heads;
    head = batch_head % p.heads.num_heads;
    channel = head * p.heads.dim + off_head;
    thread_row = threadIdx.x / (kMlpBlockN / kChunkSize);
    thread_col = threadIdx.x % (kMlpBlockN / kChunkSize) * kChunkSize;
    col = head * p.heads.padded_dim() + off_head + thread_col;
    is_col_valid = off_head + thread_col < p.heads.padded_dim();
  }

  // Calls `function(row, values)` for this thread's rows of x, which are zero from `num_tokens` on. The loads
  // in flight occupy up to 32 registers.
  template <typename X, int kMaxTokens, typename Function>
  SUBLAYERS_DEVICE void for_each_row(const TensorRef& x, int seqlen, Function function) const {
    constexpr int kLoadsInFlight = kMaxTokens > 64 ? 128 / sizeof(Chunk<X>) : 4;
#pragma unroll 1
    for (int first = thread_row; first < kMaxTokens; first += kLoadsInFlight * kMlpRowsPerIter) {
      Chunk<X> chunks[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const int row = first + i * kMlpRowsPerIter;
        chunks[i] = x.load<X>(batch_idx, row, col, is_col_valid && row < seqlen);
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const int row = first + i * kMlpRowsPerIter;
        if (row < kMaxTokens) function(row, chunks[i].to_float());
      }
    }
  }
};

// Rows past the last token get the norm's bias, which is multiplied by the zero padding of W1.
template <typename X, typename T, int kMaxTokens>
SUBLAYERS_DEVICE void load_inputs(const MlpParams& p, SharedTile<T, kMaxTokens, kMlpBlockN>& tile,
                                  const MlpTileCoord& coord) {
  const FloatChunk scale = load_parameter<T>(p.norm.weight, coord.col, coord.is_col_valid);
  const FloatChunk shift = load_parameter<T>(p.norm.bias, coord.col, coord.is_col_valid);
  coord.for_each_row<X, kMaxTokens>(p.x, p.seqlen_in, [&](int row, FloatChunk values) {
    if (p.norm.stats) {
      const float2 stats =
          row < p.seqlen_in ? p.norm.stats[int64_t(coord.batch_idx) * p.seqlen_in + row] : float2{};
      values = normalize_chunk(values, stats, scale, shift);
    }
    store_shared(tile.at(row, coord.thread_col), Chunk<T>(values));
  });
}

template <typename X, typename T, int kMaxTokens>
SUBLAYERS_DEVICE void store_outputs(const MlpParams& p, SharedTile<T, kMaxTokens, kMlpBlockN>& tile,
                                    const MlpTileCoord& coord) {
  coord.for_each_row<X, kMaxTokens>(
      p.x, p.has_residual ? p.seqlen_out : 0, [&](int row, const FloatChunk& residual) {
        const FloatChunk mixed = load_shared<Chunk<T>>(tile.at(row, coord.thread_col)).to_float();
        if (!coord.is_col_valid || row >= p.seqlen_out) return;
        p.y.store<X>(coord.batch_idx, row, coord.col,
                     tabulate([&](int i) { return mixed[i] + residual[i]; }));
      });
}

// A step's pre-activations, as two adjacent accumulators of [channels, hidden].
template <typename T, int kMaxTokens>
SUBLAYERS_DEVICE FloatChunk compute_preact(const FragmentA (&x_frags)[kMaxTokens / 16],
                                           MlpStage<kMaxTokens>& step) {
  Accumulator acc[2][2] = {};  // two independent chains each, to hide the latency of mma
#pragma unroll
  for (int k = 0; k < kMaxTokens / 16; ++k) {
    const FragmentsB w = load_b(step.w1, 0, 16 * k);
    mma<T>(acc[k % 2][0], x_frags[k], w.halves[0]);
    mma<T>(acc[k % 2][1], x_frags[k], w.halves[1]);
  }
  const float2 biases[] = {load_shared<float2>(step.b1 + get_acc_col(0)),
                           load_shared<float2>(step.b1 + 8 + get_acc_col(0))};
  return tabulate([&](int i) {
    const float bias = i % 2 ? biases[i / 4].y : biases[i / 4].x;
    return acc[0][i / 4].values[i % 4] + acc[1][i / 4].values[i % 4] + bias;
  });
}

template <typename T, int kMaxTokens>
__global__ void __launch_bounds__(kMlpThreads, 2) token_mlp_kernel(const MlpParams p) {
  auto& smem = get_shared_storage<MlpStorage<T, kMaxTokens>>();
  const MlpTileCoord coord(p);
  p.x.is_fp32 ? load_inputs<float>(p, smem.staging, coord) : load_inputs<T>(p, smem.staging, coord);
  sync_block();
  FragmentA x_frags[kMaxTokens / 16];
#pragma unroll
  for (int k = 0; k < kMaxTokens / 16; ++k) {
    x_frags[k] = load_a_transposed(smem.staging, 16 * get_warp_idx(), 16 * k);
  }
  sync_block();

  constexpr int kStageChunks = sizeof(MlpStage<kMaxTokens>) / 16;
  constexpr int kFullChunks = kStageChunks / kMlpThreads * kMlpThreads;
  const Chunk<uint16_t>* src = p.packed + int64_t(coord.head) * p.num_steps() * kStageChunks + threadIdx.x;
  const uint64_t seed = p.dropout.seed ? *p.dropout.seed : 0;
  const float* b2 = p.padded_b2 + int64_t(coord.head) * kMaxTokens + get_acc_row(0);
  Accumulator acc[kMaxTokens / 16][2];
#pragma unroll
  for (int m = 0; m < kMaxTokens / 16; ++m) {
    acc[m][0] = acc[m][1] = {b2[16 * m], b2[16 * m], b2[16 * m + 8], b2[16 * m + 8]};
  }
  run_pipeline<kMlpStages>(
      p.num_steps(),
      [&](int, int stage) {
        auto* dst = reinterpret_cast<Chunk<uint16_t>*>(&smem.stages[stage]) + threadIdx.x;
#pragma unroll
        for (int first = 0; first < kFullChunks; first += kMlpThreads)
          cp_async<16>(dst + first, src + first, 16);
        if (kFullChunks + threadIdx.x < kStageChunks) cp_async<16>(dst + kFullChunks, src + kFullChunks, 16);
        src += kStageChunks;
      },
      [&](int step, int stage) {
        FloatChunk postact = compute_preact<T>(x_frags, smem.stages[stage]);
        activate_chunk(p.activation, postact);
        if (p.dropout.seed) {
          const uint32_t first_row = uint32_t(coord.batch_idx) * p.hidden_size + step * kMlpBlockK;
          postact = tabulate([&](int i) {
            const uint32_t row = first_row + i / 4 * 8 + get_acc_col(i % 4);
            const uint32_t channel = coord.channel + 16 * get_warp_idx() + get_acc_row(i % 4);
            return get_keep_bit(p.dropout, seed, row, channel) ? postact[i] * p.dropout.keep_scale : 0.f;
          });
        }
        const Chunk<T> pairs(postact);
        const FragmentB b[] = {{pairs.words[0], pairs.words[2]}, {pairs.words[1], pairs.words[3]}};
#pragma unroll
        for (int m = 0; m < kMaxTokens / 16; ++m) {
          const FragmentA w = load_a(smem.stages[stage].w2, 16 * m, 0);
          mma<T>(acc[m][0], w, b[0]);
          mma<T>(acc[m][1], w, b[1]);
        }
      });

#pragma unroll
  for (int m = 0; m < kMaxTokens / 16; ++m) {
    store_accumulator(smem.staging, 16 * m, 16 * get_warp_idx(), acc[m][0]);
    store_accumulator(smem.staging, 16 * m, 16 * get_warp_idx() + 8, acc[m][1]);
  }
  sync_block();
  p.y.is_fp32 ? store_outputs<float>(p, smem.staging, coord) : store_outputs<T>(p, smem.staging, coord);
}

void pack_token_mlp(const MlpParams& params, LaunchContext ctx) {
  dispatch_16bit_dtype(params.dtype, [&]<typename T>(T) {
    launch(pack_token_mlp_kernel<T>, int64_t(params.heads.num_heads) * params.num_steps(), kMlpThreads, ctx,
           params);
  });
}

template <typename T, int kMaxTokens>
static void launch_mlp(const MlpParams& params, LaunchContext ctx) {
  const int64_t num_blocks = int64_t(params.batch_size) * params.heads.num_heads * params.num_n_tiles();
  launch<MlpStorage<T, kMaxTokens>>(token_mlp_kernel<T, kMaxTokens>, num_blocks, kMlpThreads, ctx, params);
}

void token_mlp(const MlpParams& params, LaunchContext ctx) {
  dispatch_16bit_dtype(params.dtype, [&]<typename T>(T) {
    if (params.max_tokens == 64) return launch_mlp<T, 64>(params, ctx);
    if (params.max_tokens == 208) return launch_mlp<T, 208>(params, ctx);
    if (params.max_tokens == 256) return launch_mlp<T, 256>(params, ctx);
    throw std::invalid_argument("max_tokens must be 64, 208 or 256, got " +
                                std::to_string(params.max_tokens));
  });
}

}  // namespace sublayers
