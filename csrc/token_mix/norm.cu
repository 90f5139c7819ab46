// LayerNorm over channels, forward and backward, after an activation and a mask:
//
//   out = mask((act(x) - mean) * rstd * weight + bias)
//
// A block processes a few tokens, and a thread one chunk of each. A row longer than the block has n segments,
// and step s of -(n - 1) ... n - 1 loads segment |s|. Steps s <= 0 reduce the row and steps s >= 0 write it,
// so a row of one segment is read once. Without a norm, the kernels apply only the activation and the mask. X
// is T, or float for a residual stream, which has no activation.
#include "../common/launch.cuh"
#include "chunk.cuh"

namespace sublayers {

SUBLAYERS_DEVICE int count_segments(const Source& source) {
  return cdiv<unsigned>(source.num_channels, blockDim.x * kChunkSize);
}

template <int kRows>
struct RowGroup {
  int batch_idx, token;
  int64_t index;  // into the flattened [batch, tokens]
  bool in_bounds[kRows], is_unmasked[kRows];

  SUBLAYERS_DEVICE RowGroup(const Source& source, unsigned group) {
    const unsigned groups_per_sequence = cdiv(source.seqlen, kRows);
    batch_idx = group / groups_per_sequence;
    token = group % groups_per_sequence * kRows;
    index = int64_t(batch_idx) * source.seqlen + token;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      in_bounds[row] = token + row < source.seqlen;
      is_unmasked[row] = in_bounds[row] && (!source.mask || source.mask[index + row]);
    }
  }

  // Masked rows are never read, so their values cannot affect the result.
  template <typename X>
  SUBLAYERS_DEVICE void load(Chunk<X> (&chunks)[kRows], const TensorRef& tensor, int col,
                             bool is_valid) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      chunks[row] = tensor.load<X>(batch_idx, token + row, col, is_valid && is_unmasked[row]);
    }
  }

  // Scalar loads, because a saved-tensor hook may return the statistics at any alignment.
  SUBLAYERS_DEVICE void load(float2 (&stats)[kRows], const Norm& norm, bool is_valid) const {
    const float* first = reinterpret_cast<const float*>(norm.stats);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const int64_t i = 2 * (index + row);
      stats[row] = is_valid && in_bounds[row] ? float2{first[i], first[i + 1]} : float2{};
    }
  }
};

SUBLAYERS_DEVICE int get_segment_col(int step) {
  return (max(step, -step) * blockDim.x + threadIdx.x) * kChunkSize;
}

template <typename X>
SUBLAYERS_HOST_DEVICE constexpr Activation select_activation(Activation activation) {
  return std::is_same_v<X, float> ? Activation::kIdentity : activation;
}

struct NormStorage {
  float4 sums[kMaxNormThreads / kWarpSize];
};

SUBLAYERS_DEVICE void block_reduce_sum(float (&values)[4]) {
  auto& smem = get_shared_storage<NormStorage>();
  const float4 warp_sums = {warp_reduce_sum(values[0]), warp_reduce_sum(values[1]),
                            warp_reduce_sum(values[2]), warp_reduce_sum(values[3])};
  if (get_lane_idx() == 0) store_shared(&smem.sums[get_warp_idx()], warp_sums);
  sync_block();
  for (float& value : values) value = 0.f;
#pragma unroll 1
  for (unsigned warp = 0; warp < blockDim.x / kWarpSize; ++warp) {
    const float4 partial = load_shared<float4>(&smem.sums[warp]);
    values[0] += partial.x;
    values[1] += partial.y;
    values[2] += partial.z;
    values[3] += partial.w;
  }
  sync_block();
}

// A thread's moments of each row, shifted by one of its values to avoid cancellation when the mean is large.
struct Moments {
  int count = 0;
  float pivots[kNormRows] = {}, shifted_sums[kNormRows] = {}, shifted_squares[kNormRows] = {};

