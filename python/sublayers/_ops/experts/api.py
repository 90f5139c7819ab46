"""A mixture of gated feed-forwards, and a per-expert linear layer for gates that it does not support."""

from functools import partial
from typing import Any

from torch import Tensor

from ..._runtime.autograd.function import OpFunction, apply_function, bind_op
from ..._runtime.autograd.library import register_op
from ..._runtime.autograd.op import Op
from ..._runtime.dispatch.candidates import OpPass
from . import backend_triton, passes
from .args import ExpertsArgs, LinearArgs, validate_experts_args, validate_linear_args, zero_unwritten_rows
from .backend_torch import TorchStages
from .projection import split_lora


def glu_experts(
    x: Tensor,
    w_in: Tensor,
    w_down: Tensor,
    expert_index: Tensor,
    expert_weight: Tensor,
    b_in: Tensor | None = None,
    b_down: Tensor | None = None,
    *,
    activation: str = "silu",
    gate_first: bool = True,
    interleaved: bool = False,
    limit: float | None = None,
    up_offset: float = 0.0,
    recompute: bool = False,
    gate_scale: float = 1.0,
    w_in_scale: Tensor | None = None,
    w_down_scale: Tensor | None = None,
    lora_in: tuple[Tensor, Tensor] | None = None,
    lora_down: tuple[Tensor, Tensor] | None = None,
    lora_scale: float = 1.0,
) -> Tensor:
    """Compute a mixture of gated feed-forwards, given the router's results.

    `y[t] = sum over k of expert_weight[t, k] * ffn(x[t])`, with the weights of `expert_index[t, k]`. The
    kernels use no floating-point atomics, so they are deterministic. An expert with no token gets zero
    gradients.

    Args:
        x: `[tokens, width]`.
        w_in: `[experts, 2 * hidden, width]`, for up to 1024 experts. The `.mT` of a stored tensor is not
            copied.
        w_down: `[experts, out, hidden]`, which may be a `.mT` too.
        expert_index: `[tokens, top_k]`, int32 or int64, with up to 2^30 elements. An index outside
            `0..experts - 1` adds nothing to the output or to any gradient.
        expert_weight: `[tokens, top_k]`, in the dtype of `x` or in float32, which autocast does not cast. It
            gets a gradient.
        b_in: `[experts, 2 * hidden]`, or None.
        b_down: `[experts, out]`, or None.
        activation, limit, up_offset, gate_scale: The gate, as in `glu`.
        gate_first: Whether the gate's rows of `w_in` precede the up projection's.
        interleaved: Whether the two kinds of rows alternate, as in gpt-oss, instead of forming halves.
        recompute: Save no pre-activations, and recompute the input projection in backward.
        w_in_scale, w_down_scale: The multipliers of a frozen, quantised weight `[experts, N, K]`, whose dtype
            gives the format. Autocast casts neither. Block FP8 is `float8_e4m3fn`, with a float32 or
            `float8_e8m0fnu` scale `[experts, ceil(N / 128), ceil(K / 128)]`, or
            `[experts, 2, ceil(N / 2 / 128), ceil(K / 128)]` if the halves of the rows were quantised
            separately. MXFP4 is `uint8` `[experts, N, K / 2]`, low nibble first, with a `uint8` or
            `float8_e8m0fnu` scale `[experts, N, K / 32]`.
        lora_in, lora_down: A LoRA adapter `(a, b)` of shapes `[experts, rank, K]` and `[experts, N, rank]`,
            with any strides. The weight acts as `w + lora_scale * b @ a`, which is never formed. The factors
            have the dtype of `x` or float32, and are multiplied in the dtype of `x`.
        lora_scale: The multiplier of both adapters.

    Returns:
        A tensor of shape `[tokens, out]`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, device or option value is invalid, or a quantised weight or its scale requires
            a gradient.
        RuntimeError: The backend forced by `use_backend` does not support the call.
    """
    options = activation, gate_first, interleaved, limit, up_offset, recompute, gate_scale
    adapters = *split_lora("lora_in", lora_in), *split_lora("lora_down", lora_down), lora_scale
    tensors = x, w_in, w_down, expert_index, expert_weight, b_in, b_down
    return apply_function(
        GLUExpertsFunction, (*tensors, *options, False, w_in_scale, w_down_scale, *adapters)
    )


