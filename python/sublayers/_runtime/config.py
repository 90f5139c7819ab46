"""The process-wide configuration: the backend, autotuning, and what tests and tools force or simulate."""

import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

BACKENDS = ("auto", "triton", "cuda", "torch")


class BackendConfig(NamedTuple):
    """The part of the configuration that a backward pass inherits from its forward pass."""

    backend: str
    autotune: bool


@dataclasses.dataclass(frozen=True, eq=False)
class GlobalConfig:
    """Equal configurations are one object, so that a plan's key can hold it by identity."""

    backend: str
    autotune: bool
    measures: bool  # false with SUBLAYERS_AUTOTUNE=0: the built-in order applies outside `autotune`
    forced_candidates: tuple[tuple[str, str], ...]  # (pass name, candidate name)
    simulated_gpu: Any  # the `hardware.Gpu` that CPU and meta tensors count as being on; None for the default
    simulated_backends: tuple[str, ...]  # the backends that "auto" may use for such tensors

    @property
    def backend_config(self) -> BackendConfig:
        return BackendConfig(self.backend, self.autotune)


def _check_backend_name(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{source} must be one of {', '.join(map(repr, BACKENDS))}, got {name!r}")
    return name


_DEFAULTS: dict[str, Any] = {
    "backend": _check_backend_name(os.environ.get("SUBLAYERS_BACKEND") or "auto", "SUBLAYERS_BACKEND"),
    "autotune": os.environ.get("SUBLAYERS_AUTOTUNE") == "1",
    "measures": os.environ.get("SUBLAYERS_AUTOTUNE") != "0",
    "forced_candidates": (),
    "simulated_gpu": None,
    "simulated_backends": (),
}
_intern_config = functools.cache(GlobalConfig)
_open_blocks: dict[object, dict[str, Any]] = {}  # oldest first
_lock = threading.RLock()

AUTO = _intern_config(**_DEFAULTS | {"backend": "auto"})  # no backend is forced or simulated
current: GlobalConfig = _intern_config(**_DEFAULTS)


def use_backend(name: str) -> contextlib.AbstractContextManager[None]:
    """Run every op on one backend inside the block.

    A forced backend runs or raises; it never falls back. The setting is process-wide, and the newest block
    that is still open decides, whichever thread opened it. A backward pass and a checkpoint's replay follow
    the setting of their forward pass. `SUBLAYERS_BACKEND` sets the default.

    Args:
        name: "auto", "triton", "cuda" or "torch".

    Raises:
        ValueError: `name` is none of these.
    """
    return override_config(backend=_check_backend_name(name, "the backend name"))


def autotune() -> contextlib.AbstractContextManager[None]:
    """Time all the candidates of each new problem met inside the block, and store the fastest on disk."""
    return override_config(autotune=True)


def force_candidates(candidates: Mapping[str, str]) -> contextlib.AbstractContextManager[None]:
    """Run the named candidate of each named pass, so that every one can be checked and timed."""
    return override_config(forced_candidates=tuple(candidates.items()))


@contextlib.contextmanager
def override_config(**values: Any) -> Iterator[None]:
    # The blocks of two threads end in any order, so neither can restore the configuration that it replaced.
    block = object()
    with _lock:
        _open_blocks[block] = values
        _update_current()
    try:
        yield
    finally:
        with _lock:
            del _open_blocks[block]
            _update_current()


def _update_current() -> None:
    global current
    values = dict(_DEFAULTS)
    for block in list(_open_blocks.values()):
        values |= block
    current = _intern_config(**values)