  SUBLAYERS_DEVICE void add(const FloatChunk (&values)[kNormRows], int num_valid) {
#pragma unroll
    for (int row = 0; row < kNormRows; ++row) {
      if (count == 0) pivots[row] = values[row][0];
#pragma unroll
      for (int i = 0; i < kChunkSize; ++i) {
        const float shifted = i < num_valid ? values[row][i] - pivots[row] : 0.f;
        shifted_sums[row] += shifted;
        shifted_squares[row] += shifted * shifted;
      }
    }
    count += num_valid;
  }

  SUBLAYERS_DEVICE void finalize(float2 (&stats)[kNormRows], int num_channels, float eps) const {
    float sums[kNormRows];
#pragma unroll
    for (int row = 0; row < kNormRows; ++row) sums[row] = count * pivots[row] + shifted_sums[row];
    block_reduce_sum(sums);
#pragma unroll
    for (int row = 0; row < kNormRows; ++row) {
      stats[row].x = sums[row] / num_channels;
      const float mean_shift = stats[row].x - pivots[row];
      sums[row] = shifted_squares[row] + mean_shift * (count * mean_shift - 2.f * shifted_sums[row]);
    }
    block_reduce_sum(sums);
    const float inv_channels = fast_reciprocal(num_channels);
#pragma unroll
    for (int row = 0; row < kNormRows; ++row) stats[row].y = fast_rsqrt(sums[row] * inv_channels + eps);
  }
};

template <typename T, typename X>
__global__ void __launch_bounds__(kMaxNormThreads) token_norm_kernel(const NormParams p) {
  const Source& source = p.source;
  const RowGroup<kNormRows> rows(source, blockIdx.x);
  float2 stats[kNormRows];
  rows.load(stats, source.norm, source.norm.stats && !p.computes_stats);
  Moments moments;
#pragma unroll 1
  for (int step = p.computes_stats ? 1 - count_segments(source) : 0;
       step < (p.out.data ? count_segments(source) : 1); ++step) {
    const int col = get_segment_col(step), num_valid = min(max(source.num_channels - col, 0), kChunkSize);
    Chunk<X> chunks[kNormRows];
    rows.load(chunks, source.x, col, num_valid);
    FloatChunk values[kNormRows];
#pragma unroll
    for (int row = 0; row < kNormRows; ++row) {
      values[row] = chunks[row].to_float();
      activate_chunk(select_activation<X>(source.activation), values[row]);
    }

    if (p.computes_stats && step <= 0) moments.add(values, num_valid);
    if (p.computes_stats && step == 0) {
      moments.finalize(stats, source.num_channels, p.eps);
#pragma unroll
      for (int row = 0; row < kNormRows; ++row) {
        if (threadIdx.x != 0 || !rows.in_bounds[row]) break;
        source.norm.stats[rows.index + row] = rows.is_unmasked[row] ? stats[row] : float2{};
      }
    }
    if (step < 0 || !p.out.data || !num_valid) continue;

    const FloatChunk weight = load_parameter<T>(source.norm.weight, col, true);
    const FloatChunk bias = load_parameter<T>(source.norm.bias, col, true);
#pragma unroll
    for (int row = 0; row < kNormRows; ++row) {
      if (!rows.in_bounds[row]) break;
      if (source.norm.stats) values[row] = normalize_chunk(values[row], stats[row], weight, bias);
      p.out.store<T>(rows.batch_idx, rows.token + row, col,
                     rows.is_unmasked[row] ? values[row] : FloatChunk{});
    }
  }
}

