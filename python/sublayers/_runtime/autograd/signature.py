"""A call without its data, and the one implementation of saving for backward and of backward."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import compat
from ..args import NeedsGrad, OpArgs
from ..config import BackendConfig
from ..dispatch.candidates import BackwardInputs, ForwardInputs
from ..dispatch.plan import Plan
from ..launch import plan_cache
from .op import Op, Outputs, ResultLayout


class CallSignature(NamedTuple):
    """What plans are made from, and what an autograd node remembers beside its saved tensors.

    Forward's plan takes the tensors of `tensor_fields`. Backward's takes `grad`, the inputs at
    `saved_indices`, and then `BackwardInputs.saved`.
    """

    op: Op
    options: tuple[Any, ...]  # the op's arguments, with None for every tensor
    tensor_fields: tuple[str, ...]  # the fields that hold a tensor in this call
    needs_grad: NeedsGrad
    saved_indices: tuple[int, ...]  # into `tensor_fields`
    unsaved: tuple[tuple[str, tuple[int, ...], torch.dtype], ...]  # (field, shape, dtype)
    layout: ResultLayout
    config: BackendConfig  # backward may run on another thread, after `use_backend` has exited

    @staticmethod
    def from_args(
        op: Op,
        args: OpArgs,
        needs_grad: NeedsGrad,
        config: BackendConfig,
        casts: Mapping[str, torch.dtype] | None = None,
        saves_all: bool = False,
    ) -> "CallSignature":
        """`args` may still lack its `casts` and its seed."""
        options, fields = [], []
        for field, value in zip(args._fields, args, strict=True):
            is_tensor = field in op.roles
            options.append(None if is_tensor else value)
            if is_tensor and (value is not None or (field == op.seed_field and op.get_dropout_p(args) > 0)):
                fields.append(field)
        unsaved_fields = args.get_unsaved_inputs(needs_grad) if needs_grad and not saves_all else ()
        saved, unsaved = [], []
        for index, field in enumerate(fields):
            if field in unsaved_fields:
                tensor = getattr(args, field)
                unsaved.append((field, tuple(tensor.shape), (casts or {}).get(field, tensor.dtype)))
            else:
                saved.append(index)
        layout = op.get_result_layout(args)
        return CallSignature(
            op, tuple(options), tuple(fields), needs_grad, tuple(saved), tuple(unsaved), layout, config
        )

    def bind_args(self, tensors: Sequence[Tensor]) -> Any:
        return self._make_args(dict(zip(self.tensor_fields, tensors, strict=True)))

    def bind_backward_inputs(self, tensors: Sequence[Tensor]) -> BackwardInputs:
        grad, count = tensors[0], len(self.saved_indices)
        fields = [self.tensor_fields[index] for index in self.saved_indices]
        inputs = dict(zip(fields, tensors[1 : 1 + count], strict=True))
        for field, shape, dtype in self.unsaved:
            inputs[field] = grad.new_empty((), dtype=dtype).expand(shape)
        return BackwardInputs(self._make_args(inputs), list(tensors[1 + count :]), grad, self.needs_grad)

    def make_forward_plan(self, device: torch.device, save: bool) -> Plan:
        return Plan(
            self.op.forward, self.config, device, lambda tensors: ForwardInputs(self.bind_args(tensors), save)
        )

    def make_backward_plan(self, device: torch.device, forward_backend: str) -> Plan:
        return Plan(self.op.backward, self.config, device, self.bind_backward_inputs, forward_backend)

    def _make_args(self, tensors: dict[str, Tensor]) -> Any:
        fields = self.op.args_type._fields
        return self.op.args_type(*[tensors.get(field, self.options[i]) for i, field in enumerate(fields)])


def save_for_backward(
    ctx: Any,
    signature: CallSignature,
    tensors: Sequence[Tensor],
    results: Sequence[Tensor],
    grad_indices: Sequence[int],
    num_inputs: int,
    forward_backend: str = "",
) -> Outputs:
    """Save what `run_backward` reads, and return the op's outputs.

    The node has `num_inputs` arguments, and `signature.needs_grad` names those at `grad_indices`.
    `forward_backend` is empty if forward ran behind the dispatcher, which does not report it.
    """
    num_outputs, num_differentiable, first_saved = signature.layout
    ctx.save_for_backward(*[tensors[index] for index in signature.saved_indices], *results[first_saved:])
    ctx.signature, ctx.forward_backend = signature, forward_backend
    ctx.grad_indices, ctx.num_inputs = grad_indices, num_inputs
    if num_outputs > num_differentiable:
        mark_non_differentiable(ctx, results[:num_outputs])
    return results[0] if num_outputs == 1 else tuple(results[:num_outputs])


def mark_non_differentiable(ctx: Any, returned: Sequence[Tensor]) -> None:
    """Exclude from autograd all of `returned` that follows the differentiable outputs."""
    num_differentiable = ctx.signature.layout.num_differentiable
    ctx.mark_non_differentiable(*returned[num_differentiable:])
    ctx.set_materialize_grads(num_differentiable > 1)  # or each excluded tensor would get a gradient of zeros


def run_backward(ctx: Any, grad: Tensor | None, *further_grads: Tensor) -> tuple[Tensor | None, ...]:
    input_grads: list[Tensor | None] = [None] * ctx.num_inputs
    if grad is not None:
        signature, grad_indices = ctx.signature, ctx.grad_indices
        if not torch.compiler.is_compiling() and not compat.is_full_backward():
            signature, grad_indices = _select_needed_gradients(ctx)
            if not grad_indices:
                return tuple(input_grads)
        saved = ctx.saved_tensors
        if (num_further := signature.layout.num_differentiable - 1) > 0:
            count = len(signature.saved_indices)
            saved = *saved[:count], *further_grads[:num_further], *saved[count:]
        gradients = _compute_gradients(signature, (grad, *saved), ctx.forward_backend)
        for index, gradient in zip(grad_indices, gradients, strict=True):
            input_grads[index] = gradient
    return tuple(input_grads)


def _select_needed_gradients(ctx: Any) -> tuple[CallSignature, Sequence[int]]:
    """The signature and `grad_indices` for just the gradients that the running backward pass needs.

    Fewer gradients never read more inputs, so the saved tensors suffice.
    """
    signature = ctx.signature
    if getattr(ctx, "computes_all_gradients", False):
        return signature, ctx.grad_indices
    is_needed = [compat.is_gradient_needed(node) for node, _ in ctx.next_functions if node is not None]
    if all(is_needed):
        return signature, ctx.grad_indices
    needs_grad = tuple(compress(signature.needs_grad, is_needed))
    return signature._replace(needs_grad=needs_grad), list(compress(ctx.grad_indices, is_needed))


def _compute_gradients(signature: CallSignature, tensors: Sequence[Tensor], backend: str) -> list[Tensor]:
    is_traced = torch.compiler.is_compiling() or torch.is_grad_enabled()
    # Saved-tensor hooks may return other strides, so the key of forward does not describe these tensors.
    key = None if is_traced or compat.is_observed() else plan_cache.make_key((signature, backend), tensors)
    if key is not None:
        plan = plan_cache.get_or_make(key, signature.make_backward_plan, tensors[0].device, backend)
        return plan.run(tensors)

    op = signature.op
    values = op.schema.pack_backward(signature.bind_backward_inputs(tensors), signature.config, backend)
    if is_traced or compat.is_transforming():
        return op.backward_op(*values)
    with compat.below_autograd():  # skips the op's autograd kernel, which is Python
        return op.backward_op(*values)
