"""`Stages` as the kernels of csrc/token_mix/, in float16 and bfloat16.

The kernels access activations in aligned chunks of 8 channels, so a tensor with another layout is copied to
a padded buffer. Weights are always packed, which also transposes them and applies the causal mask.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.dispatch.candidates import Candidate, UnsupportedProblemError
from ..._runtime.hardware import Gpu
from ..._runtime.launch import extension
from ..._runtime.sizes import cdiv, round_up
from ...triton_kernels.token_mix.operands import MLP, Gate, GateBackward, GateGradients, Layer, Source
from ..common.cuda_params import ACTIVATION_CODES, DTYPE_CODES, make_dropout_params
from ..common.dropout import Dropout
from . import algorithm, cuda_params
from .args import MixProblem
from .cuda_params import Extent, Heads, TensorRef, make_ref
from .stages import OptionalPair, Stages

MAX_INDEX = 2**30  # tokens in a batch, or channels: only addresses are int64
MAX_PACKED_BYTES = 64 << 20

# As in csrc/token_mix/params.h.
_CHUNK_SIZE, _WARP_SIZE = 8, 32
_BLOCK_M, _BLOCK_K = 128, 32
_MAX_NORM_THREADS, _NORM_BACKWARD_ROWS = 512, 2
_MLP_BLOCK_K, _MLP_MAX_TOKENS = 16, (64, 208, 256)  # the latter are mlp.cu's instantiations
_REDUCE_THREADS, _MAX_REDUCE_ITEMS = 256, 6
_TRIANGLE_CODES = {"full": 0, "lower": 1, "upper": 2}

# Every M tile recomputes a fused norm, at about a fifth of the cost of writing its result to memory.
_MAX_FUSED_NORM_SEQLEN = 4 * _BLOCK_M
# Toeplitz blocks differ in length. Short splits keep concurrent blocks on the same K tiles, which hit in L2.
_MAX_TOEPLITZ_STEPS = 256
# One thread sums up to this many partials. More are split between a block's warps.
_MAX_SERIAL_PARTIALS = 32
_NO_DROPOUT = Dropout()


def get_candidates(pass_name: str, run: Callable[..., Any], problem: MixProblem, gpu: Gpu) -> list[Candidate]:
    if problem.dtype.itemsize != 2:
        raise UnsupportedProblemError(f"its mixing kernels take float16 and bfloat16, got {problem.dtype}")
    num_tokens = problem.batch_size * max(problem.seqlen_in, problem.seqlen_out)
    if max(num_tokens, problem.num_channels) > MAX_INDEX:
        raise UnsupportedProblemError(
            "its mixing kernels take up to 2^30 channels, and 2^30 tokens in a batch once its size and "
            "length are rounded up to powers of two"
        )
    return algorithm.make_candidates("cuda", pass_name, run, problem, {"mma": CudaStages(gpu)})


@dataclasses.dataclass(frozen=True)
class CudaStages(Stages):
    gpu: Gpu

    def normalize(
        self, source: Source, dtype: torch.dtype, eps: float | None = None, out: Tensor | None = None
    ) -> Tensor:
        if source.is_identity:
            return source.x.to(dtype)
        out = source.x.new_empty(source.x.shape, dtype=dtype) if out is None else out
        _launch_norm(source, out, dtype, eps)
        return out

    def normalize_backward(
        self, grad: Tensor, source: Source, grad_x: Tensor | None, residual: Tensor | None, needs_norm: bool
    ) -> Tensor | None:
        batch_size, seqlen, num_channels = grad.shape
        num_threads = _count_norm_threads(num_channels)
        max_blocks = self.gpu.num_sms * (_MAX_NORM_THREADS // num_threads)
        num_blocks = min(batch_size * cdiv(seqlen, _NORM_BACKWARD_ROWS), max_blocks)
        shape = num_blocks, 2, round_up(num_channels, _CHUNK_SIZE)
        partials = grad.new_empty(shape, dtype=torch.float32) if needs_norm else None
        with _align_tensors(1, [grad, residual], [grad_x]) as (grad_ref, residual_ref, grad_x_ref):
            params = cuda_params.NormBackwardParams(
                source=_make_source(source),
                grad=grad_ref,
                residual=residual_ref,
                grad_x=grad_x_ref,
                partials=make_ref(partials),
                num_threads=num_threads,
                num_blocks=num_blocks,
                dtype=DTYPE_CODES[grad.dtype],
            )
            extension.launch_kernel("token_norm_backward", grad.device, params)
        return None if partials is None else partials[..., :num_channels]

    def matmul(self, x: Tensor, layer: Layer, out: Tensor | None = None) -> Tensor:
        return _launch_matmul(Source(x), layer, layer.allocate_output(x) if out is None else out)

    def compute_weight_grads(
        self, grad: Tensor, x: Tensor | None, layer: Layer, needs_bias_grad: bool
    ) -> OptionalPair:
        if x is not None and not layer.is_toeplitz:
            return self._compute_dense_grads(grad, x, layer, needs_bias_grad)
        grad_weight = None if x is None else self._compute_toeplitz_grad(grad, x, layer)
        return grad_weight, _launch_bias_grad(grad, layer.num_heads) if needs_bias_grad else None

    def mlp_forward(self, source: Source, eps: float, mlp: MLP, residual: bool) -> Tensor:
        (first, second, activation, dropout), x = mlp, source.x
        y = x.new_empty(x.shape) if residual else second.allocate_output(x)
        if max(first.seqlen_in, second.seqlen_out) <= _MLP_MAX_TOKENS[-1]:
            if source.norm is not None:
                _launch_norm(source, None, first.weight.dtype, eps)
            return _launch_mlp(source, (first, second), y, activation, dropout, residual)
        operand = self._prepare_operand(source, eps, first)
        postact = _launch_matmul(operand, first, first.allocate_output(x), activation, dropout)
        return _launch_matmul(Source(postact), second, y, residual=x if residual else None)

    def hidden_backward(
        self, grad: Tensor, x: Tensor, mlp: MLP, return_postact: bool
    ) -> tuple[Tensor, Tensor | None]:
        first, second, activation, dropout = mlp
        grad_preact = first.allocate_output(x)
        postact = first.allocate_output(x) if return_postact else None
        with _align_tensors(first.num_heads, [x, grad], [grad_preact, postact]) as refs:
            for extent, (w1, w2_transposed) in _pack_weights(x, first, second.transpose()):
                params = cuda_params.HiddenBackwardParams(
                    operands=(refs[0], refs[1]),
                    layers=(w1, w2_transposed),
                    grad_preact=refs[2],
                    postact=refs[3],
                    extent=extent,
                    activation=ACTIVATION_CODES[activation],
                    dropout=make_dropout_params(dropout),
                    dtype=DTYPE_CODES[x.dtype],
                )
                extension.launch_kernel("token_hidden_backward", x.device, params)
        return grad_preact, postact

    def gate_forward(self, mixed: Tensor, layer: Layer, gate: Gate) -> Tensor:
        return _launch_gate(mixed, layer, gate)

    def gate_backward(
        self, backward: GateBackward, mixed: Tensor, layer: Layer, gate: Gate, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        grad, grad_u, needs_grad = backward
        grad_preact = _launch_gate(mixed, layer, gate, grad, grad_u, out)
        return grad_preact, _launch_bias_grad(grad_preact, layer.num_heads) if "bias" in needs_grad else None

    def sum_partials(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        items: list[Any] = [cuda_params.ReduceItem()] * _MAX_REDUCE_ITEMS
        num_blocks = 0
        for index, (partials, out) in enumerate(pairs):
            num_partials, num_heads, num_rows, num_cols = partials.shape
            tile_cols = _REDUCE_THREADS if num_partials <= _MAX_SERIAL_PARTIALS else _WARP_SIZE
            is_fp32 = partials.dtype == torch.float32, out.dtype == torch.float32
            sizes = num_blocks, tile_cols, num_partials, num_rows, num_cols
            items[index] = cuda_params.ReduceItem(partials, out, *is_fp32, *sizes, *partials.stride())
            num_blocks += num_heads * num_rows * cdiv(num_cols, tile_cols)
        dtype = next((x.dtype for pair in pairs for x in pair if x.itemsize == 2), torch.float16)
        params = cuda_params.ReduceParams(tuple(items), num_blocks, DTYPE_CODES[dtype])
        extension.launch_kernel("token_reduce_partials", pairs[0][0].device, params)

    def fused_gate_forward(self, source: Source, eps: float, layer: Layer, gate: Gate) -> Tensor:
        return _launch_gate(self._prepare_operand(source, eps, layer), layer, gate)

    def fused_gate_weight_backward(
        self, backward: GateBackward, source: Source, layer: Layer, gate: Gate
    ) -> GateGradients:
        grad, grad_u, needs_grad = backward
        v = self.normalize(source, source.x.dtype)
        grad_preact = _launch_gate(Source(v), layer, gate, grad, grad_u)
        x = v if "weight" in needs_grad else None
        partials = self.compute_weight_grads(grad_preact, x, layer, "bias" in needs_grad)
        return GateGradients(grad_preact, *partials)

    def _prepare_operand(self, source: Source, eps: float, layer: Layer) -> Source:
        """Evaluate `source`, or only its statistics if the main loop can apply the norm."""
        dtype = layer.weight.dtype
        is_norm_only = source.norm is not None and source.activation == "identity" and source.x.dtype == dtype
        if is_norm_only and layer.seqlen_out <= _MAX_FUSED_NORM_SEQLEN:
            _launch_norm(source, None, dtype, eps)
            return source
        return Source(self.normalize(source, dtype, eps))

    def _compute_dense_grads(
        self, grad: Tensor, x: Tensor, layer: Layer, needs_bias_grad: bool
    ) -> tuple[Tensor, Tensor | None]:
        m_tiles, n_tiles = cdiv(layer.seqlen_out, _BLOCK_M), cdiv(layer.seqlen_in, _BLOCK_M)
        num_tiles = layer.num_heads * (m_tiles * n_tiles - layer.is_causal * m_tiles * (m_tiles - 1) // 2)
        num_splits = min(max(2 * self.gpu.num_sms // num_tiles, 1), _count_k_tiles(x, layer))
        dtype = x.dtype if num_splits == 1 else torch.float32
        weight = x.new_empty((num_splits, *layer.weight.shape), dtype=dtype)
        bias = x.new_empty(weight.shape[:3], dtype=torch.float32) if needs_bias_grad else None
        _launch_weight_grad(grad, x, layer, weight, bias)
        return weight, bias

    def _compute_toeplitz_grad(self, grad: Tensor, x: Tensor, layer: Layer) -> Tensor:
        seqlen, k_tiles = layer.seqlen_in, _count_k_tiles(x, layer)
        num_tiles = cdiv(seqlen, _BLOCK_M)
        num_diagonals = layer.num_heads * (num_tiles if layer.is_causal else 2 * num_tiles - 1)
        min_splits = cdiv(k_tiles * num_tiles, _MAX_TOEPLITZ_STEPS)
        # Three blocks fit on an SM, and a single wave of unequal blocks would have a long tail.
        num_splits = max(6 * self.gpu.num_sms // num_diagonals, min_splits)
        shape = min(num_splits, k_tiles), 2, layer.num_heads, 2 * num_tiles * _BLOCK_M
        planes = x.new_zeros(shape, dtype=torch.float32)
        _launch_weight_grad(grad, x, layer, planes, None)
        return planes.narrow(3, num_tiles * _BLOCK_M - seqlen + 1, 2 * seqlen - 1).flatten(0, 1)


def _launch_matmul(
    source: Source,
    layer: Layer,
    y: Tensor,
    activation: str = "identity",
    dropout: Dropout = _NO_DROPOUT,
    residual: Tensor | None = None,
) -> Tensor:
    x, norm = source.x, _make_norm(source, layer.num_heads)
    with _align_tensors(layer.num_heads, [x, residual], [y]) as (x_ref, residual_ref, y_ref):
        for extent, (packed,) in _pack_weights(x, layer):
            params = cuda_params.MatmulParams(
                x=x_ref,
                residual=residual_ref,
                y=y_ref,
                norm=norm,
                layer=packed,
                extent=extent,
                activation=ACTIVATION_CODES[activation],
                dropout=make_dropout_params(dropout),
                dtype=DTYPE_CODES[x.dtype],
            )
            extension.launch_kernel("token_matmul", x.device, params)
    return y


def _launch_mlp(
    source: Source, layers: tuple[Layer, Layer], y: Tensor, activation: str, dropout: Dropout, residual: bool
) -> Tensor:
    (first, second), x = layers, source.x
    max_tokens = next(size for size in _MLP_MAX_TOKENS if size >= max(first.seqlen_in, second.seqlen_out))
    # Each hidden feature has a row of W1, a column of W2 and a float32 bias.
    padded_size = round_up(first.seqlen_out, _MLP_BLOCK_K)
    packed = first.weight.new_empty((first.num_heads, padded_size, 2 * max_tokens + 2))
    with _align_tensors(first.num_heads, [x], [y]) as (x_ref, y_ref):
        params = cuda_params.MlpParams(
            x=x_ref,
            y=y_ref,
            norm=_make_norm(source, first.num_heads),
            w1=_make_weight(first),
            w2=_make_weight(second),
            b1=first.bias,
            b2=second.bias,
            packed=packed,
            padded_b2=x.new_empty((first.num_heads, max_tokens), dtype=torch.float32),
            batch_size=len(x),
            seqlen_in=first.seqlen_in,
            hidden_size=first.seqlen_out,
            seqlen_out=second.seqlen_out,
            max_tokens=max_tokens,
            heads=_make_heads(x, first.num_heads),
            activation=ACTIVATION_CODES[activation],
            dropout=make_dropout_params(dropout),
            has_residual=residual,
            dtype=DTYPE_CODES[packed.dtype],
        )
        null = make_ref(None)
        extension.launch_kernel("pack_token_mlp", x.device, params._replace(x=null, y=null))
        extension.launch_kernel("token_mlp", x.device, params)
    return y


def _launch_gate(
    operand: Source | Tensor,
    layer: Layer,
    gate: Gate,
    grad: Tensor | None = None,
    grad_u: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`operand` is the layer's source, or W v. Return the gate's output or, given `grad`, `grad_preact`."""
    source = operand if isinstance(operand, Source) else Source(operand)
    v, norm = source.x, _make_norm(source, layer.num_heads)
    out = layer.allocate_output(v) if out is None else out
    num_tiles = cdiv(layer.seqlen_out, _BLOCK_M)
    full_extent = Extent(len(v), layer.seqlen_out, _make_heads(v, layer.num_heads), 0, num_tiles)
    bands = _pack_weights(v, layer) if operand is source else [(full_extent, [_make_layer(layer, None)])]
    with _align_tensors(layer.num_heads, [v, gate.u, gate.extra, grad], [out, grad_u]) as tensors:
        v_ref, u_ref, extra_ref, grad_ref, out_ref, grad_u_ref = tensors
        for extent, (packed,) in bands:
            params = cuda_params.GateParams(
                v=v_ref,
                u=u_ref,
                extra=extra_ref,
                grad=grad_ref,
                out=out_ref,
                grad_u=grad_u_ref,
                norm=norm,
                mask=gate.mask,
                layer=packed,
                extent=extent,
                input_activation=ACTIVATION_CODES[gate.input_activation],
                gate_activation=ACTIVATION_CODES[gate.activation],
                dtype=DTYPE_CODES[v.dtype],
            )
            extension.launch_kernel("spatial_gate", v.device, params)
    return out


