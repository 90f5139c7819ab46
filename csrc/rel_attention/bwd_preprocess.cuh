// Packs backward's inputs for each query tile: q with either bias, the output's gradient, `lse` and `delta`.
#pragma once

#include "scores.cuh"

namespace sublayers {

constexpr int kBlockM = kLoopTile, kBwdWarps = 8;
constexpr int kBwdThreads = kBwdWarps * kWarpSize;
constexpr int kContentRows = 0, kPositionRows = kBlockM, kGradRows = 2 * kBlockM, kPackedRows = 3 * kBlockM;

// A warp processes one query. The output's rounding error in `delta = grad . output` would reach the gradient
// of q multiplied by the mean key, so `out_lo` is added back.
template <typename T, int kHeadDim, bool kExtended>
__global__ void __launch_bounds__(kBwdThreads) rel_attention_bwd_preprocess_kernel(const BwdParams p) {
  const Attention& a = p.attention;
  const unsigned num_tiles = count_tiles<kExtended>(a, a.masks.query_length, kBlockM);
  const unsigned tile = blockIdx.x / (kBlockM / kBwdWarps);
  const int row = blockIdx.x % (kBlockM / kBwdWarps) * kBwdWarps + get_warp_idx();
  const SeqlenInfo seq = find_sequence<kExtended, kBlockM>(a, a.get_head(tile / num_tiles), tile % num_tiles);
  const int query = seq.tile * kBlockM + row;
  const HeadIndex head = seq.head;
  const bool in_bounds = query < seq.masks.query_length;
  // An infinite lse gives zero probabilities. The inputs of such a row are zeroed, since they may hold NaN.
  const float lse = in_bounds ? *p.lse.at<float>(head, query) : INFINITY;
  const int head_size = lse == INFINITY ? 0 : a.head_size, value_size = lse == INFINITY ? 0 : a.value_size;

  auto* packed = static_cast<uint32_t (*)[kHeadDim / 2]>(p.packed) + int64_t(tile) * kPackedRows + row;
  float delta = 0.f;
#pragma unroll
  for (int first = 0; first < kHeadDim / 2; first += kWarpSize) {
    const int pair = first + get_lane_idx();
    const auto load = [&](const Tensor4& tensor, int size) {
      return load_pair<T>(tensor, head, query, 2 * pair, size);
    };
    const float2 q = load(a.q, head_size), grad = load(p.grad, value_size);
    const float2 content_bias = load(a.content_bias, head_size),
                 position_bias = load(a.position_bias, head_size);
    const float2 output = load(p.output, value_size), out_lo = load(p.out_lo, value_size);
    packed[kContentRows][pair] = scale_query_pair<T>(q, content_bias, a.scale);
    packed[kPositionRows][pair] = scale_query_pair<T>(q, position_bias, a.scale);
    packed[kGradRows][pair] = pack_pair<T>(grad.x, grad.y);
    delta += grad.x * (output.x + out_lo.x) + grad.y * (output.y + out_lo.y);
  }
#pragma unroll
  for (int bit = 1; bit < kWarpSize; bit *= 2) delta += shuffle_xor(delta, bit);
  if (get_lane_idx() == 0) p.row_stats[int64_t(tile) * kBlockM + row] = {lse, delta};
}

}  // namespace sublayers
