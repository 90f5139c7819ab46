"""`Stages` implemented by the kernels of triton_kernels/token_mix. This module imports Triton."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._runtime.args import NeedsGrad
from ..._runtime.hardware import Gpu, is_tma_addressable, uses_tf32
from ...triton_kernels.token_mix import gate_grad, mlp_grad, norm, partials, spatial_gate, weight_grad
from ...triton_kernels.token_mix.configs import (
    MAX_FUSED_BIAS_TOKENS,
    MAX_ON_CHIP_HIDDEN,
    POINTWISE_GATE_CONFIG,
    Config,
    ProblemShape,
    get_configs,
)
from ...triton_kernels.token_mix.matmul import launch_matmul
from ...triton_kernels.token_mix.mlp import launch_hidden_backward, launch_mlp_forward
from ...triton_kernels.token_mix.operands import (
    MLP,
    Gate,
    GateBackward,
    GateGradients,
    HiddenGradients,
    Layer,
    Source,
)
from .stages import OptionalPair, Stages


@dataclasses.dataclass(frozen=True)
class TritonStages(Stages):
    config: Config  # of one kernel; the others use their defaults
    gpu: Gpu

    def normalize(
        self, source: Source, dtype: torch.dtype, eps: float | None = None, out: Tensor | None = None
    ) -> Tensor:
        if source.is_identity:
            return source.x.to(dtype)
        out = source.x.new_empty(source.x.shape, dtype=dtype) if out is None else out
        norm.launch_forward(source, out, eps)
        return out

    def normalize_backward(
        self, grad: Tensor, source: Source, grad_x: Tensor | None, residual: Tensor | None, needs_norm: bool
    ) -> Tensor | None:
        return norm.launch_backward(self.gpu, grad, source, grad_x, residual, needs_norm)[0]

    def matmul(self, x: Tensor, layer: Layer, out: Tensor | None = None) -> Tensor:
        out = layer.allocate_output(x) if out is None else out
        launch_matmul(self._get_config("matmul", layer), x, layer, out)
        return out

    def compute_weight_grads(
        self, grad: Tensor, x: Tensor | None, layer: Layer, needs_bias_grad: bool
    ) -> OptionalPair:
        config = self._get_config("weight_grad", layer)
        grad_weight = grad_bias = None
        if x is not None and layer.is_toeplitz:
            grad_weight = weight_grad.launch_toeplitz(config, self.gpu, grad, x, layer)
        elif x is not None:
            # The kernel reduces the bias on the tensor cores, but TF32 is allowed only for matmuls.
            fused = needs_bias_grad and layer.seqlen_in <= MAX_FUSED_BIAS_TOKENS and not uses_tf32(x.dtype)
            grad_weight, grad_bias = weight_grad.launch_dense(config, self.gpu, grad, x, layer, fused)
        if needs_bias_grad and grad_bias is None:
            grad_bias = layer.compute_bias_grad(grad)
        return grad_weight, grad_bias

    def mlp_forward(self, source: Source, eps: float, mlp: MLP, residual: bool) -> Tensor:
        x, (fc1, fc2, activation, dropout) = source.x, mlp
        dtype = fc1.weight.dtype
        y = fc2.allocate_output(x, x.dtype if residual else dtype)
        if self.config.kernel == "mlp" and fc1.seqlen_out <= MAX_ON_CHIP_HIDDEN:
            if source.norm is not None:
                norm.launch_forward(source, None, eps)
            launch_mlp_forward(self.config, source, mlp, y, residual)
        else:
            postact = fc1.allocate_output(x)
            config = self._get_config("matmul", fc1)
            launch_matmul(config, self.normalize(source, dtype, eps), fc1, postact, activation, dropout)
            launch_matmul(config, postact, fc2, y, residual=x if residual else None)
        return y

    def hidden_backward(
        self, grad: Tensor, x: Tensor, mlp: MLP, return_postact: bool
    ) -> tuple[Tensor, Tensor | None]:
        grad_preact = mlp.fc1.allocate_output(x)
        postact = torch.empty_like(grad_preact) if return_postact else None
        config = self._get_config("hidden_backward", mlp.fc1)
        launch_hidden_backward(config, grad, x, mlp, grad_preact, postact)
        return grad_preact, postact

    def gate_forward(self, mixed: Tensor, layer: Layer, gate: Gate) -> Tensor:
        y = layer.allocate_output(mixed)
        spatial_gate.launch_forward(POINTWISE_GATE_CONFIG, mixed, layer, gate, y)
        return y

    def gate_backward(
        self, backward: GateBackward, mixed: Tensor, layer: Layer, gate: Gate, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        out = layer.allocate_output(mixed) if out is None else out
        return out, spatial_gate.launch_backward(POINTWISE_GATE_CONFIG, backward, mixed, layer, gate, out)

    def sum_partials(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        partials.sum_partials(pairs)

    def fused_hidden_backward(
        self, grad: Tensor, source: Source, mlp: MLP, needs_grad_preact: bool
    ) -> HiddenGradients | None:
        if self.config.kernel != "mlp_gradients" or not is_tma_addressable(grad, source.x):
            return None
        dtype = mlp.fc1.weight.dtype
        if source.x.dtype != dtype:  # Autocast leaves x in float32, whose tiles exceed shared memory.
            source = Source(self.normalize(source, dtype))
        grad = grad.to(dtype)
        return mlp_grad.launch_backward(self.config, self.gpu, grad, source, mlp, needs_grad_preact)

    def fused_residual_backward(
        self, grad: Tensor, source: Source, grad_x: Tensor, residual: Tensor, needs_norm: bool
    ) -> OptionalPair:
        return norm.launch_backward(self.gpu, grad, source, grad_x, residual, needs_norm, sum_residual=True)

    def fused_gate_forward(self, source: Source, eps: float, layer: Layer, gate: Gate) -> Tensor:
        if not self.config.inline_norm:
            source = Source(self.normalize(source, source.x.dtype, eps))
        elif source.norm is not None:
            norm.launch_forward(source, None, eps)
        y = layer.allocate_output(source.x)
        spatial_gate.launch_forward(self.config, source, layer, gate, y)
        return y

    def fused_gate_weight_backward(
        self, backward: GateBackward, source: Source, layer: Layer, gate: Gate
    ) -> GateGradients:
        config, needs_weight = self._get_config("gate_backward", layer), "weight" in backward.needs_grad
        if not config.inline_norm:
            source = Source(self.normalize(source, source.x.dtype))
        grad_preact = layer.allocate_output(source.x)
        normalized = torch.empty_like(grad_preact) if needs_weight and not source.is_identity else None
        grad_bias = spatial_gate.launch_backward(
            config, backward, source, layer, gate, grad_preact, normalized
        )
        v = source.x if normalized is None else normalized
        grad_weight, _ = self.compute_weight_grads(grad_preact, v if needs_weight else None, layer, False)
        return GateGradients(grad_preact, grad_weight, grad_bias)

    def fused_gate_input_backward(
        self, grad: Tensor, source: Source, layer: Layer, gate: Gate, grad_z: Tensor, needs_grad: NeedsGrad
    ) -> GateGradients | None:
        if self.config.kernel != "gate_input_grad":
            return None
        configs = self._get_config("gate_sums", layer), self.config
        return gate_grad.launch_backward(configs, self.gpu, grad, source, layer, gate, grad_z, needs_grad)

    def _get_config(self, kernel: str, layer: Layer) -> Config:
        if kernel == self.config.kernel:
            return self.config
        shape = ProblemShape(layer.seqlen_in, layer.seqlen_out, layer.weight.dtype)
        return get_configs(kernel, shape, self.gpu)[0]
