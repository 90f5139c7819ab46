// output = dropout(softmax(scores)) v, with an online softmax, where
//
//   scores[i, j] = scale * ((q[i] + content_bias) . k[j] + (q[i] + position_bias) . r[table_offset + j - i])
//
// A block computes kBlockM queries of one head and loops over the keys. A warp holds its queries in registers
// and multiplies them by each table row once. With few queries the keys are split between blocks, and a
// second kernel combines the partials. Forward saves the output, its rounding error `out_lo` and `lse`.
#include "../common/launch.cuh"
#include "scores.cuh"

namespace sublayers {

constexpr int kBlockM = 128, kBlockN = kLoopTile;
constexpr int kCombineWarps = 4, kCombineThreads = kCombineWarps * kWarpSize;
// The maximum of a fully masked row. With -inf, subtracting it from a masked score would give NaN.
constexpr float kInitialMax = -3e38f;

// Tiles of 16 queries per warp, as many as fit in registers: two halve the reads of shared memory.
template <int kHeadDim>
constexpr int kWarpMmaM = 128 / kHeadDim;
template <int kHeadDim>
constexpr int kFwdThreads = kBlockM / 16 / kWarpMmaM<kHeadDim> * kWarpSize;

template <typename T, int kHeadDim>
union FwdStorage {
  struct {
    SharedTile<T, kBlockM, kHeadDim> queries;
    float2 biases[2][kHeadDim / 2];  // content and position
  } prologue;
  struct {
    SharedTile<T, kBlockN, kHeadDim> keys[2], values[2];
    TableRing<T, kHeadDim, kBlockM + kBlockN> table;
  } mainloop;
  SharedTile<T, kBlockM, kHeadDim> epilogue[2];  // the output and `out_lo`
};

SUBLAYERS_DEVICE float compute_lse(float row_max, float row_sum) {
  return row_sum == 0.f ? INFINITY : row_max + log2f(row_sum);
}

// The running softmax statistics and output accumulator of 16 queries.
template <typename T, int kHeadDim>
struct OnlineSoftmax {
  float row_max[2] = {kInitialMax, kInitialMax};
  Accumulator row_sum = {};  // the same in every column
  Accumulator acc[kHeadDim / 8] = {};

  // Rescales the state to the new maximum, converts `scores` to `probs`, and adds them to `row_sum`.
  SUBLAYERS_DEVICE void update(Accumulator (&scores)[kBlockN / 8], FragmentA (&probs)[kBlockN / 16]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float new_max = row_max[half];
#pragma unroll
      for (auto& tile : scores)
        new_max = fmaxf(new_max, fmaxf(tile.values[2 * half], tile.values[2 * half + 1]));
      new_max = fmaxf(new_max, shuffle_xor(new_max, 1));
      new_max = fmaxf(new_max, shuffle_xor(new_max, 2));
      const float rescale = fast_exp2(row_max[half] - new_max);
      row_max[half] = new_max;
#pragma unroll
      for (int i = 2 * half; i < 2 * half + 2; ++i) {
        row_sum.values[i] *= rescale;
#pragma unroll
        for (auto& tile : acc) tile.values[i] *= rescale;
#pragma unroll
        for (auto& tile : scores) tile.values[i] = fast_exp2(tile.values[i] - new_max);
      }
    }
    // Summing the rounded probabilities makes an offset common to all values come out exactly.
    const uint32_t ones = pack_pair<T>(1.f, 1.f);
#pragma unroll
    for (int n = 0; n < kBlockN / 16; ++n) {
      probs[n] = convert_to_a<T>(scores[2 * n], scores[2 * n + 1]);
      mma<T>(row_sum, probs[n], {ones, ones});
    }
  }
};

template <typename T, int kHeadDim>
struct FwdWarp {
  static constexpr int kMmaM = kWarpMmaM<kHeadDim>, kMmaK = kHeadDim / 16, kGroups = kBlockN / 16;
  using Storage = FwdStorage<T, kHeadDim>;
  using Scores = Accumulator[kMmaM][kBlockN / 8];

  unsigned warp_idx = get_uniform_warp_idx();
  FragmentA content_q[kMmaM][kMmaK], position_q[kMmaM][kMmaK];
  FragmentA prev_qr[kMmaM];  // position_q r^T for the 16 table rows that consecutive steps share
  OnlineSoftmax<T, kHeadDim> softmax[kMmaM];

  SUBLAYERS_DEVICE int off_m(int m = 0) const { return (warp_idx * kMmaM + m) * 16; }

