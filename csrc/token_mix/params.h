// The launchers of token mixing, and their parameters. _ops/token_mix/cuda_params.py mirrors them.
#pragma once

#include "../common/params.h"

namespace sublayers {

// Tile sizes. backend_cuda.py uses the same values to size packed weights, partial sums and grids.
constexpr int kBlockM = 128, kBlockN = 128, kBlockK = 32;
constexpr int kGradBlockM = 128, kGradBlockK = 32;  // the weight gradient's tiles are square
constexpr int kMaxNormThreads = 512;
constexpr int kNormRows = 4, kNormBackwardRows = 2;
constexpr int kMlpBlockN = 64, kMlpBlockK = 16;
constexpr int kReduceThreads = 256, kMaxReduceItems = 6;

struct FloatChunk;
template <typename X>
struct Chunk;

// [batch, tokens, columns]. The columns are the channels, with each head zero-padded to a multiple of
// kChunkSize. Every chunk is 16-byte aligned.
struct TensorRef {
  void* data;  // null for an absent tensor
  int64_t batch_stride, token_stride;
  bool is_fp32;  // autocast leaves the residual stream and the norm's parameters in float32
  SUBLAYERS_FIELDS(data, batch_stride, token_stride, is_fp32)

  template <typename X>
  SUBLAYERS_DEVICE X* at(int batch_idx, int token, int col) const {
    return static_cast<X*>(data) + batch_idx * batch_stride + token * token_stride + col;
  }

  // Returns zeros if `data` is null or `is_valid` is false.
  template <typename X>
  SUBLAYERS_DEVICE Chunk<X> load(int batch_idx, int token, int col, bool is_valid) const {
    return data && is_valid ? *reinterpret_cast<Chunk<X>*>(at<X>(batch_idx, token, col)) : Chunk<X>{};
  }

  template <typename X>
  SUBLAYERS_DEVICE void store(int batch_idx, int token, int col, const FloatChunk& values) const {
    *reinterpret_cast<Chunk<X>*>(at<X>(batch_idx, token, col)) = Chunk<X>(values);
  }
};

struct Heads {
  int num_heads, dim;  // `dim` is the number of channels per head
  SUBLAYERS_FIELDS(num_heads, dim)

  SUBLAYERS_HOST_DEVICE int padded_dim() const { return cdiv(dim, kChunkSize) * kChunkSize; }
};

// LayerNorm over channels.
struct Norm {
  float2* stats;  // [batch, tokens]: the mean and 1 / std, both zero for a masked token; null for no norm
  TensorRef weight, bias;
  SUBLAYERS_FIELDS(stats, weight, bias)
};

enum class Triangle : int { kFull, kLower, kUpper };  // the nonzero part of W

struct Layer {
  Chunk<uint16_t>* packed;  // W in the layout of `DenseTile` or `ToeplitzTile`, zero-padded
  const void* bias;         // [heads, seqlen_out], or null
  int seqlen_in;
  bool is_toeplitz;
  Triangle triangle;
  SUBLAYERS_FIELDS(packed, bias, seqlen_in, is_toeplitz, triangle)

  SUBLAYERS_HOST_DEVICE int num_k_tiles() const { return cdiv(seqlen_in, kBlockK); }
};

// The output of one launch: `num_m_tiles` tiles of output tokens, starting at `first_row`.
struct Extent {
  int batch_size, seqlen_out;
  Heads heads;
  int first_row, num_m_tiles;
  SUBLAYERS_FIELDS(batch_size, seqlen_out, heads, first_row, num_m_tiles)

  SUBLAYERS_HOST_DEVICE int num_n_tiles() const { return cdiv(heads.dim, kBlockN); }
  int64_t num_blocks() const { return int64_t(batch_size) * heads.num_heads * num_n_tiles() * num_m_tiles; }
};

// An unpacked weight with arbitrary strides.
struct TokenWeight {
  const uint16_t* data;  // W[0, 0, 0]
  int64_t head_stride, row_stride, col_stride;
  SUBLAYERS_FIELDS(data, head_stride, row_stride, col_stride)

  SUBLAYERS_DEVICE uint32_t load_bits(int64_t head, int i, int j) const {
    return data[head * head_stride + i * row_stride + j * col_stride];
  }
};

struct PackParams {
  TokenWeight weights[2];  // the second may be null
  Layer layers[2];
  Extent extent;
  SUBLAYERS_FIELDS(weights, layers, extent)
};

void pack_token_weight(const PackParams& params, LaunchContext ctx);

struct MatmulParams {
  TensorRef x, residual, y;  // the last two have the same dtype, which may be float32
  Norm norm;                 // only with a dense weight
  Layer layer;
  Extent extent;
  Activation activation;  // this and dropout only without a residual
  Dropout dropout;
  DType dtype;
  SUBLAYERS_FIELDS(x, residual, y, norm, layer, extent, activation, dropout, dtype)
};

void token_matmul(const MatmulParams& params, LaunchContext ctx);

struct MlpParams {
  TensorRef x, y;  // `x` may be float32, and with a residual `y` has its dtype
  Norm norm;
  TokenWeight w1, w2;
  const void *b1, *b2;      // [heads, hidden_size] and [heads, seqlen_out], or null
  Chunk<uint16_t>* packed;  // [heads, num_steps] of `MlpStage<max_tokens>`
  float* padded_b2;         // [heads, max_tokens]
  int batch_size, seqlen_in, hidden_size, seqlen_out, max_tokens;
  Heads heads;
  Activation activation;
  Dropout dropout;
  bool has_residual;
  DType dtype;
  SUBLAYERS_FIELDS(x, y, norm, w1, w2, b1, b2, packed, padded_b2, batch_size, seqlen_in, hidden_size,
                   seqlen_out, max_tokens, heads, activation, dropout, has_residual, dtype)

