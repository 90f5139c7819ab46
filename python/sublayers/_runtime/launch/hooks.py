"""The single path through which kernels are launched, and the hooks that tools and tests register."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from .codegen import LaunchCodegen


class Launch(Protocol):
    def get_hash(self) -> str:
        """Identifies the compiled kernel, compiling it if necessary."""

    def run(self) -> None: ...

    def emit(self, codegen: LaunchCodegen) -> None:
        """Add the lines that repeat this launch, which has run."""


class TritonLaunchEvent(NamedTuple):
    kernel: Any
    arguments: dict[str, Any]  # the kernel's, and "grid"


class CudaLaunchEvent(NamedTuple):
    name: str  # of the extension's function


class _ThreadState(threading.local):
    handler: Callable[[Launch], None] | None = None


_thread = _ThreadState()
registered: list[tuple[type, Callable[[Any], object]]] = []


def submit_launch(launch: Launch) -> None:
    if _thread.handler is None:
        launch.run()
    else:
        _thread.handler(launch)


def get_launch_handler() -> Callable[[Launch], None] | None:
    return _thread.handler


@contextlib.contextmanager
def set_launch_handler(handler: Callable[[Launch], None]) -> Iterator[None]:
    """Pass this thread's launches to `handler`, which is then responsible for running them."""
    outer, _thread.handler = _thread.handler, handler
    try:
        yield
    finally:
        _thread.handler = outer


@contextlib.contextmanager
def register_hook[Event](event_type: type[Event], hook: Callable[[Event], object]) -> Iterator[None]:
    """Call `hook` with each event of `event_type` on any thread: a launch event, or a `Selection`."""
    registered.append(entry := (event_type, hook))
    try:
        yield
    finally:
        registered.remove(entry)


@contextlib.contextmanager
def suspend_hooks() -> Iterator[None]:
    """For launches that are timed, which a hook would both observe and slow down."""
    suspended = registered.copy()
    registered.clear()
    try:
        yield
    finally:
        registered[:0] = suspended


def notify_hooks(event: object) -> None:
    for event_type, hook in tuple(registered):
        if isinstance(event, event_type):
            hook(event)
