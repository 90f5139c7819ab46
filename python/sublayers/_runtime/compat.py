"""The private APIs of PyTorch and Triton, each with a fallback for a release that lacks it.

A fallback is always correct and may be slow: a query that is unavailable returns its conservative result.
"""

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module

missing: list[str] = []  # the names that this release lacks


def _import_attribute(path: str, fallback: Any = None) -> Any:
    """`path` is "module:attribute.attribute"."""
    module, _, attributes = path.partition(":")
    try:
        return functools.reduce(getattr, attributes.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        missing.append(path)
        return fallback


def _return_true(*arguments: Any) -> bool:
    return True


# Observers of a call.

_dispatch_modes = _import_attribute("torch._C:_len_torch_dispatch_stack", _return_true)
_function_modes = _import_attribute("torch._C:_is_torch_function_mode_enabled", _return_true)
_functorch = _import_attribute("torch._C:_are_functorch_transforms_active", _return_true)
is_profiling = _import_attribute("torch.autograd:_profiler_enabled", _return_true)
_jit_tracer = _import_attribute("torch._C:_is_tracing", torch.jit.is_tracing)
_saved_tensor_hooks = _import_attribute("torch._C:_autograd._top_saved_tensors_default_hooks", _return_true)
_HAS_DUAL_LEVEL = _import_attribute("torch.autograd.forward_ad:_current_level") is not None
_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")  # Releases without it do not need it.

FakeTensor = _import_attribute("torch._subclasses:FakeTensor", torch.Tensor)
BASE_TENSOR_TYPES = (torch.Tensor, torch.nn.Parameter, FakeTensor)  # torch.export traces with the last
is_wrapped_by_transform = _import_attribute("torch._C:_functorch.is_functorch_wrapped_tensor", _return_true)


def in_forward_ad() -> bool:
    return not _HAS_DUAL_LEVEL or forward_ad._current_level >= 0


def is_transforming() -> bool:
    """Whether a transform of `torch.func` or forward-mode differentiation is under way."""
    return _functorch() or in_forward_ad()


def is_observed() -> bool:
    """Whether anything would notice an op that does not pass through PyTorch's dispatcher."""
    return bool(
        _dispatch_modes()
        or _function_modes()
        or _functorch()
        or is_profiling()
        or _jit_tracer()
        or not _HAS_DUAL_LEVEL
        or forward_ad._current_level >= 0
    )


def is_exporting() -> bool:
    # PyTorch 2.11 takes `is_exporting()` for true in any compiled graph.
    if _HAS_EXPORT_FLAG:
        return torch.compiler._is_exporting_flag  # type: ignore[attr-defined]
    return torch.compiler.is_exporting()


def scaled_mm(*args: Any, **kwargs: Any) -> torch.Tensor:
    """Unlike `F.scaled_mm`, this checks layouts and scales on meta tensors too."""
    return torch._scaled_mm(*args, **kwargs)


def in_onnx_export() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def is_tracing() -> bool:
    """Whether `torch.jit.trace` or an ONNX exporter is at work. Their graphs can hold only PyTorch's ops."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return _jit_tracer() or (torch.compiler.is_compiling() and in_onnx_export())


def has_saved_tensor_hooks() -> bool:
    """A non-reentrant checkpoint is among them."""
    return _saved_tensor_hooks(True) is not None


def in_checkpoint() -> bool:
    """Whether a non-reentrant checkpoint takes the tensors that are saved now."""
    hooks = _saved_tensor_hooks(True)
    return isinstance(hooks, tuple) and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


_no_dispatch_modes = _import_attribute("torch._C:_DisableTorchDispatch", contextlib.nullcontext)
disable_function_modes = _import_attribute("torch._C:DisableTorchFunction", contextlib.nullcontext)


@contextlib.contextmanager
def disable_modes() -> Iterator[None]:
    with _no_dispatch_modes(), disable_function_modes():
        yield


# What a tensor that is computed on first use needs. Without it, its value is computed at once.

disable_subclasses = _import_attribute("torch._C:DisableTorchFunctionSubclass")
tree_map_only = _import_attribute("torch.utils._pytree:tree_map_only")
CAN_DEFER = disable_subclasses is not None and tree_map_only is not None


# What may change the result of a module's call.

MODULE_CALL = _import_attribute(
    "torch.nn:Module._wrapped_call_impl"
)  # what `Module.__call__` is until it is replaced
_mode_stack = _import_attribute("torch.overrides:_get_current_function_mode_stack", lambda: [object()])
_jit_trace_state = _import_attribute(
    "torch._C:_get_tracing_state", _return_true
)  # Dynamo 2.11 cannot trace `_jit_tracer`
_HAS_GLOBAL_HOOKS = all(
    _import_attribute(f"torch.nn.modules.module:_global_{kind}_hooks") is not None
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
)
# Modules in which PyTorch writes its code. A function from any other one is third-party.
NN_BUILTINS_MODULE = "torch._C._nn"
TENSOR_METHODS_MODULE = "torch._tensor"
COMPILER_WRAPPERS_MODULE = "torch._dynamo.eval_frame"
_HARMLESS_MODE_MODULES = (  # that of `torch.device`, and those that only record
    "torch.utils._device",
    "torch._export.non_strict_utils",
    "torch.export._safeguard",
    "torch.fx.experimental.proxy_tensor",
)


def may_override_modules() -> bool:
    """A quick test that is true under any function mode, tracer or forward-mode differentiation."""
    return (
        _function_modes()
        or _jit_trace_state() is not None
        or not _HAS_DUAL_LEVEL
        or forward_ad._current_level >= 0
    )


def has_third_party_function_mode() -> bool:
    return _function_modes() and any(
        type(mode).__module__ not in _HARMLESS_MODE_MODULES for mode in _mode_stack()
    )


def get_global_module_hooks() -> list[Any]:
    kinds = ("forward_pre", "forward", "backward_pre", "backward")
    return [hook for kind in kinds for hook in getattr(torch_module, f"_global_{kind}_hooks", {}).values()]


def has_global_module_hooks() -> bool:
    return bool(
        not _HAS_GLOBAL_HOOKS
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def assume_constant_result[Function: Callable[..., Any]](function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without its import of Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def trace_as[Function: Callable[..., Any]](variant: Callable[..., Any]) -> Callable[[Function], Function]:
    """A decorator after which Dynamo traces `variant` instead. An eager call pays for no test of that."""

    def decorate(function: Function) -> Function:
        vars(function)["_torchdynamo_inline"] = variant
        return function

    return decorate


@assume_constant_result
def captures_dynamic_shapes() -> bool:
    """Whether the graph being traced admits data-dependent shapes, as it does under `fullgraph=True`."""
    try:
        context: Any = torch._guards.TracingContext.try_get()
        return bool(context.fake_mode.shape_env.allow_dynamic_output_shape_ops)
    except AttributeError:
        return False


def mark_dynamic(tensor: torch.Tensor, dim: int) -> None:
    """Compile `dim` as a dynamic size at once. Without this API, its first change recompiles."""
    with contextlib.suppress(AttributeError):
        torch._dynamo.maybe_mark_dynamic(tensor, dim)


def evaluate_with_guard(function: Callable[..., bool], subject: object, *constants: Hashable) -> bool | None:
    """While Dynamo traces: `function(subject, *constants)`, run eagerly now and before each use of the graph.

    The graph is used only if the result is the same. That guard runs after all others have passed, so
    `function` may record the call. `subject` is a module or None. Without these APIs the result is None.
    """
    from torch._dynamo.comptime import comptime

    result = None
    comptime(_assign_guarded_result)
    return result


def _assign_guarded_result(context: Any) -> None:
    with contextlib.suppress(AttributeError):
        variables = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().symbolic_locals
        function, constants = variables["function"].fn, variables["constants"].as_python_constant()
        subject = variables["subject"].realize()
        if subject.value is None:
            source = torch._dynamo.source.GlobalStateSource()
        elif (source := subject.source) is None:  # created by the traced code
            return
        result = function(subject.value, *constants)
        create_guard = _get_guard_factory(function, constants, result)
        torch._guards.TracingContext.get().guards_context.dynamo_guards.add(source.make_guard(create_guard))
        variables["result"] = torch._dynamo.variables.ConstantVariable.create(result)


@functools.cache  # Dynamo merges the guards that have the same source and factory.
def _get_guard_factory(function: Callable[..., bool], constants: tuple[Hashable, ...], result: bool) -> Any:
    return functools.partial(_create_result_guard, function=function, constants=constants, result=result)


def _create_result_guard(builder: Any, guard: Any, function: Any, constants: Any, result: bool) -> None:
    code = f"{function.__name__}({guard.name or None}, *{constants!r}) is {result}"
    scope = torch._dynamo.guards._get_closure_vars() | {function.__name__: function}
    builder.add_python_lambda_leaf_guard_to_root([code], [code], scope)


# The activation checkpoints around a call. Without these APIs, a replay takes its own decisions.

_graph_task = _import_attribute("torch._C:_current_graph_task_id", lambda: -1)
_current_node = _import_attribute("torch._C:_current_autograd_node", lambda: None)
_is_forward_ad_enabled = _import_attribute(
    "torch._C:_is_fwd_grad_enabled", _return_true
)  # False in a Function's forward
_pop_saved_tensor_hooks = _import_attribute("torch._C:_autograd._pop_saved_tensors_default_hooks")
_push_saved_tensor_hooks = _import_attribute("torch._C:_autograd._push_saved_tensors_default_hooks")
# Autograd numbers its nodes in the order of their creation, on each thread.
get_next_node_index = _import_attribute("torch.autograd:_get_sequence_nr", lambda: 0)
_CAN_LIST_HOOKS = None not in (_pop_saved_tensor_hooks, _push_saved_tensor_hooks)


@trace_as(_return_true)
def may_be_in_checkpoint() -> bool:
    """A quick test that is true wherever `find_checkpoints` finds any, and in any compiled graph."""
    return _saved_tensor_hooks(True) is not None or not _is_forward_ad_enabled() or _graph_task() != -1


def find_checkpoints() -> tuple[list[Any], Any, Hashable]:
    """The checkpoints whose forward pass is running, the one being replayed or None, and that replay's ID.

    A non-reentrant checkpoint is represented by the `_CheckpointFrame` that its pack hooks refer to. A
    reentrant one is any autograd Function, which includes those of other libraries, and is represented by
    its `ctx`.
    """
    if torch.is_inference_mode_enabled():
        return [], None, None
    in_forward = [] if _is_forward_ad_enabled() else _list_function_contexts()
    for hook in _list_pack_hooks():
        if getattr(hook, "__module__", None) == "torch.utils.checkpoint":
            hook = getattr(hook, "__wrapped__", hook)  # by `torch.compiler.disable`
            cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
            if "target_frame_ref" in cells and "gid" in cells:
                return in_forward, cells["target_frame_ref"].cell_contents(), cells["gid"].cell_contents
            if "frame" in cells:
                in_forward.append(cells["frame"].cell_contents)
    return in_forward, _current_node(), _graph_task()


def is_running_node_before(index: float) -> bool:
    """Whether this is the backward of a node created before `get_next_node_index` gave `index`."""
    return index > 0 and (node := _current_node()) is not None and node._sequence_nr() < index


def wrap_replay(checkpoint: Any, make_context: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    """Run each replay of a checkpoint from `find_checkpoints` in a new context."""
    stack = contextlib.ExitStack()
    if isinstance(checkpoint, torch.autograd.graph.Node):
        checkpoint.register_prehook(lambda *_: stack.enter_context(make_context()))
        checkpoint.register_hook(lambda *_: stack.close())
    elif (recompute := getattr(checkpoint, "recompute_fn", None)) is not None:

        def recompute_in_context(*args: Any, **kwargs: Any) -> Any:
            with make_context():
                return recompute(*args, **kwargs)

        checkpoint.recompute_fn = recompute_in_context


def _list_pack_hooks() -> list[Any]:
    """The stack of saved-tensor pack hooks, innermost first. PyTorch exposes only its top."""
    popped = []
    try:
        while _CAN_LIST_HOOKS and isinstance(hooks := _saved_tensor_hooks(True), tuple):
            _pop_saved_tensor_hooks()
            popped.append(hooks)
    finally:
        for hooks in reversed(popped):
            _push_saved_tensor_hooks(*hooks)
    return [hooks[0] for hooks in popped]


def _list_function_contexts() -> list[Any]:
    """The `ctx` of each autograd Function whose `forward` is on this thread's call stack."""
    contexts, frame = [], sys._getframe().f_back
    while frame is not None:
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount and (name := code.co_varnames[0]) != "self":
            argument = frame.f_locals.get(name)
            if isinstance(argument, torch.autograd.function.FunctionCtx):
                contexts.append(argument)
        frame = frame.f_back
    return contexts


# The gradients that the running backward pass needs. Without these APIs, it needs all of them.

# False in `torch.autograd.grad` and in `backward(inputs=...)`.
is_full_backward = _import_attribute(
    "torch.autograd:Variable._execution_engine.is_checkpoint_valid", _return_true
)
_will_execute_node = _import_attribute("torch._C:_will_engine_execute_node", _return_true)


def is_gradient_needed(node: Any) -> bool:
    """Whether the running backward pass uses the gradient that flows into `node`."""
    try:
        return _will_execute_node(node)
    except RuntimeError:  # `node` accumulates into a leaf that `torch.autograd.grad` asks for
        return True


# Faster equivalents of public APIs.

# Imports Dynamo only when it is called.
disable_dynamo = _import_attribute("torch:_disable_dynamo", torch.compiler.disable)
below_autograd = _import_attribute("torch._C:_AutoDispatchBelowAutograd", contextlib.nullcontext)
is_any_autocast_enabled = _import_attribute("torch._C:_is_any_autocast_enabled", _return_true)
get_fp32_precision: Callable[[str, str], str] = _import_attribute(
    "torch._C:_get_fp32_precision_getter", lambda *_: torch.backends.cuda.matmul.fp32_precision
)
get_raw_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
get_current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
_function_base = _import_attribute("torch._C:_FunctionBase")


def get_base_apply(function: type, is_observed: bool) -> Callable[..., Any]:
    """The `apply` that `function` inherits. Its layer of Python serves only transforms."""
    owner = torch.autograd.Function if is_observed or _function_base is None else _function_base
    return vars(owner)["apply"].__get__(None, function)


# What an op needs for an autograd rule that `torch.func` accepts. Without it, tracers get the reference.

_known_missing = len(missing)
SingleLevelFunction = _import_attribute("torch.autograd.function:_SingleLevelFunction")
single_level_functions = _import_attribute("torch._functorch.utils:enable_single_level_autograd_function")
after_autograd_keys = _import_attribute("torch._C:_after_autograd_keyset")
any_requires_grad = _import_attribute("torch._C:_any_requires_grad")
is_tangent_mode_on = _import_attribute("torch.autograd.forward_ad:_is_fwd_grad_enabled")
set_tangent_mode = _import_attribute("torch.autograd.forward_ad:_set_fwd_grad_enabled")
HAS_AUTOGRAD_RULES = len(missing) == _known_missing and below_autograd is not contextlib.nullcontext


# Triton.


@functools.cache  # Triton reads the setting when a kernel is defined, so a later change has no effect
def is_triton_interpreted() -> bool:
    import triton

    return triton.knobs.runtime.interpret


def get_triton_binder(kernel: Any, device_index: int) -> Callable[..., Any] | None:
    """The JIT's function from arguments to (ordered arguments, specialisation, options), or None."""
    caches = kernel.device_caches[device_index] if hasattr(kernel, "device_caches") else [None]
    return caches[-1] if getattr(caches[-1], "__name__", None) == "dynamic_func" else None


def get_triton_launcher(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...], tuple[Any, ...]] | None:
    """How to launch a loaded kernel without Triton's JIT, or None if this release does it in another way.

    Returns the launcher; what it takes after the grid and the stream, and before the kernel's arguments;
    and the hook chains of profilers, which must have no `calls` for a launch to skip them.
    """
    import triton

    try:
        chains = triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook
        launcher, handles = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)
        is_known = _has_known_parameters(type(launcher).__call__)
    except (AttributeError, ValueError):
        return None
    return (
        (launcher, handles, chains) if is_known and all(hasattr(each, "calls") for each in chains) else None
    )


@functools.cache
def _has_known_parameters(launcher_call: Callable[..., None]) -> bool:
    """A launcher with other leading parameters would take a pointer for a handle."""
    names = [*inspect.signature(launcher_call).parameters][1:]
    return names[:5] == ["gridX", "gridY", "gridZ", "stream", "function"] and names[5:] in (
        ["args"],
        ["kernel_metadata", "launch_metadata", "launch_enter_hook", "launch_exit_hook", "args"],
    )
