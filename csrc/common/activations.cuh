// The activations of _ops/common/activations.py, each with its derivative `dact`.
#pragma once

#include <type_traits>

#include "params.h"
#include "ptx.cuh"

namespace sublayers {

struct ActivationResult {
  float value;
  float dact;
};

SUBLAYERS_DEVICE float fast_exp(float x) { return fast_exp2(1.44269504f * x); }

SUBLAYERS_DEVICE float sigmoid(float x) { return fast_reciprocal(1.f + fast_exp(-x)); }

template <Activation kActivation>
SUBLAYERS_DEVICE ActivationResult activate(float x) {
  if constexpr (kActivation == Activation::kSilu) {
    const float s = sigmoid(x);
    return {x * s, s + x * s * (1.f - s)};
  } else if constexpr (kActivation == Activation::kGelu) {
    const float cdf = 0.5f + 0.5f * erff(0.70710678f * x);
    return {x * cdf, cdf + 0.39894228f * x * fast_exp(-0.5f * x * x)};
  } else if constexpr (kActivation == Activation::kGeluTanh) {
    // (1 + tanh(u)) / 2 = sigmoid(2u), with 2u = sqrt(8 / pi) * (x + 0.044715 x^3)
    const float exp_neg = fast_exp(-x * (1.59576912f + 0.0713548163f * x * x));
    const float s = fast_reciprocal(1.f + exp_neg);
    // The cubic would magnify the cancellation in 1 - s.
    const float complement = x > 0.f ? exp_neg * s : 1.f - s;
    return {x * s, s + x * s * complement * (1.59576912f + 0.214064449f * x * x)};
  } else if constexpr (kActivation == Activation::kRelu) {
    return {x <= 0.f ? 0.f : x, x <= 0.f ? 0.f : 1.f};  // unlike fmaxf, this propagates NaN
  } else if constexpr (kActivation == Activation::kSigmoid) {
    const float s = sigmoid(x);
    return {s, s * (1.f - s)};
  } else if constexpr (kActivation == Activation::kQuickGelu) {
    const float s = sigmoid(1.702f * x);
    return {x * s, s + 1.702f * x * s * (1.f - s)};
  } else if constexpr (kActivation == Activation::kRelu2) {
    const float positive = x <= 0.f ? 0.f : x;
    return {positive * positive, 2.f * positive};
  } else {
    return {x, 1.f};
  }
}

// Calls `function` with the activation as a compile-time constant. One uniform branch around a kernel's
// arithmetic is a few instructions, and a kernel for each activation would be eight times the binary.
template <typename Function>
SUBLAYERS_DEVICE void dispatch_activation(Activation activation, Function function) {
  using enum Activation;
  switch (activation) {
    case kSilu:
      return function(std::integral_constant<Activation, kSilu>{});
    case kGelu:
      return function(std::integral_constant<Activation, kGelu>{});
    case kGeluTanh:
      return function(std::integral_constant<Activation, kGeluTanh>{});
    case kRelu:
      return function(std::integral_constant<Activation, kRelu>{});
    case kSigmoid:
      return function(std::integral_constant<Activation, kSigmoid>{});
    case kIdentity:
      return function(std::integral_constant<Activation, kIdentity>{});
    case kQuickGelu:
      return function(std::integral_constant<Activation, kQuickGelu>{});
    case kRelu2:
      return function(std::integral_constant<Activation, kRelu2>{});
  }
}

}  // namespace sublayers
