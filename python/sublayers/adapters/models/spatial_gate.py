"""The spatial gating units of timm and of g-mlp-pytorch.

The activation before a unit belongs to the unit's parent, so the parent is patched too. Where it
cannot fuse that activation it runs as before, and the patched unit still fuses the rest.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..._ops.token_mix.api import token_matmul
from ...nn._bypass import (
    get_dropout_p,
    get_linear_parameters,
    has_same_device_dtype,
    is_base_tensor,
    is_unhooked,
)
from ...nn._mixing import get_token_parameters, run_unfused_gate, try_fused_gate
from .._children import get_fusable_activation, get_single_input
from .._matcher import Options, Replacement
from .._profitability import is_gate_unprofitable
from ..fingerprints.verification import GuardedReplacement, VerifiedClass, verify_child_class, verify_class

GATING_BLOCK = "timm.models.mlp_mixer.SpatialGatingBlock"
GATED_MLP = "timm.layers.mlp.GatedMlp"
GATING_UNIT = "timm.models.mlp_mixer.SpatialGatingUnit"
GMLP_PYTORCH_BLOCK = "g_mlp_pytorch.g_mlp_pytorch.gMLPBlock"
GMLP_PYTORCH_UNIT = "g_mlp_pytorch.g_mlp_pytorch.SpatialGatingUnit"


def match_module(module: nn.Module, cls: type[nn.Module], options: Options, /) -> Replacement | None:
    verified = verify_class(module, *_REPLACEMENTS)
    return None if verified is None else GuardedReplacement(verified, _REPLACEMENTS[verified.name](module))


_REPLACEMENTS: dict[str, Callable[[nn.Module], Replacement]] = {
    GATING_BLOCK: lambda _: ContiguousBlockReplacement(),
    GATED_MLP: lambda mlp: GatedMlpReplacement(verify_child_class(mlp, "gate", GATING_UNIT)),
    GATING_UNIT: lambda _: UnitReplacement(),
    GMLP_PYTORCH_BLOCK: lambda block: MultiHeadBlockReplacement(
        verify_child_class(block, "sgu", GMLP_PYTORCH_UNIT)
    ),
    GMLP_PYTORCH_UNIT: lambda _: MultiHeadUnitReplacement(),
}


class ContiguousBlockReplacement:
    """timm's block. Its residual stream arrives transposed, which would cost every norm a copy."""

    def run(self, block: Any, /, *args: Any, **kwargs: Any) -> Any:
        x = get_single_input(args, kwargs)
        if x is None or is_gate_unprofitable(block, x):
            return NotImplemented
        x = x.contiguous()
        return x + block.drop_path(block.mlp_channels(block.norm(x)))

    def describe(self, block: Any, /) -> str:
        return "contiguous residual stream"


@dataclass(frozen=True)
class GatedMlpReplacement:
    """timm's MLP around the unit."""

    unit: VerifiedClass

    def run(self, mlp: Any, /, *args: Any, **kwargs: Any) -> Any:
        x = get_single_input(args, kwargs)
        activation = None if x is None or is_gate_unprofitable(mlp, x) else self._get_activation(mlp)
        if x is None or activation is None:
            return NotImplemented
        z = mlp.fc1(x)
        gated = _try_timm_gate(mlp.gate, z, activation)
        if gated is None:
            gated = mlp.gate(mlp.act(z))
        return mlp.drop2(mlp.fc2(mlp.norm(gated)))

    def describe(self, mlp: Any, /) -> str:
        return _describe_parent(self._get_activation(mlp))

    def _get_activation(self, mlp: Any) -> str | None:
        if get_dropout_p(mlp.drop1) != 0 or not self.unit.is_unhooked(mlp.gate):
            return None
        return get_fusable_activation(mlp.act)


class UnitReplacement:
    """timm's unit."""

    def run(self, unit: Any, /, *args: Any, **kwargs: Any) -> Any:
        z = get_single_input(args, kwargs)
        gated = None if z is None or is_gate_unprofitable(unit, z) else _try_timm_gate(unit, z, "identity")
        return NotImplemented if gated is None else gated

    def describe(self, unit: Any, /) -> str:
        if get_linear_parameters(unit.proj) is None:
            return "nothing is fused while proj is not a plain nn.Linear"
        return _describe_unit(unit.norm, "identity")


def _try_timm_gate(unit: Any, z: Tensor, input_activation: str) -> Tensor | None:
    layer = get_token_parameters(unit.proj, z) if is_base_tensor(z) else None
    if layer is None or not _has_op_shapes(z, layer[0], causal=False):
        return None
    return _run_gate(z, unit.norm, layer, "identity", lambda gate: gate, input_activation=input_activation)


