"""Linear layers with FP8 products, for the base layers around `lora_gate`. `nn` and `patch` call them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._runtime import compat
from ..._runtime.autograd.function import OpFunction, apply_function, bind_op
from ..._runtime.autograd.library import register_op
from ..._runtime.autograd.op import Op, ResultLayout
from ..._runtime.dispatch.candidates import BackwardFunction, ForwardFunction, OpPass
from ..common.deferred import DeferringCall
from . import backend_triton, recipe
from .args import FP8LinearArgs, validate_fp8_linear_args
from .passes import LinearPasses


def try_fp8_linear(*args: Tensor | None) -> Any:
    """`F.linear(x, weight, bias)` in FP8, at any size; or None for invalid tensors and for subclasses.

    With `second_weight` and `second_bias` as well, it returns both layers' outputs. `x` is then quantised
    once, and its gradient is one product. The caller asks `resolve_precision` first.
    """
    if compat.is_exporting():  # A saved program would name an op that is private.
        return None
    return apply_function(FP8LinearFunction, args, True)


class _FP8LinearOp(Op[FP8LinearArgs]):
    def get_result_layout(self, args: FP8LinearArgs) -> ResultLayout:
        num_outputs = len(args.weights)
        return ResultLayout(num_outputs, num_outputs, num_outputs)


class _FP8LinearCall(DeferringCall):
    def apply_node(self, tensors: Sequence[Tensor]) -> Any:
        if self.signature.layout.num_outputs == 1 and compat.has_saved_tensor_hooks():
            return self.apply_deferred(tensors)
        return super().apply_node(tensors)


_TORCH_PASSES = LinearPasses(recipe.quantize_rows)
_FORWARD: OpPass[ForwardFunction[FP8LinearArgs]] = OpPass(
    "fp8_linear.forward", _TORCH_PASSES.forward, {"triton": backend_triton.get_forward_candidates}
)
_BACKWARD: OpPass[BackwardFunction[FP8LinearArgs]] = OpPass(
    "fp8_linear.backward",
    _TORCH_PASSES.backward,
    {"triton": backend_triton.get_backward_candidates},
    _FORWARD,
)
FP8_LINEAR_OP = register_op(_FP8LinearOp("fp8_linear", FP8LinearArgs, _FORWARD, _BACKWARD))


@bind_op(FP8_LINEAR_OP, validate_fp8_linear_args, FP8LinearArgs._fields, _FP8LinearCall)
class FP8LinearFunction(OpFunction):
    """Gives the gradient of `x` by an FP8 product, and those of the weights and biases in 16 bits.

    Saves the weights for the gradient of `x`, and `x` for those of the weights.
    """
