"""The forward and backward passes of `token_matmul` and `token_mlp`, as sequences of a backend's `Stages`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.args import NeedsGrad, OpArgs
from ...triton_kernels.token_mix.operands import MLP, HiddenGradients, Norm, Source
from .args import MatmulArgs, MLPArgs, allocate_stats, needs_norm_grad
from .backend_torch import TorchStages
from .stages import StagedPass, Stages


def flatten_batch(x: Tensor) -> Tensor:
    """`[batch, tokens, channels]` with a channel stride of 1; a view if the strides allow."""
    x = x if x.ndim == 3 else x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])
    return x if x.stride(2) == 1 or x.shape[2] <= 1 else x.contiguous()


def make_norm(saved: Sequence[Tensor], weight: Tensor | None, bias: Tensor | None) -> Norm | None:
    if weight is None:
        return None
    # Saved-tensor hooks may change the strides.
    return Norm(saved[0].contiguous(), weight.contiguous(), None if bias is None else bias.contiguous())


def reduce_param_grads(
    stages: Stages, args: OpArgs, needs_grad: NeedsGrad, norm: Tensor | None = None, **partials: Tensor | None
) -> dict[str, Tensor]:
    """Reduce the partials of the fields in `needs_grad` to those fields' shapes and dtypes."""
    if norm is not None:
        partials |= {"norm_weight": norm[:, :1], "norm_bias": norm[:, 1:]}
    outputs, reductions = {}, []
    for field, partial in partials.items():
        if field not in needs_grad or partial is None:
            continue
        dtype = getattr(args, field).dtype
        # An unsplit weight gradient is final. Other partials may alias each other, which results must not.
        if len(partial) == 1 and partial.ndim == 4 and partial.dtype == dtype and partial.is_contiguous():
            outputs[field] = partial[0]
        else:
            outputs[field] = partial.new_empty(partial.shape[1:], dtype=dtype)
            reductions.append((partial if partial.ndim == 4 else partial[:, :, None], outputs[field]))
    if reductions:
        stages.sum_partials(reductions)
    return {field: _pad_gradient(args, field, gradient) for field, gradient in outputs.items()}


def _pad_gradient(args: Any, field: str, gradient: Tensor) -> Tensor:
    """Zero-pad the gradient of a parameter that was cropped to the sequence length."""
    shape = getattr(args, field).shape
    if padding := shape[-1] - gradient.shape[-1]:
        if field != "weight":
            gradient = F.pad(gradient, (0, padding))
        elif args.toeplitz:
            gradient = F.pad(gradient, (padding // 2, padding - padding // 2))
        else:
            gradient = F.pad(gradient, (0, padding, 0, padding))
    return gradient.view(shape)


def matmul_forward(stages: Stages, args: MatmulArgs, save: bool) -> list[Tensor]:
    y = stages.matmul(flatten_batch(args.x), args.get_layer())
    return [y.view(*args.x.shape[:-2], *y.shape[1:])]


def matmul_backward(
    stages: Stages, args: MatmulArgs, saved: Sequence[Tensor], grad: Tensor, needs_grad: NeedsGrad
) -> dict[str, Tensor]:
    grad, layer = flatten_batch(grad), args._replace(bias=None).get_layer()
    x = flatten_batch(args.x) if "weight" in needs_grad else None
    grad_weight, grad_bias = stages.compute_weight_grads(grad, x, layer, "bias" in needs_grad)
    gradients = reduce_param_grads(stages, args, needs_grad, weight=grad_weight, bias=grad_bias)
    if "x" in needs_grad:
        gradients["x"] = stages.matmul(grad, layer.transpose()).view(args.x.shape)
    return gradients


def mlp_forward(stages: Stages, args: MLPArgs, save: bool) -> list[Tensor]:
    saved = allocate_stats(args.x, args.norm_weight)
    source = Source(flatten_batch(args.x), make_norm(saved, args.norm_weight, args.norm_bias))
    y = stages.mlp_forward(source, args.eps, args.get_mlp(), args.residual)
    return [y.view(args.output_shape), *(saved if save else [])]


def mlp_backward(
    stages: Stages, args: MLPArgs, saved: Sequence[Tensor], grad: Tensor, needs_grad: NeedsGrad
) -> dict[str, Tensor]:
    mlp, grad = args.get_mlp(), flatten_batch(grad)
    if needs_grad == ("b2",):
        return reduce_param_grads(stages, args, needs_grad, b2=mlp.fc2.compute_bias_grad(grad))

    source = Source(flatten_batch(args.x), make_norm(saved, args.norm_weight, args.norm_bias))
    needs_norm = needs_norm_grad(needs_grad)
    needs_grad_preact, fused = "x" in needs_grad or needs_norm, None
    if "w1" in needs_grad and "w2" in needs_grad:
        fused = stages.fused_hidden_backward(grad, source, mlp, needs_grad_preact)
    grad_preact, w1, b1, w2, b2 = fused or _run_hidden_backward(stages, mlp, grad, source, needs_grad)
    del fused

    grad_x = norm = None
    if grad_preact is not None and needs_grad_preact:
        grad_x = grad_normalized = stages.matmul(grad_preact, mlp.fc1.transpose())
        del grad_preact
        if source.norm is not None or args.residual:
            grad_x = source.x.new_empty(source.x.shape) if "x" in needs_grad else None
            residual, fused_partials = grad if args.residual else None, None
            if grad_x is not None and residual is not None and b2 is None and "b2" in needs_grad:
                fused_partials = stages.fused_residual_backward(
                    grad_normalized, source, grad_x, residual, needs_norm
                )
            if fused_partials is None:
                norm = stages.normalize_backward(grad_normalized, source, grad_x, residual, needs_norm)
            else:
                norm, b2 = fused_partials
    if b2 is None and "b2" in needs_grad:
        b2 = mlp.fc2.compute_bias_grad(grad)
    gradients = reduce_param_grads(stages, args, needs_grad, norm, w1=w1, b1=b1, w2=w2, b2=b2)
    return gradients if grad_x is None else gradients | {"x": grad_x.view(args.x.shape)}


def _run_hidden_backward(
    stages: Stages, mlp: MLP, grad: Tensor, source: Source, needs_grad: NeedsGrad
) -> HiddenGradients:
    """Each large temporary is freed after the launch of its last consumer."""
    dtype = mlp.fc1.weight.dtype
    normalized, grad = normalize_operand(stages, source, dtype), grad.to(dtype)
    grad_preact, postact = stages.hidden_backward(grad, normalized, mlp, "w2" in needs_grad)
    w2, b2 = stages.compute_weight_grads(grad, postact, mlp.fc2, "b2" in needs_grad)
    del postact, grad
    x = normalized if "w1" in needs_grad else None
    w1, b1 = stages.compute_weight_grads(grad_preact, x, mlp.fc1, "b1" in needs_grad)
    return HiddenGradients(grad_preact, w1, b1, w2, b2)


def normalize_operand(stages: Stages, source: Source, dtype: torch.dtype) -> Tensor:
    """Evaluate `source` in the layout that `compute_weight_grads` prefers."""
    out = None if source.is_identity else stages.allocate_operand(source.x, dtype)
    return stages.normalize(source, dtype, out=out)


def run_stages[Results](run: StagedPass[..., Results], stages: Stages, args: OpArgs, *rest: Any) -> Results:
    """Fall back to PyTorch for empty tensors: no kernel would launch, but reductions must return zeros."""
    is_empty = any(isinstance(value, Tensor) and value.numel() == 0 for value in args)
    return run(TorchStages() if is_empty else stages, args, *rest)