def _launch_norm(source: Source, out: Tensor | None, dtype: torch.dtype, eps: float | None) -> None:
    with _align_tensors(1, [], [out]) as (out_ref,):
        params = cuda_params.NormParams(
            source=_make_source(source),
            out=out_ref,
            computes_stats=source.norm is not None and eps is not None,
            eps=eps or 0.0,
            num_threads=_count_norm_threads(source.x.shape[2]),
            dtype=DTYPE_CODES[dtype],
        )
        extension.launch_kernel("token_norm", source.x.device, params)


def _launch_weight_grad(
    grad: Tensor, x: Tensor, layer: Layer, partials: Tensor, bias_partials: Tensor | None
) -> None:
    params = cuda_params.WeightGradParams(
        grad=_align_input(grad, layer.num_heads),
        x=_align_input(x, layer.num_heads),
        partials=partials,
        bias_partials=bias_partials,
        batch_size=len(x),
        seqlen_out=layer.seqlen_out,
        seqlen_in=layer.seqlen_in,
        heads=_make_heads(x, layer.num_heads),
        num_splits=len(partials),
        is_causal=layer.is_causal,
        is_toeplitz=layer.is_toeplitz,
        dtype=DTYPE_CODES[x.dtype],
    )
    extension.launch_kernel("token_weight_grad", x.device, params)


