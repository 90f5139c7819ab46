"""Verify a third-party class that an adapter has been written against, and that cannot be traced.

A class is verified only if both its name and the fingerprint of its forward, with the helpers that this
calls, are in the JSON files. So a release or a vendored copy that computes something else is not patched.
"""

import functools
import inspect
import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import MethodType
from typing import Any

from torch import nn

from ..._runtime.autograd.checkpointing import is_fused_replay, repeat_check
from ...nn._bypass import has_hooks, requires_eager_fallback
from .._matcher import (
    Replacement,
    UnsupportedError,
    get_forward_owner,
    get_forward_owner_name,
    get_original_class,
    get_original_forward,
    has_instance_override,
)
from .hashing import compute_digest, read_code

Function = Callable[..., Any]

FINGERPRINT_DIRECTORY = Path(__file__).parent  # Written by `make fingerprints`.
# Helpers whose code does not matter: the adapters call them too, or never cover a call that reaches them.
OPAQUE_HELPERS = (
    "_apply_rotary_embedding",
    "_compute_attn_output_with_global_indices",
    "_compute_global_key_attn",
    "_compute_out_global_to_all",
    "_get_global_attn_indices",
    "_get_output_attention_mask",
    "_resolve_attn_context",
    "cache_mem",
    "create_mask",
    "ff_chunk",
    "forward_enabled_adapters",
    "forward_qkv",
    "get_positional_embed",
    "get_rel_embedding",
    "is_access_enabled",
    "is_adapter_available",
    "post_attention",
    "register_accessible_tensor",
    "relative_positional_encoding",
    "update_cache",
    "update_max_seq_length",
)
# Functions of another file that the adapters switch off. Their code may change, but not their package.
MASK_BUILDERS = ("create_bidirectional_mask", "create_causal_mask", "make_pad_mask")
# Functions of another file whose code an adapter restates, and which therefore count in the fingerprint.
IMPORTED_HELPERS = ("make_chunk_mask",)


@dataclass(frozen=True)
class VerifiedClass:
    """A class with a recorded fingerprint, and the code that it had when it was verified.

    Attributes:
        methods: The methods that its forward reaches, by name.
        cached_methods: The functions inside those under `lru_cache`, whose wrappers Dynamo cannot compare.
        functions: The functions that it reaches, each as (defining module, name, function).
    """

    name: str
    forward: Function
    methods: tuple[tuple[str, Function], ...]
    cached_methods: tuple[tuple[str, Function], ...]
    functions: tuple[tuple[object, str, Function], ...]

    def find_replaced_helper(self, module: nn.Module) -> str | None:
        """The name of a helper that has been replaced since, for `module` or for all of its class."""
        for name, method in self.methods:
            if _get_unbound(module, name) is not method:
                return name
        for name, function in self.cached_methods:
            if getattr(_get_unbound(module, name), "__wrapped__", None) is not function:
                return name
        for owner, name, function in self.functions:
            if getattr(owner, name, None) is not function:
                return name
        return None

    def check_guard(self, module: object) -> bool:
        """Whether the class of `module` still has that code, patched or not."""
        is_unchanged = (
            isinstance(module, nn.Module)
            and _unwrap_repeats(get_original_forward(module)) is self.forward
            and self.find_replaced_helper(module) is None
        )
        return repeat_check(self.name, is_unchanged, module)

    def is_unhooked(self, module: Any) -> bool:
        """Whether calling `module` runs that code and nothing else."""
        return self.check_guard(module) and not has_hooks(module)


