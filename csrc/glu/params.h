// The launchers of the gated feed-forward, and their parameters. _ops/glu/cuda_params.py mirrors them.
#pragma once

#include "../common/params.h"

namespace sublayers {

template <typename T, int kSize>
struct Pack;

// Row-major, with a column stride of 1.
struct Matrix {
  void* data;  // null if the matrix is absent
  int64_t stride;
  SUBLAYERS_FIELDS(data, stride)

  template <typename T>
  SUBLAYERS_DEVICE T* at(int64_t row, int64_t col) const {
    return static_cast<T*>(data) + row * stride + col;
  }

  template <typename T, int kPackSize>
  SUBLAYERS_DEVICE Pack<T, kPackSize>& pack(int64_t row, int64_t col) const {
    return *reinterpret_cast<Pack<T, kPackSize>*>(at<T>(row, col));
  }
};

// act(min(gate_scale * gate, limit)) * (clamp(up, -limit, limit) + up_offset)
struct Gating {
  Activation activation;
  float limit, up_offset, gate_scale;  // `limit` is infinite if there is no clamp
  bool zero_grad_at_limit;             // whether a value equal to `limit` has zero gradient
  SUBLAYERS_FIELDS(activation, limit, up_offset, gate_scale, zero_grad_at_limit)
};

struct GluParams {
  Matrix grad, gate, up;               // a null `grad` means the forward pass
  Matrix grad_gate, grad_up, postact;  // null outputs are skipped; `postact` may alias `grad`
  int64_t packs_per_row, num_packs;    // the launcher sets these
  Gating gating;
  Dropout dropout;
  int64_t num_rows, num_cols;
  DType dtype;
  SUBLAYERS_FIELDS(grad, gate, up, grad_gate, grad_up, postact, gating, dropout, num_rows, num_cols, dtype)
};

void glu(const GluParams& params, LaunchContext ctx);

struct DecodeParams {
  Matrix x, w_gate, w_up, b_gate, b_up;  // the biases are [hidden_size, 1]
  Matrix gate, up, postact;              // the first two are null when nothing is saved
  int num_tokens, hidden_size, width;
  Gating gating;
  Dropout dropout;
  DType dtype;
  SUBLAYERS_FIELDS(x, w_gate, w_up, b_gate, b_up, gate, up, postact, num_tokens, hidden_size, width, gating,
                   dropout, dtype)
};

void glu_ffn_decode(const DecodeParams& params, LaunchContext ctx);

}  // namespace sublayers
