"""The gated feed-forward on projections that carry LoRA, or that are quantised and are to be recomputed.

The frozen matmuls are calls of the base layers, or FP8 products. `lora_gate` does what the adapters add.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._ops.common.gating import Gating
from .._ops.fp8.precision import resolve_precision
from .._ops.lora_gate.api import try_lora_gate
from .._ops.lora_gate.chunked import chunked_lora_ffn
from .._runtime import compat, config
from .._runtime.autograd.checkpointing import repeat_decision
from ._bindings import get_qualified_name
from ._bypass import (
    collect_linear_parameters,
    get_compute_dtype,
    has_hooks,
    has_same_device_dtype,
    is_base_tensor,
)
from ._chunked import run_in_chunks
from ._gated import FFNOptions, apply_gate, apply_packed_gate, is_in_compute_dtype, try_fused_ffn
from ._lora import Projection, unwrap_lora
from ._precision import apply_bases, find_fp8_restriction, get_ffn_sizes, warn_fp8_not_applied

_LINEAR = "torch.nn.modules.linear.Linear.forward"
# Under autocast too, its output has its input's dtype.
_LINEAR_4BIT = "bitsandbytes.nn.modules.Linear4bit.forward"


class Layers(NamedTuple):
    """A feed-forward's projections in their current state."""

    in_proj: list[Projection]  # gate and up, or the one that packs both
    down: Projection | None
    precision: str | None = None  # of the bases' matmuls in this call

    @staticmethod
    def from_modules(projections: Sequence[Any], down: Any) -> Layers:
        return Layers(list(map(unwrap_lora, projections)), None if down is None else unwrap_lora(down))

    @property
    def all(self) -> list[Projection]:
        return self.in_proj if self.down is None else [*self.in_proj, self.down]

    @property
    def bases(self) -> list[Any]:
        return [layer.base for layer in self.all]

    @property
    def dropout_ps(self) -> list[float]:
        return [layer.dropout_p for layer in self.all if layer.a is not None]

    def get_gate_up_down(self) -> tuple[Projection, Projection, Projection]:
        """An absent projection has neither a base nor an adapter."""
        absent = Projection(None)
        return self.in_proj[0], absent if len(self.in_proj) == 1 else self.in_proj[1], self.down or absent

    def can_fuse_adapters(self) -> bool:
        dropout_ps = self.dropout_ps
        return len(dropout_ps) > 0 and min(dropout_ps) == max(dropout_ps)

    def can_recompute(self) -> bool:
        """Whether all bases are frozen linear layers. Others need `run_children_in_chunks`."""
        return self.down is not None and all(
            isinstance(base, nn.Linear)
            and not base._modules
            and not has_hooks(base)
            and not any(parameter.requires_grad for parameter in base.parameters())
            for base, *_ in self.all
        )

    def find_fp8_restriction(self) -> str | None:
        """Why these layers rule out FP8, whatever the input."""
        if self.down is None or not self.in_proj:
            return "its gate does not lie directly between linear layers of one dtype"
        if self.dropout_ps and not self.can_fuse_adapters():
            return "the dropout rates of its adapters differ"
        return find_fp8_restriction(self.bases)