  SUBLAYERS_HOST_DEVICE int num_steps() const { return cdiv(hidden_size, kMlpBlockK); }
  SUBLAYERS_HOST_DEVICE int num_n_tiles() const { return cdiv(heads.dim, kMlpBlockN); }
};

void pack_token_mlp(const MlpParams& params, LaunchContext ctx);
void token_mlp(const MlpParams& params, LaunchContext ctx);

struct HiddenBackwardParams {
  TensorRef operands[2];           // the normalised x, and the gradient of y
  Layer layers[2];                 // W1 with its bias, and W2^T
  TensorRef grad_preact, postact;  // the second is null unless W2 needs a gradient
  Extent extent;
  Activation activation;
  Dropout dropout;
  DType dtype;
  SUBLAYERS_FIELDS(operands, layers, grad_preact, postact, extent, activation, dropout, dtype)
};

void token_hidden_backward(const HiddenBackwardParams& params, LaunchContext ctx);

struct GateParams {
  TensorRef v, u, extra, grad;  // `grad` is null in the forward pass
  TensorRef out, grad_u;        // `out` is y, or in backward the gradient of `preact`
  Norm norm;
  const bool* mask;  // [batch, tokens], or null
  Layer layer;       // if `packed` is null, `v` already holds W v
  Extent extent;
  Activation input_activation, gate_activation;
  DType dtype;
  SUBLAYERS_FIELDS(v, u, extra, grad, out, grad_u, norm, mask, layer, extent, input_activation,
                   gate_activation, dtype)
};

void spatial_gate(const GateParams& params, LaunchContext ctx);

struct WeightGradParams {
  TensorRef grad, x;
  // Dense: [num_splits, heads, seqlen_out, seqlen_in], float32 unless there is one split. Toeplitz: zeroed
  // float32 [num_splits, 2, heads, 2L], with L the length in whole tiles and diagonal d at L + d.
  void* partials;
  float* bias_partials;  // [num_splits, heads, seqlen_out], or null
  int batch_size, seqlen_out, seqlen_in;
  Heads heads;
  int num_splits;
  bool is_causal, is_toeplitz;
  DType dtype;
  SUBLAYERS_FIELDS(grad, x, partials, bias_partials, batch_size, seqlen_out, seqlen_in, heads, num_splits,
                   is_causal, is_toeplitz, dtype)

  SUBLAYERS_HOST_DEVICE int num_m_tiles() const { return cdiv(seqlen_out, kGradBlockM); }
  SUBLAYERS_HOST_DEVICE int num_dense_tiles() const { return num_m_tiles() * cdiv(seqlen_in, kGradBlockM); }
  SUBLAYERS_HOST_DEVICE int num_diagonals() const {
    return is_causal ? num_m_tiles() : 2 * num_m_tiles() - 1;
  }
};

void token_weight_grad(const WeightGradParams& params, LaunchContext ctx);

struct BiasGradParams {
  TensorRef grad;
  float* partials;  // [batch, tokens, heads]
  int batch_size, seqlen;
  Heads heads;
  DType dtype;
  SUBLAYERS_FIELDS(grad, partials, batch_size, seqlen, heads, dtype)

  SUBLAYERS_HOST_DEVICE int64_t num_sums() const { return int64_t(batch_size) * seqlen * heads.num_heads; }
};

void token_bias_grad(const BiasGradParams& params, LaunchContext ctx);

// The input of a layer: mask(norm(activation(mask(x)))).
struct Source {
  TensorRef x;
  Norm norm;
  const bool* mask;  // [batch, tokens], or null
  int batch_size, seqlen, num_channels;
  Activation activation;
  SUBLAYERS_FIELDS(x, norm, mask, batch_size, seqlen, num_channels, activation)

  SUBLAYERS_HOST_DEVICE int64_t num_row_groups(int rows) const {
    return int64_t(batch_size) * cdiv(seqlen, rows);
  }
};

struct NormParams {
  Source source;
  TensorRef out;        // null to compute only the statistics
  bool computes_stats;  // if false, `norm.stats` is an input
  float eps;
  int num_threads;
  DType dtype;
  SUBLAYERS_FIELDS(source, out, computes_stats, eps, num_threads, dtype)
};

void token_norm(const NormParams& params, LaunchContext ctx);

struct NormBackwardParams {
  Source source;
  TensorRef grad, residual, grad_x;  // the last two may be null, and are of x's type
  TensorRef partials;                // float32 [blocks, 2, columns], for the weight and the bias; or null
  int num_threads, num_blocks;
  DType dtype;
  SUBLAYERS_FIELDS(source, grad, residual, grad_x, partials, num_threads, num_blocks, dtype)
};

void token_norm_backward(const NormBackwardParams& params, LaunchContext ctx);

struct ReduceItem {
  const void* partials;  // [num_partials, heads, num_rows, num_cols]
  void* out;             // contiguous [heads, num_rows, num_cols]; null in an unused work item
  bool has_fp32_partials, has_fp32_out;
  unsigned first_block, tile_cols;  // columns per block, which divide kReduceThreads
  int num_partials;
  unsigned num_rows, num_cols;
  int64_t partial_stride, head_stride, row_stride, col_stride;
  SUBLAYERS_FIELDS(partials, out, has_fp32_partials, has_fp32_out, first_block, tile_cols, num_partials,
                   num_rows, num_cols, partial_stride, head_stride, row_stride, col_stride)
};

struct ReduceParams {
  ReduceItem work_items[kMaxReduceItems];
  int64_t num_blocks;
  DType dtype;
  SUBLAYERS_FIELDS(work_items, num_blocks, dtype)
};

void token_reduce_partials(const ReduceParams& params, LaunchContext ctx);

}  // namespace sublayers
