"""ESPnet's encoders, which slice their padding mask from an `[L, L]` one, or build a dense chunk mask."""

import functools
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from ..._matcher import get_forward_owner_name, get_original_class, get_original_forward
from .adapter import PADDING_ONLY, AttentionAdapter
from .common import can_inspect, should_fuse_sequence
from .encoder import EncoderAdapter, Submodule, find_submodules
from .masks import MaskSpec
from .toolkits import ESPNET_TRANSDUCER, TRANSDUCER_ATTENTION

_ENCODERS = (
    "espnet2.asr.encoder.conformer_encoder.ConformerEncoder",
    "espnet2.asr.encoder.branchformer_encoder.BranchformerEncoder",
    "espnet2.asr.encoder.e_branchformer_encoder.EBranchformerEncoder",
)
_TRANSDUCER = "espnet2.asr_transducer.encoder"
_BLOCKS = (
    f"{_TRANSDUCER}.blocks.conformer.Conformer",
    f"{_TRANSDUCER}.blocks.branchformer.Branchformer",
    f"{_TRANSDUCER}.blocks.ebranchformer.EBranchformer",
)


def _override_globals(module: Any, **overrides: Any) -> Callable[..., Any]:
    """The original forward bound to `module`, with these globals overridden."""
    forward = get_original_forward(module)
    copy = FunctionType(forward.__code__, forward.__globals__ | overrides, None, forward.__defaults__)
    return functools.partial(copy, module)


def _run_encoder(module: Any, xs_pad: Any, ilens: Any, *args: Any, **kwargs: Any) -> Any:
    if not (isinstance(ilens, Tensor) and can_inspect(ilens) and ilens.ndim == 1 and len(ilens) > 0):
        return NotImplemented
    lengths = ilens.tolist()  # The original also synchronises, to read the maximum.
    if ilens.is_floating_point() or min(lengths) < 1:  # Releases differ on an empty sample.
        return NotImplemented
    is_padded = torch.arange(max(lengths), device=ilens.device) >= ilens[:, None]
    return _override_globals(module, make_pad_mask=lambda _: is_padded)(xs_pad, ilens, *args, **kwargs)


def _prepare_transducer(module: Any, x: Any, x_len: Any) -> Any:
    if torch.compiler.is_compiling() or not should_fuse_sequence(
        module, x, stride=module.embed.subsampling_factor
    ):
        return NotImplemented
    return functools.partial(_override_globals(module, make_chunk_mask=_make_chunk_mask), x, x_len)


def _make_chunk_mask(size: int, chunk_size: int, num_left_chunks: int, device: torch.device) -> MaskSpec:
    return MaskSpec(chunk=(chunk_size, num_left_chunks if num_left_chunks > 0 else None))


def _get_transducer_submodules(module: Any) -> Iterator[Submodule]:
    first_class = get_forward_owner_name(get_original_class(find_submodules(module, "encoders.blocks.*")[0]))
    yield Submodule("encoders", f"{_TRANSDUCER}.modules.multi_blocks.MultiBlocks")
    yield Submodule("encoders.blocks.*", first_class if first_class in _BLOCKS else _BLOCKS[0])
    yield Submodule("encoders.blocks.*.self_att", TRANSDUCER_ATTENTION, ESPNET_TRANSDUCER)


ADAPTERS = dict.fromkeys(_ENCODERS, AttentionAdapter(_run_encoder, detail=PADDING_ONLY))
ADAPTERS[f"{_TRANSDUCER}.encoder.Encoder"] = EncoderAdapter(
    _prepare_transducer, detail="chunks in linear memory", submodules=_get_transducer_submodules
)