def expert_linear(
    x: Tensor,
    weight: Tensor,
    expert_index: Tensor,
    bias: Tensor | None = None,
    *,
    weight_scale: Tensor | None = None,
    lora: tuple[Tensor, Tensor] | None = None,
    lora_scale: float = 1.0,
) -> Tensor:
    """`y[t, k] = weight[e] @ x[t] + bias[e]` with `e = expert_index[t, k]`, or zeros if that is no expert.

    The keywords are as in `glu_experts`.
    """
    arguments = x, weight, expert_index, bias, weight_scale, *split_lora("lora", lora), lora_scale
    return apply_function(ExpertLinearFunction, arguments)


def try_glu_experts(*args: Any) -> Tensor | None:
    """`GLUExpertsFunction.apply(*args)`, or None for invalid tensors and for subclasses."""
    return apply_function(GLUExpertsFunction, args, True)


def try_expert_linear(*args: Any) -> Tensor | None:
    """The same for `ExpertLinearFunction`."""
    return apply_function(ExpertLinearFunction, args, True)


class _ExpertsPass(OpPass):
    torch_synchronizes = True


class _ExpertsForwardPass(_ExpertsPass):
    def get_comparable_results(self, args: Any, results: list[Tensor]) -> list[Tensor]:
        return zero_unwritten_rows(results)


class _ExpertsOp(Op[ExpertsArgs | LinearArgs]):
    def make_empty_gradient(self, args: ExpertsArgs | LinearArgs, field: str) -> Tensor:
        return args.make_empty_gradient(field)

    def validate_exported(self, args: ExpertsArgs | LinearArgs) -> ExpertsArgs | LinearArgs:
        # `Module.to` may have converted an FP8 weight or its scale.
        return (validate_experts_args if isinstance(args, ExpertsArgs) else validate_linear_args)(*args)


def _define_op(name: str, args_type: Any, run_forward: Any, run_backward: Any, get_candidates: Any) -> Op:
    forward = _ExpertsForwardPass(
        f"{name}.forward",
        partial(run_forward, TorchStages),
        {"triton": partial(get_candidates, run_forward)},
    )
    backward = _ExpertsPass(
        f"{name}.backward",
        partial(run_backward, TorchStages),
        {"triton": partial(get_candidates, run_backward)},
        forward,
    )
    return register_op(_ExpertsOp(name, args_type, forward, backward))


_EXPERTS = _define_op(
    "glu_experts",
    ExpertsArgs,
    passes.run_experts_forward,
    passes.run_experts_backward,
    backend_triton.get_all_candidates,
)
_LINEAR = _define_op(
    "expert_linear",
    LinearArgs,
    passes.run_linear_forward,
    passes.run_linear_backward,
    backend_triton.get_fused_candidates,
)


@bind_op(_EXPERTS, validate_experts_args, ExpertsArgs._fields)
class GLUExpertsFunction(OpFunction):
    """`apply(x, w_in, w_down, expert_index, expert_weight, b_in=None, b_down=None, activation="silu",
    gate_first=True, interleaved=False, limit=None, up_offset=0.0, recompute=False, gate_scale=1.0,
    float32_output=False, w_in_scale=None, w_down_scale=None, lora_in_a=None, lora_in_b=None,
    lora_down_a=None, lora_down_b=None, lora_scale=1.0)`

    Gives the gradients of `x`, the weights that are not quantised, the biases, the adapters and
    `expert_weight`. Saves the routing, the pre-activations unless `recompute` is set, each adapter's product
    with `a`, and the inputs that the required gradients read. With `float32_output`, a float16 call returns
    float32.
    """


@bind_op(_LINEAR, validate_linear_args, LinearArgs._fields)
class ExpertLinearFunction(OpFunction):
    """`apply(x, weight, expert_index, bias=None, weight_scale=None, lora_a=None, lora_b=None,
    lora_scale=1.0)`

    Gives the gradients of `x`, `weight`, `bias` and the adapter. Saves the routing, `weight`, its scale, the
    adapter, its product with `lora_a` and, if read, `x`.
    """
