// The launchers of relative attention, and their parameters. _ops/rel_attention/cuda_params.py mirrors them.
#pragma once

#include "../common/params.h"

namespace sublayers {

struct HeadIndex {
  int batch_idx, head_idx;
};

// [batch, heads, rows, columns], or null. Its strides are zero where it broadcasts.
struct Tensor4 {
  void* data;
  int64_t strides[4];
  int row_bytes;  // a 32-bit stride saves instructions in `RowLoader`; Python checks that it fits
  SUBLAYERS_FIELDS(data, strides, row_bytes)

  template <typename T>
  SUBLAYERS_DEVICE T* at(HeadIndex head, int row = 0, int col = 0) const {
    return static_cast<T*>(data) + head.batch_idx * strides[0] + head.head_idx * strides[1] +
           row * strides[2] + col * strides[3];
  }
};

// The range of columns that contains all true entries of a tile of mask rows.
struct MaskBounds {
  int begin, end;
  int is_noncontiguous;  // whether the range also contains a false entry
};

struct MaskBoundsParams {
  Tensor4 mask;
  MaskBounds* bounds;  // [batch, heads, tiles]
  int num_heads, num_tiles, tile_rows, num_rows, num_cols;
  int row_threads;  // set by the launcher: consecutive threads read this many rows
  int batch_size;
  SUBLAYERS_FIELDS(mask, bounds, num_heads, num_tiles, tile_rows, num_rows, num_cols, batch_size)
};

void rel_attention_mask_bounds(const MaskBoundsParams& params, LaunchContext ctx);

struct Masks {
  int query_length, key_length;
  int left, right;              // the window; an unbounded side is set to the sequence length
  int chunk_size, left_chunks;  // the size is zero without chunks
  Tensor4 key_mask, attn_mask;
  Tensor4 key_bounds, attn_bounds;   // int32; the latter has a row for each block's tile
  Tensor4 query_mask, query_bounds;  // forward reads the first and backward the second
  SUBLAYERS_FIELDS(query_length, key_length, left, right, chunk_size, left_chunks, key_mask, attn_mask,
                   key_bounds, attn_bounds, query_mask, query_bounds)
};

struct Attention {
  Tensor4 q, k, v, r, content_bias, position_bias;
  Masks masks;
  int batch_size, num_heads, head_size, value_size, table_length;
  int table_offset;  // query i and key j use row `table_offset + j - i` of the table
  float scale;
  DType dtype;
  Dropout dropout;
  // Selects the kernel variant for a clamped table, `query_mask` and packed sequences, so that other calls
  // are not slowed down. It always clamps: without that option, only masked distances are out of range.
  bool is_extended;
  // Null unless the batch is one packed sample. Each per-token tensor then has its row stride as its batch
  // stride too, so that a sequence is addressed with its start as `batch_idx`.
  const int* cu_seqlens;
  int num_sequences, max_seqlen;  // a longer sequence gives NaN
  SUBLAYERS_FIELDS(q, k, v, r, content_bias, position_bias, masks, batch_size, num_heads, head_size,
                   value_size, table_length, table_offset, scale, dtype, dropout, is_extended, cu_seqlens,
                   num_sequences, max_seqlen)

  // Shorter rows are zero-padded in shared memory.
  int padded_head_dim() const { return head_size <= 64 && value_size <= 64 ? 64 : 128; }

  SUBLAYERS_DEVICE HeadIndex get_head(int index) const { return {index / num_heads, index % num_heads}; }
};

struct FwdParams {
  Attention attention;
  Tensor4 output, out_lo, lse;  // `out_lo` is the rounding error; it and `lse` may be null
  float* partials;              // [batch, heads, queries, num_splits, kHeadDim + 2], or null
  int num_splits;
  SUBLAYERS_FIELDS(attention, output, out_lo, lse, partials, num_splits)
};

void rel_attention_fwd(const FwdParams& params, LaunchContext ctx);

struct BwdParams {
  Attention attention;
  Tensor4 grad, output, out_lo, lse;
  // Written by the preprocess kernel, for each query tile of each head.
  void* packed;       // [3, kBlockM, kHeadDim]: q + content_bias, q + position_bias, and grad
  float2* row_stats;  // [kBlockM]: lse and delta
  // Gradients that are not needed are null. The float32 accumulators have a row stride of kHeadDim.
  Tensor4 grad_k, grad_v;
  Tensor4 dq_accum, dr_accum;  // rows rounded up to kBlockM; `kPadRows` at each end of the table
  int64_t dq_split_stride, dr_split_stride;  // zero if the splits share an accumulator
  float* bias_partials;  // [blocks, 2 halves of a query tile, content or position, kHeadDim]
  int num_splits;        // blocks per head
  SUBLAYERS_FIELDS(attention, grad, output, out_lo, lse, packed, row_stats, grad_k, grad_v, dq_accum,
                   dr_accum, dq_split_stride, dr_split_stride, bias_partials, num_splits)
};

void rel_attention_bwd(const BwdParams& params, LaunchContext ctx);

}  // namespace sublayers
