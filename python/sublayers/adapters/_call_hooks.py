"""Reports what each call of a patched module fused, or why it fell back to the original forward."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._ops.fp8.precision import is_large_enough, resolve_precision
from .._runtime.dispatch.backends import has_kernels
from .._runtime.launch.hooks import register_hook
from ..nn._bypass import has_hooks, is_base_tensor, is_training_call, requires_eager_fallback
from ..nn._precision import FP8FallbackEvent, get_ffn_sizes
from ._matcher import FUSED_FORWARD_ATTR, Replacement, get_original_class, is_same_forward
from ._profitability import LaunchBoundEvent
from ._swap import PATCH_ATTR
from .fingerprints.verification import GuardedReplacement
from .models.attention.adapter import AttentionAdapter, LayerAdapter
from .models.feed_forward_call import GatedReplacement
from .tracing.guards import InlinedChildGuard, MethodGuard

CallHook = Callable[[nn.Module, str], None]

FALLBACK_PREFIX = "the original forward, since "
_UNFUSED_PREFIX = "nothing is fused while "  # how `describe` begins when no call can be fused


@contextlib.contextmanager
def register_call_hook(model: nn.Module, hook: CallHook) -> Iterator[None]:
    """Unlike a module hook, this changes nothing that the guards check."""
    patches = [(module, vars(module)[PATCH_ATTR]) for module in model.modules() if PATCH_ATTR in vars(module)]
    try:
        for module, patch in patches:
            hooked = _HookedReplacement(patch.replacement, hook)
            vars(module)[PATCH_ATTR] = dataclasses.replace(patch, replacement=hooked)
            matched_forward = getattr(module, FUSED_FORWARD_ATTR).__wrapped__
            if not is_same_forward(matched_forward, get_original_class(module).forward):
                hook(module, f"{FALLBACK_PREFIX}the forward of its class has been replaced")
        yield
    finally:
        for module, patch in patches:
            if PATCH_ATTR in vars(module):
                vars(module)[PATCH_ATTR] = patch


@dataclasses.dataclass(frozen=True)
class _HookedReplacement:
    inner: Replacement
    hook: CallHook

    @property
    def accepts_lora(self) -> bool:
        return getattr(self.inner, "accepts_lora", False)

    def run(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.inner.run(module, *args, **kwargs)
        events: list[LaunchBoundEvent] = []
        fallbacks: list[FP8FallbackEvent] = []
        with (
            register_hook(LaunchBoundEvent, events.append),
            register_hook(FP8FallbackEvent, fallbacks.append),
        ):
            output = self.inner.run(module, *args, **kwargs)
        if output is NotImplemented and events:
            self.hook(module, f"{FALLBACK_PREFIX}the call is so small that fusion would cost host time")
        elif output is NotImplemented:
            self.hook(module, FALLBACK_PREFIX + _get_fallback_reason(self.inner, module, args, kwargs))
        elif isinstance(self.inner, GatedReplacement) and self.inner.ffn_options.precision is not None:
            x = self.inner.signature.get_single_input(args, kwargs)
            precision = (
                f"no FP8, since {fallbacks[0].reason}"
                if fallbacks
                else _explain_precision(self.inner, module, x)
            )
            self.hook(module, f"{self.inner.describe(module)}; {precision}")
        else:
            self.hook(module, self.inner.describe(module))
        return output

    def describe(self, module: nn.Module, /) -> str:
        return self.inner.describe(module)


def _explain_precision(replacement: GatedReplacement, module: nn.Module, x: Any) -> str:
    """What the op decided for a call whose children allow FP8."""
    sizes, chunk_tokens = (
        get_ffn_sizes(replacement.get_layers(module).bases),
        replacement.ffn_options.chunk_tokens,
    )
    num_tokens = min(x.shape[:-1].numel(), chunk_tokens or x.numel())
    shape = f"{num_tokens} tokens x {sizes[0]} x {sizes[1]}"
    if resolve_precision("fp8", x, sizes, chunk_tokens) is not None:
        return f"ran in FP8 at {shape}"
    if is_large_enough(num_tokens, sizes):
        return "no FP8 for this dtype, size or GPU: see the warning"
    return f"no FP8, since {shape} is below the size rule"


def _get_fallback_reason(replacement: Any, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> str:
    if requires_eager_fallback():
        return "a tracer, forward-mode AD, a torch function mode or a replaced Module.__call__ is active"
    if isinstance(replacement, GuardedReplacement):
        if helper := replacement.verified.find_replaced_helper(module):
            return f"its {helper} has been replaced"
        replacement = replacement.inner
    if isinstance(replacement, AttentionAdapter) and (reason := replacement.get_unsupported_reason(module)):
        return reason
    if isinstance(replacement, LayerAdapter):
        return "its encoder built dense masks for this call"
    if (description := replacement.describe(module)).startswith(_UNFUSED_PREFIX):
        return description.removeprefix(_UNFUSED_PREFIX)
    if isinstance(replacement, GatedReplacement) and (change := _get_guard_failure(replacement, module)):
        return change
    arguments = {f"argument {index}": value for index, value in enumerate(args, 1)} | kwargs
    for name, value in arguments.items():
        if isinstance(value, Tensor) and value.is_floating_point() and not is_base_tensor(value):
            return f"{name} is no plain dense tensor, but a {type(value).__name__}"
        if name in ("output_attentions", "return_attn_weights") and value is True:
            return "the attention weights are asked for"
    x = next((value for value in arguments.values() if isinstance(value, Tensor)), None)
    if x is not None and not has_kernels(x) and not is_training_call(module, x, torch.is_grad_enabled()):
        return f"no kernel runs on {x.device}, and a call without gradients has no memory to save"
    # No single cause is known, so list the inputs and hooks that the guards checked.
    details = [
        f"{name} {value.dtype} {list(value.shape)}"
        for name, value in arguments.items()
        if isinstance(value, Tensor)
    ]
    details += [f"{name} hooked" for name, child in module.named_modules() if name and has_hooks(child)]
    return f"the fused form does not cover this call ({', '.join(details)})"


def _get_guard_failure(replacement: GatedReplacement, module: nn.Module) -> str | None:
    for owner, name, value in replacement.bindings:
        if getattr(owner, name, None) is not value:
            return f"{name}, which its forward calls, has been replaced"
    for guard in replacement.guards:
        if guard.check_guard(module):
            continue
        if isinstance(guard, MethodGuard):
            return f"its {f'{guard.path}.{guard.name}'.lstrip('.')} has been replaced"
        return f"its {guard.path} " + (
            "is hooked or replaced" if isinstance(guard, InlinedChildGuard) else "has changed"
        )
    return None
