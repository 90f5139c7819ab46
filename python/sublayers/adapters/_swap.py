"""Swaps a module's class for its patched class, and back.

It is a subclass of the original class, with the same name, whose forward runs the Replacement stored
on the instance. Assigning `module.forward` would be simpler, but DataParallel's replicas would then call
the first module, and Accelerate uses that attribute itself.
"""

import abc
import contextlib
import dataclasses
import functools
import inspect
import math
import weakref
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any, Self

import torch
from torch import nn

from .._runtime import compat
from .._runtime.autograd import checkpointing
from ._liger import override_liger, restore_liger
from ._matcher import (
    FUSED_FORWARD_ATTR,
    ORIGINAL_CLASS_ATTR,
    Options,
    Replacement,
    UnsupportedError,
    get_original_class,
    get_unparametrized_class,
    is_same_forward,
)
from ._registry import find_replacement
from .models.experts.lora import WrapperReplacement, accepts_lora, is_weight_wrapper, unwrap_experts

PATCH_ATTR = "_sublayers_patch"  # On the instance.


@dataclasses.dataclass(frozen=True)
class Patch:
    """The state of a patched module. Copies of its `__dict__` share it, and pickles omit it."""

    replacement: Replacement
    options: Options
    # Autograd nodes with a lower index were created before the module was patched.
    first_node_index: float = dataclasses.field(default_factory=compat.get_next_node_index)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def install_patch(module: nn.Module, patch: Patch) -> None:
    """Patch `module`, or raise UnsupportedError and leave it as it was."""
    cls = get_unparametrized_class(module)
    # A class that FSDP has derived from the patched class must stay.
    if ORIGINAL_CLASS_ATTR in vars(cls) or not issubclass(cls, Patched):
        try:
            _set_class(module, _get_patched_class(get_original_class(module)))
        except Exception as error:  # A metaclass can run any code.
            raise UnsupportedError(f"its class cannot be swapped for a subclass ({error})") from error
    if (previous := vars(module).get(PATCH_ATTR)) is not None:
        index = min(previous.first_node_index, patch.first_node_index)
        patch = dataclasses.replace(patch, first_node_index=index)
    vars(module)[PATCH_ATTR] = patch
    if getattr(patch.replacement, "overrides_liger", False):
        override_liger(module)
    if getattr(patch.replacement, "accepts_lora", False):
        register_wrapper_hook()


@functools.cache
def register_wrapper_hook() -> None:
    """From now on, patch each wrapper that peft puts around experts that accept its LoRA factors.

    Such a wrapper forms `W + BA` before it calls the experts, and they hold no reference to it.
    """
    nn.modules.module.register_module_module_registration_hook(_patch_wrapper)


def _patch_wrapper(parent: nn.Module, name: str, child: Any) -> None:
    if (
        is_weight_wrapper(child)
        and not isinstance(child, Patched)
        and accepts_lora(unwrap_experts(child)[-1])
    ):
        install_patch(child, Patch(WrapperReplacement(), Options()))


def remove_patch(module: nn.Module) -> None:
    """Checkpoints that ran `module` patched still replay it so."""
    if (patch := vars(module).get(PATCH_ATTR)) is not None:
        for checkpoint in checkpointing.find_checkpoints_of(module):
            compat.wrap_replay(checkpoint, functools.partial(_patch_for_replay, weakref.ref(module), patch))
    _restore_original(module)


@contextlib.contextmanager
def _patch_for_replay(module_ref: weakref.ref[nn.Module], patch: Patch) -> Iterator[None]:
    module = module_ref()
    with contextlib.ExitStack() as stack:
        if module is not None and vars(module).get(PATCH_ATTR) is None:
            install_patch(module, dataclasses.replace(patch, first_node_index=math.inf))
            stack.callback(_restore_original, module)
        yield


