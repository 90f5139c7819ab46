// Maps a block's tile index to a sequence and a tile within it.
//
// Packed sequences are segments of one sample. The tokens before the first and after the last are two more,
// which attend to nothing. Segment `n` starts at tile `start / kRows + n`, so the grid has at most one empty
// tile for each, and the host need not know their lengths. `cu_seqlens` is clamped to the number of tokens.
#pragma once

#include "../common/tile.cuh"
#include "params.h"

namespace sublayers {

// Query and key indices are relative to the sequence's first token.
struct SeqlenInfo {
  HeadIndex head;  // if packed, `batch_idx` is `start`: see `Attention::cu_seqlens`
  Masks masks;
  int tile;  // the block's tile; an empty one is past the end
  int segment = 0, start = 0;
  bool is_sequence = true;

  // The index of the sequence's first tile among all tiles of the head.
  SUBLAYERS_DEVICE int get_first_tile(unsigned tile_rows) const { return start / tile_rows + segment; }
};

template <bool kExtended>
SUBLAYERS_HOST_DEVICE int count_tiles(const Attention& a, int length, int tile_rows) {
  return kExtended && a.cu_seqlens ? length / tile_rows + a.num_sequences + 2 : cdiv(length, tile_rows);
}

// The whole warp must call this.
template <bool kExtended, unsigned kRows>
SUBLAYERS_DEVICE SeqlenInfo find_sequence(const Attention& a, HeadIndex head, int index) {
  SeqlenInfo info{head, a.masks, index};
  if (!kExtended || !a.cu_seqlens) return info;

  // Shuffles from lane 0 tell the compiler that the values are warp-uniform.
  const int num_tokens = a.masks.key_length, num_segments = a.num_sequences + 2;
  const auto get_start = [&](int n) {
    return n == 0 ? 0 : n >= num_segments ? num_tokens : min(max(a.cu_seqlens[n - 1], 0), num_tokens);
  };
#pragma unroll 1
  for (int stride = num_segments; stride > 1;) {
    stride = cdiv(stride, kWarpSize);
    const int n = info.segment + get_lane_idx() * stride;
    int last = n < num_segments && int(get_start(n) / kRows) + n <= index ? n : info.segment;
#pragma unroll
    for (int bit = 1; bit < kWarpSize; bit *= 2) last = max(last, shuffle_xor(last, bit));
    info.segment = shuffle(last, 0);
  }
  info.head.batch_idx = info.start = shuffle(get_start(info.segment), 0);
  const int length = max(shuffle(get_start(info.segment + 1), 0) - info.start, 0);
  info.masks.query_length = info.masks.key_length = length;
  info.tile = min(index - info.get_first_tile(kRows), cdiv(length, kRows));
  info.is_sequence = 0 < info.segment && info.segment <= a.num_sequences;
  return info;
}

}  // namespace sublayers
