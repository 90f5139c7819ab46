"""A non-causal Toeplitz matmul, and its weight gradient, by FFT in O(N log N).

    y[i] = sum_j weight[N - 1 + j - i] * x[j]              dweight[N - 1 + d] = sum_i grad[i] * x[i + d]

The first is a convolution and the second a correlation. An FFT size of at least 2N - 1 prevents wrap-around.
Transforms run in float32 or float64, on one chunk of columns at a time.

Causal weights are excluded: through rounding, a later token would change earlier outputs.
"""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from ..._runtime.hardware import uses_tf32
from ...triton_kernels.token_mix.operands import Layer, get_accum_dtype

# Approximate memory traffic of the copies, both transforms and the multiplication, per element of x.
_BYTES_PER_ELEMENT = 80
# Machine balance: matmul FLOPs per byte of memory bandwidth. The GPU values are those of an H100.
_FP16_BALANCE, _TF32_BALANCE, _FP32_BALANCE, _CPU_BALANCE = 240, 120, 20, 12
# FFT points per chunk. On a CPU, a chunk fits in the cache.
_GPU_CHUNK_POINTS, _CPU_CHUNK_POINTS = 2**23, 2**19


def is_fft_faster(seqlen: int, dtype: torch.dtype, is_gpu: bool) -> bool:
    """Whether the FFT's memory traffic takes less time than the direct matmul's 2 N^2 FLOPs per column."""
    balance = _FP16_BALANCE if dtype.itemsize == 2 else _TF32_BALANCE if uses_tf32(dtype) else _FP32_BALANCE
    return 2 * seqlen > _BYTES_PER_ELEMENT * (balance if is_gpu else _CPU_BALANCE)


def matmul(x: Tensor, layer: Layer, out: Tensor) -> None:
    seqlen, fft_size = layer.seqlen_in, _get_fft_size(layer.seqlen_in)
    taps = (layer.weight if layer.is_transposed else layer.weight.flip(1)).to(get_accum_dtype(x.dtype))
    spectra = torch.fft.rfft(taps, fft_size, norm="forward")  # saves a scaling pass over x
    for head, chunk in _iter_chunks(x, layer, fft_size):
        spectrum = _compute_spectrum(x[chunk], fft_size).mul_(spectra[head])
        y = torch.fft.irfft(spectrum, fft_size, norm="forward")[..., seqlen - 1 : 2 * seqlen - 1].mT
        if layer.bias is None:
            out[chunk].copy_(y)
        else:
            torch.add(y, layer.bias[head, :, None], out=out[chunk])


def compute_weight_grad(grad: Tensor, x: Tensor, layer: Layer) -> Tensor:
    seqlen, fft_size = layer.seqlen_in, _get_fft_size(layer.seqlen_in)
    acc = x.new_zeros((layer.num_heads, fft_size // 2 + 1), dtype=get_accum_dtype(x.dtype).to_complex())
    for head, chunk in _iter_chunks(x, layer, fft_size):
        grad_spectrum = _compute_spectrum(grad[chunk], fft_size).conj_physical_()
        acc[head].add_(grad_spectrum.mul_(_compute_spectrum(x[chunk], fft_size)).sum((0, 1)))
    return torch.fft.irfft(acc, fft_size).roll(seqlen - 1, 1)[:, : 2 * seqlen - 1]


def _get_fft_size(seqlen: int) -> int:
    """2^k or 3 * 2^k: few distinct sizes, so that cuFFT creates few plans."""
    power = 1 << (2 * seqlen - 1).bit_length()
    return power // 4 * 3 if power // 4 * 3 >= 2 * seqlen - 1 else power


def _iter_chunks(x: Tensor, layer: Layer, fft_size: int) -> Iterator[tuple[int, tuple[slice, slice, slice]]]:
    """Yield the head and the index into `x` of each chunk."""
    num_columns = max((_CPU_CHUNK_POINTS if x.is_cpu else _GPU_CHUNK_POINTS) // fft_size, 16)
    head_dim = x.shape[2] // layer.num_heads
    num_sequences = max(num_columns // max(head_dim, 1), 1)
    starts = range(layer.num_heads), range(0, len(x), num_sequences), range(0, head_dim, num_columns)
    for head, sequence, channel in itertools.product(*starts):
        channels = slice(head * head_dim + channel, head * head_dim + min(channel + num_columns, head_dim))
        yield head, (slice(sequence, sequence + num_sequences), slice(None), channels)


def _compute_spectrum(x: Tensor, fft_size: int) -> Tensor:
    """`[batch, channels, frequencies]`. One copy transposes, upcasts and pads."""
    batch_size, seqlen, num_channels = x.shape
    padded = x.new_empty((batch_size, num_channels, fft_size), dtype=get_accum_dtype(x.dtype))
    padded[..., :seqlen].copy_(x.mT)
    padded[..., seqlen:].zero_()
    return torch.fft.rfft(padded)
