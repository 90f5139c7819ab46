"""Run a matched gated feed-forward, fused as far as its children allow on this call.

`run` is the warm path of a patched model. It is written flat, since each Python call or lookup through
`Module.__getattr__` costs a few percent of the eager layer's time on small inputs.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ..._runtime import config
from ..._runtime.autograd.checkpointing import is_fused_replay, repeat_decision
from ..._runtime.autograd.checkpointing import state as checkpoint_state
from ..._runtime.checks import is_dtensor
from ..._runtime.compat import BASE_TENSOR_TYPES
from ..._runtime.dispatch.backends import has_kernels
from ...nn._adapted import Layers, get_chunk_options, try_adapted_ffn, warn_fp8_unfused
from ...nn._bindings import ACTIVATION_BINDINGS
from ...nn._bypass import (
    get_dropout_p,
    get_linear_parameters,
    has_hooks,
    is_base_tensor,
    is_training_call,
    requires_eager_fallback,
)
from ...nn._chunked import run_children_in_chunks
from ...nn._gated import FFNOptions, apply_gate, apply_packed_gate, try_fused_ffn
from ...nn._precision import warn_fp8_not_applied
from ...nn._replayable import EAGER_FALLBACK_REASON, find_restriction, warn_not_applied
from .._children import get_fusable_activation
from .._hook_allowlist import has_forward_hook
from .._matcher import Options
from .._profitability import is_ffn_launch_bound
from ..tracing.activations import ActivationGuard
from ..tracing.elementwise import BoundDropout, DropoutOp, ScaleOp
from ..tracing.glu_pattern import GatedPattern
from ..tracing.guards import InlinedChildGuard, get_by_path
from ..tracing.tracer import Trace


class GatedReplacement:
    """Runs a `GatedPattern`. Children are looked up on each call, since they may be swapped."""

    overrides_liger = True

    def __init__(
        self, module: nn.Module, pattern: GatedPattern, trace: Trace, options: Options, down_index: int
    ) -> None:
        self.pattern = pattern
        self.hidden_paths = pattern.after[: down_index + 1]  # These read a hidden-size tensor.
        bounds = pattern.limit, pattern.up_offset, pattern.gate_scale
        self.ffn_options = FFNOptions(options.recompute, *bounds, options.chunk_tokens, options.precision)
        self.elementwise_ops = {op.label: op for op in pattern.elementwise_ops}
        # Chunks lower the peak memory even on a CPU, and FP8 is emulated there.
        self.fuses_without_kernels = options.chunk_tokens is not None or options.precision is not None
        self.dropouts = tuple(op for op in pattern.elementwise_ops if isinstance(op, DropoutOp) and op.p > 0)
        # The projections whose size decides whether to fuse, unless an option asks for fusion.
        self.sized_paths = () if self.ffn_options.is_recomputed else pattern.projections
        self.signature = trace.signature
        self.guards = tuple(trace.guards)
        self.inlined_children = tuple(g.path for g in self.guards if isinstance(g, InlinedChildGuard))
        self.paths = (*pattern.before, *pattern.projections, *pattern.after, *pattern.outer)
        self.activation_guard = None
        if pattern.activation_child is not None:
            self.paths += (pattern.activation_child,)
            self.activation_guard = ActivationGuard.from_module(get_by_path(module, pattern.activation_child))
        name = pattern.activation if self.activation_guard is None else self.activation_guard.name
        bindings = (*trace.bindings.values(), *ACTIVATION_BINDINGS.get(name or "", ()))
        self.bindings = tuple({(id(binding[0]), binding[1]): binding for binding in bindings}.values())
        split = pattern.split
        self.halves_any_input = split is None or (split.dim == -1 and split.size is None)
        # Llama's pattern: the children are the projections, the down projection and the activation.
        self.is_llama_like = (
            bool(pattern.projections)
            and len(pattern.after) == 1
            and self.halves_any_input
            and not (pattern.before or pattern.residual)
        )

    def run(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if len(args) == 1 and not kwargs else self.signature.get_single_input(args, kwargs)
        # Under sequence parallelism the input is a DTensor, but the projections return local shards.
        if type(x) not in BASE_TENSOR_TYPES and not is_dtensor(x):
            return self._fall_back("its arguments are not one dense tensor")
        in_checkpoint = checkpoint_state.is_active
        if not (in_checkpoint and is_fused_replay()):
            # The first test saves a function call in CPU inference.
            should_fuse = (
                (x.is_cuda or config.current is not config.AUTO) and has_kernels(x)
            ) or self.fuses_without_kernels
            should_fuse = should_fuse or is_training_call(module, x, torch.is_grad_enabled())
            if not should_fuse and not (self.dropouts and any(op.bind(module).p for op in self.dropouts)):
                return NotImplemented
            is_sized = self.sized_paths and config.current.backend == "auto"  # a forced one runs at any size
            if is_sized and is_ffn_launch_bound(module, self.sized_paths, x):
                return NotImplemented
            if requires_eager_fallback(self.bindings):
                return self._fall_back(EAGER_FALLBACK_REASON)
            for guard in self.guards:
                if not guard.check_guard(module):
                    return self._fall_back(f"its {guard.path or 'code'} is hooked or has changed since patch")

        state = module.__dict__
        modules = state["_modules"]
        children = []
        for path in self.paths:
            child = modules[path] if path in modules and path not in state else self._resolve(module, path)
            if child is None:
                return self._fall_back(f"its {path} has been removed")
            children.append(child)

        pattern, act_guard = self.pattern, self.activation_guard
        activation = pattern.activation
        if activation is None:
            child = children.pop()
            if (
                act_guard is not None
                and getattr(type(child), "forward", None) is act_guard.forward
                and child.__dict__.get(act_guard.attribute) is act_guard.value
                and not has_hooks(child)
            ):
                activation = act_guard.name
            else:
                activation = get_fusable_activation(child)
            if in_checkpoint:
                activation = repeat_decision("activation", activation)
            if activation is None:
                return self._fall_back(f"its {pattern.activation_child} is hooked, or not a fused activation")

        if self.is_llama_like:
            y = try_fused_ffn(x, children, activation, pattern.gate_first, 0.0, self.ffn_options)
            return self._run_children(x, children, activation, may_fuse=False) if y is None else y
        return self._run_children(x, children, activation, may_fuse=True)

    def describe(self, module: nn.Module, /) -> str:
        pattern = self.pattern
        child = get_by_path(module, pattern.activation_child or "")
        activation = pattern.activation or get_fusable_activation(child)
        if activation is None:
            return f"nothing is fused while {pattern.activation_child} is hooked"
        after = [self._resolve(module, path) for path in pattern.after]
        down, _ = _find_down(after)
        if not pattern.projections:
            return f"{activation} gate alone: the projections are outside it"
        paths = (*pattern.projections, *pattern.after[down : down + 1])
        projections = [get_by_path(module, path) for path in pattern.projections]
        layers = self.get_layers(module)
        chunk_tokens, is_recomputed = self.ffn_options.chunk_tokens, self.ffn_options.is_recomputed
        if is_recomputed and (restriction := find_restriction(self._name_children(projections, after))):
            chunk_tokens, is_recomputed = None, restriction.can_recompute
        suffix = f", in chunks of {chunk_tokens}" if chunk_tokens else ", recomputed" if is_recomputed else ""
        if self.ffn_options.precision is not None and layers.find_fp8_restriction() is None:
            suffix += ", FP8 for large calls"
        if layers.can_fuse_adapters():
            return f"{activation} gate with LoRA{suffix}"
        if down == len(after):
            return f"{activation} gate alone{suffix}: there is no down projection"
        children = [*projections, after[down]]
        if not layers.dropout_ps and layers.down is not None:
            children = [layer.base for layer in layers.all]
        for path, child in zip(paths, children, strict=True):
            if get_linear_parameters(child) is None:
                return f"{activation} gate alone{suffix}: {path} is not a plain nn.Linear"
        if len({child.weight.dtype for child in children}) > 1:
            return f"{activation} gate alone outside autocast{suffix}: the weights differ in dtype"
        return f"{activation} feed-forward{suffix}"

    def get_layers(self, module: nn.Module) -> Layers:
        projections = [get_by_path(module, path) for path in self.pattern.projections]
        after = [self._resolve(module, path) for path in self.pattern.after]
        return Layers.from_modules(
            projections, self._get_down_layer(projections, after, _find_down(after)[0])
        )

    def _fall_back(self, reason: str) -> Any:
        options = self.ffn_options
        if options.chunk_tokens is not None or (options.recompute and torch.is_grad_enabled()):
            warn_not_applied(options.chunk_tokens, reason)
        if options.precision is not None:
            warn_fp8_not_applied(reason)
        return NotImplemented

    def _name_children(self, projections: list[Any], after: list[Any]) -> list[tuple[str, Any]]:
        """(path, child) for all that make or read a hidden-size tensor, but for dropout and constants."""
        children = list(zip(self.pattern.projections, projections, strict=True))
        for path, child in zip(self.hidden_paths, after, strict=False):
            op = self.elementwise_ops.get(path)
            if op is None or (isinstance(op, ScaleOp) and isinstance(op.factor, str)):
                children.append((path, child))
        return children

    def _resolve(self, module: nn.Module, path: str) -> Any:
        op = self.elementwise_ops.get(path)
        return get_by_path(module, path) if op is None else op.bind(module)

    def _get_down_layer(self, projections: list[Any], after: list[Any], down: int) -> Any:
        """The child that takes `postact` directly, if that is a layer."""
        if down == len(after) or not hasattr(after[down], "in_features"):
            return None
        if self.pattern.after[down] == self.pattern.cast_for:
            dtypes = [get_by_path(layer, "weight.dtype") for layer in (projections[0], after[down])]
            if dtypes[0] != dtypes[1]:
                return None
        return after[down]

    def _run_children(self, x: Any, children: list[Any], activation: str, *, may_fuse: bool) -> Any:
        pattern = self.pattern
        start = len(pattern.before)
        middle = start + len(pattern.projections)
        end = middle + len(pattern.after)
        projections, after = children[start:middle], children[middle:end]
        h = x
        for child in children[:start]:
            h = child(h)

        num_hidden = len(self.hidden_paths)
        y = self._run_hidden(projections, after[:num_hidden], activation, self.ffn_options, may_fuse, h)
        y = self._run_after(y, after, num_hidden)
        if pattern.residual == "y += x":
            y += x
        elif pattern.residual is not None:
            y = x + y if pattern.residual == "x + y" else y + x
        for child in children[end:]:
            y = child(y)
        return y

    def _run_hidden(
        self,
        projections: list[Any],
        after: list[Any],
        activation: str,
        options: FFNOptions,
        may_fuse: bool,
        h: Any,
    ) -> Any:
        """The part from the projections to the down projection, which ends `after`."""
        y, last, num_fused = None, None, 0
        is_halved = len(projections) > 0 and (
            self.halves_any_input or self._splits_in_half(h, projections[0])
        )
        if is_halved:
            down, dropout_p = _find_down(after)
            arguments = activation, self.pattern.gate_first, dropout_p, options
            if may_fuse and down < len(after):
                y = try_fused_ffn(h, [*projections, after[down]], *arguments)
            last = after[down] if y is not None else self._get_down_layer(projections, after, down)
            if y is None and not self._is_pruned(projections):
                y = try_adapted_ffn(h, projections, last, *arguments)
            num_fused = 0 if y is None else down + (last is not None)
        if y is None and options.is_recomputed:
            if is_halved:
                chunk_options = get_chunk_options(h, projections, last, options)
                fn = functools.partial(self._run_hidden, projections, after, activation, chunk_options, False)
                return run_children_in_chunks(
                    fn, h, options.chunk_tokens, self._name_children(projections, after)
                )
            self._fall_back(
                "it does not halve the last dimension" if projections else "its projections are outside it"
            )
        elif y is None and options.precision is not None:
            warn_fp8_unfused(projections, last)
        if y is None:
            y = self._run_gate(h, projections, activation)
        return self._run_after(y, after, num_fused)

    def _run_after(self, y: Any, after: list[Any], start: int) -> Any:
        for index in range(start, len(after)):
            if self.pattern.after[index] == self.pattern.cast_for:
                y = _cast_like_t5(y, after[index].weight)
            y = after[index](y)
        return y

    def _splits_in_half(self, h: Any, packed: Any) -> bool:
        """Whether the forward would split the output of `packed` where the fused op does."""
        split, parameters = self.pattern.split, get_linear_parameters(packed)
        assert split is not None
        width = getattr(packed, "out_features", None) if parameters is None else parameters[0].shape[0]
        return isinstance(h, Tensor) and isinstance(width, int) and split.halves_last_axis(h.ndim, width)

    def _is_pruned(self, projections: list[Any]) -> bool:
        """Pruners hook a packed projection, and then look for its split in autograd's graph."""
        packed = projections[0] if len(projections) == 1 else None
        return isinstance(packed, nn.Module) and has_forward_hook(packed)

    def _run_gate(self, h: Any, projections: list[Any], activation: str) -> Any:
        """`postact`, computed by calling the projections."""
        split, gate_first = self.pattern.split, self.pattern.gate_first
        gating = self.ffn_options.get_gating(activation)
        if split is None:
            # In the original's order, so that LoRA's dropout draws the same masks.
            gate, up = projections
            first, second = (gate(h), up(h)) if gate_first else (up(h), gate(h))
        else:
            z = projections[0](h) if projections else h
            is_fusable = not self._is_pruned(projections) and is_base_tensor(z)
            if is_fusable and z.ndim and split.halves_last_axis(z.ndim, z.shape[-1]):
                return apply_packed_gate(z, gating, gate_first)
            first, second = split.apply(z)
        gate, up = (first, second) if gate_first else (second, first)
        return apply_gate(gate, up, gating)


def _find_down(after: list[Any]) -> tuple[int, float]:
    """The index of the first child that the fused op cannot include, and the dropout before it."""
    dropout_p = 0.0
    for index, child in enumerate(after):
        cls = type(child)
        rate = None if cls is nn.Linear else child.p if cls is BoundDropout else get_dropout_p(child)
        if rate is None or (rate and dropout_p):
            return index, dropout_p
        dropout_p = rate or dropout_p
    return len(after), dropout_p


def _cast_like_t5(hidden: Any, weight: object) -> Any:
    if isinstance(weight, Tensor) and weight.dtype != torch.int8:
        return hidden.to(weight.dtype)
    return hidden
