"""Autograd and `vmap` for the library ops, which compiled graphs, exported programs and `torch.func` call.

`torch.library.register_autograd` does not suffice: `torch.func.grad` rejects it, and it drops tangents, so
that `jvp` returns zeros. These nodes belong to one level of a transform, as those of PyTorch's ops do.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from .. import compat
from .op import LIBRARY, Op
from .signature import CallSignature, mark_non_differentiable, run_backward, save_for_backward

_REMEDY = (
    "Use plain PyTorch for this layer; sublayers.unpatch(model) restores a patched model's own. "
    'A model that was loaded with experts_implementation="sublayers" needs another implementation.'
)


def raise_second_derivative_error(name: str) -> NoReturn:
    raise RuntimeError(f"sublayers has no second derivative of {name}. {_REMEDY}")


def register_transform_rules(op: Op) -> None:
    name, schema = op.name, op.schema

    def raise_jvp_error(ctx: Any, *tangents: Any) -> NoReturn:
        raise NotImplementedError(f"sublayers has no forward-mode derivative (jvp) of {name}. {_REMEDY}")

    def run_forward(ctx: Any, redispatch: Callable[..., list[Tensor]], *values: Any) -> tuple[Tensor, ...]:
        # The caller cannot know whether to save: an exported program may be trained later, and a batched
        # tensor does not report that it requires a gradient.
        (args, returns_saved), config = schema.unpack_forward(values)
        results = redispatch(*schema.pack_forward(args, True, config))
        indices = {
            f: 1 + schema.get_forward_index(f) for f in op.float_fields if getattr(args, f) is not None
        }
        needs_grad = tuple(field for field, index in indices.items() if ctx.needs_input_grad[index])
        # An outer transform may differentiate by an input that backward does not read, which must raise.
        signature = CallSignature.from_args(op, args, needs_grad, config, saves_all=compat.is_transforming())
        tensors = [getattr(args, field) for field in signature.tensor_fields]
        save_for_backward(ctx, signature, tensors, results, [indices[f] for f in needs_grad], 1 + len(values))
        returned = results if returns_saved else results[: signature.layout.num_outputs]
        mark_non_differentiable(ctx, returned)
        return tuple(returned)

    def run_backward_op(
        ctx: Any, redispatch: Callable[..., list[Tensor]], *values: Any
    ) -> tuple[Tensor, ...]:
        return tuple(redispatch(*values))

    # `torch.func.grad` always builds a graph of the gradients, so only the use of that graph can raise.
    for overload, forward, backward in (
        (op.forward_op, run_forward, run_backward),
        (op.backward_op, run_backward_op, lambda *_: raise_second_derivative_error(name)),
    ):
        node = _make_node_type(name, forward=forward, backward=backward, jvp=raise_jvp_error)
        LIBRARY.impl(overload, _make_autograd_kernel(overload, node), "Autograd", with_keyset=True)
        torch.library.register_vmap(overload, _make_vmap_rule(overload), lib=LIBRARY)


def _make_node_type(name: str, **methods: Callable[..., Any]) -> Any:
    attributes = {key: staticmethod(method) for key, method in methods.items()}
    return type(f"sublayers_{name}", (compat.SingleLevelFunction,), attributes)


def _make_autograd_kernel(overload: Any, node: Any) -> Callable[..., list[Tensor]]:
    def run_kernel(keys: Any, *values: Any) -> list[Tensor]:
        grad_mode, tangent_mode = torch.is_grad_enabled(), compat.is_tangent_mode_on()

        def redispatch(*values: Any) -> list[Tensor]:
            with compat.below_autograd():
                return overload.redispatch(keys & compat.after_autograd_keys, *values)

        def redispatch_with_modes(*values: Any) -> list[Tensor]:
            # A node turns both modes off, but the outer levels of a transform have yet to record.
            with torch.set_grad_enabled(grad_mode), compat.set_tangent_mode(tangent_mode):
                return redispatch(*values)

        if not compat.in_forward_ad() and not (grad_mode and compat.any_requires_grad(*values)):
            return redispatch(*values)
        with compat.single_level_functions():
            return list(node.apply(redispatch_with_modes, *values))

    return run_kernel


def _make_vmap_rule(overload: Any) -> Callable[..., tuple[list[Tensor], list[int]]]:
    """One call for each slice, which supports any mix of batched inputs, weights, masks and seeds."""

    def run_slices(info: Any, axes: Sequence[Any], *values: Any) -> tuple[list[Tensor], list[int]]:
        if info.batch_size == 0:
            raise ValueError(f"vmap over {overload.name()} needs an axis of at least 1 slice, got 0")
        slices = [overload(*sliced) for sliced in _unbind_nested(values, axes, info.batch_size)]
        return [torch.stack(results) for results in zip(*slices, strict=True)], [0] * len(slices[0])

    return run_slices


def _unbind_nested(value: Any, axis: Any, count: int) -> Sequence[Any]:
    if isinstance(value, list | tuple) and value:
        pairs = zip(value, axis, strict=True)
        return list(zip(*(_unbind_nested(*pair, count) for pair in pairs), strict=True))
    return value.unbind(axis) if isinstance(axis, int) else [value] * count