def try_adapted_ffn(
    x: Tensor,
    projections: Sequence[Any],
    down: Any,
    activation: str,
    gate_first: bool,
    dropout_p: float,
    options: FFNOptions,
) -> Tensor | None:
    """The output, or without `down` the `postact`; or None if the children are best called one by one.

    It is also None if `options` ask for recomputation that these children do not allow here.

    `projections` is (gate, up), or (packed,) with the halves ordered by `gate_first`.
    """
    # A saved program would name an op that is private.
    if not is_base_tensor(x) or x.ndim == 0 or compat.is_exporting():
        return None
    layers = Layers.from_modules(projections, down)
    if not layers.dropout_ps and down is not None:  # The adapters are merged or disabled, if there are any.
        y = try_fused_ffn(x, layers.bases, activation, gate_first, dropout_p, options)
        if y is not None:
            return y
    if layers.dropout_ps and not layers.can_fuse_adapters():
        return None
    is_recomputed, chunk_tokens = options.is_recomputed, options.chunk_tokens
    if not (layers.can_recompute() if is_recomputed else layers.dropout_ps):
        return None

    x_cast, dtype = _cast_input(x, layers)
    # Autograd then sums the chunks' gradients in float32, and the op takes that beside any 16 bits.
    is_mixed = any(a is not None and a.dtype not in (x_cast.dtype, torch.float32) for _, a, *_ in layers.all)
    if is_mixed or (chunk_tokens is not None and torch.is_grad_enabled()):
        layers = _upcast_adapters(layers)
    layers = Layers(layers.in_proj, layers.down, _resolve_precision(layers, x, options))
    gating = options.get_gating(activation)
    if chunk_tokens is not None and torch.compiler.is_compiling() and not compat.is_transforming():
        y = _try_chunked_op(_upcast_adapters(layers), gating, gate_first, dropout_p, x_cast, chunk_tokens)
        if y is not None:
            return y
    if is_recomputed and torch.is_grad_enabled():
        layers = _alias_adapters(layers)
    fn = functools.partial(run_layers, layers, gating, gate_first, dropout_p)
    if is_recomputed:
        modules = [m for layer in layers.all for m in (layer.base, layer.lora_layer) if m is not None]
        y = run_in_chunks(fn, x_cast, chunk_tokens, modules)
    else:
        y = fn(x_cast)
    return y if dtype is None else y.to(dtype)


def _resolve_precision(layers: Layers, x: Tensor, options: FFNOptions) -> str | None:
    """One decision serves all chunks and their replays."""
    if options.precision is None or options.is_precision_resolved:
        return options.precision
    if (reason := layers.find_fp8_restriction()) is not None:
        warn_fp8_not_applied(reason)
        return None
    backend = repeat_decision("backend", config.current.backend)
    return resolve_precision(options.precision, x, get_ffn_sizes(layers.bases), options.chunk_tokens, backend)


def get_chunk_options(x: Tensor, projections: Sequence[Any], down: Any, options: FFNOptions) -> FFNOptions:
    """The options for each chunk of `x` in `run_children_in_chunks`."""
    precision = options.precision
    if precision is not None and is_base_tensor(x):
        precision = _resolve_precision(Layers.from_modules(projections, down), x, options)
    return FFNOptions(False, options.limit, options.up_offset, options.gate_scale, None, precision, True)


def warn_fp8_unfused(projections: Sequence[Any], down: Any) -> None:
    """For a call that `try_fused_ffn` and `try_adapted_ffn` have both declined."""
    reason = Layers.from_modules(projections, down).find_fp8_restriction()
    if reason is None and compat.is_exporting():
        reason = "torch.export records its adapters unfused"
    warn_fp8_not_applied(reason or "its input and weights are not dense tensors of one dtype and device")


def _try_chunked_op(
    layers: Layers, gating: Gating, gate_first: bool, dropout_p: float, x: Tensor, chunk_tokens: int
) -> Tensor | None:
    """The output of one op whose graph serves any count of chunks, or None unless the bases are dense."""
    bases = collect_linear_parameters(layers.bases)
    if bases is None or not layers.dropout_ps:
        return None
    if not all(t is None or is_base_tensor(t) for t in bases) or not has_same_device_dtype(x, bases):
        return None
    gate, up, down = layers.get_gate_up_down()
    adapters = [gate.a, gate.b, up.a, up.b, down.a, down.b]
    if up.base is None:
        bases = [*bases[:2], None, None, *bases[2:]]
    options = _get_gate_options(layers, gating, gate_first, dropout_p)
    max_dropout_p = max(dropout_p, layers.dropout_ps[0])
    return chunked_lora_ffn(x, bases, adapters, chunk_tokens, max_dropout_p, options, layers.precision)


def _cast_input(x: Tensor, layers: Layers) -> tuple[Tensor, torch.dtype | None]:
    """`x` after one cast in place of autocast's several, and the output's dtype if it has to be restored."""
    dtype = get_compute_dtype(x)
    if dtype == x.dtype:
        return x, None
    bases = layers.bases
    forwards = [get_qualified_name(getattr(type(base), "forward", None)) for base in bases]
    if all(forward == _LINEAR_4BIT for forward in forwards):
        restored = x.dtype
    elif all(forward == _LINEAR for forward in forwards) and all(is_base_tensor(b.weight) for b in bases):
        restored = None
    else:
        return x, None
    return (x, None) if any(has_hooks(base) for base in bases) else (x.to(dtype), restored)