def _restore_original(module: nn.Module) -> None:
    """A patched class that FSDP has subclassed stays. Without a Patch it runs the original forward."""
    vars(module).pop(PATCH_ATTR, None)
    if ORIGINAL_CLASS_ATTR in vars(get_unparametrized_class(module)):
        _set_class(module, get_original_class(module))
    restore_liger(module)


def restore_patched(cls: type[nn.Module], options: dict[str, Any] | None = None) -> nn.Module:
    """Create the empty module that a copy or a pickle of a patched `cls` then fills. Not for direct use."""
    module = object.__new__(_get_patched_class(cls))
    vars(module)[PATCH_ATTR] = Patch(_LazyReplacement(), Options(**(options or {})))
    return module


# Users' pickles call this function as sublayers.adapters.restore_patched: never change that.
restore_patched.__module__ = "sublayers.adapters"


class Patched:
    """The first base of each patched class. TorchScript would take an annotation here for the module's."""

    _sublayers_patch = None
    _sublayers_liger_forward = None

    def __init_subclass__(cls, *, _skip_registration: bool = False, **options: Any) -> None:
        # A registry of subclasses would reject a duplicate name, or return the patched class.
        if not _skip_registration:
            super().__init_subclass__(**options)

    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        cls, patch = get_original_class(self), self._sublayers_patch
        if patch is None:
            return object.__new__, (cls,), self.__getstate__()
        return restore_patched, (cls, dataclasses.asdict(patch.options)), self.__getstate__()

    def __setstate__(self: Any, state: Any) -> None:
        patch = self._sublayers_patch
        super().__setstate__(state)  # type: ignore[misc]
        vars(self)[PATCH_ATTR] = patch
        # A child that refers to its parent is still empty here, if the copy began with that child.
        if patch is not None and all("_modules" in vars(child) for child in self.modules()):
            _rematch_module(self)