  SUBLAYERS_DEVICE void load_queries(Storage& smem, float scale) {
#pragma unroll
    for (int k = 0; k < kMmaK; ++k) {
#pragma unroll
      for (int m = 0; m < kMmaM; ++m) {
        const FragmentA queries = load_a(smem.prologue.queries, off_m(m), 16 * k);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const auto add_bias = [&](int term) {
            const auto bias =
                load_shared<float2>(&smem.prologue.biases[term][8 * k + i / 2 * 4 + get_lane_idx() % 4]);
            return scale_query_pair<T>(unpack_pair<T>(queries.pairs[i]), bias, scale);
          };
          content_q[m][k].pairs[i] = add_bias(0);
          position_q[m][k].pairs[i] = add_bias(1);
        }
      }
    }
  }

  // Multiplies each query tile by groups kFirst to kFirst + kCount - 1 of its range of the window. The next
  // tile's range starts one group earlier, so most groups serve both.
  template <int kFirst, int kCount>
  SUBLAYERS_DEVICE void compute_qr(Storage& smem, unsigned window, FragmentA (&qr)[kMmaM][kCount]) {
    const unsigned first_group = window + kBlockM / 16 - (warp_idx + 1) * kMmaM + kFirst;
    Accumulator acc_qr[kMmaM][2 * kCount] = {};
#pragma unroll
    for (int k = 0; k < kMmaK; ++k) {
#pragma unroll
      for (int group = 0; group < kCount + kMmaM - 1; ++group) {
        auto rows = smem.mainloop.table.template get_group<true>(first_group + group);
        const FragmentsB b = load_b(rows, 0, 16 * k);
#pragma unroll
        for (int m = 0; m < kMmaM; ++m) {
          const int n = group - (kMmaM - 1 - m);
          if (0 <= n && n < kCount) mma_n16<T>(&acc_qr[m][2 * n], position_q[m][k], b);
        }
      }
    }
#pragma unroll
    for (int m = 0; m < kMmaM; ++m) {
#pragma unroll
      for (int n = 0; n < kCount; ++n) qr[m][n] = convert_to_a<T>(acc_qr[m][2 * n], acc_qr[m][2 * n + 1]);
    }
  }

  SUBLAYERS_DEVICE void init_qr(Storage& smem, unsigned window) {
    FragmentA qr[kMmaM][1];
    compute_qr<0>(smem, window, qr);
#pragma unroll
    for (int m = 0; m < kMmaM; ++m) prev_qr[m] = qr[m][0];
  }

  SUBLAYERS_DEVICE void set_position_scores(Storage& smem, unsigned window, Scores& scores) {
    FragmentA qr[kMmaM][kGroups];
    compute_qr<1>(smem, window, qr);
#pragma unroll
    for (int m = 0; m < kMmaM; ++m) {
#pragma unroll
      for (int n = 0; n < kGroups; ++n) {
        rel_shift<T>(&scores[m][2 * n], prev_qr[m], qr[m][n]);
        prev_qr[m] = qr[m][n];
      }
    }
  }

  // If the warp's range of the window is clamped to one table row, `prev_qr` holds that row's scores.
  SUBLAYERS_DEVICE void set_clamped_scores(Scores& scores) {
#pragma unroll
    for (int m = 0; m < kMmaM; ++m) {
      const float top = unpack_pair<T>(prev_qr[m].pairs[0]).x;
      const float bottom = unpack_pair<T>(prev_qr[m].pairs[1]).x;
#pragma unroll
      for (auto& tile : scores[m]) tile = {{top, top, bottom, bottom}};
    }
  }

  SUBLAYERS_DEVICE void add_content_scores(Storage& smem, int stage, Scores& scores) {
#pragma unroll
    for (int k = 0; k < kMmaK; ++k) {
#pragma unroll
      for (int n = 0; n < kGroups; ++n) {
        const FragmentsB keys = load_b(smem.mainloop.keys[stage], 16 * n, 16 * k);
#pragma unroll
        for (int m = 0; m < kMmaM; ++m) mma_n16<T>(&scores[m][2 * n], content_q[m][k], keys);
      }
    }
  }

  // acc += dropout(softmax(scores)) v. `row` is the dropout mask's row for the warp's first query.
  SUBLAYERS_DEVICE void accumulate_output(Storage& smem, int stage, Scores& scores, const Dropout& dropout,
                                          uint64_t seed, uint32_t row, int key) {
    FragmentA probs[kMmaM][kGroups];
#pragma unroll
    for (int m = 0; m < kMmaM; ++m) softmax[m].update(scores[m], probs[m]);
    if (dropout.seed) {
#pragma unroll
      for (int m = 0; m < kMmaM; ++m) {
#pragma unroll
        for (int j = 0; j < kBlockN / 2; ++j) {
          const int n = j / 4, i = j % 4;
          if (!get_keep_bit(dropout, seed, row + 16 * m + get_acc_row(i), key + get_score_col(n, i))) {
            probs[m][n / 2].pairs[n % 2 * 2 + i / 2] &= i % 2 ? 0x0000FFFFu : 0xFFFF0000u;
          }
        }
      }
    }
#pragma unroll
    for (int k = 0; k < kGroups; ++k) {
#pragma unroll
      for (int n = 0; n < kMmaK; ++n) {
        const FragmentsB values = load_b_transposed(smem.mainloop.values[stage], 16 * n, 16 * k);
#pragma unroll
        for (int m = 0; m < kMmaM; ++m) mma_n16<T>(&softmax[m].acc[2 * n], probs[m][k], values);
      }
    }
  }

  // A masked query is treated as a fully masked row, and a sequence longer than `max_seqlen` gives NaN.
  SUBLAYERS_DEVICE void override_invalid_rows(const SeqlenInfo& seq, int max_seqlen, int query) {
    const bool is_too_long = seq.is_sequence && seq.masks.key_length > max_seqlen;
#pragma unroll
    for (int j = 0; j < 4 * kMmaM; ++j) {
      const int m = j / 4, i = j % 4;
      const bool is_unmasked = is_query_unmasked(seq.masks, seq.head, query + off_m(m) + get_acc_row(i));
      if (is_unmasked && !is_too_long) continue;
      softmax[m].row_max[i / 2] = kInitialMax;
      softmax[m].row_sum.values[i] = is_unmasked ? NAN : 0.f;
#pragma unroll
      for (auto& tile : softmax[m].acc) tile.values[i] = 0.f;
    }
  }

  SUBLAYERS_DEVICE void store_partials(const FwdParams& p, int64_t head_row, int query, int split) {
#pragma unroll
    for (int j = 0; j < 2 * kMmaM; ++j) {
      const int m = j / 2, i = j % 2 * 2, row = query + off_m(m) + get_acc_row(i);
      if (row >= p.attention.masks.query_length) continue;
      auto* partial =
          reinterpret_cast<float2*>(p.partials + ((head_row + row) * p.num_splits + split) * (kHeadDim + 2));
#pragma unroll
      for (int n = 0; n < kHeadDim / 8; ++n) {
        const float* pair = &softmax[m].acc[n].values[i];
        partial[4 * n + get_lane_idx() % 4] = {pair[0], pair[1]};
      }
      if (get_lane_idx() % 4 == 0)
        partial[kHeadDim / 2] = {softmax[m].row_max[i / 2], softmax[m].row_sum.values[i]};
    }
  }

  SUBLAYERS_DEVICE void stage_output(Storage& smem, const FwdParams& p, HeadIndex head, int query,
                                     int length) {
#pragma unroll
    for (int j = 0; j < 2 * kMmaM; ++j) {
      const int m = j / 2, i = j % 2 * 2, row = off_m(m) + get_acc_row(i);
      const float sum = softmax[m].row_sum.values[i];
      const float factor = sum == 0.f ? 0.f : p.attention.dropout.keep_scale * fast_reciprocal(sum);
#pragma unroll
      for (int n = 0; n < kHeadDim / 8; ++n) {
        const float2 exact{softmax[m].acc[n].values[i] * factor, softmax[m].acc[n].values[i + 1] * factor};
        const uint32_t output = pack_pair<T>(exact.x, exact.y);
        const float2 rounded = unpack_pair<T>(output);
        const int col = 8 * n + get_acc_col(0);
        store_shared(smem.epilogue[0].at(row, col), output);
        store_shared(smem.epilogue[1].at(row, col), pack_pair<T>(exact.x - rounded.x, exact.y - rounded.y));
      }
      if (p.lse.data && get_lane_idx() % 4 == 0 && query + row < length) {
        *p.lse.at<float>(head, query + row) = compute_lse(softmax[m].row_max[i / 2], sum);
      }
    }
  }
};

