"""Transformer-XL's relative attention, in memory that is linear in the length."""

from functools import partial
from typing import Any

from torch import Tensor

from ..._core.candidates import Step
from ..._core.function import Declaration, OpFunction, forward, run
from ..._core.op import Op
from . import cuda, passes, spec, torch, triton


def rel_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    r: Tensor,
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
) -> Tensor:
    """`dropout(softmax(score)) @ v`, where query `i` and key `j` lie `d = i + Lk - Lq - j` apart and

        score = scale * ((q[i] + content_bias) . k[j] + (q[i] + position_bias) . r[zero_index - d])

    `q` is `[B, H, Lq, D]`, `k` is `[B, H, Lk, D]`, `v` is `[B, H, Lk, Dv]`, the table `r` is `[H, R, D]`
    or `[B, H, R, D]`, and the biases are `[H, D]`. `zero_index` defaults to `Lk - 1`, and `scale` to
    `D ** -0.5`. The result is `[B, H, Lq, Dv]`, and zero for a query that sees no key.

    A query sees the keys that all of these keep; None in a pair means unbounded:

    - `causal`: `d >= 0`
    - `window=(left, right)`: `-right <= d <= left`
    - `chunk=(size, left_chunks)`: `0 <= (i + Lk - Lq) // size - j // size <= left_chunks`
    - `key_mask`, `[B, Lk]`, and `attn_mask`, which broadcasts to `[B, H, Lq, Lk]`: True

    The table needs a row for each distance that the first three leave visible.
    """
    options = scale, causal, window, chunk, key_mask, attn_mask, zero_index, dropout_p
    return run(RelAttentionFunction, (q, k, v, r, content_bias, position_bias, *options))


_FORWARD = Step(
    "rel_attention.forward",
    partial(passes.forward, torch.forward),
    {"triton": triton.forward_candidates, "cuda": cuda.forward_candidates},
    comparable=lambda results: results[:2],  # the third is what rounding took from the output
)
_BACKWARD = Step(
    "rel_attention.backward",
    partial(passes.backward, torch.backward),
    {"triton": triton.backward_candidates, "cuda": cuda.backward_candidates},
    _FORWARD,
)
_OP = Op("rel_attention", spec.AttentionCall, _FORWARD, _BACKWARD, keeps_output=True)


class RelAttentionFunction(OpFunction):
    """`apply(q, k, v, r, content_bias, position_bias, scale, causal, window, chunk, key_mask, attn_mask, zero_index, dropout_p)`"""  # noqa: E501

    @staticmethod
    def declaration() -> Declaration:
        return Declaration(_OP, spec.check_attention, spec.ARGUMENTS)

    @staticmethod
    def forward(*ctx_and_args: Any) -> Any:
        return forward(RelAttentionFunction, *ctx_and_args)
