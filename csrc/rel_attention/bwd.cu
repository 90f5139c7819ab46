// All gradients of relative attention, from one recomputation of the probabilities:
//
//   grad_scores = probs * (grad v^T - delta);  `grad_qr` is that, skewed from keys to table rows
//   grad_v = probs^T grad
//   grad_k = scale * grad_scores^T (q + content_bias)
//   grad_r = scale * grad_qr^T (q + position_bias)
//   grad_q = scale * (grad_scores k + grad_qr r),  whose two terms sum to the gradients of the biases
//
// A block processes kBlockN keys of one head and loops over the queries. grad_k and grad_v stay in registers,
// as does a table row's gradient while the row is in the window. grad_q and grad_r are added atomically to
// `dq_accum` and `dr_accum`. In deterministic mode a block has several tiles and private accumulators.
//
// If a step's window is clamped to one table row, `grad_qr` reduces to 16 partial row sums of `grad_scores`.
#include "../common/launch.cuh"
#include "bwd_preprocess.cuh"
#include "scores.cuh"

namespace sublayers {

// A warp accumulates 32 x 32 elements of each of grad_k, grad_v and grad_r.
template <int kHeadDim>
constexpr int kBwdBlockN = kBwdWarps * 32 * 32 / kHeadDim;

// Padding at each end of `dr_accum`. Clamped rows are added there, at a separate offset for each warp.
template <int kHeadDim, bool kExtended>
constexpr int kPadRows = kBlockM + kExtended * kBwdBlockN<kHeadDim>;
constexpr int kClampedCol = 16;  // of the partial row sums in `grad_qr`; unclamped steps overwrite them

// `grad_scores[a, b]` at `[a, 15 - a % 16 + b]`, and zeros around it.
template <typename T, int kBlockN>
struct alignas(128) SkewedTile {
  // With rows 12 banks apart, neither the skewed stores nor ldmatrix have bank conflicts.
  static constexpr int kStride = kBlockN + 24;
  static_assert(kStride / 2 % 32 == 12);

  T values[kBlockM * kStride];

  SUBLAYERS_DEVICE T* at(unsigned row, unsigned col) { return values + row * kStride + col; }
};

template <typename T, int kHeadDim>
struct BwdStorage {
  static constexpr int kBlockN = kBwdBlockN<kHeadDim>;
  static constexpr int kStages = kHeadDim <= 64 ? 2 : 1;  // as many as fit

  SharedTile<T, kBlockN, kHeadDim> keys;
  union {
    SharedTile<T, kBlockN, kHeadDim> values;  // until they are loaded into registers
    struct {
      SharedTile<T, kBlockM, kBlockN> probs, grad_scores;
    } mainloop;
  };
  SkewedTile<T, kBlockN> grad_qr;
  TableRing<T, kHeadDim, kBlockN + kBlockM> table;
  SharedTile<T, kPackedRows, kHeadDim> packed[kStages];
  float2 row_stats[kStages][kBlockM];
};

// A warp's subtile of the scores: 16 queries and a quarter of the keys.
template <typename T, int kHeadDim>
struct ScoreWarp {
  using Storage = BwdStorage<T, kHeadDim>;
  static constexpr int kWarpN = Storage::kBlockN / 4, kGroups = kWarpN / 16, kMmaK = kHeadDim / 16;

  unsigned warp;
  FragmentB values[kMmaK][2 * kGroups];
  Accumulator scores[2 * kGroups], grad_probs[2 * kGroups];

  SUBLAYERS_DEVICE int off_m() const { return warp % 2 * 16; }
  SUBLAYERS_DEVICE int off_n() const { return warp / 2 * kWarpN; }

  SUBLAYERS_DEVICE void load_values(Storage& smem) {
#pragma unroll
    for (int k = 0; k < kMmaK; ++k) {
#pragma unroll
      for (int n = 0; n < kGroups; ++n) {
        const FragmentsB loaded = load_b(smem.values, off_n() + 16 * n, 16 * k);
        values[k][2 * n] = loaded.halves[0];
        values[k][2 * n + 1] = loaded.halves[1];
      }
    }
  }

