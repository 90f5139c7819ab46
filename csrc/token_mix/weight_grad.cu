// The gradients of a token weight and of its bias:
//
//   dW[head, i, j] = sum over b and c of  grad[b, i, c] * x[b, j, c],   dbias[head, i] = that of grad alone
//
// The reduction runs over tiles of 32 channels of one sequence, and is split between blocks (split-K). Each
// block writes its partials and reduce_partials.cu sums them. There are no atomics, so it is deterministic.
#include "../common/launch.cuh"
#include "chunk.cuh"

namespace sublayers {

constexpr int kGradStages = 3;
constexpr int kGradWarpM = 64, kGradThreads = 4 * kWarpSize;    // four warps of 64 x 64
constexpr int kMmaM = kGradWarpM / 16, kMmaN = kGradWarpM / 8;  // mma tiles per warp
constexpr int kStripWidth = 2 * kGradWarpM - 8;

template <typename T>
union WeightGradStorage {
  struct {
    SharedTile<T, kGradBlockM, kGradBlockK> grad, x;
  } stages[kGradStages];
  float strips[kGradThreads / kWarpSize][8][kStripWidth];
};

SUBLAYERS_DEVICE int get_warp_off_m(int warp) { return warp / 2 * kGradWarpM; }
SUBLAYERS_DEVICE int get_warp_off_n(int warp) { return warp % 2 * kGradWarpM; }

// Loops over the channel tiles of `split_head`, an index into [num_splits, heads], and for each over
// `num_tiles` output tiles along the diagonal from (i, j). If `is_active`, the warp calls `warp_mma(m, a, b)`
// for each of its fragments of grad, with all of its fragments of x.
template <typename T, typename WarpMma>
SUBLAYERS_DEVICE void run_grad_mainloop(const WeightGradParams& p, WeightGradStorage<T>& smem,
                                        unsigned split_head, int i, int j, int num_tiles, bool is_active,
                                        WarpMma warp_mma) {
  const int head_dim = p.heads.padded_dim(), num_k_tiles = cdiv(head_dim, kGradBlockK);
  const int split = split_head / p.heads.num_heads, first_col = split_head % p.heads.num_heads * head_dim;
  const int64_t total_k_tiles = int64_t(p.batch_size) * num_k_tiles;
  const int64_t first_k_tile = total_k_tiles * split / p.num_splits;
  const int num_steps = (total_k_tiles * (split + 1) / p.num_splits - first_k_tile) * num_tiles;

  constexpr int kRowsPerIter = kGradThreads * kChunkSize / kGradBlockK;
  const int thread_row = threadIdx.x / (kGradBlockK / kChunkSize);
  const int thread_col = threadIdx.x % (kGradBlockK / kChunkSize) * kChunkSize;
  int batch_idx = first_k_tile / num_k_tiles, col = first_k_tile % num_k_tiles * kGradBlockK + thread_col,
      tile = 0;
  run_pipeline<kGradStages>(
      num_steps,
      [&](int, int stage) {
        const auto copy = [&](auto& dst, const TensorRef& tensor, int first, int seqlen) {
          const int token = first + tile * kGradBlockM + thread_row;
          const int valid_rows = col < head_dim ? seqlen - token : 0;
          const T* src = tensor.at<T>(batch_idx, token, first_col + col);
#pragma unroll
          for (int row = 0; row < kGradBlockM; row += kRowsPerIter) {
            cp_async<16>(dst.at(thread_row, thread_col) + row * kGradBlockK, src, row < valid_rows ? 16 : 0);
            src += kRowsPerIter * tensor.token_stride;
          }
        };
        copy(smem.stages[stage].grad, p.grad, i, p.seqlen_out);
        copy(smem.stages[stage].x, p.x, j, p.seqlen_in);
        // Three nested loops, flattened so that their copies form one pipeline.
        if (++tile < num_tiles) return;
        tile = 0;
        col += kGradBlockK;
        if (col < num_k_tiles * kGradBlockK) return;
        col = thread_col;
        ++batch_idx;
      },
      [&](int, int stage) {
        if (!is_active) return;
        const int m = get_warp_off_m(get_warp_idx()), n = get_warp_off_n(get_warp_idx());
        auto& [grad, x] = smem.stages[stage];
#pragma unroll
        for (int k = 0; k < kGradBlockK; k += 16) {
          const FragmentsB b[] = {load_b(x, n, k), load_b(x, n + 16, k), load_b(x, n + 32, k),
                                  load_b(x, n + 48, k)};
#pragma unroll
          for (int mi = 0; mi < kMmaM; ++mi) warp_mma(mi, load_a(grad, m + mi * 16, k), b);
        }
      });
}

// A block computes one output tile of one split.
template <typename T>
__global__ void __launch_bounds__(kGradThreads, 2) dense_weight_grad_kernel(const WeightGradParams p) {
  auto& smem = get_shared_storage<WeightGradStorage<T>>();
  const unsigned split_head = blockIdx.x / p.num_dense_tiles(), tile = blockIdx.x % p.num_dense_tiles();
  const int i = tile % p.num_m_tiles() * kGradBlockM, j = tile / p.num_m_tiles() * kGradBlockM;
  const int warp_i = i + get_warp_off_m(get_warp_idx()), warp_j = j + get_warp_off_n(get_warp_idx());
  const bool is_active = warp_i < p.seqlen_out && warp_j < p.seqlen_in && (!p.is_causal || warp_j <= warp_i);
  const bool has_bias_grad = p.bias_partials && j == 0;

  Accumulator acc[kMmaM][kMmaN] = {}, bias_acc[kMmaM] = {};
  const auto accumulate = [&]<bool kBias>(std::bool_constant<kBias>) {
    // The bias is the weight of a token whose channels are all one.
    const FragmentB ones = {pack_pair<T>(1.f, 1.f), pack_pair<T>(1.f, 1.f)};
    run_grad_mainloop(p, smem, split_head, i, j, !p.is_causal || j <= i, is_active,
                      [&](int m, const FragmentA& a, const FragmentsB* b) {
#pragma unroll
                        for (int n = 0; n < kMmaN; ++n) mma<T>(acc[m][n], a, b[n / 2].halves[n % 2]);
                        if (kBias) mma<T>(bias_acc[m], a, ones);
                      });
  };
  has_bias_grad ? accumulate(std::true_type{}) : accumulate(std::false_type{});

  const auto store = [&]<typename X>(X* partials) {
#pragma unroll
    for (int mi = 0; mi < 2 * kMmaM; ++mi) {
      const int row = warp_i + mi * 8 + get_acc_row(0), first = warp_j + get_acc_col(0);
      if (row >= p.seqlen_out) break;
      const int64_t index = int64_t(split_head) * p.seqlen_out + row;
      if (has_bias_grad && first == 0) p.bias_partials[index] = bias_acc[mi / 2].values[mi % 2 * 2];
      X* out = partials + index * p.seqlen_in + first;
      const int num_valid = p.seqlen_in - first, num_unmasked = p.is_causal ? row + 1 - first : num_valid;
#pragma unroll
      for (int ni = 0; ni < 2 * kMmaN; ++ni) {
        const int col = ni / 2 * 8 + ni % 2;
        const float value = acc[mi / 2][ni / 2].values[mi % 2 * 2 + ni % 2];
        if (col < num_valid) out[col] = X(col < num_unmasked ? value : 0.f);
      }
    }
  };
  p.num_splits > 1 ? store(static_cast<float*>(p.partials)) : store(static_cast<T*>(p.partials));
}

// A block reduces a whole diagonal of tiles, since equal offsets in them map to the same entry of the vector.
// So do a warp's fragments along a diagonal, which share an accumulator: 14 instead of 32.
template <typename T>
__global__ void __launch_bounds__(kGradThreads, 3) toeplitz_weight_grad_kernel(const WeightGradParams p) {
  auto& smem = get_shared_storage<WeightGradStorage<T>>();
  const unsigned split_head = blockIdx.x / p.num_diagonals();
  const int index = blockIdx.x % p.num_diagonals();  // the longest first
  const int distance = p.is_causal ? index : (index + 1) / 2;
  const int diagonal = p.is_causal || index % 2 ? -distance : distance;

  constexpr int kSubdiagonals = 2 * (kMmaM - 1), kDiagonals = kSubdiagonals + kMmaN;
  Accumulator acc[kDiagonals] = {};
  run_grad_mainloop(p, smem, split_head, max(-diagonal, 0) * kGradBlockM, max(diagonal, 0) * kGradBlockM,
                    p.num_m_tiles() - distance, true, [&](int m, const FragmentA& a, const FragmentsB* b) {
#pragma unroll
                      for (int n = 0; n < kMmaN; ++n)
                        mma<T>(acc[kSubdiagonals + n - 2 * m], a, b[n / 2].halves[n % 2]);
                    });

  // An accumulator's lower half covers the same diagonals as its left neighbour's upper half. Adding them
  // gives a strip of 8 rows for each warp, with the warp's diagonal d at (row, 56 + d + row).
#pragma unroll
  for (int i = 0; i <= kDiagonals; ++i) {
    const Accumulator upper = i > 0 ? acc[i - 1] : Accumulator{};
    const Accumulator lower = i < kDiagonals ? acc[i] : Accumulator{};
    store_shared(&smem.strips[get_warp_idx()][get_acc_row(0)][i * 8 + get_acc_col(0)],
                 float2{upper.values[0] + lower.values[2], upper.values[1] + lower.values[3]});
  }
  sync_block();

  // Neighbouring blocks share diagonals, so those below and above a tile's main one go to two planes.
  static_assert(kGradThreads == kGradBlockM);
  const int length = p.num_m_tiles() * kGradBlockM;
  for (int plane = 0; plane < 2; ++plane) {
    const int in_tile = (plane - 1) * kGradBlockM + int(threadIdx.x);
    const int offset = diagonal * kGradBlockM + in_tile;
    float sum = 0.f;
    for (int warp = 0; warp < kGradThreads / kWarpSize; ++warp) {
#pragma unroll
      for (int row = 0; row < 8; ++row) {
        const int col = kGradWarpM - 8 + in_tile + get_warp_off_m(warp) - get_warp_off_n(warp) + row;
        const float partial = load_shared<float>(&smem.strips[warp][row][min(max(col, 0), kStripWidth - 1)]);
        if (col >= 0 && col < kStripWidth) sum += partial;
      }
    }
    const int64_t vector = int64_t(split_head / p.heads.num_heads + plane) * p.heads.num_heads + split_head;
    float* out = static_cast<float*>(p.partials) + vector * 2 * length;
    if (!p.is_causal || offset <= 0) out[length + offset] = sum;
  }
}

constexpr int kBiasWarps = 8;

// For a bias whose weight is Toeplitz or frozen. A warp sums one head of one token.
template <typename T>
__global__ void __launch_bounds__(kBiasWarps* kWarpSize) token_bias_grad_kernel(const BiasGradParams p) {
  const int64_t index = int64_t(blockIdx.x) * kBiasWarps + get_warp_idx(), row = index / p.heads.num_heads;
  if (index >= p.num_sums()) return;
  const int head_dim = p.heads.padded_dim(), first_col = index % p.heads.num_heads * head_dim;
  const T* first = p.grad.at<T>(row / p.seqlen, row % p.seqlen, first_col);
  float sum = 0.f;
#pragma unroll 4
  for (int col = get_lane_idx() * kChunkSize; col < head_dim; col += kWarpSize * kChunkSize) {
    const Chunk<T> chunk = *reinterpret_cast<const Chunk<T>*>(first + col);
    for (const float value : chunk.to_float().values) sum += value;
  }
  sum = warp_reduce_sum(sum);
  if (get_lane_idx() == 0) p.partials[index] = sum;
}

void token_weight_grad(const WeightGradParams& params, LaunchContext ctx) {
  const int64_t num_split_heads = int64_t(params.num_splits) * params.heads.num_heads;
  const int64_t num_blocks =
      num_split_heads * (params.is_toeplitz ? params.num_diagonals() : params.num_dense_tiles());
  dispatch_16bit_dtype(params.dtype, [&]<typename T>(T) {
    const auto kernel = params.is_toeplitz ? toeplitz_weight_grad_kernel<T> : dense_weight_grad_kernel<T>;
    launch<WeightGradStorage<T>>(kernel, num_blocks, kGradThreads, ctx, params);
  });
}

void token_bias_grad(const BiasGradParams& params, LaunchContext ctx) {
  dispatch_16bit_dtype(params.dtype, [&]<typename T>(T) {
    launch(token_bias_grad_kernel<T>, cdiv(params.num_sums(), kBiasWarps), kBiasWarps * kWarpSize, ctx,
           params);
  });
}

}  // namespace sublayers