@dataclass(frozen=True)
class GuardedReplacement:
    """The Replacement of a verified class: it runs `inner` while the class's code is unchanged."""

    verified: VerifiedClass
    inner: Replacement

    def run(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if (
            requires_eager_fallback() or self.verified.find_replaced_helper(module)
        ) and not is_fused_replay():
            return NotImplemented
        return self.inner.run(module, *args, **kwargs)

    def describe(self, module: nn.Module, /) -> str:
        return self.inner.describe(module)


@functools.cache
def load_fingerprints(package_name: str) -> dict[str, dict[str, str]]:
    """For each class of a package, its fingerprints, each with the release on which it was recorded."""
    return json.loads((FINGERPRINT_DIRECTORY / f"{package_name}.json").read_text())


def is_recorded(class_name: str, fingerprint: str) -> bool:
    return fingerprint in load_fingerprints(class_name.partition(".")[0]).get(class_name, ())


def verify_class(module: nn.Module, *names: str) -> VerifiedClass | None:
    """Which of `names` the class of `module` is, if any. Raises if it has the name and not the code."""
    cls = get_original_class(module)
    name = get_forward_owner_name(cls)
    if name not in names:
        for base in cls.__mro__:
            if f"{base.__module__}.{base.__qualname__}" in names:
                raise UnsupportedError(f"{cls.__name__} does not have the forward of {base.__name__}")
        return None
    verified, fingerprint = _compute_fingerprint(name, module, cls)
    if not is_recorded(name, fingerprint):
        raise UnsupportedError(f"this version of {cls.__name__} ({fingerprint}) is not supported")
    return verified


def verify_child_class(module: nn.Module, attribute: str, *names: str) -> VerifiedClass:
    """Which of `names` a child is. Raises if it is none."""
    child = getattr(module, attribute, None)
    verified = verify_class(child, *names) if isinstance(child, nn.Module) else None
    if verified is None:
        raise UnsupportedError(f"its {attribute}, {type(child).__name__}, is not a supported class")
    return verified


def _compute_fingerprint(name: str, module: nn.Module, cls: type[nn.Module]) -> tuple[VerifiedClass, str]:
    """Follow the forward through the class's methods and the functions of its file."""
    file = sys.modules[get_forward_owner(cls).__module__]
    # Hugging Face's `kernels`, when installed, wraps forwards to choose their rotary embedding.
    packages = [name.partition(".")[0], "torch", "kernels"]
    if packages[0] == "espnet2":  # Release 202511 has its layers in a second package.
        packages.append("espnet")
    methods: dict[str, Function] = {}
    functions: dict[str, Function] = {}
    digests, pending = [], [("forward", cls.forward)]
    while pending:
        label, function = pending.pop()
        if any(get_package_name(layer) not in packages for layer in iter_wrapped(function)):
            raise UnsupportedError(f"{cls.__name__}.{label} was replaced")
        source_info = read_code(inspect.unwrap(function).__code__)
        if source_info is None:
            raise UnsupportedError(f"the source of {cls.__name__}.{label} cannot be read")
        digests.append(source_info.digest)
        for helper in source_info.attributes - {*methods, *OPAQUE_HELPERS}:
            # ESPnet's transducer chooses a method when it is built, and stores it on the instance.
            is_method = inspect.isroutine(getattr(cls, helper, None)) or inspect.ismethod(
                vars(module).get(helper)
            )
            if is_method and not hasattr(nn.Module, helper):
                methods[helper] = _get_unbound(module, helper)
                pending.append((helper, methods[helper]))
        for helper in source_info.globals - {*functions, *OPAQUE_HELPERS}:
            value = vars(file).get(helper)
            if inspect.isfunction(value) and (
                value.__module__ == file.__name__ or helper in IMPORTED_HELPERS
            ):
                functions[helper] = value
                pending.append((helper, value))
            elif helper in MASK_BUILDERS:
                if any(get_package_name(layer) not in packages for layer in iter_wrapped(value)):
                    raise UnsupportedError(f"{helper}, which {cls.__name__} calls, was replaced")
                functions[helper] = vars(file)[helper]
    bindings = tuple((file, helper, function) for helper, function in functions.items())
    cached_names = [helper for helper, method in methods.items() if hasattr(method, "cache_info")]
    cached = tuple((helper, vars(methods.pop(helper))["__wrapped__"]) for helper in cached_names)
    verified = VerifiedClass(name, _unwrap_repeats(cls.forward), tuple(methods.items()), cached, bindings)
    return verified, compute_digest(sorted(digests))


def _unwrap_repeats(forward: Any) -> Any:
    """transformers wraps a layer's forward for checkpointing, and again in each subclass, such as FSDP's."""
    inner = getattr(forward, "__wrapped__", None)
    while inspect.isfunction(inner) and inner.__code__ is getattr(forward, "__code__", None):
        forward, inner = inner, getattr(inner, "__wrapped__", None)
    return forward


def _get_unbound(module: nn.Module, name: str) -> Any:
    """Reads the class, not the instance, where it can: Dynamo mishandles a bound method's `__func__`.

    In torch 2.16, `getattr` with a default never finds it, and a method under `lru_cache` has none.
    """
    method = getattr(module if has_instance_override(module, name) else type(module), name, None)
    return method.__func__ if isinstance(method, MethodType) else method


def iter_wrapped(function: Any) -> Iterator[Any]:
    """A function and whatever it wraps, except `functools`' caches."""
    while function is not None:
        if inspect.isfunction(function) or not hasattr(function, "cache_info"):
            yield function
        function = getattr(function, "__wrapped__", None)


def get_package_name(function: object) -> str:
    """By its globals, which `functools.wraps` does not copy. wrapt's proxies show those of what they wrap."""
    function = getattr(function, "_self_wrapper", function)
    return str(getattr(function, "__globals__", {}).get("__name__", "")).partition(".")[0]