def _launch_bias_grad(grad: Tensor, num_heads: int) -> Tensor:
    batch_size, seqlen, _ = grad.shape
    partials = grad.new_empty((batch_size, seqlen, num_heads), dtype=torch.float32)
    ref, heads = _align_input(grad, num_heads), _make_heads(grad, num_heads)
    params = cuda_params.BiasGradParams(ref, partials, batch_size, seqlen, heads, DTYPE_CODES[grad.dtype])
    extension.launch_kernel("token_bias_grad", grad.device, params)
    return partials.mT


def _pack_weights(x: Tensor, *layers: Layer) -> Iterator[tuple[Extent, list[cuda_params.Layer]]]:
    """Pack layers of equal `seqlen_out`. Large weights reuse one buffer for each band of rows."""
    heads, num_rows = _make_heads(x, layers[0].num_heads), layers[0].seqlen_out
    num_tiles = band_tiles = cdiv(num_rows, _BLOCK_M)
    if not layers[0].is_toeplitz:
        tile_bytes = x.itemsize * sum(_get_packed_size(layer, 1) for layer in layers)
        band_tiles = min(max(MAX_PACKED_BYTES // tile_bytes, 1), num_tiles)
    packed = [_make_layer(layer, x.new_empty(_get_packed_size(layer, band_tiles))) for layer in layers]
    weights = [*map(_make_weight, layers), cuda_params.TokenWeight(None, 0, 0, 0)]
    targets = [*packed, _make_layer(layers[0], None)]
    for first in range(0, num_tiles, band_tiles):
        extent = Extent(len(x), num_rows, heads, first * _BLOCK_M, min(band_tiles, num_tiles - first))
        params = cuda_params.PackParams((weights[0], weights[1]), (targets[0], targets[1]), extent)
        extension.launch_kernel("pack_token_weight", x.device, params)
        yield extent, packed


def _make_layer(layer: Layer, packed: Tensor | None) -> cuda_params.Layer:
    triangle = _TRIANGLE_CODES[layer.triangle]
    return cuda_params.Layer(packed, layer.bias, layer.seqlen_in, layer.is_toeplitz, triangle)


def _make_weight(layer: Layer) -> cuda_params.TokenWeight:
    data = layer.weight[:, layer.seqlen_in - 1 :] if layer.is_toeplitz else layer.weight
    return cuda_params.TokenWeight(data, *layer.strides)


def _get_packed_size(layer: Layer, num_m_tiles: int) -> int:
    m, k = num_m_tiles * _BLOCK_M, round_up(layer.seqlen_in, _BLOCK_K)
    return layer.num_heads * (_CHUNK_SIZE * (m + k) if layer.is_toeplitz else m * k)


@contextlib.contextmanager
def _align_tensors(
    num_heads: int, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor | None]
) -> Iterator[list[TensorRef]]:
    """Yield a `TensorRef` for each tensor, using a padded copy if its chunks are not aligned."""
    input_refs = [_align_input(x, num_heads) for x in inputs]
    buffers = [
        y if y is None or _is_aligned(y, num_heads) else y.new_empty(_get_padded_shape(y, num_heads))
        for y in outputs
    ]
    yield [*input_refs, *map(make_ref, buffers)]
    for y, padded in zip(outputs, buffers, strict=True):
        if y is not None and padded is not None and padded is not y:
            y.unflatten(2, (num_heads, -1)).copy_(_view_unpadded(padded, y, num_heads))


def _align_input(x: Tensor | None, num_heads: int) -> TensorRef:
    if x is None or _is_aligned(x, num_heads):
        return make_ref(x)
    padded = x.new_zeros(_get_padded_shape(x, num_heads))
    _view_unpadded(padded, x, num_heads).copy_(x.unflatten(2, (num_heads, -1)))
    return make_ref(padded)


def _is_aligned(x: Tensor, num_heads: int) -> bool:
    _, batch_stride, token_stride, _ = make_ref(x)
    head_dim = x.shape[2] // num_heads
    return x.data_ptr() % 16 == 0 and (batch_stride | token_stride | head_dim) % _CHUNK_SIZE == 0


def _view_unpadded(padded: Tensor, x: Tensor, num_heads: int) -> Tensor:
    return padded.unflatten(2, (num_heads, -1))[..., : x.shape[2] // num_heads]


def _get_padded_shape(x: Tensor, num_heads: int) -> tuple[int, ...]:
    return *x.shape[:2], num_heads * round_up(x.shape[2] // num_heads, _CHUNK_SIZE)


def _make_source(source: Source) -> cuda_params.Source:
    batch_size, seqlen, num_channels = source.x.shape
    x, norm = _align_input(source.x, 1), _make_norm(source, 1)
    activation = ACTIVATION_CODES[source.activation]
    return cuda_params.Source(x, norm, source.mask, batch_size, seqlen, num_channels, activation)


def _make_norm(source: Source, num_heads: int) -> cuda_params.Norm:
    """The weight and the bias are passed as `[1, 1, channels]`."""
    stats, *vectors = source.norm or (None, None, None)
    weight, bias = (_align_input(None if x is None else x.view(1, 1, -1), num_heads) for x in vectors)
    return cuda_params.Norm(stats, weight, bias)


def _make_heads(x: Tensor, num_heads: int) -> Heads:
    return Heads(num_heads, x.shape[2] // num_heads)


def _count_norm_threads(num_channels: int) -> int:
    """One thread per chunk of a segment, with the row divided into the minimum number of equal segments."""
    num_segments = cdiv(num_channels, _MAX_NORM_THREADS * _CHUNK_SIZE)
    return round_up(cdiv(num_channels, num_segments * _CHUNK_SIZE), _WARP_SIZE)


def _count_k_tiles(x: Tensor, layer: Layer) -> int:
    return len(x) * cdiv(x.shape[2] // layer.num_heads, _BLOCK_K)