template <typename T, int kHeadDim, bool kExtended>
__global__ void __launch_bounds__(kFwdThreads<kHeadDim>) rel_attention_fwd_kernel(const FwdParams p) {
  using Warp = FwdWarp<T, kHeadDim>;
  constexpr int kThreads = kFwdThreads<kHeadDim>;
  auto& smem = get_shared_storage<FwdStorage<T, kHeadDim>>();
  const Attention& a = p.attention;

  // Reverse order, so that causal attention's longest main loops are scheduled first.
  const unsigned num_tiles = count_tiles<kExtended>(a, a.masks.query_length, kBlockM);
  const int index = num_tiles - 1 - blockIdx.x % num_tiles;
  const int split = blockIdx.x / num_tiles % p.num_splits, bh_idx = blockIdx.x / num_tiles / p.num_splits;
  const SeqlenInfo seq = find_sequence<kExtended, kBlockM>(a, a.get_head(bh_idx), index);
  const Masks& masks = seq.masks;
  const HeadIndex head = seq.head;
  const int tile = seq.tile, query = tile * kBlockM;
  if (kExtended && query >= masks.query_length) return;
  const int64_t head_row = int64_t(bh_idx) * a.masks.query_length + seq.start;
  RowLoader<T, kHeadDim>(a.q, head, a.head_size)
      .template copy_to<kThreads, false>(smem.prologue.queries, query,
                                         [&](int row) { return row < masks.query_length; });
  cp_async_commit();
  if (const int pair = threadIdx.x; pair < kHeadDim / 2) {
    store_shared(&smem.prologue.biases[0][pair],
                 load_pair<T>(a.content_bias, head, 0, 2 * pair, a.head_size));
    store_shared(&smem.prologue.biases[1][pair],
                 load_pair<T>(a.position_bias, head, 0, 2 * pair, a.head_size));
  }

  Warp warp;
  Interval loop = get_key_range(masks, head, tile, query, kBlockM).loop;
  if (kExtended && !(seq.is_sequence && has_unmasked_query<kBlockM>(masks, head, query))) loop = {};
  const int split_size = cdiv(max(loop.end - loop.begin, 0), p.num_splits * kBlockN) * kBlockN;
  const int key_begin = loop.begin + split * split_size, key_end = min(loop.end, key_begin + split_size);
  const int warp_query = query + warp.off_m();
  BlockRange warp_range = get_key_range(masks, head, tile, warp_query, 16 * Warp::kMmaM);
  if (kExtended && !has_unmasked_query<16 * Warp::kMmaM>(masks, head, warp_query)) warp_range.loop = {};
  const bool is_noncontiguous = get_key_bounds(masks, head).is_noncontiguous;
  const auto get_k_mask = [&](int key) {
    return is_noncontiguous ? load_k_mask<kBlockN>(masks, head, key) : make_prefix_mask(key_end - key);
  };
  const uint64_t seed = a.dropout.seed ? *a.dropout.seed : 0;

  cp_async_wait<0>();
  sync_block();
  warp.load_queries(smem, a.scale);
  sync_block();

  const RowLoader<T, kHeadDim> keys(a.k, head, a.head_size), values(a.v, head, a.value_size),
      table(a.r, head, a.head_size);
  auto& ring = smem.mainloop.table;
  const int num_steps = cdiv(max(key_end - key_begin, 0), kBlockN);
  const int first_table_row = a.table_offset + key_begin - query - (kBlockM - 1);
#pragma unroll 1
  for (int row = 0; row < kBlockM && num_steps > 0; row += kBlockN) {
    ring.template fill<kThreads, kExtended>(row / 16, table, first_table_row + row, a.table_length);
  }
  unsigned window = 0, write_index = kBlockM / 16;
  bool has_prev_qr = false;
  run_pipeline<2>(
      num_steps,
      [&](int step, int stage) {
        const int key = key_begin + step * kBlockN;
        const uint32_t k_mask = get_k_mask(key);
        const auto is_valid = [&](int row) { return k_mask >> (row - key) & 1; };
        keys.template copy_to<kThreads, true>(smem.mainloop.keys[stage], key, is_valid);
        values.template copy_to<kThreads, true>(smem.mainloop.values[stage], key, is_valid);
        const int table_row = first_table_row + kBlockM + step * kBlockN;
        ring.template fill<kThreads, kExtended>(write_index, table, table_row, a.table_length);
        write_index = ring.wrap(write_index + kBlockN / 16);
      },
      [&](int step, int stage) {
        const int key = key_begin + step * kBlockN;
        if (key < warp_range.loop.end && key + kBlockN > warp_range.loop.begin) {
          if (!has_prev_qr) warp.init_qr(smem, window);
          has_prev_qr = true;
          typename Warp::Scores scores;
          constexpr int kWarpM = 16 * Warp::kMmaM;
          if (kExtended &&
              is_window_clamped(a, a.table_offset + key - warp_query - (kWarpM - 1), kWarpM + kBlockN)) {
            warp.set_clamped_scores(scores);
          } else {
            warp.set_position_scores(smem, window, scores);
          }
          warp.add_content_scores(smem, stage, scores);
          if (warp_range.needs_mask(key, kBlockN)) {
            const uint32_t row_masks =
                get_row_masks<kWarpM, kBlockN>(masks, head, warp_query, key, get_k_mask(key));
#pragma unroll
            for (int m = 0; m < Warp::kMmaM; ++m) apply_mask(scores[m], row_masks, 16 * m);
          }
          warp.accumulate_output(smem, stage, scores, a.dropout, seed, uint32_t(head_row + warp_query),
                                 seq.start + key);
        }
        window = ring.wrap(window + kBlockN / 16);
      });

  if (kExtended) warp.override_invalid_rows(seq, a.max_seqlen, query);
  if (p.partials) return warp.store_partials(p, head_row, query, split);
  warp.stage_output(smem, p, head, query, masks.query_length);
  sync_block();
  const auto store = [&](auto& staged, const Tensor4& tensor) {
    store_rows<kThreads, false>(staged, tensor, head, query, masks.query_length, a.value_size,
                                [](int) { return true; });
  };
  store(smem.epilogue[0], p.output);
  if (p.out_lo.data) store(smem.epilogue[1], p.out_lo);
}

