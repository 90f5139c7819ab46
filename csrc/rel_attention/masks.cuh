// The range of a block's main loop, the full tiles in it that need no mask, and the mask of the others.
//
// With `causal`, `window` and `chunk`, each query attends to an interval of keys whose bounds are monotonic
// in the query, and likewise for each key. A boolean mask is summarised as `MaskBounds`.
#pragma once

#include "../common/tile.cuh"
#include "params.h"

namespace sublayers {

SUBLAYERS_DEVICE uint32_t make_prefix_mask(int end) {
  return uint32_t((uint64_t(1) << min(max(end, 0), 32)) - 1);
}

struct Interval {
  int begin, end;
};

// The main loop covers `loop`. Tiles inside `full` need no mask.
struct BlockRange {
  Interval loop, full;

  SUBLAYERS_DEVICE void intersect(const MaskBounds& bounds) {
    loop = {max(loop.begin, bounds.begin), min(loop.end, bounds.end)};
    full = {max(full.begin, bounds.begin), bounds.is_noncontiguous ? 0 : min(full.end, bounds.end)};
  }

  SUBLAYERS_DEVICE bool needs_mask(int begin, int count) const {
    return begin < full.begin || begin + count > full.end;
  }
};

SUBLAYERS_DEVICE Interval get_key_interval(const Masks& m, int query) {
  const int position = query + m.key_length - m.query_length;
  const Interval range{max(position - m.left, 0), min(position + m.right + 1, m.key_length)};
  if (!m.chunk_size) return range;
  if (position < 0) return {0, 0};
  const int chunk = unsigned(position) / unsigned(m.chunk_size);
  return {max(range.begin, (chunk - m.left_chunks) * m.chunk_size),
          min(range.end, (chunk + 1) * m.chunk_size)};
}

SUBLAYERS_DEVICE Interval get_query_interval(const Masks& m, int key) {
  int begin = key - m.right, end = key + m.left + 1;
  if (m.chunk_size) {
    const int chunk = unsigned(key) / unsigned(m.chunk_size);
    begin = max(begin, chunk * m.chunk_size);
    end = min(end, (chunk + m.left_chunks + 1) * m.chunk_size);
  }
  const int offset = m.key_length - m.query_length;
  return {max(begin - offset, 0), min(end - offset, m.query_length)};
}

SUBLAYERS_DEVICE MaskBounds load_bounds(const Tensor4& bounds, HeadIndex head, int tile) {
  return *reinterpret_cast<const MaskBounds*>(bounds.at<int>(head, tile));
}

SUBLAYERS_DEVICE MaskBounds get_key_bounds(const Masks& m, HeadIndex head) {
  return m.key_bounds.data ? load_bounds(m.key_bounds, head, 0) : MaskBounds{0, m.key_length, false};
}

// The range of keys for `count` queries within the block's `tile`.
SUBLAYERS_DEVICE BlockRange get_key_range(const Masks& m, HeadIndex head, int tile, int query, int count) {
  if (query >= m.query_length) return {};
  const Interval top = get_key_interval(m, query);
  const Interval bottom = get_key_interval(m, min(query + count, m.query_length) - 1);
  BlockRange range{{top.begin, bottom.end}, {bottom.begin, top.end}};
  range.intersect(get_key_bounds(m, head));
  if (m.attn_bounds.data) range.intersect(load_bounds(m.attn_bounds, head, tile));
  return range;
}

// The range of queries for a tile of `count` keys. `key_mask` must be applied to full tiles too.
SUBLAYERS_DEVICE BlockRange get_query_range(const Masks& m, HeadIndex head, int tile, int count) {
  const MaskBounds key_bounds = get_key_bounds(m, head);
  const int begin = max(tile * count, key_bounds.begin), end = min((tile + 1) * count, key_bounds.end);
  if (begin >= end) return {};
  const Interval top = get_query_interval(m, begin), bottom = get_query_interval(m, end - 1);
  BlockRange range{{top.begin, bottom.end}, {bottom.begin, top.end}};
  if (m.attn_bounds.data) range.intersect(load_bounds(m.attn_bounds, head, tile));
  return range;
}

SUBLAYERS_DEVICE bool is_key_unmasked(const Masks& m, HeadIndex head, int key) {
  return key < m.key_length && (!m.key_mask.data || *m.key_mask.at<uint8_t>(head, 0, key));
}

SUBLAYERS_DEVICE bool is_query_unmasked(const Masks& m, HeadIndex head, int query) {
  return query < m.query_length && (!m.query_mask.data || *m.query_mask.at<uint8_t>(head, 0, query));
}

// The whole warp must call this.
template <int kCount>
SUBLAYERS_DEVICE bool has_unmasked_query(const Masks& m, HeadIndex head, int query) {
  bool has_any = false;
#pragma unroll
  for (int first = 0; first < kCount; first += kWarpSize)
    has_any |= is_query_unmasked(m, head, query + first + get_lane_idx() % kCount);
  return ballot(has_any);
}

// One bit for each of kCount keys, set if it is unmasked, and repeated to fill the word.
template <int kCount>
SUBLAYERS_DEVICE uint32_t load_k_mask(const Masks& m, HeadIndex head, int key) {
  return ballot(is_key_unmasked(m, head, key + get_lane_idx() % kCount));
}

// Lane `row < kRows` returns the bits of `k_mask`, for kCount keys from `key`, that `query + row` attends to.
template <int kRows, int kCount>
SUBLAYERS_DEVICE uint32_t get_row_masks(const Masks& m, HeadIndex head, int query, int key, uint32_t k_mask) {
  const int lane = get_lane_idx();
  const Interval range = get_key_interval(m, query + lane);
  uint32_t row_mask = make_prefix_mask(range.end - key) & ~make_prefix_mask(range.begin - key) & k_mask;
  if (!m.attn_mask.data) return row_mask;

  const uint8_t* flags = m.attn_mask.at<uint8_t>(head, query, key + lane % kCount);
  const int valid_rows = k_mask >> lane & 1 ? m.query_length - query : 0;
#pragma unroll 1
  for (int first = 0; first < kRows; first += 16) {
    uint8_t values[16];  // all loads are issued before the first ballot
#pragma unroll
    for (int i = 0; i < 16; ++i, flags += m.attn_mask.strides[2])
      values[i] = first + i < valid_rows ? *flags : 0;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const uint32_t votes = ballot(values[i]);
      if (lane == first + i) row_mask &= votes;
    }
  }
  return row_mask;
}

}  // namespace sublayers
