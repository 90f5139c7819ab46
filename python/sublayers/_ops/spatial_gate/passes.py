"""The forward and backward passes of `spatial_gate`, as sequences of a backend's `Stages`."""

from collections.abc import Sequence

from torch import Tensor

from ..._runtime.args import NeedsGrad
from ...triton_kernels.token_mix.operands import Gate, GateBackward, GateGradients, Layer, Source
from ..token_mix.args import allocate_stats, make_layer, needs_norm_grad
from ..token_mix.passes import flatten_batch, make_norm, normalize_operand, reduce_param_grads
from ..token_mix.stages import Stages
from .args import SpatialGateArgs


def run_forward(stages: Stages, args: SpatialGateArgs, save: bool) -> list[Tensor]:
    saved = allocate_stats(args.z, args.norm_weight)
    source, layer, gate = _make_operands(args, saved)
    y = None if save and args.keeps_product else stages.fused_gate_forward(source, args.eps, layer, gate)
    if y is None:
        mixed = stages.matmul(stages.normalize(source, args.z.dtype, args.eps), layer.drop_bias())
        y = stages.gate_forward(mixed, layer, gate)
        saved += [mixed] * args.keeps_product
    return [y.view(args.output_shape), *(saved if save else [])]


def run_backward(
    stages: Stages, args: SpatialGateArgs, saved: Sequence[Tensor], grad: Tensor, needs_grad: NeedsGrad
) -> dict[str, Tensor]:
    source, layer, gate = _make_operands(args, saved)
    grad, mixed = flatten_batch(grad), flatten_batch(saved[-1]) if args.keeps_product else None
    gradients: dict[str, Tensor] = {}
    grad_z, grads, needs_norm = None, None, needs_norm_grad(needs_grad)
    if "z" in needs_grad:  # one packed gradient, whose halves are written in place
        gradients["z"] = args.z.new_empty(args.z.shape)
        grad_z = flatten_batch(gradients["z"])
        grads = stages.fused_gate_input_backward(grad, source, layer, gate, grad_z, needs_grad)
    if grads is None:
        grad_u, grad_v = (None, None) if grad_z is None else grad_z.tensor_split(2, dim=2)
        grads = _run_weight_backward(
            stages, GateBackward(grad, grad_u, needs_grad), source, mixed, layer, gate
        )
        assert grads.grad_preact is not None
        if source.is_identity and grad_v is not None:
            stages.matmul(grads.grad_preact, layer.transpose(), grad_v)
        elif grad_v is not None or needs_norm:
            grad_normalized = stages.matmul(grads.grad_preact, layer.transpose())
            norm = stages.normalize_backward(grad_normalized, source, grad_v, None, needs_norm)
            grads = grads._replace(norm=norm)
            del grad_normalized

    if args.extra is not None and grads.grad_preact is not None and "extra" in needs_grad:
        grad_extra = grads.grad_preact.view(args.output_shape).sum_to_size(args.extra.shape)
        gradients["extra"] = grad_extra.contiguous()
    partials = {"weight": grads.weight, "bias": grads.bias}
    return gradients | reduce_param_grads(stages, args, needs_grad, grads.norm, **partials)


def _run_weight_backward(
    stages: Stages, backward: GateBackward, source: Source, mixed: Tensor | None, layer: Layer, gate: Gate
) -> GateGradients:
    """Write `grad_u`. Return `grad_preact` and the partials of the layer's weight and bias."""
    dtype, v = source.x.dtype, None
    if mixed is None:
        if fused := stages.fused_gate_weight_backward(backward, source, layer, gate):
            return fused
        v = normalize_operand(stages, source, dtype)
        mixed = stages.matmul(v, layer.drop_bias())
    grad_preact, bias = stages.gate_backward(
        backward, mixed, layer, gate, stages.allocate_operand(mixed, dtype)
    )
    del mixed
    if "weight" not in backward.needs_grad:
        return GateGradients(grad_preact, None, bias)
    v = normalize_operand(stages, source, dtype) if v is None else v
    return GateGradients(grad_preact, stages.compute_weight_grads(grad_preact, v, layer, False)[0], bias)


def _make_operands(args: SpatialGateArgs, saved: Sequence[Tensor]) -> tuple[Source, Layer, Gate]:
    u, v = flatten_batch(args.z).tensor_split(2, dim=2)
    mask = None if args.token_mask is None else args.token_mask.reshape(u.shape[:2]).contiguous()
    extra = None if args.extra is None else flatten_batch(args.extra.expand(args.output_shape))
    return (
        Source(v, make_norm(saved, args.norm_weight, args.norm_bias), args.input_activation, mask),
        make_layer(args.weight, args.bias, u.shape[1], args.toeplitz, args.causal),
        Gate(u, extra, mask, args.input_activation, args.gate_activation),
    )
