"""The relative attention of Transformer-XL and its relatives, in memory that is linear in the length."""

from functools import partial
from inspect import signature

from torch import Tensor

from ..._runtime.autograd.function import OpFunction, apply_function, bind_op
from ..._runtime.autograd.library import register_op
from ..._runtime.autograd.op import Op, ResultLayout
from ..._runtime.dispatch.candidates import OpPass
from . import backend_cuda, backend_torch, backend_triton, passes
from .args import AttentionArgs
from .validate_args import validate_attention_args, validate_varlen_args


def rel_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    r: Tensor | None,
    content_bias: Tensor | None = None,
    position_bias: Tensor | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    chunk: tuple[int, int | None] | None = None,
    key_mask: Tensor | None = None,
    attn_mask: Tensor | None = None,
    zero_index: int | None = None,
    dropout_p: float = 0.0,
    r_key: Tensor | None = None,
    distance_bias: Tensor | None = None,
    bias_gate: Tensor | None = None,
    clamp: bool = False,
    query_mask: Tensor | None = None,
) -> Tensor:
    """Compute attention with relative positions, `dropout(softmax(score)) @ v`, in linear memory.

    Query `i` and key `j` are at the distance `d = i + Lk - Lq - j`, and::

        row   = zero_index - d
        score = scale * ((q[i] + content_bias) . k[j] + (q[i] + position_bias) . r[row] + k[j] . r_key[row])
                + bias_gate[i] * distance_bias[row]

    A query attends to the keys that pass every mask. None in `window` or `chunk` means unbounded. The tables
    `r`, `r_key` and `distance_bias` have the same `R` rows, largest distance first, and an `H` of 1 shares a
    table among the heads.

    Args:
        q: `[B, H, Lq, D]`. If it is a transposed view of `[B, Lq, H, D]`, the result is one too.
        k: `[B, H, Lk, D]`.
        v: `[B, H, Lk, Dv]`.
        r: The projected position table for the queries, `[H, R, D]` or `[B, H, R, D]`, or None.
        content_bias, position_bias: Transformer-XL's `u` and `v`, each `[H, D]` or None.
        scale: `D ** -0.5` by default. It is applied before the matmuls, so that float16 does not overflow.
        causal: Keeps `d >= 0`.
        window: `(left, right)` keeps `-right <= d <= left`.
        chunk: `(size, left_chunks)` keeps `0 <= (i + Lk - Lq) // size - j // size <= left_chunks`.
        key_mask: Boolean `[B, Lk]`, True to keep. Masked keys and values may hold NaN, and get zero
            gradients.
        attn_mask: Boolean, True to keep, broadcastable to `[B, H, Lq, Lk]`.
        zero_index: The tables' row for distance 0; `Lk - 1` by default.
        dropout_p: Dropout on the attention weights. It always applies, so pass 0 to evaluate.
        r_key: DeBERTa's position table for the keys, shaped like `r`, or None.
        distance_bias: T5's bias per distance, `[H, R]`, or None. It may be float32.
        bias_gate: WavLM's factor on `distance_bias`, `[B, H, Lq]`, or None.
        clamp: Distances beyond the tables use their first or last row. It requires `zero_index`.
        query_mask: Boolean `[B, Lq]`, True to keep.

    Returns:
        A tensor of shape `[B, H, Lq, Dv]`. A masked query, or one whose keys are all masked, gives zeros and
        zero gradients.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, device or option value is invalid; or, without `clamp`, a table lacks a row for a
            distance that `causal`, `window` and `chunk` keep.
        RuntimeError: The backend forced by `use_backend` does not support the call.
    """
    options = scale, causal, window, chunk, key_mask, attn_mask, zero_index, dropout_p
    optional_args = r_key, distance_bias, bias_gate, clamp, query_mask
    return apply_function(
        RelAttentionFunction, (q, k, v, r, content_bias, position_bias, *options, *optional_args)
    )


