"""`Stages` implemented with PyTorch ops."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from ...triton_kernels.token_mix.operands import MLP, Gate, GateBackward, Layer, Source, get_accum_dtype
from ..common.activations import ACTIVATIONS, activate
from ..common.dropout import apply_dropout
from . import direct, fft
from .reference import mask_tokens
from .stages import OptionalPair, Stages


@dataclasses.dataclass(frozen=True)
class TorchStages(Stages):
    use_fft: bool | None = None  # for a non-causal Toeplitz weight; if None, `is_fft_faster` decides

    def normalize(
        self, source: Source, dtype: torch.dtype, eps: float | None = None, out: Tensor | None = None
    ) -> Tensor:
        values, norm = source.x, source.norm
        if source.is_identity:
            return values.to(dtype)
        values = activate(mask_tokens(values, source.mask).to(get_accum_dtype(dtype)), source.activation)
        if norm is not None and eps is not None:
            weight, bias = (None if vector is None else vector.to(values.dtype) for vector in norm[1:])
            values, *stats = torch.native_layer_norm(values, values.shape[-1:], weight, bias, eps)
            norm.stats.copy_(mask_tokens(torch.cat(stats, -1), source.mask))
        elif norm is not None:
            mean, rstd = norm.stats.split(1, -1)
            values = (values - mean).mul_(rstd)
            if norm.bias is None:
                values.mul_(norm.weight)
            else:
                torch.addcmul(norm.bias, values, norm.weight, out=values)
        values = mask_tokens(values, source.mask)
        return values.to(dtype).contiguous() if out is None else out.copy_(values)

    def normalize_backward(
        self, grad: Tensor, source: Source, grad_x: Tensor | None, residual: Tensor | None, needs_norm: bool
    ) -> Tensor | None:
        accum_dtype, norm, partials = get_accum_dtype(grad.dtype), source.norm, None
        x = mask_tokens(source.x, source.mask).to(accum_dtype)
        grad = mask_tokens(grad, source.mask).to(accum_dtype)
        if norm is not None:
            mean, rstd = (column.contiguous() for column in norm.stats.split(1, -1))
            weight = norm.weight.to(accum_dtype)  # also passed as the bias, of which only the shape is read
            output_mask = [grad_x is not None, needs_norm, needs_norm]
            grad, *param_grads = torch.ops.aten.native_layer_norm_backward(
                grad, activate(x, source.activation), x.shape[-1:], mean, rstd, weight, weight, output_mask
            )
            partials = torch.stack(param_grads)[None] if needs_norm else None
        if grad_x is not None:
            grad = ACTIVATIONS[source.activation].backward(grad, x)
            if residual is None:
                grad_x.copy_(grad)
            else:
                torch.add(grad, residual, out=grad_x)
        return partials

    def matmul(self, x: Tensor, layer: Layer, out: Tensor | None = None) -> Tensor:
        out = layer.allocate_output(x) if out is None else out
        (fft if self._should_use_fft(x, layer) else direct).matmul(x, layer, out)
        return out

    def compute_weight_grads(
        self, grad: Tensor, x: Tensor | None, layer: Layer, needs_bias_grad: bool
    ) -> OptionalPair:
        grad_bias = layer.compute_bias_grad(grad) if needs_bias_grad else None
        if x is None:
            return None, grad_bias
        algorithm = fft if self._should_use_fft(x, layer) else direct
        return algorithm.compute_weight_grad(grad, x, layer)[None], grad_bias

    def mlp_forward(self, source: Source, eps: float, mlp: MLP, residual: bool) -> Tensor:
        fc1, fc2, activation, dropout = mlp
        postact = activate(self.matmul(self.normalize(source, fc1.weight.dtype, eps), fc1), activation)
        y = self.matmul(apply_dropout(postact, *dropout), fc2)
        return y.to(source.x.dtype).add_(source.x) if residual else y

    def hidden_backward(
        self, grad: Tensor, x: Tensor, mlp: MLP, return_postact: bool
    ) -> tuple[Tensor, Tensor | None]:
        fc1, fc2, activation, dropout = mlp
        forward, backward = ACTIVATIONS[activation]
        preact = self.matmul(x, fc1)
        grad_preact = backward(apply_dropout(self.matmul(grad, fc2.transpose()), *dropout), preact)
        return grad_preact, apply_dropout(forward(preact), *dropout) if return_postact else None

    def gate_forward(self, mixed: Tensor, layer: Layer, gate: Gate) -> Tensor:
        u = activate(mask_tokens(gate.u, gate.mask), gate.input_activation)
        y = activate(_compute_preact(mixed, layer, gate), gate.activation) * u
        return mask_tokens(y, gate.mask).contiguous()

    def gate_backward(
        self, backward: GateBackward, mixed: Tensor, layer: Layer, gate: Gate, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        grad, grad_u, needs_grad = backward
        input_act, gate_act = ACTIVATIONS[gate.input_activation], ACTIVATIONS[gate.activation]
        preact = _compute_preact(mixed, layer, gate)
        grad, u = mask_tokens(grad, gate.mask), mask_tokens(gate.u, gate.mask)
        if grad_u is not None:
            grad_u.copy_(mask_tokens(input_act.backward(grad * gate_act.forward(preact), u), gate.mask))
        grad_preact = mask_tokens(gate_act.backward(grad * input_act.forward(u), preact), gate.mask)
        grad_preact = grad_preact.contiguous() if out is None else out.copy_(grad_preact)
        return grad_preact, layer.compute_bias_grad(grad_preact) if "bias" in needs_grad else None

    def sum_partials(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        for partials, out in pairs:
            out.copy_((partials[0] if len(partials) == 1 else partials.sum(0)).view_as(out))

    def _should_use_fft(self, x: Tensor, layer: Layer) -> bool:
        if not layer.is_toeplitz or layer.is_causal or x.numel() == 0:
            return False
        if self.use_fft is not None:
            return self.use_fft
        return fft.is_fft_faster(layer.seqlen_in, x.dtype, not x.is_cpu)


def _compute_preact(mixed: Tensor, layer: Layer, gate: Gate) -> Tensor:
    if layer.bias is not None:
        per_head = mixed.unflatten(2, (layer.num_heads, mixed.shape[2] // layer.num_heads))
        mixed = (per_head + layer.bias.T[:, :, None]).flatten(2)
    return mixed if gate.extra is None else mixed + mask_tokens(gate.extra, gate.mask)
