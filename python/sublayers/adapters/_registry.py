"""The matchers that `patch` tries, and the preconditions for patching any module."""

import contextlib
from collections.abc import Iterator
from types import MethodType

import torch
from torch import nn

from ..nn import GLUExperts
from ._liger import get_forward_attribute, is_liger_forward
from ._matcher import Matcher, Options, Replacement, UnsupportedError, get_original_class
from .models import attention, experts, feed_forward, spatial_gate, token_mix

MATCHERS: tuple[Matcher, ...] = (
    experts.match_module,
    feed_forward.match_module,
    token_mix.match_module,
    spatial_gate.match_module,
    attention.match_module,
)


def find_replacement(module: nn.Module, options: Options) -> Replacement | None:
    """Try each matcher in order. If none matches, raise the first UnsupportedError."""
    if isinstance(module, torch.jit.ScriptModule | GLUExperts):  # One runs no Python, and one is fused.
        return None
    cls, errors = get_original_class(module), []
    for match_module in MATCHERS:
        try:
            with wrap_inspection_errors():
                replacement = match_module(module, cls, options)
        except UnsupportedError as error:
            errors.append(error)
            continue
        if replacement is not None:
            with wrap_inspection_errors():
                _check_patchable(module, cls)
            return replacement
    if errors:
        raise errors[0]
    return None


@contextlib.contextmanager
def wrap_inspection_errors() -> Iterator[None]:
    """Converts any error to UnsupportedError, since inspection runs properties and `__getattr__`."""
    try:
        yield
    except UnsupportedError:
        raise
    except Exception as error:
        message = str(error).partition("\n")[0]
        raise UnsupportedError(f"it could not be read ({type(error).__name__}: {message})") from error


def _check_patchable(module: nn.Module, cls: type[nn.Module]) -> None:
    forward = getattr(module, get_forward_attribute(module))
    if forward != MethodType(type(module).forward, module) and not is_liger_forward(forward, module):
        raise UnsupportedError("its forward was replaced on the instance")
    if cls.__reduce_ex__ is not object.__reduce_ex__ or cls.__reduce__ is not object.__reduce__:
        raise UnsupportedError("its class defines its own pickling")
