"""The real tokens of a padded batch, gathered end to end."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Packing(NamedTuple):
    """Converts between a padded tensor, `[B, L, ...]`, and its `T` real tokens, `[1, T, ...]`.

    Attributes:
        mask: `[B, L]`, True at real tokens.
        indices: `[T]`, the ascending indices of the real tokens in the flattened mask.
        cu_seqlens: `[B + 1]`. None where the mask's values are unknown, as in a graph without breaks. A
            sample may then have gaps, so attention needs the padded layout.
        max_seqlen: The length of the longest sample. None stands for its upper bound `L`.
    """

    mask: Tensor
    indices: Tensor
    cu_seqlens: Tensor | None = None
    max_seqlen: int | None = None

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.indices.to(padded.device))[None]

    def unpack(self, packed: Tensor) -> Tensor:
        """Padded positions are zero."""
        padded = packed.new_zeros((self.mask.numel(), *packed.shape[2:]))
        # Unlike `index_copy_`, this does not save `packed` for backward.
        padded.index_put_((self.indices.to(packed.device),), packed.squeeze(0))
        return padded.unflatten(0, self.mask.shape)

    def unpack_output(self, output: Any, return_dict: bool | None = True) -> Any:
        """Unpack a `BaseModelOutput` in place. Each packed hidden state is released in turn."""
        packed_last = output.last_hidden_state
        output.last_hidden_state = last = self.unpack(packed_last)
        if output.hidden_states is not None:
            states, output.hidden_states = list(output.hidden_states), ()
            for index in range(len(states)):
                if (state := states[index]) is not None:  # None for a layer that was not selected.
                    states[index] = last if state is packed_last else self.unpack(state)
            output.hidden_states = tuple(states)
        return output if return_dict else output.to_tuple()


def read_packing(mask: Tensor) -> Packing | None:
    """The packing of a non-empty `mask`, with one device synchronisation. None if a sample has a gap."""
    lengths = mask.sum(1)
    run_counts = mask[:, 0] + (mask[:, 1:] & ~mask[:, :-1]).sum(1)
    token_count, max_seqlen, max_run_count = torch.stack(
        (lengths.sum(), lengths.max(), run_counts.max())
    ).tolist()
    if max_run_count > 1:  # Packing would shorten the distances across the gap.
        return None
    # `nonzero` would synchronise again.
    indices = (~mask).flatten().to(torch.uint8).argsort(stable=True)[:token_count].clone()
    return Packing(mask, indices, F.pad(lengths.cumsum(0), (1, 0)).int(), max_seqlen)