@dataclass(frozen=True)
class MultiHeadBlockReplacement:
    """g-mlp-pytorch's block: projection and GELU, tiny attention, the unit, and projection."""

    unit: VerifiedClass

    def run(self, block: Any, /, *args: Any, **kwargs: Any) -> Any:
        x = get_single_input(args, kwargs)
        activation = None if x is None or is_gate_unprofitable(block, x) else self._get_activation(block)
        if x is None or activation is None:
            return NotImplemented
        extra = None if block.attn is None else block.attn(x)
        z = block.proj_in[0](x)
        gated = _try_multi_head_gate(block.sgu, z, extra, activation)
        if gated is None:
            gated = block.sgu(block.proj_in[1](z), gate_res=extra)
        return block.proj_out(gated)

    def describe(self, block: Any, /) -> str:
        return _describe_parent(self._get_activation(block))

    def _get_activation(self, block: Any) -> str | None:
        if not (is_unhooked(block.proj_in, nn.Sequential) and len(block.proj_in) == 2):
            return None
        return get_fusable_activation(block.proj_in[1]) if self.unit.is_unhooked(block.sgu) else None


class MultiHeadUnitReplacement:
    """g-mlp-pytorch's unit: heads, causal or not, with an activation on the gate."""

    def run(self, unit: Any, /, x: Any, gate_res: Any = None) -> Any:
        if not is_base_tensor(x) or is_gate_unprofitable(unit, x):
            return NotImplemented
        gated = _try_multi_head_gate(unit, x, gate_res, "identity")
        return NotImplemented if gated is None else gated

    def describe(self, unit: Any, /) -> str:
        return _describe_unit(unit.norm, get_fusable_activation(unit.act))


def _try_multi_head_gate(unit: Any, z: Tensor, extra: Tensor | None, input_activation: str) -> Tensor | None:
    weight, bias = unit.weight, unit.bias
    if not (is_base_tensor(z) and is_base_tensor(weight) and is_base_tensor(bias)):
        return None
    if unit.circulant_matrix:
        weight = _make_scaled_toeplitz(weight, unit.circulant_pos_x, unit.circulant_pos_y)
    if z.ndim != 3 or weight.shape[0] != unit.heads or not _has_op_shapes(z, weight, causal=unit.causal):
        return None
    if not has_same_device_dtype(z, (weight, bias)):
        return None
    causal = bool(unit.causal or unit.circulant_matrix)
    layer, activation = (weight, bias), get_fusable_activation(unit.act)
    return _run_gate(
        z, unit.norm, layer, activation, unit.act, causal, extra=extra, input_activation=input_activation
    )


def _run_gate(
    z: Tensor, norm: Any, layer: Any, activation: str | None, act: Any, causal: bool = False, **options: Any
) -> Tensor:
    """`spatial_gate` if it can fuse `norm` and `act`, named `activation`. Otherwise both are called."""
    if activation is not None:
        gated = try_fused_gate(z, norm, *layer, causal=causal, gate_activation=activation, **options)
        if gated is not None:
            return gated
    return run_unfused_gate(z, norm, lambda v: token_matmul(v, *layer, causal=causal), act, **options)


def _make_scaled_toeplitz(weight: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """The "circulant" matrix: `W[i, j] = weight[N - 1 - (i - j)] * rows[i] * columns[j]` for `j <= i`."""
    num_tokens = weight.shape[-1]
    # Upcast, or autograd would sum each diagonal's gradient in 16 bits.
    upcast = weight.to(torch.promote_types(weight.dtype, torch.float32))
    toeplitz = F.pad(upcast, (0, num_tokens - 1)).unfold(-1, num_tokens, 1).flip(-2)
    return (toeplitz * rows[:, :, None] * columns[:, None, :]).to(weight.dtype)


def _has_op_shapes(z: Tensor, weight: Tensor, *, causal: bool) -> bool:
    """Whether the shapes are those that the op supports. With others the original broadcasts, or raises."""
    if z.ndim < 2 or z.shape[-1] % 2 or weight.shape[-2] != weight.shape[-1]:
        return False
    return z.shape[-2] <= weight.shape[-1] if causal else z.shape[-2] == weight.shape[-1]


def _describe_parent(activation: str | None) -> str:
    if activation is None:
        return "its activation stays outside the spatial gate: it is unknown, hooked or followed by dropout"
    return f"{activation} inside the spatial gate"


def _describe_unit(norm: object, activation: str | None) -> str:
    if not is_unhooked(norm, nn.LayerNorm):
        return "token matmul alone: norm is not a plain nn.LayerNorm"
    if activation is None:
        return "token matmul alone: act is hooked or not a supported activation"
    return "spatial gate"
