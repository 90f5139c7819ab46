// gMLP's gate:  y = input_act(u) * gate_act(preact),  with  preact = W norm(v) + bias + extra.
//
// `u` and `v` are strided views of the halves of z. Only z and the norm's statistics are saved, and backward
// recomputes `preact` from a `v` that is already normalised.
#include "../common/launch.cuh"
#include "mainloop.cuh"

namespace sublayers {

template <typename T>
struct GateOperands {
  Chunk<T> mixed, u, extra, grad;
  bool is_unmasked;
};

// `add_bias(row, mixed)` returns W v + bias. With kPrecomputed, `mixed` = W v is loaded from `v`.
template <typename T, bool kBackward, bool kPrecomputed, typename AddBias>
SUBLAYERS_DEVICE void run_gate_epilogue(const GateParams& p, const TileCoord& coord, AddBias add_bias) {
  const int col = coord.off_n + get_thread_col();
  const auto load = [&](int row, bool is_valid) {
    const int token = coord.off_m + row;
    return GateOperands<T>{
        .mixed = p.v.load<T>(coord.batch_idx, token, col, kPrecomputed && is_valid),
        .u = p.u.load<T>(coord.batch_idx, token, col, is_valid),
        .extra = p.extra.load<T>(coord.batch_idx, token, col, is_valid),
        .grad = p.grad.load<T>(coord.batch_idx, token, col, kBackward && is_valid),
        .is_unmasked =
            !p.mask || (is_valid && p.mask[int64_t(coord.batch_idx) * p.extent.seqlen_out + token]),
    };
  };
  run_epilogue(coord, load, [&](int row, const GateOperands<T>& loaded) {
    const FloatChunk biased = add_bias(row, loaded.mixed), extra = loaded.extra.to_float();
    FloatChunk gate = tabulate([&](int i) { return biased[i] + extra[i]; }), u = loaded.u.to_float();
    const FloatChunk gate_dact = activate_chunk(p.gate_activation, gate);
    const FloatChunk u_dact = activate_chunk(p.input_activation, u);
    const auto store = [&](const TensorRef& dst, auto value) {
      dst.store<T>(coord.batch_idx, coord.off_m + row, col,
                   loaded.is_unmasked ? tabulate(value) : FloatChunk{});
    };
    if constexpr (kBackward) {
      const FloatChunk grad = loaded.grad.to_float();
      store(p.out, [&](int i) { return grad[i] * u[i] * gate_dact[i]; });
      if (p.grad_u.data) store(p.grad_u, [&](int i) { return grad[i] * gate[i] * u_dact[i]; });
    } else {
      store(p.out, [&](int i) { return u[i] * gate[i]; });
    }
  });
}

template <typename T, bool kBackward>
__global__ void __launch_bounds__(kThreads, 2) spatial_gate_kernel(const GateParams p) {
  auto& smem = get_shared_storage<MatmulStorage<T>>();
  const TileCoord coord(p.extent, p.layer.triangle);
  prefetch_tile<T>(p.u, coord);
  prefetch_tile<T>(p.extra, coord);
  if constexpr (kBackward) prefetch_tile<T>(p.grad, coord);

  WarpAcc acc;
  if (!kBackward && p.norm.stats) {
    dispatch_mainloop<!kBackward>(p.layer.is_toeplitz, acc, smem, coord, p.extent, p.layer, p.v, p.norm);
  } else {
    dispatch_mainloop<false>(p.layer.is_toeplitz, acc, smem, coord, p.extent, p.layer, p.v, p.norm);
  }
  store_output_tile(smem.output, acc, coord, p.extent, p.layer);
  sync_block();

  run_gate_epilogue<T, kBackward, false>(
      p, coord, [&](int row, const Chunk<T>&) { return load_output_chunk(smem.output, row); });
}

// The epilogue alone, for a W v that is already in global memory.
template <typename T, bool kBackward>
__global__ void __launch_bounds__(kThreads) spatial_gate_epilogue_kernel(const GateParams p) {
  const TileCoord coord(p.extent, Triangle::kFull);
  const T* biases = static_cast<const T*>(p.layer.bias);
  run_gate_epilogue<T, kBackward, true>(p, coord, [&](int row, const Chunk<T>& chunk) {
    const float bias =
        biases ? float(biases[int64_t(coord.head) * p.extent.seqlen_out + coord.off_m + row]) : 0.f;
    const FloatChunk mixed = chunk.to_float();
    return tabulate([&](int i) { return mixed[i] + bias; });
  });
}

void spatial_gate(const GateParams& params, LaunchContext ctx) {
  dispatch_16bit_dtype(params.dtype, [&]<typename T>(T) {
    if (!params.layer.packed) {
      return launch(
          params.grad.data ? spatial_gate_epilogue_kernel<T, true> : spatial_gate_epilogue_kernel<T, false>,
          params.extent.num_blocks(), kThreads, ctx, params);
    }
    launch<MatmulStorage<T>>(params.grad.data ? spatial_gate_kernel<T, true> : spatial_gate_kernel<T, false>,
                             params.extent.num_blocks(), kThreads, ctx, params);
  });
}

}  // namespace sublayers
