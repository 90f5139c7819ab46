// Sums and rounds the partials of all parameter gradients of a backward pass, in one launch.
//
// A block reduces `tile_cols` elements of one gradient. Its threads split the partials, in a fixed order.
#include "../common/launch.cuh"
#include "chunk.cuh"

namespace sublayers {

struct ReduceStorage {
  float thread_sums[kReduceThreads];
};

template <typename X>
SUBLAYERS_DEVICE float sum_partials(const ReduceItem& item, int64_t offset) {
  const X* partials = static_cast<const X*>(item.partials) + offset;
  float sum = 0.f;
#pragma unroll 8
  for (int i = threadIdx.x / item.tile_cols; i < item.num_partials; i += kReduceThreads / item.tile_cols) {
    sum += float(partials[i * item.partial_stride]);
  }
  return sum;
}

template <typename T>
__global__ void __launch_bounds__(kReduceThreads) token_reduce_partials_kernel(const ReduceParams p) {
  auto& smem = get_shared_storage<ReduceStorage>();
  ReduceItem item = p.work_items[0];
#pragma unroll
  for (int i = 1; i < kMaxReduceItems; ++i) {
    if (p.work_items[i].out && blockIdx.x >= p.work_items[i].first_block) item = p.work_items[i];
  }
  const unsigned num_tiles = cdiv(item.num_cols, item.tile_cols), block = blockIdx.x - item.first_block;
  const unsigned row = block / num_tiles;
  const unsigned col = block % num_tiles * item.tile_cols + threadIdx.x % item.tile_cols;
  const bool is_valid = col < item.num_cols;
  const int64_t offset =
      row / item.num_rows * item.head_stride + row % item.num_rows * item.row_stride + col * item.col_stride;
  float sum = !is_valid                ? 0.f
              : item.has_fp32_partials ? sum_partials<float>(item, offset)
                                       : sum_partials<T>(item, offset);

  store_shared(&smem.thread_sums[threadIdx.x], sum);
  sync_block();
  if (threadIdx.x >= item.tile_cols || !is_valid) return;
  for (int other = threadIdx.x + item.tile_cols; other < kReduceThreads; other += item.tile_cols) {
    sum += load_shared<float>(&smem.thread_sums[other]);
  }
  const int64_t index = int64_t(row) * item.num_cols + col;
  if (item.has_fp32_out) {
    static_cast<float*>(item.out)[index] = sum;
  } else {
    static_cast<T*>(item.out)[index] = T(sum);
  }
}

void token_reduce_partials(const ReduceParams& params, LaunchContext ctx) {
  dispatch_16bit_dtype(params.dtype, [&]<typename T>(T) {
    launch<ReduceStorage>(token_reduce_partials_kernel<T>, params.num_blocks, kReduceThreads, ctx, params);
  });
}

}  // namespace sublayers
