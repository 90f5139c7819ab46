// The elementwise gate: postact = dropout(act(gate) * up), on [num_rows, num_cols] with contiguous rows.
//
// The matrices are divided into packs of kPackSize columns in row-major order. A block processes consecutive
// packs. Backward reads the saved `gate` and `up`, and can recompute `postact` in the same pass.
#include <cstdint>

#include "../common/dropout.cuh"
#include "../common/element.cuh"
#include "../common/launch.cuh"
#include "gating.cuh"
#include "params.h"

namespace sublayers {

constexpr int kGluThreads = 256;

// A thread loads more packs when they are small, so that it has enough bytes in flight at any alignment.
template <typename T, int kPackSize>
constexpr int kGluPacksPerThread = sizeof(T) * kPackSize == 16  ? 1
                                   : sizeof(T) * kPackSize == 8 ? 2
                                                                : 4;

template <typename T, int kPackSize, bool kBackward>
__global__ void __launch_bounds__(kGluThreads) glu_kernel(const GluParams p) {
  constexpr int kPacks = kGluPacksPerThread<T, kPackSize>;
  const int64_t first = int64_t(blockIdx.x) * (kGluThreads * kPacks) + threadIdx.x;

  // All loads come before any arithmetic, and before the store that may overwrite `grad`.
  int64_t rows[kPacks], cols[kPacks];
  Pack<T, kPackSize> grads[kPacks], gates[kPacks], ups[kPacks];
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    const int64_t pack = first + i * kGluThreads;
    if (pack >= p.num_packs) break;
    rows[i] = uint64_t(pack) / uint64_t(p.packs_per_row);
    cols[i] = (pack - rows[i] * p.packs_per_row) * kPackSize;
    gates[i] = p.gate.pack<T, kPackSize>(rows[i], cols[i]);
    ups[i] = p.up.pack<T, kPackSize>(rows[i], cols[i]);
    if constexpr (kBackward) grads[i] = p.grad.pack<T, kPackSize>(rows[i], cols[i]);
  }

#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    if (first + i * kGluThreads >= p.num_packs) break;
    GateResult results[kPackSize];
    dispatch_activation(p.gating.activation, [&](auto activation) {
#pragma unroll
      for (int j = 0; j < kPackSize; ++j) {
        results[j] = apply_gate<decltype(activation)::value>(p.gating, gates[i].values[j], ups[i].values[j]);
      }
    });
    if (p.dropout.seed) {
      const uint64_t seed = *p.dropout.seed;
#pragma unroll
      for (int j = 0; j < kPackSize; ++j) {
        const float scale = get_dropout_scale(p.dropout, seed, uint32_t(rows[i]), uint32_t(cols[i] + j));
        results[j] = {results[j].postact * scale, results[j].dout_dgate * scale, results[j].dout_dup * scale};
      }
    }

    const auto store = [&](const Matrix& matrix, auto element) {
      if (!matrix.data) return;
      Pack<T, kPackSize> pack;
#pragma unroll
      for (int j = 0; j < kPackSize; ++j) pack.values[j] = T(element(j));
      matrix.pack<T, kPackSize>(rows[i], cols[i]) = pack;
    };
    if constexpr (kBackward) {
      store(p.grad_gate, [&](int j) { return float(grads[i].values[j]) * results[j].dout_dgate; });
      store(p.grad_up, [&](int j) { return float(grads[i].values[j]) * results[j].dout_dup; });
    }
    store(p.postact, [&](int j) { return results[j].postact; });
  }
}

namespace {

// Selects the largest vector size that every matrix allows. `alignment` is the bitwise OR of all addresses,
// strides and lengths in bytes, so its lowest set bit is their common alignment.
template <typename T, int kPackSize = 16 / sizeof(T)>
void launch_glu(GluParams params, uint64_t alignment, LaunchContext ctx) {
  if constexpr (kPackSize > 1) {
    if (alignment % (sizeof(T) * kPackSize) != 0) return launch_glu<T, kPackSize / 2>(params, alignment, ctx);
  }
  params.packs_per_row = params.num_cols / kPackSize;
  params.num_packs = params.num_rows * params.packs_per_row;
  launch(params.grad.data ? glu_kernel<T, kPackSize, true> : glu_kernel<T, kPackSize, false>,
         cdiv(params.num_packs, kGluThreads * kGluPacksPerThread<T, kPackSize>), kGluThreads, ctx, params);
}

}  // namespace

void glu(const GluParams& params, LaunchContext ctx) {
  GluParams p = params;
  const Matrix matrices[] = {p.grad, p.gate, p.up, p.grad_gate, p.grad_up, p.postact};
  bool is_contiguous = true;
  for (const Matrix& matrix : matrices) is_contiguous &= !matrix.data || matrix.stride == p.num_cols;
  // Only dropout needs coordinates, and the flattened matrix is often aligned when its rows are not.
  if (is_contiguous && !p.dropout.seed) {
    p.num_cols *= p.num_rows;
    p.num_rows = 1;
  }
  uint64_t addresses = 0, lengths = p.num_cols;
  for (const Matrix& matrix : matrices) {
    addresses |= uintptr_t(matrix.data);
    if (p.num_rows > 1) lengths |= matrix.stride;
  }
  dispatch_dtype(p.dtype, [&]<typename T>(T) { launch_glu<T>(p, addresses | lengths * sizeof(T), ctx); });
}

}  // namespace sublayers