  template <int kCount>
  SUBLAYERS_DEVICE void compute_qr(Storage& smem, unsigned window, int stage,
                                   Accumulator (&qr)[kGroups + 1][2]) {
#pragma unroll
    for (int k = 0; k < kMmaK; ++k) {
      const FragmentA queries = load_a(smem.packed[stage], kPositionRows + off_m(), 16 * k);
#pragma unroll
      for (int n = 0; n < kCount; ++n) {
        auto rows = smem.table.template get_group<true>(window + unsigned(16 - off_m() + off_n()) / 16 + n);
        mma_n16<T>(qr[n], queries, load_b(rows, 0, 16 * k));
      }
    }
  }

  SUBLAYERS_DEVICE void compute_scores(Storage& smem, unsigned window, int stage, bool is_clamped) {
    auto& packed = smem.packed[stage];
    Accumulator qr[kGroups + 1][2] = {};
    if (is_clamped) {
      compute_qr<1>(smem, window, stage, qr);
#pragma unroll
      for (int n = 1; n < 2 * (kGroups + 1); ++n) qr[n / 2][n % 2] = qr[0][0];
    } else {
      compute_qr<kGroups + 1>(smem, window, stage, qr);
    }
#pragma unroll
    for (auto& tile : grad_probs) tile = {};
#pragma unroll
    for (int k = 0; k < kMmaK; ++k) {
      const FragmentA grads = load_a(packed, kGradRows + off_m(), 16 * k);
#pragma unroll
      for (int n = 0; n < 2 * kGroups; ++n) mma<T>(grad_probs[n], grads, values[k][n]);
    }
#pragma unroll
    for (int n = 0; n < kGroups; ++n) {
      rel_shift<T>(&scores[2 * n], convert_to_a<T>(qr[n][0], qr[n][1]),
                   convert_to_a<T>(qr[n + 1][0], qr[n + 1][1]));
    }
#pragma unroll
    for (int k = 0; k < kMmaK; ++k) {
      const FragmentA queries = load_a(packed, kContentRows + off_m(), 16 * k);
#pragma unroll
      for (int n = 0; n < kGroups; ++n) {
        mma_n16<T>(&scores[2 * n], queries, load_b(smem.keys, off_n() + 16 * n, 16 * k));
      }
    }
  }

  // Stores the probabilities, after dropout but without `keep_scale`, and the gradient of the scores in
  // shared memory. `row` and `key` are the subtile's offsets in the dropout mask.
  template <bool kDropout>
  SUBLAYERS_DEVICE void store_tiles(Storage& smem, int stage, const Dropout& dropout, uint64_t seed,
                                    uint32_t row, int key, bool is_clamped) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int warp_row = get_acc_row(2 * half), tile_row = off_m() + warp_row;
      const auto [lse, delta] = load_shared<float2>(&smem.row_stats[stage][tile_row]);
      float sum = 0.f;
#pragma unroll
      for (int n = 0; n < 2 * kGroups; ++n) {
        float probs[2], grads[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const float prob = fast_exp2(scores[n].values[2 * half + i] - lse);
          const float grad_prob = grad_probs[n].values[2 * half + i];
          const bool keep =
              !kDropout || get_keep_bit(dropout, seed, row + warp_row, key + get_score_col(n, i));
          probs[i] = keep ? prob : 0.f;
          grads[i] = prob * ((keep ? grad_prob : 0.f) * (kDropout ? dropout.keep_scale : 1.f) - delta);
        }
        const int col = off_n() + 8 * n + get_acc_col(0);
        const uint32_t pair = pack_pair<T>(grads[0], grads[1]);
        store_shared(smem.mainloop.probs.at(tile_row, col), pack_pair<T>(probs[0], probs[1]));
        store_shared(smem.mainloop.grad_scores.at(tile_row, col), pair);
        sum += grads[0] + grads[1];
        if (is_clamped) continue;
        T* skewed = smem.grad_qr.at(tile_row, 15 - warp_row + off_n() + get_lane_idx() % 4) + 8 * n;
        store_shared(skewed, uint16_t(pair));
        store_shared(skewed + 4, uint16_t(pair >> 16));
      }
      if (is_clamped) {
        T* partial = smem.grad_qr.at(tile_row, kClampedCol + warp / 2 * 4 + get_lane_idx() % 4);
        store_shared(partial, uint16_t(pack_pair<T>(sum, 0.f)));
      }
    }
  }
};