def rel_attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    r: Tensor | None,
    cu_seqlens: Tensor,
    max_seqlen: int,
    content_bias: Tensor | None = None,
    position_bias: Tensor | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    chunk: tuple[int, int | None] | None = None,
    zero_index: int | None = None,
    dropout_p: float = 0.0,
    r_key: Tensor | None = None,
    distance_bias: Tensor | None = None,
    bias_gate: Tensor | None = None,
    clamp: bool = False,
) -> Tensor:
    """Compute `rel_attention` within each of several concatenated sequences.

    Invalid lengths raise an error only on a CPU, since checking them would synchronise. On a GPU, a
    sequence longer than `max_seqlen` or the tables allow gives NaN, and offsets that decrease or exceed `T`
    give undefined results. No value in `cu_seqlens` causes an out-of-bounds access.

    Args:
        q, k: `[T, H, D]`.
        v: `[T, H, Dv]`.
        r, r_key, distance_bias: The tables of `rel_attention`, which all sequences share.
        cu_seqlens: `[B + 1]` offsets. Sequence `b` has the tokens from `cu_seqlens[b]` up to
            `cu_seqlens[b + 1]`, and may be empty.
        max_seqlen: The longest sequence's length, or any upper bound if `zero_index` is given.
        zero_index: The tables' row for distance 0; `max_seqlen - 1` by default.
        bias_gate: `[T, H]`, or None.
        content_bias, position_bias, scale, causal, window, chunk, dropout_p, clamp: As in `rel_attention`.

    Returns:
        A tensor of shape `[T, H, Dv]`. Tokens from `cu_seqlens[-1]` on give zeros and zero gradients.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, device or option value is invalid.
        RuntimeError: The backend forced by `use_backend` does not support the call.
    """
    options = scale, causal, window, chunk, zero_index, dropout_p, r_key, distance_bias, bias_gate, clamp
    return apply_function(
        RelAttentionVarlenFunction,
        (q, k, v, r, cu_seqlens, max_seqlen, content_bias, position_bias, *options),
    )


class _AttentionForwardPass(OpPass):
    def get_comparable_results(self, args: AttentionArgs, results: list[Tensor]) -> list[Tensor]:
        return results[:2]  # the third holds the output's low-order bits, which depend on the order of sums


class _AttentionBackwardPass(OpPass):
    def is_compatible(self, backend: str, forward_backend: str) -> bool:
        # The backends round scores differently, so those of backward must match forward's log-sum-exp.
        return backend in (forward_backend, "torch")


class _AttentionOp(Op[AttentionArgs]):
    def get_result_layout(self, args: AttentionArgs) -> ResultLayout:
        return ResultLayout(first_saved=0)  # backward reads the output

    def make_empty_gradient(self, args: AttentionArgs, field: str) -> Tensor:
        return args.make_empty_gradient(field)


_KERNELS = {"triton": backend_triton.get_candidates, "cuda": backend_cuda.get_candidates}
_FORWARD = _AttentionForwardPass("rel_attention.forward", backend_torch.run_forward, _KERNELS).add_wrappers(
    passes.run_forward
)
_BACKWARD_KERNELS = {name: partial(each, is_backward=True) for name, each in _KERNELS.items()}
_BACKWARD = _AttentionBackwardPass(
    "rel_attention.backward", backend_torch.run_backward, _BACKWARD_KERNELS, _FORWARD
).add_wrappers(passes.run_backward)
_OP = register_op(_AttentionOp("rel_attention", AttentionArgs, _FORWARD, _BACKWARD))


@bind_op(_OP, validate_attention_args, tuple(signature(validate_attention_args).parameters))
class RelAttentionFunction(OpFunction):
    """`apply(q, k, v, r, content_bias, position_bias, scale, causal, window, chunk, key_mask, attn_mask, zero_index, dropout_p, r_key=None, distance_bias=None, bias_gate=None, clamp=False, query_mask=None)`

    Gives the gradients of all its floating-point tensors. Saves the inputs, the dropout seed, the output, each
    query's log-sum-exp and, in 16 bits, the output's low-order bits. Backward recomputes the scores.
    """  # noqa: E501


@bind_op(_OP, validate_varlen_args, tuple(signature(validate_varlen_args).parameters))
class RelAttentionVarlenFunction(OpFunction):
    """Saves what `RelAttentionFunction` does."""
