"""Token mixing and the spatial gate on child modules, fused as far as those children allow right now."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from .._ops.spatial_gate.api import spatial_gate
from .._ops.token_mix.api import token_mlp
from .._ops.token_mix.reference import mask_tokens
from ._bypass import collect_linear_parameters, has_same_device_dtype, is_base_tensor, is_unhooked
from ._gated import activate_eagerly

Transform = Callable[[Tensor], Tensor]


def is_op_compatible(x: Tensor, tensors: Sequence[Tensor | None]) -> bool:
    """Whether one op can take `x`, a base tensor, together with those of `tensors` that are not None."""
    for tensor in tensors:
        if tensor is not None and not is_base_tensor(tensor):
            return False
    return has_same_device_dtype(x, tensors)


def get_norm_kwargs(norm: Any, x: Tensor, channels: int) -> dict[str, Any] | None:
    """The keywords with which an op on `x` computes `norm` itself, or None if it has to be called."""
    if not is_unhooked(norm, nn.LayerNorm) or norm.normalized_shape != (channels,):
        return None
    weight, bias = norm.weight, norm.bias
    if weight is None or not is_op_compatible(x, (weight, bias)):
        return None
    return {"norm_weight": weight, "norm_bias": bias, "eps": float(norm.eps)}


def get_token_parameters(child: object, x: Tensor) -> list[Any] | None:
    """The weight and bias of a linear layer that an op may apply to the tokens of `x`, or None."""
    tensors = collect_linear_parameters((child,))
    return tensors if tensors is not None and is_op_compatible(x, tensors) else None


def mix_tokens(
    x: Tensor,
    norm: Transform | None,
    tensors: Sequence[Any],
    activation: str,
    dropout_p: float,
    residual: bool,
) -> Tensor:
    """`token_mlp` on two layers' weights and biases. `norm` is called if the op cannot fuse it."""
    w1, b1, w2, b2 = tensors
    options: dict[str, Any] = {"activation": activation, "dropout_p": dropout_p}
    fused_norm = {} if norm is None else get_norm_kwargs(norm, x, x.shape[-1])
    if fused_norm is not None:
        return token_mlp(x, w1, b1, w2, b2, **fused_norm, **options, residual=residual)
    assert norm is not None
    mixed = token_mlp(norm(x), w1, b1, w2, b2, **options)
    return x + mixed if residual else mixed


def try_fused_gate(
    z: Tensor,
    norm: object,
    weight: Tensor,
    bias: Tensor | None,
    *,
    extra: Tensor | None = None,
    **options: Any,
) -> Tensor | None:
    """`spatial_gate` with the parameters of `norm`, or None if the op cannot fuse that child."""
    if not (is_base_tensor(z) and is_op_compatible(z, (weight, bias, extra))):
        return None
    fused_norm = get_norm_kwargs(norm, z, z.shape[-1] // 2)
    if fused_norm is None:
        return None
    return spatial_gate(z, weight, bias, extra=extra, **fused_norm, **options)


def run_unfused_gate(
    z: Tensor,
    norm: Transform,
    mix: Transform,
    gate_activation: Transform,
    *,
    extra: Tensor | None = None,
    token_mask: Tensor | None = None,
    input_activation: str = "identity",
) -> Tensor:
    """What `spatial_gate` computes, with module calls for its norm, mixing and last activation."""
    u, v = activate_eagerly(mask_tokens(z, token_mask), input_activation).chunk(2, dim=-1)
    gate = mix(mask_tokens(norm(v), token_mask))
    if extra is not None:
        gate = gate + mask_tokens(extra, token_mask)
    return mask_tokens(u * gate_activation(gate), token_mask)
