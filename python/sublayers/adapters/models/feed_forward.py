"""Gated feed-forwards: Llama and its many copies, T5, Phi-3, diffusers' GEGLU, timm's SwiGLU and GluMlp.

A module is matched by what its forward computes, so no class is named here and a user's own
qualifies too.
"""

import dis
import functools
import inspect
import re
from types import FunctionType

from torch import nn

from .._hook_allowlist import runs_only_forward
from .._matcher import Options, UnsupportedError, get_original_class
from ..tracing.activations import get_activation_name
from ..tracing.glu_pattern import GatedPattern, NoGateError, match_gated
from ..tracing.guards import get_by_path
from ..tracing.tracer import Trace, trace_forward
from .feed_forward_call import GatedReplacement

# Names decide only whether a skipped module is reported, never what gets patched.
_FEED_FORWARD_CLASS = re.compile("mlp|ffn|feed_?forward|glu(?!e)|dense.*act", re.IGNORECASE)
_GATE_CHILDREN = ({"gate_proj", "up_proj"}, {"gate_up_proj"}, {"wi_0"}, {"fc1_g"}, {"w1", "w3"}, {"w12"})
_GATING_NAME = re.compile("gating|glu|^mul$|chunk", re.IGNORECASE)


def match_module(module: nn.Module, cls: type[nn.Module], options: Options, /) -> GatedReplacement | None:
    if "gate_up_proj" in module._parameters:
        raise UnsupportedError("its experts are stacked in one parameter")
    if module._parameters and not module._modules:
        return None
    try:
        pattern, trace = _trace_and_match(module, {})
        _check_pattern(module, pattern)
    except NoGateError:
        return None
    except UnsupportedError:
        if looks_gated(module, cls):
            raise
        return None
    return GatedReplacement(module, pattern, trace, options, _find_down_index(module, pattern))


def _trace_and_match(module: nn.Module, inline_cache: dict[int, bool]) -> tuple[GatedPattern, Trace]:
    """Match `module` with the children that compute a part of it inlined, or else with none inlined."""
    decisions = []

    def should_inline(child: nn.Module) -> bool:
        if id(child) not in inline_cache:
            inline_cache[id(child)] = False  # A child may refer to its parent.
            inline_cache[id(child)] = _should_inline(child, inline_cache)
        decisions.append(inline_cache[id(child)])
        return decisions[-1]

    try:
        trace = trace_forward(module, should_inline)
        pattern = match_gated(trace.branches)
        if not any(decisions) or _has_down(module, pattern):
            return pattern, trace
    except UnsupportedError:
        if not any(decisions):
            raise
    trace = trace_forward(module, lambda child: False)
    return match_gated(trace.branches), trace


def _should_inline(child: nn.Module, inline_cache: dict[int, bool]) -> bool:
    """Whether `child` is a gate or a sequence of layers, and not a complete feed-forward."""
    if child._parameters or not runs_only_forward(child):
        return False
    try:
        return not _has_down(child, _trace_and_match(child, inline_cache)[0])
    except UnsupportedError:
        forward = inspect.getattr_static(get_original_class(child), "forward")
        takes_two = isinstance(forward, FunctionType) and forward.__code__.co_argcount == 3
        return forward is nn.Sequential.forward or (takes_two and next(child.parameters(), None) is None)


def _has_down(module: nn.Module, pattern: GatedPattern) -> bool:
    return _find_down_index(module, pattern) < len(pattern.after)


def _find_down_index(module: nn.Module, pattern: GatedPattern) -> int:
    """The index of the down projection in `pattern.after`, or its length if there is none."""
    indices = (i for i, path in enumerate(pattern.after) if _is_projection(get_by_path(module, path)))
    return next(indices, len(pattern.after))


def _check_pattern(module: nn.Module, pattern: GatedPattern) -> None:
    """Raise for a pattern that these children cannot fuse, or that PyTorch runs as well."""
    for path in pattern.projections:
        if not _is_projection(get_by_path(module, path)):
            raise UnsupportedError(f"{path} is not a linear layer")
    name = pattern.activation
    if pattern.activation_child is not None:
        activation = get_by_path(module, pattern.activation_child)
        name = get_activation_name(activation)
        if name is None:
            label = getattr(activation, "__name__", type(activation).__name__)
            raise UnsupportedError(f"its activation, {label}, is not one that is fused")
        if not pattern.projections and getattr(activation, "inplace", False):
            raise UnsupportedError("its activation overwrites its input")
    if (split := pattern.split) is not None:
        width = get_by_path(module, f"{pattern.projections[0]}.out_features", 0) if pattern.projections else 0
        # Whether a positive axis is the last is known only at the call, and never so for a convolution.
        is_last = split.dim == -1 or (split.dim > 0 and width)
        if not is_last or (width and not split.halves_last_axis(split.dim + 1, width)):
            raise UnsupportedError("its forward does not split the last dimension in two")
        if not _has_down(module, pattern) and (split.kind == "glu" or name == "identity"):
            raise NoGateError("its gate is one kernel already")


def _is_layer(module: object) -> bool:
    return hasattr(module, "in_features") or bool(re.search("Linear|Conv", type(module).__name__))


def _is_projection(module: object) -> bool:
    """Whether `module` is a linear layer or a convolution, or a quantised or wrapped one."""
    return isinstance(module, nn.Module) and any(map(_is_layer, (module, *module.children())))


def looks_gated(module: nn.Module, cls: type[nn.Module]) -> bool:
    """Whether a user would expect `module` to be patched."""
    if cls.__module__.startswith(("sublayers.", "torch.nn.")):
        return False
    layers = {name for name, child in module.named_children() if _is_layer(child)}
    if any(names <= layers for names in _GATE_CHILDREN):
        return True
    if not _FEED_FORWARD_CLASS.search(cls.__name__) or (not layers and list(module.parameters())):
        return False
    stacks = (child for child in module.children() if isinstance(child, nn.Sequential | nn.ModuleList))
    if any(block._modules for stack in stacks for block in stack.children()):
        return False  # A whole model, such as timm's MlpMixer.
    forwards = (vars(base).get("forward") for base in cls.__mro__)
    return any(_has_multiplication(inspect.unwrap(f)) for f in forwards if isinstance(f, FunctionType))


@functools.lru_cache(maxsize=1024)
def _has_multiplication(forward: FunctionType) -> bool:
    return any(
        op.argrepr in ("*", "*=") or (op.opcode in dis.hasname and _GATING_NAME.search(op.argval))
        for op in dis.get_instructions(forward)
    )