// With x_hat = (act(x) - mean) * rstd and g = grad * weight:
//
//   grad_x = act'(x) * rstd * (g - mean(g) - x_hat * mean(g * x_hat)) + residual
//
// In a grid-stride loop over the tokens, each block accumulates partials of the parameters' gradients.
template <typename T, typename X>
__global__ void __launch_bounds__(kMaxNormThreads) token_norm_backward_kernel(const NormBackwardParams p) {
  const Source& source = p.source;
  constexpr int kRows = kNormBackwardRows;
  const int num_segments = count_segments(source);
  const unsigned num_groups = source.num_row_groups(kRows);
  const bool needs_means = source.norm.stats && p.grad_x.data;
  const float inv_channels = fast_reciprocal(source.num_channels);
  FloatChunk dw_acc = {}, db_acc = {};
#pragma unroll 1
  for (unsigned group = blockIdx.x; group < num_groups; group += gridDim.x) {
    const RowGroup<kRows> rows(source, group);
    float2 stats[kRows];
    rows.load(stats, source.norm, source.norm.stats);
    float row_means[2 * kRows] = {};  // of g, then of g * x_hat
#pragma unroll 1
    for (int step = needs_means ? 1 - num_segments : 0; step < num_segments; ++step) {
      const int col = get_segment_col(step);
      const bool is_valid = col < source.num_channels;
      Chunk<T> grad[kRows];
      Chunk<X> x[kRows], residual[kRows];
      rows.load(grad, p.grad, col, is_valid);
      rows.load(x, source.x, col, is_valid);
      rows.load(residual, p.residual, col, is_valid && step >= 0);
      const FloatChunk weight = load_parameter<T>(source.norm.weight, col, is_valid);
      if (num_segments > 1) {  // registers hold one segment's partials; the others are in global memory
        const bool has_partials = is_valid && step >= 0 && group != blockIdx.x;
        dw_acc = p.partials.load<float>(blockIdx.x, 0, col, has_partials).to_float();
        db_acc = p.partials.load<float>(blockIdx.x, 1, col, has_partials).to_float();
      }

      FloatChunk g[kRows], x_hat[kRows], dact[kRows];
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        g[row] = grad[row].to_float();
        x_hat[row] = x[row].to_float();
        dact[row] = activate_chunk(select_activation<X>(source.activation), x_hat[row]);
        if (!source.norm.stats) continue;
        float sum = 0.f, x_hat_sum = 0.f;
#pragma unroll
        for (int i = 0; i < kChunkSize; ++i) {
          x_hat[row][i] = (x_hat[row][i] - stats[row].x) * stats[row].y;
          dw_acc[i] += g[row][i] * x_hat[row][i];
          db_acc[i] += g[row][i];
          g[row][i] *= weight[i];
          sum += g[row][i];
          x_hat_sum += g[row][i] * x_hat[row][i];
        }
        if (step > 0) continue;
        row_means[row] += sum * inv_channels;
        row_means[kRows + row] += x_hat_sum * inv_channels;
      }
      if (needs_means && step == 0) block_reduce_sum(row_means);
      if (step < 0 || !is_valid) continue;

      if (p.partials.data && (num_segments > 1 || group + gridDim.x >= num_groups)) {
        p.partials.store<float>(blockIdx.x, 0, col, dw_acc);
        p.partials.store<float>(blockIdx.x, 1, col, db_acc);
      }
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        if (!p.grad_x.data || !rows.in_bounds[row]) break;
        if (source.norm.stats) {
          g[row] = tabulate([&](int i) {
            return stats[row].y * (g[row][i] - row_means[row] - x_hat[row][i] * row_means[kRows + row]);
          });
        }
        const FloatChunk grad_residual = residual[row].to_float();
        p.grad_x.store<X>(rows.batch_idx, rows.token + row, col,
                          tabulate([&](int i) { return g[row][i] * dact[row][i] + grad_residual[i]; }));
      }
    }
  }
}

void token_norm(const NormParams& params, LaunchContext ctx) {
  dispatch_16bit_dtype(params.dtype, [&]<typename T>(T) {
    const auto kernel = params.source.x.is_fp32 ? token_norm_kernel<T, float> : token_norm_kernel<T, T>;
    launch<NormStorage>(kernel, params.source.num_row_groups(kNormRows), params.num_threads, ctx, params);
  });
}

void token_norm_backward(const NormBackwardParams& params, LaunchContext ctx) {
  dispatch_16bit_dtype(params.dtype, [&]<typename T>(T) {
    const auto kernel =
        params.source.x.is_fp32 ? token_norm_backward_kernel<T, float> : token_norm_backward_kernel<T, T>;
    launch<NormStorage>(kernel, params.num_blocks, params.num_threads, ctx, params);
  });
}

}  // namespace sublayers
