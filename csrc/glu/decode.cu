// The gate and up projections for decoding, fused with the gate, in one pass over the weights:
//
//   gate = x w_gate^T + b_gate,  up = x w_up^T + b_up,  postact = dropout(act(gate) * up)
//
// `x` is [num_tokens <= 16, width] and the weights are [hidden_size, width]. The weights are the A operand: a
// block computes kBlockM hidden features, and its warps split K. Forward saves `gate` and `up`.
#include "../common/dropout.cuh"
#include "../common/launch.cuh"
#include "../common/tile.cuh"
#include "gating.cuh"
#include "params.h"

namespace sublayers {

constexpr int kBlockM = 16, kBlockN = 16;
constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;
// A block has 32 KB of weights in flight, in contiguous 512-byte rows. A third of an H100's SMs then hide the
// memory latency, so the last wave of blocks still reads at full bandwidth.
constexpr int kBlockK = 256, kStages = 3;

template <typename T>
union DecodeStorage {
  struct {
    SharedTile<T, kBlockM, kBlockK> weights[2];
    SharedTile<T, kBlockN, kBlockK> x;
  } stages[kStages];
  float2 partials[kWarps][8][kWarpSize];  // (gate, up) for each accumulator element of each lane
};

template <typename T>
__global__ void __launch_bounds__(kThreads) glu_ffn_decode_kernel(const DecodeParams p) {
  auto& smem = get_shared_storage<DecodeStorage<T>>();
  const int off_m = blockIdx.x * kBlockM, valid_m = p.hidden_size - off_m, warp = get_warp_idx();

  Accumulator acc[2][2] = {};  // [gate or up][first or last 8 tokens]
  run_pipeline<kStages>(
      (p.width + kBlockK - 1) / kBlockK,
      [&](int step, int stage) {
        const int k = step * kBlockK;
        const auto copy = [&](auto& tile, const Matrix& matrix, int first_row, int num_rows) {
          cp_async_tile<kThreads>(tile, matrix.at<T>(first_row, k), matrix.stride, num_rows, p.width - k);
        };
        copy(smem.stages[stage].weights[0], p.w_gate, off_m, valid_m);
        copy(smem.stages[stage].weights[1], p.w_up, off_m, valid_m);
        copy(smem.stages[stage].x, p.x, 0, p.num_tokens);
      },
      [&](int, int stage) {
        constexpr int kWarpK = kBlockK / kWarps;
#pragma unroll
        for (int k = 0; k < kWarpK; k += 16) {
          const FragmentsB x = load_b(smem.stages[stage].x, 0, warp * kWarpK + k);
#pragma unroll
          for (int proj = 0; proj < 2; ++proj) {
            const FragmentA weights = load_a(smem.stages[stage].weights[proj], 0, warp * kWarpK + k);
            mma<T>(acc[proj][0], weights, x.halves[0]);
            mma<T>(acc[proj][1], weights, x.halves[1]);
          }
        }
      });

#pragma unroll
  for (int i = 0; i < 8; ++i) {
    store_shared(&smem.partials[warp][i][get_lane_idx()],
                 float2{acc[0][i / 4].values[i % 4], acc[1][i / 4].values[i % 4]});
  }
  sync_block();

  for (int i = warp; i < 8; i += kWarps) {
    float gate = 0.f, up = 0.f;
#pragma unroll
    for (int split = 0; split < kWarps; ++split) {
      const float2 sum = load_shared<float2>(&smem.partials[split][i][get_lane_idx()]);
      gate += sum.x;
      up += sum.y;
    }
    const int row = off_m + get_acc_row(i % 4), token = i / 4 * 8 + get_acc_col(i % 4);
    if (row >= p.hidden_size || token >= p.num_tokens) continue;

    // `postact` is computed from the rounded pre-activations, so that backward recomputes it bitwise.
    const auto store_preact = [&](float sum, const Matrix& bias, const Matrix& saved) {
      const T rounded = T(bias.data ? sum + float(*bias.at<T>(row, 0)) : sum);
      if (saved.data) *saved.at<T>(token, row) = rounded;
      return rounded;
    };
    const T gate_preact = store_preact(gate, p.b_gate, p.gate), up_preact = store_preact(up, p.b_up, p.up);
    float postact = 0.f;
    dispatch_activation(p.gating.activation, [&](auto activation) {
      postact = apply_gate<decltype(activation)::value>(p.gating, gate_preact, up_preact).postact;
    });
    if (p.dropout.seed) postact *= get_dropout_scale(p.dropout, *p.dropout.seed, token, row);
    *p.postact.at<T>(token, row) = T(postact);
  }
}

void glu_ffn_decode(const DecodeParams& params, LaunchContext ctx) {
  dispatch_16bit_dtype(params.dtype, [&]<typename T>(T) {
    launch<DecodeStorage<T>>(glu_ffn_decode_kernel<T>, cdiv(int64_t(params.hidden_size), kBlockM), kThreads,
                             ctx, params);
  });
}

}  // namespace sublayers
