"""Input checks, head reshapes and the call of `rel_attention`, shared by the attention adapters."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...._ops.rel_attention.api import rel_attention, rel_attention_varlen
from ...._runtime import compat, config
from ...._runtime.autograd.checkpointing import repeat_decision
from ....nn._bindings import MODULE_BINDINGS, check_bindings
from ....nn._bypass import (
    get_compute_dtype,
    get_linear_parameters,
    has_same_device_dtype,
    is_base_tensor,
)
from ....triton_kernels.rel_attention.tiling import unexpand
from ..._profitability import is_attention_unprofitable
from .hooks import has_unknown_global_hook, has_unknown_hook
from .masks import MaskSpec, is_dense_mask, is_padding_mask, to_bool_mask
from .packing import Packing

# Up to these sizes (decoding steps, short texts) T5's dense bias is small, and SDPA needs few launches.
_MAX_SHORT_QUERIES, _MAX_SHORT_SCORES, _MAX_SHORT_SCORES_CPU = 16, 128**2, 512**2


def should_fuse(
    module: nn.Module, queries: Any, table: Any, key_length: int, biases: tuple[Any, Any]
) -> bool:
    """Whether the op supports these inputs and fusion is profitable."""
    return supports_inputs(queries, table, key_length, biases) and not is_attention_unprofitable(
        module, queries, queries.shape[0] * queries.shape[1] * key_length
    )


def should_fuse_sequence(module: nn.Module, x: Any, mask: Any = None, stride: int = 1) -> bool:
    """Whether to fuse self-attention over `x`, `[B, L, C]`, with a padding `mask`, subsampled by `stride`."""
    is_supported = is_base_tensor(x) and x.ndim == 3 and is_padding_mask(mask, x.shape[0], x.shape[1])
    return is_supported and not is_attention_unprofitable(module, x, x.shape[0] * (x.shape[1] // stride) ** 2)


def supports_inputs(queries: Any, table: Any, key_length: int, biases: tuple[Any, ...]) -> bool:
    """Whether these are base tensors, and `table` has a row for each positive and negative distance.

    With any other table, or more queries than keys, the original's relative shift wraps around or fails.
    """
    return (
        supports_tensors(queries, table, biases)
        and table.shape[1] == 2 * key_length - 1
        and queries.shape[1] <= key_length
    )


def supports_tensors(queries: Any, table: Any, biases: tuple[Any, ...]) -> bool:
    """Whether these are base tensors for one op, with one table in total or one per sample."""
    return (
        all(is_base_tensor(tensor) for tensor in (queries, table, *biases))
        and queries.ndim == table.ndim == 3
        and (table.shape[0] == 1 or table.shape[0] == queries.shape[0])
        and has_same_device_dtype(queries, biases)
    )


def is_short(x: Tensor, key_length: int) -> bool:
    """Whether "auto" uses PyTorch's attention at this size. A compiled graph must handle longer inputs."""
    if torch.compiler.is_compiling() or repeat_decision("backend", config.current.backend) != "auto":
        return False
    max_scores = _MAX_SHORT_SCORES if x.is_cuda else _MAX_SHORT_SCORES_CPU
    return x.shape[1] <= _MAX_SHORT_QUERIES or x.shape[1] * key_length <= max_scores


def is_mask(mask: object, ndim: int, dtype: torch.dtype | None = None) -> bool:
    """Whether `mask` is None, or a tensor of this rank and dtype."""
    return mask is None or (isinstance(mask, Tensor) and mask.ndim == ndim and dtype in (None, mask.dtype))


