"""Maps an experts module's `_apply_gate` to the op's options, by its fingerprint and whatever its class."""

from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

from ...._runtime.compat import assume_constant_result
from ....nn._bypass import is_original_activation
from ..._children import get_fusable_activation
from ..._matcher import has_instance_override
from ...fingerprints.hashing import read_code


class _Pattern(NamedTuple):
    """Strings other than `activation` name the module's attributes."""

    activation: str | None = None  # None for the module's `act_fn`
    limit: str | None = None
    up_offset: float = 0.0
    interleaved: bool = False
    requires: tuple[str, object] | None = None  # the value at which the code computes this pattern


class FusedGate(NamedTuple):
    activation: str
    interleaved: bool
    limit: float | None
    up_offset: float


_ALPHA = 1.702  # the sigmoid's scale in "quick_gelu"
# By fingerprint, with the first class to have each.
_PATTERNS = {
    "018b4fd54c": _Pattern(),  # transformers' default
    "587f08a530": _Pattern(),  # Beam, which computes in float32 as the kernels do
    "53bfb0dc9e": _Pattern(requires=("limit", None)),  # Bailing, which clamps after the activation
    "e88538b7e6": _Pattern(limit="limit"),  # DeepSeek-V4
    "192e0d4e4b": _Pattern("silu", "swiglu_limit"),  # GLM-5 Next
    "107e5c44d7": _Pattern("quick_gelu", "limit", 1.0, True, ("alpha", _ALPHA)),  # gpt-oss
    "6a5845bb15": _Pattern("quick_gelu", "limit", 1.0, False, ("alpha", _ALPHA)),  # OpenAI privacy filter
    "98d7c7a5ed": _Pattern("quick_gelu", "swiglu_limit", 1.0, False, ("swiglu_alpha", _ALPHA)),  # MiniMax-M3
}
_GLOBALS = {"torch": torch, "F": nn.functional}


def get_fused_gate(module: Any) -> FusedGate | None:
    """What the module's gate computes now, or None if it has to be called."""
    if has_instance_override(module, "_apply_gate"):
        return None
    pattern = _PATTERNS.get(_compute_fingerprint(type(module)._apply_gate))
    if pattern is None or (pattern.requires and getattr(module, pattern.requires[0]) != pattern.requires[1]):
        return None
    activation = pattern.activation or get_fusable_activation(module.act_fn)
    if activation is None or not is_original_activation(activation):
        return None
    limit = None if pattern.limit is None else getattr(module, pattern.limit)
    if pattern.limit is not None and not (isinstance(limit, int | float) and 0 < limit < float("inf")):
        return None
    return FusedGate(activation, pattern.interleaved, limit, pattern.up_offset)


@assume_constant_result
def _compute_fingerprint(function: object) -> str:
    """Empty for what cannot be read, or reads other globals than PyTorch's."""
    if not isinstance(function, FunctionType) or (source_info := read_code(function.__code__)) is None:
        return ""
    for name in source_info.globals:
        if name not in _GLOBALS or function.__globals__.get(name) is not _GLOBALS[name]:
            return ""
    return source_info.digest
