// One matmul along tokens, fused with the neighbouring operations of an MLP:
//
//   y = dropout(act(W norm(x) + bias))     or     y = W x + bias + residual
//
// Only x and the norm's statistics are saved, so backward recomputes the hidden layer.
#include "../common/dropout.cuh"
#include "../common/launch.cuh"
#include "mainloop.cuh"

namespace sublayers {

SUBLAYERS_HOST_DEVICE inline int64_t count_head_chunks(const Extent& extent, const Layer& layer) {
  return layer.is_toeplitz ? ToeplitzTile::count_head_chunks(extent, layer)
                           : DenseTile::count_head_chunks(extent, layer);
}

SUBLAYERS_HOST_DEVICE inline int64_t count_packed_chunks(const PackParams& p, int i) {
  return p.weights[i].data ? p.extent.heads.num_heads * count_head_chunks(p.extent, p.layers[i]) : 0;
}

constexpr int kPackThreads = 128;

// Fills one chunk of `layer.packed`, applying the strides, the transpose and the causal mask.
SUBLAYERS_DEVICE void pack_chunk(const TokenWeight& weight, const Layer& layer, const Extent& extent,
                                 int64_t index) {
  const int64_t head = index / count_head_chunks(extent, layer),
                offset = index % count_head_chunks(extent, layer);
  const unsigned group = offset / kBlockM, groups_per_row = layer.num_k_tiles() * (kBlockK / kChunkSize);

  Chunk<uint16_t> chunk = {};
#pragma unroll
  for (int value = 0; value < kChunkSize; ++value) {
    int i = extent.first_row + group / groups_per_row * kBlockM + offset % kBlockM;
    int j = group % groups_per_row * kChunkSize + value;
    if (layer.is_toeplitz) {
      const int row_offset = value / 2 % 2 * 8, col_offset = value / 4 * 8 + value % 2;  // as in a FragmentA
      const int diagonal = offset + col_offset - row_offset - extent.num_m_tiles * kBlockM;
      i = max(-diagonal, 0);
      j = max(diagonal, 0);
    }
    const Triangle masked_triangle = j > i ? Triangle::kLower : Triangle::kUpper;
    if (i < extent.seqlen_out && j < layer.seqlen_in && (i == j || layer.triangle != masked_triangle)) {
      chunk.words[value / 2] |= weight.load_bits(head, i, j) << value % 2 * 16;
    }
  }
  layer.packed[index] = chunk;
}

static __global__ void __launch_bounds__(kPackThreads) pack_token_weight_kernel(const PackParams p) {
  int64_t index = int64_t(blockIdx.x) * kPackThreads + threadIdx.x;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (index >= 0 && index < count_packed_chunks(p, i))
      pack_chunk(p.weights[i], p.layers[i], p.extent, index);
    index -= count_packed_chunks(p, i);
  }
}

// The dropout mask of [batch, outputs, channels].
struct DropoutMask {
  FloatChunk scales;

  SUBLAYERS_DEVICE DropoutMask(const Dropout& dropout, const Extent& extent, const TileCoord& coord,
                               int row) {
    const uint64_t seed = *dropout.seed;
    const uint32_t token = uint32_t(coord.batch_idx) * extent.seqlen_out + coord.off_m + row;
    scales = tabulate(
        [&](int i) { return get_dropout_scale(dropout, seed, token, coord.channel + get_thread_col() + i); });
  }

  SUBLAYERS_DEVICE FloatChunk operator()(const FloatChunk& values) const {
    return tabulate([&](int i) { return scales[i] == 0.f ? 0.f : values[i] * scales[i]; });
  }
};