class _LazyReplacement:
    """Used until a copy is complete, and then matched again: a pickle may come from other versions."""

    def run(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        replacement = None if torch.compiler.is_compiling() else _rematch_module(module)
        return NotImplemented if replacement is None else replacement.run(module, *args, **kwargs)

    def describe(self, module: nn.Module, /) -> str:
        return "not matched yet"


def _rematch_module(module: nn.Module) -> Replacement | None:
    options = vars(module)[PATCH_ATTR].options
    with contextlib.suppress(UnsupportedError):
        if (replacement := find_replacement(module, options)) is not None:
            install_patch(module, Patch(replacement, options))
            return replacement
    remove_patch(module)
    return None


def _set_class(module: nn.Module, cls: type[nn.Module]) -> None:
    previous, inner = type(module), get_unparametrized_class(module)
    if inner is cls:
        return
    if inner is not previous:
        # `remove_parametrizations` needs its own class outermost. Deep copies share that, so it is copied.
        patched = cls if issubclass(cls, Patched) else inner
        outer = _make_subclass(previous.__name__, (patched,), dict(vars(previous)))
        outer.__bases__ = (cls,)
        cls = outer
    object.__setattr__(module, "__class__", cls)
    for name in ("forward", "_old_forward"):  # Where Accelerate leaves bound methods.
        if vars(module).get(name) == MethodType(previous.forward, module):
            vars(module)[name] = MethodType(cls.forward, module)


def _get_patched_class(cls: type[nn.Module]) -> type[nn.Module]:
    # Python holds subclasses weakly. A cache would keep alive a class that was made for one module.
    for subclass in type.__subclasses__(cls):
        if ORIGINAL_CLASS_ATTR in vars(subclass) and is_same_forward(
            vars(subclass)[FUSED_FORWARD_ATTR].__wrapped__, cls.forward
        ):
            return subclass
    forward = _make_fused_forward(cls, cls.forward)
    namespace = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    namespace |= {"forward": forward, FUSED_FORWARD_ATTR: forward, ORIGINAL_CLASS_ATTR: cls}
    return _make_subclass(cls.__name__, (Patched, cls), namespace)


def _make_subclass(name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> type[nn.Module]:
    """Create a class without notifying `__init_subclass__` or a registering metaclass."""
    metaclass = type(bases[-1])
    base_metaclass: Any = abc.ABCMeta if issubclass(metaclass, abc.ABCMeta) else type
    return base_metaclass.__new__(metaclass, name, bases, namespace, _skip_registration=True)


def _run_checkpointed_patch(
    patch: Patch | None, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if patch is not None and compat.is_running_node_before(patch.first_node_index):
        patch = None  # unless the log says otherwise
    patch = checkpointing.repeat_decision("patch", patch)
    return NotImplemented if patch is None else patch.replacement.run(module, *args, **kwargs)


def _was_patched_in_forward(module: Any) -> bool:
    """False in the replay of a compiled forward pass that ran before `patch`."""
    is_earlier = compat.is_running_node_before(module._sublayers_patch.first_node_index)
    return checkpointing.repeat_compiled_check(module, "is_patched", not is_earlier)


def _get_compiled_patch(patch: Patch | None, module: nn.Module) -> Patch | None:
    is_patched = patch is not None and checkpointing.evaluate_in_guard(True, _was_patched_in_forward, module)
    return patch if is_patched else None


def _make_traceable_forward(cls: type[nn.Module], original_forward: Callable[..., Any]) -> Callable[..., Any]:
    """For Dynamo, where each read of `cls.forward` gives a new object, as under NeMo's wrapt decorator.

    Dynamo would guard on that object's identity, and raise. Where it inlines the original module, it too
    traces the undecorated function.
    """
    undecorated = inspect.unwrap(original_forward)
    is_unchanged = compat.assume_constant_result(lambda: is_same_forward(cls.forward, original_forward))
    run_eagerly = torch.compiler.disable(lambda *args, **kwargs: cls.forward(*args, **kwargs))
    return lambda *args, **kwargs: (undecorated if is_unchanged() else run_eagerly)(*args, **kwargs)


def _make_fused_forward(cls: type[nn.Module], original_forward: Callable[..., Any]) -> Callable[..., Any]:
    # `forward` gets the original's globals, so these are closure variables.
    is_same, may_be_in_checkpoint = is_same_forward, compat.may_be_in_checkpoint
    run_call, run_patch = checkpointing.run_module_call, _run_checkpointed_patch
    is_dynamo_compiling, get_compiled_patch = torch.compiler.is_dynamo_compiling, _get_compiled_patch
    traceable = None if cls.forward is original_forward else _make_traceable_forward(cls, original_forward)

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        patch, in_checkpoint = self._sublayers_patch, may_be_in_checkpoint()
        if in_checkpoint and is_dynamo_compiling():
            if traceable is not None:
                return traceable(self, *args, **kwargs)
            patch, in_checkpoint = get_compiled_patch(patch, self), False
        # Another library may have replaced the class's forward since it was matched.
        if not (cls.forward is original_forward or is_same(cls.forward, original_forward)):
            patch = None
        if in_checkpoint:
            output = run_call(self, run_patch, patch, self, args, kwargs)
        else:
            output = NotImplemented if patch is None else patch.replacement.run(self, *args, **kwargs)
        if output is not NotImplemented:
            return output
        fallback = self._sublayers_liger_forward
        return cls.forward(self, *args, **kwargs) if fallback is None else fallback(self, *args, **kwargs)

    # TorchScript compiles the source of the wrapped function, but looks its names up in the wrapper's scope.
    scope = getattr(original_forward, "__globals__", globals())
    if inspect.isfunction(original_forward) and original_forward.__closure__:
        scope = scope | inspect.getclosurevars(original_forward).nonlocals  # type: ignore[operator]
    # torch.compile limits recompilations per code object, so classes must not share one.
    copy = FunctionType(forward.__code__.replace(), scope, closure=forward.__closure__)
    return functools.wraps(original_forward)(copy)
