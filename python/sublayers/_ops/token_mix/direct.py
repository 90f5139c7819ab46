"""The direct algorithm: a layer's matmul and weight gradient as PyTorch matmuls.

A Toeplitz or causal matrix is materialised one block of rows at a time, so memory is linear in N.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.sizes import cdiv, round_up
from ...triton_kernels.token_mix.operands import Layer, get_accum_dtype
from .args import is_long_layer

_MIN_BLOCK_ROWS = 256
_MAX_BLOCK_BYTES = 32 << 20  # a block's gradient takes up to twice as much
# On a CPU, bmm repacks the matrix for each sequence, which fewer channels do not amortise.
_MIN_BMM_CHANNELS = 32
_ROW_ALIGNMENT = 8  # otherwise cuBLAS selects a 16-bit kernel that is several times slower


def matmul(x: Tensor, layer: Layer, out: Tensor) -> None:
    batch = len(x)
    x_heads, y_heads = _split_heads(x, layer), _split_heads(out, layer)
    for head, (x_head, y_head) in enumerate(zip(x_heads, y_heads, strict=True)):
        is_folded = batch > 1 and x.is_cpu and x_head.shape[2] < _MIN_BMM_CHANNELS
        x_head = _fold_batch(x_head) if is_folded else x_head
        for rows, columns in _iter_blocks(layer, x):
            matrix = _build_block(layer, head, rows, columns)
            bias = None if layer.bias is None else layer.bias[head, rows, None]
            if is_folded:
                y = matrix @ x_head[columns] if bias is None else torch.addmm(bias, matrix, x_head[columns])
                y_head[:, rows].copy_(y.view(len(y), batch, y_head.shape[2]).transpose(0, 1))
            elif bias is None:
                torch.bmm(matrix.expand(batch, -1, -1), x_head[:, columns], out=y_head[:, rows])
            else:
                torch.baddbmm(bias, matrix.expand(batch, -1, -1), x_head[:, columns], out=y_head[:, rows])


def compute_weight_grad(grad: Tensor, x: Tensor, layer: Layer) -> Tensor:
    """Copies neither operand if there is one head and tokens are the outermost axis."""
    if layer.is_toeplitz:
        result = x.new_zeros(layer.weight.shape, dtype=get_accum_dtype(x.dtype))
    else:
        row_stride = round_up(layer.seqlen_in, _ROW_ALIGNMENT if _needs_alignment(layer) else 1)
        allocate = x.new_zeros if layer.is_causal else x.new_empty
        result = allocate((layer.num_heads, layer.seqlen_out, row_stride))[..., : layer.seqlen_in]
    for head, operands in enumerate(zip(_split_heads(grad, layer), _split_heads(x, layer), strict=True)):
        if _should_use_addbmm(operands[0], layer):
            torch.addbmm(result[head], operands[0], operands[1].mT, beta=0, out=result[head])
            continue
        lhs, rhs = map(_fold_batch, operands)
        for rows, columns in _iter_blocks(layer, x):
            if layer.is_toeplitz:
                sums = _sum_diagonals(lhs[rows], rhs[columns], rows.start if layer.is_causal else None)
                result[head].narrow(0, layer.seqlen_in - rows.stop, len(sums)).add_(sums)
            elif layer.is_causal:
                result[head, rows, columns] = (lhs[rows] @ rhs[columns].T).tril_(rows.start)
            else:
                torch.mm(lhs, rhs.T, out=result[head])
    return result


def _split_heads(x: Tensor, layer: Layer) -> tuple[Tensor, ...]:
    return x.tensor_split(layer.num_heads, dim=2)


def _fold_batch(x: Tensor) -> Tensor:
    """`[tokens, batch * channels]`"""
    return x.transpose(0, 1).flatten(1)


def _should_use_addbmm(x: Tensor, layer: Layer) -> bool:
    """`addbmm` copies neither operand, but rounds the accumulator after each sequence."""
    is_dense = not layer.is_toeplitz and not layer.is_causal and len(x) > 0
    return is_dense and x.is_cpu and x.itemsize > 2 and x.shape[2] >= _MIN_BMM_CHANNELS


def _needs_alignment(layer: Layer) -> bool:
    return is_long_layer(layer) and layer.weight.itemsize == 2


def _iter_blocks(layer: Layer, x: Tensor) -> Iterator[tuple[slice, slice]]:
    """Yield each block of rows of the matrix, with the range of its nonzero columns."""
    if not layer.is_toeplitz and not layer.is_causal:
        yield slice(0, layer.seqlen_out), slice(0, layer.seqlen_in)
        return
    block_m = _MIN_BLOCK_ROWS
    if is_long_layer(layer):  # Each block reads all of x, so use as few blocks as memory allows.
        max_rows = min(_MAX_BLOCK_BYTES, x.numel() * x.itemsize) // (layer.seqlen_in * x.itemsize)
        num_blocks = cdiv(layer.seqlen_out, max(max_rows, block_m))
        block_m = round_up(cdiv(layer.seqlen_out, num_blocks), _ROW_ALIGNMENT)
    for start in range(0, layer.seqlen_out, block_m):
        stop = min(start + block_m, layer.seqlen_out)
        columns = {"full": (0, layer.seqlen_in), "lower": (0, stop), "upper": (start, layer.seqlen_in)}
        yield slice(start, stop), slice(*columns[layer.triangle])


def _build_block(layer: Layer, head: int, rows: slice, columns: slice) -> Tensor:
    weight, seqlen = layer.weight[head], layer.seqlen_in
    if layer.is_toeplitz:  # row i is the window that starts at N - 1 - i
        windows = (weight.flip(0) if layer.is_transposed else weight).unfold(0, seqlen, 1)
        block = windows[seqlen - rows.stop : seqlen - rows.start, columns].flip(0)
        block = _align_rows(block) if _needs_alignment(layer) else block
    else:
        weight = _align_rows(weight) if _needs_alignment(layer) else weight
        block = (weight.T if layer.is_transposed else weight)[rows, columns]
    if not layer.is_causal:
        return block
    return block.triu() if layer.is_transposed else block.tril(rows.start)


def _align_rows(matrix: Tensor) -> Tensor:
    if max(matrix.stride()) % _ROW_ALIGNMENT == 0:
        return matrix
    num_columns = matrix.shape[1]
    return F.pad(matrix, (0, -num_columns % _ROW_ALIGNMENT))[:, :num_columns]


def _sum_diagonals(lhs: Tensor, rhs: Tensor, last_diagonal: int | None) -> Tensor:
    """The sum of each diagonal of `lhs @ rhs.T`, from the bottom left to the top right."""
    num_rows, num_columns = len(lhs), len(rhs)
    padding = round_up(num_rows, _ROW_ALIGNMENT)
    row_stride = padding + round_up(num_columns, _ROW_ALIGNMENT)
    padded = lhs.new_zeros((num_rows + 1, row_stride))
    torch.mm(lhs, rhs.T, out=padded[:num_rows, padding : padding + num_columns])
    # With a row stride one larger, row r shifts left by r into the padding, so diagonals become columns.
    flat = padded.flatten()[padding - num_rows + 1 :]
    skewed = flat.unfold(0, num_rows + num_columns - 1, row_stride + 1)[:num_rows]
    sums = skewed.sum(0, dtype=get_accum_dtype(lhs.dtype))
    return sums if last_diagonal is None else sums[: num_rows + last_diagonal]