template <typename X, typename T>
SUBLAYERS_DEVICE void add_residual(const MatmulParams& p, OutputTile<T>& tile, const TileCoord& coord) {
  const int col = coord.off_n + get_thread_col();
  run_epilogue(
      coord,
      [&](int row, bool is_valid) {
        return p.residual.load<X>(coord.batch_idx, coord.off_m + row, col, is_valid);
      },
      [&](int row, const Chunk<X>& chunk) {
        const FloatChunk mixed = load_output_chunk(tile, row), residual = chunk.to_float();
        p.y.store<X>(coord.batch_idx, coord.off_m + row, col,
                     tabulate([&](int i) { return mixed[i] + residual[i]; }));
      });
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 2) token_matmul_kernel(const MatmulParams p) {
  auto& smem = get_shared_storage<MatmulStorage<T>>();
  const TileCoord coord(p.extent, p.layer.triangle);
  p.residual.is_fp32 ? prefetch_tile<float>(p.residual, coord) : prefetch_tile<T>(p.residual, coord);

  WarpAcc acc;
  if (p.norm.stats) {
    run_mainloop<DenseTile, true>(acc, smem, coord, p.extent, p.layer, p.x, p.norm);
  } else {
    dispatch_mainloop<false>(p.layer.is_toeplitz, acc, smem, coord, p.extent, p.layer, p.x, p.norm);
  }
  store_output_tile(smem.output, acc, coord, p.extent, p.layer);
  sync_block();

  if (p.residual.data) {
    return p.residual.is_fp32 ? add_residual<float>(p, smem.output, coord)
                              : add_residual<T>(p, smem.output, coord);
  }
  for_each_row(coord, [&](int row) {
    FloatChunk y = load_output_chunk(smem.output, row);
    activate_chunk(p.activation, y);
    if (p.dropout.seed) y = DropoutMask(p.dropout, p.extent, coord, row)(y);
    p.y.store<T>(coord.batch_idx, coord.off_m + row, coord.off_n + get_thread_col(), y);
  });
}

// preact = W1 x + b1,  postact = dropout(act(preact)),  grad_preact = act'(preact) * dropout(W2^T grad)
//
// At two blocks per SM, `preact` fits neither in registers nor in 100 KB of shared memory. It is staged
// through L2, in the chunks of `grad_preact` that the same thread overwrites in the epilogue.
template <typename T>
__global__ void __launch_bounds__(kThreads, 2) token_hidden_backward_kernel(const HiddenBackwardParams p) {
  auto& smem = get_shared_storage<MatmulStorage<T>>();
  const TileCoord coord(p.extent, Triangle::kFull);
  const int col = coord.off_n + get_thread_col();
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    WarpAcc acc;
    run_mainloop<DenseTile, false>(acc, smem, coord, p.extent, p.layers[i], p.operands[i], Norm{});
    store_output_tile(smem.output, acc, coord, p.extent, p.layers[i]);
    sync_block();
    if (i == 1) break;
    for_each_row(coord, [&](int row) {
      p.grad_preact.store<T>(coord.batch_idx, coord.off_m + row, col, load_output_chunk(smem.output, row));
    });
    sync_block();
  }

  const auto load = [&](int row, bool is_valid) {
    return p.grad_preact.load<T>(coord.batch_idx, coord.off_m + row, col, is_valid);
  };
  run_epilogue(coord, load, [&](int row, const Chunk<T>& preact) {
    FloatChunk postact = preact.to_float(), grad = load_output_chunk(smem.output, row);
    const FloatChunk dact = activate_chunk(p.activation, postact);
    if (p.dropout.seed) {
      const DropoutMask mask(p.dropout, p.extent, coord, row);
      postact = mask(postact);
      grad = mask(grad);
    }
    const int token = coord.off_m + row;
    p.grad_preact.store<T>(coord.batch_idx, token, col, tabulate([&](int i) { return grad[i] * dact[i]; }));
    if (p.postact.data) p.postact.store<T>(coord.batch_idx, token, col, postact);
  });
}

void pack_token_weight(const PackParams& params, LaunchContext ctx) {
  launch(pack_token_weight_kernel,
         cdiv(count_packed_chunks(params, 0) + count_packed_chunks(params, 1), kPackThreads), kPackThreads,
         ctx, params);
}

void token_matmul(const MatmulParams& params, LaunchContext ctx) {
  dispatch_16bit_dtype(params.dtype, [&]<typename T>(T) {
    launch<MatmulStorage<T>>(token_matmul_kernel<T>, params.extent.num_blocks(), kThreads, ctx, params);
  });
}

void token_hidden_backward(const HiddenBackwardParams& params, LaunchContext ctx) {
  dispatch_16bit_dtype(params.dtype, [&]<typename T>(T) {
    launch<MatmulStorage<T>>(token_hidden_backward_kernel<T>, params.extent.num_blocks(), kThreads, ctx,
                             params);
  });
}

}  // namespace sublayers
