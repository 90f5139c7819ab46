// Computes the `MaskBounds` of a boolean mask. A block reduces one tile of rows.
#include "../common/launch.cuh"
#include "masks.cuh"

namespace sublayers {

namespace {

constexpr int kWarps = 16, kThreads = kWarps * kWarpSize;

struct PartialBounds {
  int begin, end;
  int64_t count;

  SUBLAYERS_DEVICE void warp_reduce() {
#pragma unroll
    for (int bit = 1; bit < kWarpSize; bit *= 2) {
      begin = min(begin, shuffle_xor(begin, bit));
      end = max(end, shuffle_xor(end, bit));
      count += shuffle_xor(count, bit);
    }
  }
};

struct BoundsStorage {
  int2 ranges[kWarps];
  int64_t counts[kWarps];
};

__global__ void __launch_bounds__(kThreads) rel_attention_mask_bounds_kernel(const MaskBoundsParams p) {
  auto& smem = get_shared_storage<BoundsStorage>();
  const int off_m = blockIdx.x % p.num_tiles * p.tile_rows, valid_rows = min(p.tile_rows, p.num_rows - off_m);
  const int bh_idx = blockIdx.x / p.num_tiles;
  const HeadIndex head{bh_idx / p.num_heads, bh_idx % p.num_heads};

  PartialBounds partial{p.num_cols, 0, 0};
  const int thread_row = threadIdx.x % p.row_threads;
#pragma unroll 4
  for (int col = threadIdx.x / p.row_threads; col < p.num_cols; col += kThreads / p.row_threads) {
    int count = 0;
#pragma unroll 8
    for (int row = thread_row; row < valid_rows; row += p.row_threads)
      count += *p.mask.at<uint8_t>(head, off_m + row, col) != 0;
    if (count) partial = {min(partial.begin, col), col + 1, partial.count + count};
  }
  partial.warp_reduce();
  if (get_lane_idx() == 0) {
    store_shared(&smem.ranges[get_warp_idx()], int2{partial.begin, partial.end});
    store_shared(&smem.counts[get_warp_idx()], partial.count);
  }
  sync_block();
  if (get_warp_idx() > 0) return;

  partial = {p.num_cols, 0, 0};
  if (get_lane_idx() < kWarps) {
    const int2 ranges = load_shared<int2>(&smem.ranges[get_lane_idx()]);
    partial = {ranges.x, ranges.y, load_shared<int64_t>(&smem.counts[get_lane_idx()])};
  }
  partial.warp_reduce();
  if (get_lane_idx() == 0)
    p.bounds[blockIdx.x] = {partial.begin, partial.end,
                            partial.count != int64_t(valid_rows) * (partial.end - partial.begin)};
}

}  // namespace

void rel_attention_mask_bounds(const MaskBoundsParams& params, LaunchContext ctx) {
  MaskBoundsParams p = params;
  // Consecutive threads read along the smaller stride, so that loads coalesce.
  p.row_threads = p.num_rows > 1 && p.mask.strides[2] < p.mask.strides[3] ? kWarpSize : 1;
  launch<BoundsStorage>(rel_attention_mask_bounds_kernel, int64_t(p.batch_size) * p.num_heads * p.num_tiles,
                        kThreads, ctx, p);
}

}  // namespace sublayers