def _upcast_adapters(layers: Layers) -> Layers:
    def upcast(weight: Tensor | None) -> Tensor | None:
        return None if weight is None else weight.to(torch.promote_types(weight.dtype, torch.float32))

    *in_proj, down = [Projection(base, upcast(a), upcast(b), *rest) for base, a, b, *rest in layers.all]
    return Layers(in_proj, down, layers.precision)


def _alias_adapters(layers: Layers) -> Layers:
    """For a replay. A view still requires a gradient after peft's `set_adapter` has frozen its adapter."""

    def alias(weight: Tensor | None) -> Tensor | None:
        return None if weight is None else weight.view_as(weight)

    *in_proj, down = [Projection(base, alias(a), alias(b), *rest) for base, a, b, *rest in layers.all]
    return Layers(in_proj, down, layers.precision)


def run_layers(layers: Layers, gating: Gating, gate_first: bool, dropout_p: float, x: Tensor) -> Tensor:
    precision, down = layers.precision, layers.down
    preacts = apply_bases([layer.base for layer in layers.in_proj], x, precision)
    outputs = _try_fused_gate(layers, preacts, x, gating, gate_first, dropout_p)
    postact, t = (
        _run_unfused_gate(layers, preacts, x, gating, gate_first, dropout_p) if outputs is None else outputs
    )
    del preacts
    if down is None or down.b is None:
        return postact if down is None else apply_bases([down.base], postact, precision)[0]
    # The large matmul comes last, where a checkpoint's replay has stopped.
    term = F.linear(t, down.b.to(t.dtype))
    (y,) = apply_bases([down.base], postact, precision)
    return (y + term).to(y.dtype)


def _try_fused_gate(
    layers: Layers, preacts: list[Any], x: Tensor, gating: Gating, gate_first: bool, dropout_p: float
) -> tuple[Tensor, Tensor] | None:
    if not layers.dropout_ps or not all(is_in_compute_dtype(preact) for preact in preacts):
        return None
    gate, up, down = layers.get_gate_up_down()
    return try_lora_gate(
        *(preacts[0], None if up.base is None else preacts[1]),
        *(None if gate.a is None and up.a is None else x, gate.a, gate.b, up.a, up.b, down.a),
        *_get_gate_options(layers, gating, gate_first, dropout_p),
    )


def _get_gate_options(layers: Layers, gating: Gating, gate_first: bool, dropout_p: float) -> tuple[Any, ...]:
    """The arguments of `lora_gate` that follow its tensors."""
    gate, up, down = layers.get_gate_up_down()
    return (
        *(gate.scaling, up.scaling, down.scaling, layers.dropout_ps[0], dropout_p, gate_first),
        *(gating.activation, gating.limit, gating.up_offset, gating.gate_scale),
    )


def _run_unfused_gate(
    layers: Layers, preacts: list[Any], x: Tensor, gating: Gating, gate_first: bool, dropout_p: float
) -> tuple[Tensor, Any]:
    """What `lora_gate` gives, for layers without adapters and for outputs that it does not support."""

    def run_lora_a(layer: Any, source: Tensor) -> Tensor:
        return F.linear(F.dropout(source.to(layer.a.dtype), layer.dropout_p), layer.a) * layer.scaling

    preacts = [
        preact if layer.b is None else (preact + F.linear(run_lora_a(layer, x), layer.b)).to(preact.dtype)
        for layer, preact in zip(layers.in_proj, preacts, strict=True)
    ]
    if len(preacts) == 1:
        postact = apply_packed_gate(preacts[0], gating, gate_first)
    else:
        postact = apply_gate(preacts[0], preacts[1], gating)
    postact, down = F.dropout(postact, dropout_p), layers.down
    return postact, None if down is None or down.a is None else run_lora_a(down, postact)