// Atomically adds the transpose of `tile` to the first `num_rows` rows of `accum`. Transposed, eight lanes
// cover one 32-byte sector.
template <int kHeadDim>
SUBLAYERS_DEVICE void add_transposed(float* accum, const Accumulator& tile, float factor, int num_rows = 8) {
  float* dst = accum + (get_acc_col(0) * kHeadDim + get_acc_row(0));
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (num_rows == 8 || get_acc_col(i) < num_rows)
      atomic_add(dst + i % 2 * kHeadDim + i / 2 * 8, tile.values[i] * factor);
  }
}

// A warp's 32 x 32 subtile of a gradient whose rows are the block's keys, or the window's table rows.
template <typename T, int kHeadDim>
struct GradWarp {
  using Storage = BwdStorage<T, kHeadDim>;

  unsigned warp;
  Accumulator acc[2][4] = {};

  SUBLAYERS_DEVICE int off_m() const { return warp / (kHeadDim / 32) * 32; }
  SUBLAYERS_DEVICE int off_d() const { return warp % (kHeadDim / 32) * 32; }

  // acc += lhs^T packed[packed_row : packed_row + kBlockM]
  template <typename Lhs, typename Packed>
  SUBLAYERS_DEVICE void accumulate_kv(Lhs& lhs, Packed& packed, int packed_row) {
#pragma unroll
    for (int k = 0; k < kBlockM; k += 16) {
      const FragmentA a[] = {load_a_transposed(lhs, off_m(), k), load_a_transposed(lhs, off_m() + 16, k)};
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        const FragmentsB b = load_b_transposed(packed, off_d() + 16 * n, packed_row + k);
#pragma unroll
        for (int m = 0; m < 2; ++m) mma_n16<T>(&acc[m][2 * n], a[m], b);
      }
    }
  }

  template <typename Tile>
  SUBLAYERS_DEVICE void store_tile(Tile& tile, float factor) {
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      Accumulator scaled = acc[j / 4][j % 4];
#pragma unroll
      for (float& value : scaled.values) value *= factor;
      store_accumulator(tile, off_m() + j / 4 * 16, off_d() + j % 4 * 8, scaled);
    }
  }

  // Accumulates grad_r, transposed, for the window's rows from `row` on. Later queries use earlier rows.
  SUBLAYERS_DEVICE void accumulate_table(Storage& smem, int stage, int row, bool is_clamped) {
#pragma unroll
    for (int k = 0; k < kBlockM; k += 16) {
      const FragmentA a[] = {load_a_transposed(smem.packed[stage], off_d(), kPositionRows + k),
                             load_a_transposed(smem.packed[stage], off_d() + 16, kPositionRows + k)};
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        const int col = row + 16 * n - (16 - k);
        if (col < 0 || col > Storage::kBlockN || (is_clamped && col != kClampedCol)) continue;
        const FragmentsB b = load_b_transposed(smem.grad_qr, col, k);
#pragma unroll
        for (int m = 0; m < 2; ++m) mma_n16<T>(&acc[m][2 * n], a[m], b);
      }
    }
  }

  template <bool kClamp>
  SUBLAYERS_DEVICE void flush_table(float* dr_accum, int first, int length) {
    if (kClamp && first <= -kBlockM) first = -2 * kBlockM - off_m();
    if (kClamp && first >= length) first = length + kBlockM + off_m();
    if (kClamp || (-kBlockM < first && first < length)) {
      float* dst = dr_accum + int64_t(first + kPadRows<kHeadDim, kClamp>) * kHeadDim + off_d();
#pragma unroll
      for (int j = 0; j < 8; ++j)
        add_transposed<kHeadDim>(dst + j / 2 * 8 * kHeadDim + j % 2 * 16, acc[j % 2][j / 2], kLn2);
    }
#pragma unroll
    for (int j = 0; j < 8; ++j) acc[j % 2][j / 2] = {};
  }
};

