"""The operands of a backend. All but the masks and biases are `[B, H, length, D]`. Imports no Triton."""

from typing import NamedTuple

from torch import Tensor

from ..._ops.common.band import Band
from ..._ops.common.dropout import Dropout

TABLES = ("r", "r_key", "distance_bias")


class Attention(NamedTuple):
    """A problem with no empty axis. A packed batch has B = 1, with its sequences along the length axis."""

    q: Tensor
    k: Tensor
    v: Tensor
    r: Tensor | None  # [B or 1, H or 1, table_length, D]: the rows of the unmasked distances
    r_key: Tensor | None
    distance_bias: Tensor | None  # [1, H or 1, table_length, 1]
    bias_gate: Tensor | None  # [B, H, Lq, 1]
    content_bias: Tensor | None  # [H, D]
    position_bias: Tensor | None
    query_mask: Tensor | None
    key_mask: Tensor | None
    attn_mask: Tensor | None  # expanded to [B, H, Lq, Lk]
    cu_seqlens: Tensor | None
    max_seqlen: int  # the maximum number of keys in a sequence
    scale: float
    band: Band
    num_distances: int  # that the band leaves unmasked
    min_diagonal: int  # the minimum `j - i` among them
    table_length: int
    table_offset: int  # query i and key j use row `table_offset + j - i` of the tables
    clamp: bool  # whether that row index is clamped
    dropout: Dropout

    @property
    def num_sequences(self) -> int | None:
        return None if self.cu_seqlens is None else len(self.cu_seqlens) - 1


class Results(NamedTuple):
    """What forward writes. Only backward needs the last two."""

    output: Tensor
    lse: Tensor | None = None  # [B, H, Lq]: log2 of the softmax's denominator, inf in a fully masked row
    out_lo: Tensor | None = None  # the output's rounding error, for 16-bit dtypes


class Gradients(NamedTuple):
    """What backward writes, shaped as in `Attention`; None where it is not needed."""

    q: Tensor | None = None
    k: Tensor | None = None
    v: Tensor | None = None
    r: Tensor | None = None
    r_key: Tensor | None = None
    distance_bias: Tensor | None = None
    bias_gate: Tensor | None = None
    content_bias: Tensor | None = None
    position_bias: Tensor | None = None
