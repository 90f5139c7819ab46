// The gate's arithmetic, as in triton_kernels/activations.py.
#pragma once

#include "../common/activations.cuh"
#include "params.h"

namespace sublayers {

struct GateResult {
  float postact, dout_dgate, dout_dup;
};

// As in PyTorch, the limit is rounded to T.
template <Activation kActivation, typename T>
SUBLAYERS_DEVICE GateResult apply_gate(const Gating& gating, T gate_preact, T up_preact) {
  const float limit = float(T(gating.limit));
  const float gate = gating.gate_scale * float(gate_preact), up = float(up_preact);
  const auto is_clamped = [&](float value) {
    return gating.zero_grad_at_limit ? value >= limit : value > limit;
  };
  const bool is_gate_clamped = is_clamped(gate), is_up_clamped = is_clamped(fabsf(up));
  const ActivationResult act = activate<kActivation>(is_gate_clamped ? limit : gate);
  const float linear = (is_up_clamped ? copysignf(limit, up) : up) + gating.up_offset;
  return {act.value * linear, is_gate_clamped ? 0.f : gating.gate_scale * act.dact * linear,
          is_up_clamped ? 0.f : act.value};
}

}  // namespace sublayers