// A warp's subtile of grad_q, transposed: a quarter of kHeadDim for 16 queries.
template <typename T, int kHeadDim>
struct QueryGradWarp {
  using Storage = BwdStorage<T, kHeadDim>;
  static constexpr int kMmaM = kHeadDim / 64;

  unsigned warp;
  float bias_acc[2][kMmaM][2] = {};  // [content or position][tile][half]

  SUBLAYERS_DEVICE int off_m() const { return warp % 2 * 16; }
  SUBLAYERS_DEVICE int off_d() const { return warp / 2 * 16 * kMmaM; }

  template <bool kClamped>
  SUBLAYERS_DEVICE void compute_terms(Storage& smem, unsigned window, Accumulator (&terms)[2][kMmaM][2]) {
#pragma unroll
    for (int k = 0; k <= Storage::kBlockN; k += 16) {
      const auto add_term = [&](auto& term, auto& grads, auto& rows, int row) {
        const FragmentsB b = load_b(grads, off_m(), k);
#pragma unroll
        for (int m = 0; m < kMmaM; ++m)
          mma_n16<T>(term[m], load_a_transposed(rows, off_d() + 16 * m, row), b);
      };
      if (k < Storage::kBlockN) add_term(terms[0], smem.mainloop.grad_scores, smem.keys, k);
      auto rows = smem.table.template get_group<false>(window + unsigned(16 - off_m() + k) / 16);
      if (!kClamped || k == kClampedCol) add_term(terms[1], smem.grad_qr, rows, 0);
    }
  }

  // `dq_accum` is null, or points to the step's first query. Only `num_queries` rows belong to this sequence.
  template <bool kExtended>
  SUBLAYERS_DEVICE void accumulate(Storage& smem, unsigned window, float* dq_accum, float scale,
                                   int num_queries, bool is_clamped) {
    Accumulator terms[2][kMmaM][2] = {};
    is_clamped ? compute_terms<true>(smem, window, terms) : compute_terms<false>(smem, window, terms);
#pragma unroll
    for (int j = 0; j < 2 * kMmaM; ++j) {
      const int m = j / 2, n = j % 2;
      Accumulator total;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        bias_acc[0][m][i / 2] += terms[0][m][n].values[i];
        bias_acc[1][m][i / 2] += terms[1][m][n].values[i];
        total.values[i] = terms[0][m][n].values[i] + terms[1][m][n].values[i];
      }
      if (dq_accum)
        add_transposed<kHeadDim>(dq_accum + (off_m() * kHeadDim + off_d()) + 8 * n * kHeadDim + 16 * m, total,
                                 scale, kExtended ? num_queries - off_m() - 8 * n : 8);
    }
  }

  SUBLAYERS_DEVICE void store_bias_partials(float* partials, float scale) {
#pragma unroll
    for (int j = 0; j < 4 * kMmaM; ++j) {
      const int term = j % 2, half = j / 2 % 2, m = j / 4;
      float sum = bias_acc[term][m][half];
      sum += shuffle_xor(sum, 1);
      sum += shuffle_xor(sum, 2);
      const int col = off_d() + 16 * m + get_acc_row(2 * half);
      if (get_lane_idx() % 4 == 0) partials[(off_m() / 16 * 2 + term) * kHeadDim + col] = sum * scale;
    }
  }
};

