"""`patch(unpad=True)`: an encoder runs its layers on the real tokens alone."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from ...._runtime import compat
from ...._runtime.autograd.checkpointing import repeat_decision
from ...._runtime.dispatch.backends import has_kernels
from ....nn._bindings import ATTENTION_BINDINGS, check_bindings
from ....nn._bypass import requires_eager_fallback
from ...fingerprints.verification import GuardedReplacement, VerifiedClass
from .common import can_inspect
from .encoder import EncoderAdapter, PackableCall
from .masks import is_padding_mask, to_bool_mask
from .packing import Packing, read_packing
from .tokenwise import find_packing_conflict


@dataclass(frozen=True)
class UnpaddingEncoder(GuardedReplacement):
    """A call that cannot be packed runs as it would without the option, after one warning for each reason.

    Attributes:
        warn_once: Takes the reason. Dynamo calls it while tracing.
        read_packing_eagerly: `_read_packing` behind a graph break.
    """

    inner: EncoderAdapter
    warn_once: Callable[[str], None]
    read_packing_eagerly: Callable[..., Packing | None]

    @classmethod
    def from_adapter(cls, verified: VerifiedClass, adapter: EncoderAdapter) -> Self:
        reasons: set[str] = set()

        @compat.assume_constant_result
        def warn_once(reason: str) -> None:
            if reason not in reasons:
                reasons.add(reason)
                name = verified.name.rpartition(".")[2]
                warnings.warn(f"unpad=True is not applied to this call of {name}: {reason}", stacklevel=2)

        return cls(verified, adapter, warn_once, torch.compiler.disable(cls._read_packing))

    def run(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            packing = self._read_packing(module, args, kwargs, is_compiled=False)
        elif compat.is_exporting() or compat.captures_dynamic_shapes():
            mask = self._get_packable_mask(module, args, kwargs)
            packing = None if mask is None else Packing(mask, mask.flatten().nonzero().squeeze(1))
        else:
            packing = self.read_packing_eagerly(self, module, args, kwargs, is_compiled=True)
        if packing is None:
            return GuardedReplacement.run(self, module, *args, **kwargs)
        return self.inner.compute(module, *args, **kwargs).run_packed(packing)

    def describe(self, module: nn.Module, /) -> str:
        detail = self.inner.describe(module)
        if detail != self.inner.detail:
            return detail
        conflict = self._find_conflict(module, needs_patch=False)
        return f"{detail}; " + (f"not unpadded while {conflict}" if conflict else "unpadded")

    def _read_packing(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], *, is_compiled: bool
    ) -> Packing | None:
        mask = self._get_packable_mask(module, args, kwargs)
        if mask is None or mask.numel() == 0:
            return None
        if not can_inspect(mask):
            self.warn_once("attention_mask cannot be read, as under vmap or CUDA graph capture")
            return None
        if (packing := read_packing(mask)) is None:
            self.warn_once("a sample of attention_mask has padding between two real tokens")
            return None
        if is_compiled:
            compat.mark_dynamic(packing.indices, 0)
        if is_compiled or repeat_decision("has_kernels", has_kernels(mask)):
            # Graphs and kernel selection then depend on the mask's values only through the token count.
            return packing._replace(max_seqlen=None)
        # Without padding, the PyTorch backend is faster on whole batches than on each sample.
        return packing if len(packing.indices) < mask.numel() else None

    def _get_packable_mask(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The boolean padding mask of this call. None if it has no mask, or after a warning."""
        call: PackableCall = self.inner.compute(module, *args, **kwargs)
        if call.mask is None:
            return None
        reason: str | None
        if not call.is_supported:
            reason = "it requests the attention weights, or has an input that the fused layers do not support"
        elif not is_padding_mask(call.mask, *call.tokens.shape[:2]):
            reason = "attention_mask does not have the shape [batch, length]"
        elif (reason := repeat_decision("unpad_conflict", self._find_conflict(module))) is None:
            return to_bool_mask(call.mask, call.tokens)
        self.warn_once(reason)
        return None

    def _find_conflict(self, module: nn.Module, *, needs_patch: bool = True) -> str | None:
        if requires_eager_fallback():
            return "a tracer, forward-mode AD, a torch function mode or a replaced Module.__call__ is active"
        if helper := self.verified.find_replaced_helper(module):
            return f"its {helper} has been replaced"
        if not check_bindings(ATTENTION_BINDINGS):
            return "a PyTorch function that attention calls has been replaced"
        modeling_module = self.verified.name.rpartition(".")[0]
        return (
            self.inner.get_unsupported_reason(module)
            or self.inner.find_conflict(module, needs_patch=needs_patch)
            or find_packing_conflict(module, self.inner.packed_children, modeling_module)
        )
