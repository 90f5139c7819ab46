"""Implements an op's `torch.library` ops.

Forward and backward are separate opaque ops, so that compilers, selective checkpointing and FLOP counters
see them. Saved programs name the exported op: `schema.py` says how it may change.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from .. import compat
from ..launch import plan_cache
from .op import LIBRARY, Op
from .signature import CallSignature
from .transforms import register_transform_rules


def register_op[OpType: Op](op: OpType) -> OpType:
    _register_forward(op)
    _register_backward(op)
    if compat.HAS_AUTOGRAD_RULES:
        register_transform_rules(op)
    for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
        LIBRARY.impl(op.exported_op, op.run_exported, key)
    return op


def _register_forward(op: Op) -> None:
    def make_plan(values: tuple[Any, ...]) -> Any:
        (args, save), config = op.schema.unpack_forward(values)
        return CallSignature.from_args(op, args, (), config).make_forward_plan(args.device, save)

    def run(*values: Any) -> list[Tensor]:
        plan = plan_cache.get_or_make(plan_cache.make_key(run, values), make_plan, values)
        return plan.run([value for value in values if isinstance(value, Tensor)])

    def make_fake(*values: Any) -> list[Tensor]:
        (args, save), _ = op.schema.unpack_forward(values)
        return args.make_empty_results(save)

    def count_flops(*values: Any) -> int:
        return op.schema.unpack_forward(values)[0].args.count_flops()

    _register_kernels(op.forward_op, run, make_fake, count_flops)


def _register_backward(op: Op) -> None:
    def make_plan(values: tuple[Any, ...]) -> Any:
        inputs, config, forward_backend = op.schema.unpack_backward(values)
        signature = CallSignature.from_args(op, inputs.args, inputs.needs_grad, config, saves_all=True)
        return signature.make_backward_plan(inputs.grad.device, forward_backend)

    def run(*values: Any) -> list[Tensor]:
        (args, saved, grad, needs_grad), config, forward_backend = op.schema.unpack_backward(values)
        key = plan_cache.make_key((run, needs_grad, config, forward_backend), (*args, *saved, grad))
        plan = plan_cache.get_or_make(key, make_plan, values)
        return plan.run([grad, *(value for value in args if isinstance(value, Tensor)), *saved])

    def make_fake(*values: Any) -> list[Tensor]:
        inputs = op.schema.unpack_backward(values)[0]
        return [op.make_empty_gradient(inputs.args, field) for field in inputs.needs_grad]

    def count_flops(*values: Any) -> int:
        inputs = op.schema.unpack_backward(values)[0]
        return inputs.args.count_backward_flops(inputs.needs_grad)

    _register_kernels(op.backward_op, run, make_fake, count_flops)


def _register_kernels(
    overload: Any,
    run: Callable[..., list[Tensor]],
    make_fake: Callable[..., list[Tensor]],
    count_flops: Callable[..., int],
) -> None:
    LIBRARY.impl(overload, lambda *values: [*map(detach_view, run(*values))], "CompositeExplicitAutograd")
    torch.library.register_fake(overload, make_fake, lib=LIBRARY)
    register_flop_formula(overload.overloadpacket, get_raw=True)(
        lambda *values, out_val: count_flops(*values)
    )


def detach_view(tensor: Tensor) -> Tensor:
    """Autograd forbids in-place changes to a Function's output that is a view, even of a temporary."""
    return tensor if tensor._base is None else tensor.detach()