def can_inspect(tensor: Tensor) -> bool:
    """Whether Python can branch on the values of `tensor` now, and it requires no gradient."""
    return not (
        torch.compiler.is_compiling()
        or type(tensor) is not Tensor
        or tensor.is_meta
        or tensor.requires_grad
        or compat.is_wrapped_by_transform(tensor)
        or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def convert_additive_mask(mask: Tensor, fill_value: float, key_mask: Tensor | None = None) -> Tensor | None:
    """Convert an additive mask to a boolean one (True: attend), or return None if it may hold a bias.

    A fully masked row depends on the mask's value, and the caller reproduces only that of `fill_value`.
    With any other value, each query must have a key that both `mask` and `key_mask` leave unmasked.
    """
    if not mask.is_floating_point() or not can_inspect(mask):
        return None
    mask = unexpand(mask)
    is_zero = mask == 0
    if (is_zero | (mask == fill_value)).all():
        return is_zero
    has_key = (is_zero if key_mask is None else is_zero & key_mask[:, None, None]).any(-1)
    return is_zero if has_key.all() & (is_zero | (mask <= torch.finfo(mask.dtype).min)).all() else None


def convert_dense_mask(mask: Tensor, x: Tensor, *, is_eager: bool) -> MaskSpec | None:
    """Convert a 4D mask of transformers, for scores in the compute dtype of `x`. None if it may be a bias."""
    bool_mask = None
    if mask.is_floating_point():
        # The minimum of float16 is too small to absorb scores of a wider dtype, and SDPA's autocast rounds
        # that of float32 to -inf.
        can_absorb = mask.dtype == get_compute_dtype(x) or (is_eager and mask.dtype != torch.float16)
        bool_mask = convert_additive_mask(mask, torch.finfo(mask.dtype).min if can_absorb else torch.nan)
    elif mask.dtype == torch.bool and not is_eager:  # "eager" would add it.
        bool_mask = unexpand(mask)
    return None if bool_mask is None else MaskSpec(attn_mask=bool_mask).add_mean_fallback(mask.shape[2])


def make_mask_spec(
    model: Any, mask: Any, x: Tensor, num_heads: int, key_length: int, *, causal: bool = False
) -> MaskSpec | None:
    """Convert the `attention_mask` of a transformers `model` whose input is `x`. None if it is unsupported.

    transformers uses a 4D mask as it is, so `causal` applies only to a padding mask.
    """
    batch, query_length = x.shape[:2]
    if is_padding_mask(mask, batch, key_length):
        return MaskSpec(to_bool_mask(mask, x), causal=causal).add_mean_fallback(query_length)
    if not is_dense_mask(mask, (batch, num_heads, query_length, key_length)) or mask.device != x.device:
        return None
    embeddings = x if x.is_floating_point() else model.get_input_embeddings().weight
    return convert_dense_mask(mask, embeddings, is_eager=model.config._attn_implementation != "sdpa")


def get_unsupported_dropout(module: nn.Module, name: str = "dropout") -> str | None:
    """Allowlisted hooks, such as the global ones of `FlopCounterMode`, do not read the attention weights."""
    dropout = getattr(module, name)
    cls = type(dropout)
    is_supported = (
        cls in (nn.Dropout, nn.Identity)
        and cls.__call__ is nn.Module.__call__
        and check_bindings(MODULE_BINDINGS.get(cls, ()))
        and not (has_unknown_hook(dropout) or has_unknown_global_hook())
    )
    return None if is_supported else f"{name} is not an unmodified nn.Dropout"


def read_dropout_p(dropout: Any) -> float:
    """The rate of a supported dropout. A hook registered since must not change a checkpoint's replay."""
    return float(getattr(dropout, "p", 0.0)) if dropout.training else 0.0


def split_heads(projected: Tensor, head_size: int) -> Tensor:
    return projected.unflatten(-1, (-1, head_size)).transpose(1, 2)


def upcast_table(table: Tensor) -> Tensor:
    """`table` in at least float32, so that its gradient is accumulated in that dtype."""
    return table.to(torch.promote_types(table.dtype, torch.float32))


def project_table(projection: nn.Module, table: Tensor, head_size: int) -> Tensor:
    # Per-sample gradients, whether by hooks or by expanded weights, need a table for each sample.
    if table.stride(0) == 0 and not table.requires_grad and get_linear_parameters(projection) is not None:
        table = table[:1]
    return split_heads(projection(table), head_size)


def merge_heads(output: Tensor, v: Tensor, has_key: Tensor | None, dropout_p: float) -> Tensor:
    """`output` as `[B, Lq, H * Dv]`, with the mean of `v` for each query whose `has_key` is False.

    The fully masked queries of a sample and head share one dropout mask, which keeps the cost linear.
    """
    output = output.transpose(1, 2)
    if has_key is not None and v.shape[2] > 0:
        if dropout_p > 0:
            v = v * F.dropout(v.new_ones((*v.shape[:3], 1)), dropout_p)
        output = torch.where(has_key.transpose(1, 2)[..., None], output, v.mean(2).to(output.dtype)[:, None])
    return output.flatten(2)


def call_attention(
    q: Tensor, k: Tensor, v: Tensor, *operands: Any, mask: Tensor | MaskSpec | None, **options: Any
) -> Tensor:
    """`rel_attention` with its heads merged, `[B, Lq, H * Dv]`. A tensor `mask` is 4D and True to attend.

    A mask that is the same for all queries becomes a key mask, whose padding the kernels skip.
    """
    if isinstance(mask, MaskSpec):
        if mask.packing is not None:
            return _attend_packed(mask.packing, q, k, v, *operands, **options)
        options |= {name: mask[i] for i, name in enumerate(MaskSpec._fields) if mask[i] is not None}
        mask = options.pop("attn_mask", None)
    has_key = options.pop("has_key", None)
    if mask is not None:
        mask = unexpand(mask)
        if mask.shape[1] == mask.shape[2] == 1 and options.get("key_mask") is None:
            options["key_mask"] = mask[:, 0, 0].expand(k.shape[0], k.shape[2])
        else:
            options["attn_mask"] = mask
    output = rel_attention(q, k, v, *operands, **options)
    return merge_heads(output, v, has_key, options.get("dropout_p", 0.0))


def _attend_packed(
    packing: Packing, q: Tensor, k: Tensor, v: Tensor, r: Tensor | None, **options: Any
) -> Tensor:
    """`q`, `k` and `v` are `[1, H, T, D]`, `r` and `r_key` are `[1, H, R, D]`, and the result `[1, T, C]`."""
    if packing.cu_seqlens is None:
        q, k, v = (packing.unpack(heads.transpose(1, 2)).transpose(1, 2) for heads in (q, k, v))
        mask = packing.mask.to(q.device)
        return packing.pack(call_attention(q, k, v, r, mask=MaskSpec(mask, query_mask=mask), **options))
    q, k, v = (heads.squeeze(0).transpose(0, 1) for heads in (q, k, v))
    r, r_key = (None if table is None else table.squeeze(0) for table in (r, options.pop("r_key", None)))
    max_seqlen = packing.mask.shape[1] if packing.max_seqlen is None else packing.max_seqlen
    cu_seqlens = packing.cu_seqlens.to(q.device)
    return rel_attention_varlen(q, k, v, r, cu_seqlens, max_seqlen, r_key=r_key, **options).flatten(1)[None]