template <typename T, int kHeadDim, bool kExtended>
__global__ void __launch_bounds__(kBwdThreads) rel_attention_bwd_kernel(const BwdParams p) {
  using Storage = BwdStorage<T, kHeadDim>;
  using Scores = ScoreWarp<T, kHeadDim>;
  constexpr int kBlockN = Storage::kBlockN, kStages = Storage::kStages, kThreads = kBwdThreads;
  auto& smem = get_shared_storage<Storage>();
  auto& ring = smem.table;
  const Attention& a = p.attention;

  const int split = blockIdx.x % p.num_splits, bh_idx = blockIdx.x / p.num_splits;
  const HeadIndex batch_head = a.get_head(bh_idx);
  const RowLoader<T, kHeadDim> table(a.r, batch_head, a.head_size);

  for (int i = threadIdx.x * kChunkSize; i < kBlockM * smem.grad_qr.kStride; i += kThreads * kChunkSize) {
    store_shared(smem.grad_qr.at(0, i), uint4{});
  }

  const unsigned warp = get_uniform_warp_idx();
  QueryGradWarp<T, kHeadDim> grad_q{warp};
#pragma unroll 1
  for (int index = split; kExtended ? index < count_tiles<true>(a, a.masks.key_length, kBlockN)
                                    : index * kBlockN < a.masks.key_length;
       index += p.num_splits) {
    const SeqlenInfo seq = find_sequence<kExtended, kBlockN>(a, batch_head, index);
    const Masks& masks = seq.masks;
    const HeadIndex head = seq.head;
    const int key = seq.tile * kBlockN;
    const auto is_valid = [&](int key) { return is_key_unmasked(masks, head, key); };
    BlockRange range = get_query_range(masks, head, seq.tile, kBlockN);
    if (kExtended && !seq.is_sequence) range.loop = {};
    if (kExtended && masks.query_bounds.data) {  // masked queries need no mask, since their `lse` is infinite
      const MaskBounds bounds = load_bounds(masks.query_bounds, head, 0);
      range.loop = {max(range.loop.begin, bounds.begin), min(range.loop.end, bounds.end)};
    }
    // The extended kernel recomputes `split`, to save a register.
    const auto get_split_accum = [&](const Tensor4& accum, HeadIndex head, int64_t stride) {
      return accum.data ? accum.at<float>(head) + (kExtended ? index % p.num_splits : split) * stride
                        : nullptr;
    };
    const int first_query = range.loop.begin / kBlockM * kBlockM;
    const auto get_table_row = [&](int query) { return a.table_offset + key - query - (kBlockM - 1); };
    const auto copy_step = [&](int query, unsigned window, int stage) {
      const int64_t step = int64_t(bh_idx) * count_tiles<kExtended>(a, a.masks.query_length, kBlockM) +
                           (seq.get_first_tile(kBlockM) + unsigned(query) / kBlockM);
      cp_async_tile<kThreads>(smem.packed[stage], static_cast<T*>(p.packed) + step * kPackedRows * kHeadDim,
                              kHeadDim, kPackedRows, kHeadDim);
      if (threadIdx.x < kBlockM) {
        cp_async<8>(&smem.row_stats[stage][threadIdx.x], p.row_stats + step * kBlockM + threadIdx.x, 8);
      }
      ring.template fill<kThreads, kExtended>(window, table, get_table_row(query), a.table_length);
      cp_async_commit();
    };

    GradWarp<T, kHeadDim> grad_k{warp}, grad_v{warp};
    if (range.loop.begin < range.loop.end) {
      RowLoader<T, kHeadDim>(a.k, head, a.head_size)
          .template copy_to<kThreads, true>(smem.keys, key, is_valid);
      RowLoader<T, kHeadDim>(a.v, head, a.value_size)
          .template copy_to<kThreads, true>(smem.values, key, is_valid);
#pragma unroll 1
      for (int row = kBlockM; row <= kBlockN; row += kBlockM) {
        ring.template fill<kThreads, kExtended>(row / 16, table, get_table_row(first_query) + row,
                                                a.table_length);
      }
      copy_step(first_query, 0, 0);
      Scores subtile{warp};
      const int warp_key = key + subtile.off_n();
      const uint32_t k_mask = load_k_mask<Scores::kWarpN>(masks, head, warp_key);
      cp_async_wait<0>();
      sync_block();
      subtile.load_values(smem);

      // The window slides towards the table's first row, so a warp's rows move towards the window's end.
      GradWarp<T, kHeadDim> grad_r{warp};
      float* const dr_accum = get_split_accum(p.dr_accum, batch_head, p.dr_split_stride);
      float* const dq_accum = get_split_accum(p.dq_accum, head, p.dq_split_stride);
      const bool needs_grad_r = dr_accum && grad_r.off_d() < a.head_size;
      unsigned window = 0, warp_row = grad_r.off_m();
      int query = first_query, stage = 0;
#pragma unroll 1
      while (true) {
        const bool is_last = query + kBlockM >= range.loop.end;
        const unsigned next_window = ring.wrap(window + ring.kGroups - kBlockM / 16);
        cp_async_wait<0>();
        sync_block();
        if (kStages == 2 && !is_last) copy_step(query + kBlockM, next_window, stage ^ 1);

        const int warp_query = query + subtile.off_m();
        const bool is_clamped = kExtended && is_window_clamped(a, get_table_row(query), kBlockN + kBlockM);
        subtile.compute_scores(smem, window, stage, is_clamped);
        if (k_mask != ~0u || range.needs_mask(warp_query, 16)) {
          apply_mask(subtile.scores,
                     get_row_masks<16, Scores::kWarpN>(masks, head, warp_query, warp_key, k_mask), 0);
        }
        const uint32_t row = uint32_t(bh_idx) * a.masks.query_length + seq.start + warp_query;
        if (a.dropout.seed) {  // reloaded in each step, to save a register
          subtile.template store_tiles<true>(smem, stage, a.dropout, *a.dropout.seed, row,
                                             seq.start + warp_key, is_clamped);
        } else {
          subtile.template store_tiles<false>(smem, stage, a.dropout, 0, row, seq.start + warp_key,
                                              is_clamped);
        }
        sync_block();

        if (needs_grad_r) {
          if (warp_row == 0) {  // the warp's previous rows leave the window after this step
            grad_r.accumulate_table(smem, stage, kBlockN, is_clamped);
            grad_r.template flush_table<kExtended>(dr_accum, get_table_row(query) + kBlockN, a.table_length);
          }
          grad_r.accumulate_table(smem, stage, warp_row, is_clamped);
        }
        grad_v.accumulate_kv(smem.mainloop.probs, smem.packed[stage], kGradRows);
        grad_k.accumulate_kv(smem.mainloop.grad_scores, smem.packed[stage], kContentRows);
        if (kStages == 1 && !is_last) {
          sync_block();
          copy_step(query + kBlockM, next_window, 0);
        }
        if ((dq_accum || p.bias_partials) && grad_q.off_d() < a.head_size) {
          grad_q.template accumulate<kExtended>(smem, window,
                                                dq_accum ? dq_accum + int64_t(query) * kHeadDim : nullptr,
                                                a.scale, masks.query_length - query, is_clamped);
        }
        if (is_last) break;
        query += kBlockM, window = next_window, stage = (stage + 1) % kStages;
        warp_row = (warp_row + kBlockM) % kBlockN;
      }
      if (needs_grad_r)
        grad_r.template flush_table<kExtended>(dr_accum, get_table_row(query) + warp_row, a.table_length);
      sync_block();
    }

    grad_k.store_tile(smem.keys, kLn2);  // scale * log2(e) is folded into the queries
    grad_v.store_tile(smem.values, a.dropout.keep_scale);
    sync_block();
    if (p.grad_k.data)
      store_rows<kThreads, true>(smem.keys, p.grad_k, head, key, masks.key_length, a.head_size, is_valid);
    if (p.grad_v.data)
      store_rows<kThreads, true>(smem.values, p.grad_v, head, key, masks.key_length, a.value_size, is_valid);
    sync_block();
  }
  if (p.bias_partials)
    grad_q.store_bias_partials(p.bias_partials + int64_t(blockIdx.x) * 4 * kHeadDim, a.scale);
}

void rel_attention_bwd(const BwdParams& params, LaunchContext ctx) {
  const Attention& a = params.attention;
  const int64_t batch_heads = int64_t(a.batch_size) * a.num_heads;
  dispatch_variant(a, [&]<typename T, int kHeadDim, bool kExtended>() {
    const int64_t num_tiles = batch_heads * count_tiles<kExtended>(a, a.masks.query_length, kBlockM);
    launch(rel_attention_bwd_preprocess_kernel<T, kHeadDim, kExtended>, num_tiles * kBlockM / kBwdWarps,
           kBwdThreads, ctx, params);
    launch<BwdStorage<T, kHeadDim>>(rel_attention_bwd_kernel<T, kHeadDim, kExtended>,
                                    batch_heads * params.num_splits, kBwdThreads, ctx, params);
  });
}

}  // namespace sublayers
