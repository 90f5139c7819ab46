"""The definition of an op: its arguments, its two passes, and what a tracer sees of it."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .. import checks, compat, config
from ..args import DropoutArgs, OpArgs, Role, draw_seed, get_roles, replace_fields
from ..dispatch.candidates import BackwardFunction, ForwardFunction, OpPass
from ..hardware import get_autocast_dtype
from .schema import Schema

LIBRARY = torch.library.Library("sublayers", "DEF")

Outputs = Tensor | tuple[Tensor, ...]


class ResultLayout(NamedTuple):
    """How the list of tensors that forward returns divides into outputs and saved tensors.

    Backward takes the gradient of the first output as `grad`. Those of any further differentiable outputs
    come first in `saved`.
    """

    num_outputs: int = 1
    num_differentiable: int = 1  # the leading outputs
    first_saved: int = 1  # backward gets the results from this index on


class Op[Args: OpArgs]:
    """An op overrides the methods whose defaults do not fit. `register_op` implements its schemas."""

    def __init__(
        self,
        name: str,
        args_type: type[Args],
        forward: OpPass[ForwardFunction[Args]],
        backward: OpPass[BackwardFunction[Args]],
    ) -> None:
        self.name, self.args_type, self.forward, self.backward = name, args_type, forward, backward
        self.passes: tuple[OpPass, OpPass] = forward, backward
        self.roles = get_roles(args_type)
        self.float_fields = tuple(field for field, role in self.roles.items() if role.is_float)
        self.seed_field = next((field for field, role in self.roles.items() if role is Role.SEED), None)
        self.schema = Schema(args_type, self.seed_field)
        self.forward_op = _define_op(f"{name}({self.schema.forward}) -> Tensor[]")
        self.backward_op = _define_op(f"{name}_backward({self.schema.backward}) -> Tensor[]")
        self.exported_op = _define_op(f"{name}_exported({self.schema.exported}) -> Tensor")

    def get_result_layout(self, args: Args) -> ResultLayout:
        return ResultLayout()

    def resolve_options(self, args: Args, backend: str) -> Args:
        """`args` without the options that are requested, but do not apply to this call on `backend`."""
        return args

    def make_empty_gradient(self, args: Args, field: str) -> Tensor:
        """A tensor with the strides that every candidate must return."""
        tensor = getattr(args, field)
        return tensor.new_empty(tensor.shape)

    def trace_exported(self, args: Args) -> Outputs:
        """What `torch.export` records."""
        return self.exported_op(*args)

    def trace_compiled(self, args: Args) -> Outputs:
        """What `torch.compile` and `torch.func` record."""
        return self.call_forward_op(args)

    def trace(self, args: Args) -> Outputs:
        """Tracers get the op without its Function, which strict export would differentiate incorrectly."""
        args = self.prepare_args(self.resolve_options(args, config.current.backend))
        if compat.is_tracing() or not compat.HAS_AUTOGRAD_RULES:
            return args.run_reference()
        return self.trace_exported(args) if compat.is_exporting() else self.trace_compiled(args)

    def call_forward_op(self, args: Args) -> Outputs:
        """The autograd kernel of the library op decides whether tensors are saved."""
        results = self.forward_op(*self.schema.pack_forward(args, False, config.current.backend_config))
        num_outputs = self.get_result_layout(args).num_outputs
        return results[0] if num_outputs == 1 else tuple(results[:num_outputs])

    def get_casts(self, args: Args) -> dict[str, torch.dtype]:
        """The fields that autocast converts, each with its new dtype."""
        dtype = get_autocast_dtype(args.device)
        if dtype is None:
            return {}
        fp32_inputs, casts = args.get_fp32_inputs(), {}
        for field in self.float_fields:
            tensor = getattr(args, field)
            # A quantised weight has an itemsize of 1.
            if tensor is None or tensor.dtype in (dtype, torch.float64) or tensor.dtype.itemsize == 1:
                continue
            if tensor.dtype != torch.float32 or field not in fp32_inputs:
                casts[field] = dtype
        return casts

    def get_dropout_p(self, args: Args) -> float:
        return 0.0 if self.seed_field is None else cast(DropoutArgs, args).dropout_p

    def prepare_args(self, args: Args) -> Args:
        """Validated arguments as the passes take them: cast by autocast, and with their dropout seed."""
        changes = {field: getattr(args, field).to(dtype) for field, dtype in self.get_casts(args).items()}
        if self.seed_field is not None and getattr(args, self.seed_field) is None:
            changes[self.seed_field] = draw_seed(self.get_dropout_p(args), args.device)
        return replace_fields(args, changes)

    def validate_exported(self, args: Args) -> Args:
        """A saved program outlives its trace: autocast, dtypes, devices and the backend may all differ."""
        first_name, float_tensors = args._fields[0], {}
        for field, role in self.roles.items():
            if (tensor := getattr(args, field)) is None:
                continue
            if role is Role.MASK:
                checks.check_mask(field, tensor, first_name, getattr(args, first_name))
            elif role is Role.INDEX:
                checks.check_index(field, tensor, first_name, getattr(args, first_name))
            elif role is Role.SEED:
                args = replace_fields(args, {field: tensor.to(args.device)})
            else:
                float_tensors[field] = tensor
        checks.check_float_tensors(float_tensors, may_be_float32=args.get_fp32_inputs())
        return args

    def run_exported(self, *fields: object) -> Outputs:
        args = self.validate_exported(self.args_type(*fields))
        args = self.prepare_args(self.resolve_options(args, config.current.backend))
        if compat.is_tracing() or compat.in_onnx_export() or not compat.HAS_AUTOGRAD_RULES:
            return args.run_reference()
        return self.call_forward_op(args)


def _define_op(schema: str) -> Any:
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    return getattr(torch.ops.sublayers, name).default
