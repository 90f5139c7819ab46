"""The path from a public function to its plan, and the base class of the autograd Functions."""

import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import compat, config
from ..args import OpArgs, draw_seed
from ..config import BackendConfig
from ..dispatch.plan import Plan
from ..launch import plan_cache
from . import autocast, checkpointing
from .op import Op, Outputs
from .signature import CallSignature, run_backward, save_for_backward
from .transforms import raise_second_derivative_error


class EagerCall:
    """Everything that is decided once for the calls that share a key. It holds no tensor."""

    def __init__(
        self,
        function: type["OpFunction"],
        args: OpArgs,
        backend_config: BackendConfig,
        skips_dispatcher: bool,
    ) -> None:
        binding = function.get_binding()
        op, self.device, self._skips_dispatcher = binding.op, args.device, skips_dispatcher
        args = op.resolve_options(args, backend_config.backend)
        fields = [field for field in op.roles if getattr(args, field) is not None]
        indices = [binding.fields.index(field) for field in fields]
        self.select_tensors: Callable[[Any], Sequence[Tensor]] = (
            operator.itemgetter(*indices) if indices != [0] else operator.itemgetter(slice(1))
        )
        casts = op.get_casts(args)
        self.casts = [(fields.index(f), dtype, f in args.get_linear_operands()) for f, dtype in casts.items()]
        self.dropout_p = op.get_dropout_p(args)
        needs_grad = tuple(f for f in fields if torch.is_grad_enabled() and getattr(args, f).requires_grad)
        self.set_signature(CallSignature.from_args(op, args, needs_grad, backend_config, casts))
        # The node's first argument is this object.
        self.grad_indices = [1 + self.signature.tensor_fields.index(field) for field in needs_grad]
        self._apply = compat.get_base_apply(function, is_observed=not skips_dispatcher)

    def set_signature(self, signature: CallSignature) -> None:
        self.signature, save = signature, bool(signature.needs_grad)

        def call_dispatcher(tensors: Sequence[Tensor]) -> list[Tensor]:
            values = signature.op.schema.pack_forward(signature.bind_args(tensors), save, signature.config)
            with compat.below_autograd():  # skips the op's autograd kernel, which is Python
                return signature.op.forward_op(*values)

        self.plan: Plan | None = None
        self.run_forward: Callable[[Sequence[Tensor]], list[Tensor]] = call_dispatcher
        if self._skips_dispatcher:
            self.plan = signature.make_forward_plan(self.device, save)
            self.run_forward = self.plan.run

    def prepare_tensors(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Apply autocast and insert the seed. Casts precede the node, so that calls can share them."""
        tensors = list(inputs)
        for index, dtype, is_cached in self.casts:
            tensors[index] = autocast.cast(tensors[index], dtype) if is_cached else tensors[index].to(dtype)
        if (seed := draw_seed(self.dropout_p, self.device)) is not None:
            tensors.insert(self.signature.tensor_fields.index(self.signature.op.seed_field), seed)
            checkpointing.state.seed_count += 1
        return tensors

    def apply_node(self, tensors: Sequence[Tensor]) -> Any:
        """Run forward inside an autograd node, which calls `run_function_forward`."""
        return self._apply(self, *tensors)


class OpBinding(NamedTuple):
    """Connects a Function to its op."""

    op: Op
    validate: Callable[..., OpArgs]  # takes the arguments of `apply`
    fields: tuple[str, ...]  # the op's field for each of those arguments, up to the last tensor
    call_type: type[EagerCall]


class OpFunction(torch.autograd.Function):
    """`bind_op` defines the `get_binding` and `forward` of a subclass."""

    @staticmethod
    def get_binding() -> OpBinding:
        """A method, since Dynamo can call a Function's methods but cannot read its attributes."""
        raise NotImplementedError

    @classmethod
    def apply(cls, *arguments: Any) -> Tensor:
        if _is_traced() or "get_binding" in vars(cls):  # in this order, since Dynamo 2.11 lacks `vars`
            return apply_function(cls, arguments)
        return super().apply(*arguments)  # a user's subclass, whose `forward` expects exactly these

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise_second_derivative_error(ctx.signature.op.name)
        return run_backward(ctx, *grads)


def bind_op[F: type[OpFunction]](
    op: Op, validate: Callable[..., OpArgs], fields: tuple[str, ...], call_type: type[EagerCall] = EagerCall
) -> Callable[[F], F]:
    """A class decorator that connects a Function to `op`. The arguments are the fields of `OpBinding`."""
    binding = OpBinding(op, validate, fields, call_type)

    def define_methods(function: Any) -> Any:
        # One variadic parameter, since Dynamo omits `ctx` from a call with as many arguments as parameters.
        def forward(*ctx_and_args: Any) -> Any:
            return run_function_forward(function, *ctx_and_args)

        function.get_binding, function.forward = staticmethod(lambda: binding), staticmethod(forward)
        return function

    return define_methods


def apply_function(function: type[OpFunction], arguments: tuple[Any, ...], optional: bool = False) -> Any:
    """The outputs of `function`. If `optional`, invalid arguments and tensor subclasses give None."""
    key, current, in_compiler = None, config.current, is_compiling()
    if not in_compiler and compat.may_be_in_checkpoint():
        current = checkpointing.repeat_config(function)
    if not in_compiler and not compat.is_observed():
        key = plan_cache.make_key((function, current), arguments)
    elif _is_traced():
        args = _validate_arguments(function, arguments, optional)
        return None if args is None else function.get_binding().op.trace(args)
    call = plan_cache.get_entry(key) or plan_cache.get_or_make(
        key, _make_call, function, arguments, optional, current, key is not None
    )
    if call is None:
        return None

    tensors = call.select_tensors(arguments)
    if call.casts or call.dropout_p:
        tensors = call.prepare_tensors(tensors)
    if call.grad_indices:
        return call.apply_node(tensors)
    results = call.run_forward(tensors)
    output = results[0] if results[0]._base is None else results[0].detach()
    return output if len(results) == 1 else (output, *results[1:])


def run_function_forward(function: type[OpFunction], ctx: Any, *arguments: Any) -> Outputs:
    """`arguments` are an `EagerCall` and its tensors, or for Dynamo and subclasses those of `apply`."""
    call = arguments[0] if arguments else None
    if not isinstance(call, EagerCall):
        return _run_unprepared_forward(function, ctx, arguments)
    tensors = arguments[1:]
    results = call.run_forward(tensors)
    if results[0]._base is not None:  # autograd forbids in-place changes to an output that is a view
        results[0] = results[0].detach()
    backend = "" if call.plan is None else call.plan.backend
    return save_for_backward(
        ctx, call.signature, tensors, results, call.grad_indices, len(arguments), backend
    )


def _run_unprepared_forward(function: type[OpFunction], ctx: Any, arguments: tuple[Any, ...]) -> Outputs:
    op, validate, fields, _ = function.get_binding()
    if torch.compiler.is_dynamo_compiling() and compat.is_exporting():
        raise RuntimeError(
            f"strict export gives the Function classes of sublayers.{op.name} wrong gradients: call the "
            "function that the class is named after, or export with strict=False"
        )
    args = op.prepare_args(op.resolve_options(validate(*arguments), config.current.backend))
    # Dynamo passes a context without this attribute when no input requires a gradient.
    grad_indices = [index for index, needed in enumerate(getattr(ctx, "needs_input_grad", ())) if needed]
    if not grad_indices:
        return op.call_forward_op(args)
    ctx.computes_all_gradients = True  # the `backward` of a user's subclass may read any of them
    needs_grad = tuple(fields[index] for index in grad_indices)
    signature = CallSignature.from_args(op, args, needs_grad, config.current.backend_config, saves_all=True)
    results = op.forward_op(*op.schema.pack_forward(args, True, signature.config))
    tensors = [getattr(args, field) for field in signature.tensor_fields]
    return save_for_backward(ctx, signature, tensors, results, grad_indices, len(arguments))


def _is_traced() -> bool:
    return is_compiling() or compat.is_transforming() or compat.is_tracing()


def _make_call(
    function: type[OpFunction],
    arguments: tuple[Any, ...],
    optional: bool,
    current: config.GlobalConfig,
    skips_dispatcher: bool,
) -> EagerCall | None:
    args = _validate_arguments(function, arguments, optional)
    if args is None:
        return None
    return function.get_binding().call_type(function, args, current.backend_config, skips_dispatcher)


def _validate_arguments(
    function: type[OpFunction], arguments: tuple[Any, ...], optional: bool
) -> OpArgs | None:
    if optional and any(
        isinstance(value, Tensor) and type(value) not in compat.BASE_TENSOR_TYPES for value in arguments
    ):
        return None
    try:
        if not compat.is_tracing():
            return function.get_binding().validate(*arguments)
        with warnings.catch_warnings():  # the tracer warns that each size check is a branch
            warnings.simplefilter("ignore", torch.jit.TracerWarning)
            return function.get_binding().validate(*arguments)
    except (TypeError, ValueError):
        if not optional:
            raise
    return None