// Combines the splits' partials. A warp processes one query.
template <typename T, int kHeadDim>
__global__ void __launch_bounds__(kCombineThreads) rel_attention_fwd_combine_kernel(const FwdParams p) {
  const Attention& a = p.attention;
  const int row = blockIdx.x * kCombineWarps + get_warp_idx(), query = row % a.masks.query_length;
  const HeadIndex head = a.get_head(row / a.masks.query_length);
  if (head.batch_idx >= a.batch_size) return;

  const auto* partials =
      reinterpret_cast<const float (*)[kHeadDim + 2]>(p.partials) + int64_t(row) * p.num_splits;
  float row_max = kInitialMax, sum = 0.f, acc[kHeadDim / kWarpSize] = {};
  for (int split = 0; split < p.num_splits; ++split) row_max = fmaxf(row_max, partials[split][kHeadDim]);
  for (int split = 0; split < p.num_splits; ++split) {
    const float rescale = fast_exp2(partials[split][kHeadDim] - row_max);
    sum += rescale * partials[split][kHeadDim + 1];
#pragma unroll
    for (int i = 0; i < kHeadDim / kWarpSize; ++i)
      acc[i] += rescale * partials[split][i * kWarpSize + get_lane_idx()];
  }

#pragma unroll
  for (int i = 0; i < kHeadDim / kWarpSize; ++i) {
    const int col = i * kWarpSize + get_lane_idx();
    if (col >= a.value_size) break;
    const float exact = sum == 0.f ? 0.f : acc[i] * a.dropout.keep_scale * fast_reciprocal(sum);
    *p.output.at<T>(head, query, col) = T(exact);
    if (p.out_lo.data) *p.out_lo.at<T>(head, query, col) = T(exact - float(T(exact)));
  }
  if (p.lse.data && get_lane_idx() == 0) *p.lse.at<float>(head, query) = compute_lse(row_max, sum);
}

void rel_attention_fwd(const FwdParams& params, LaunchContext ctx) {
  const Attention& a = params.attention;
  const int64_t batch_heads = int64_t(a.batch_size) * a.num_heads, num_queries = a.masks.query_length;
  dispatch_variant(a, [&]<typename T, int kHeadDim, bool kExtended>() {
    const int num_tiles = count_tiles<kExtended>(a, a.masks.query_length, kBlockM);
    launch<FwdStorage<T, kHeadDim>>(rel_attention_fwd_kernel<T, kHeadDim, kExtended>,
                                    batch_heads * params.num_splits * num_tiles, kFwdThreads<kHeadDim>, ctx,
                                    params);
    if (!params.partials) return;
    launch(rel_attention_fwd_combine_kernel<T, kHeadDim>, cdiv(batch_heads * num_queries, kCombineWarps),
           kCombineThreads, ctx, params);
  });
}

}  // namespace sublayers
