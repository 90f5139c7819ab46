"""What a candidate launches on meta tensors, PyTorch's kernels included, and the bytes that each moves."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sublayers._runtime.launch import hooks


class LaunchRecord(NamedTuple):
    backend: str  # "triton", "cuda" or "torch"
    name: str
    bytes: int


def count_tensor_bytes(*arguments: Any) -> int:
    """What a launch moves through memory if it touches each element of its tensors once."""
    sizes = (
        (
            tensor.itemsize,
            *(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride),
        )
        for tensor in _find_tensors(arguments)
    )
    return sum(map(math.prod, sizes))


def _find_tensors(argument: Any) -> Iterator[torch.Tensor]:
    if isinstance(argument, torch.Tensor):
        yield argument
    elif isinstance(argument, tuple | list | dict):
        for item in argument.values() if isinstance(argument, dict) else argument:
            yield from _find_tensors(item)
    elif hasattr(argument, "block_shape"):
        yield argument.base


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.records: list[LaunchRecord] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if not (func.is_view or "empty" in name or name == "_unsafe_view") and count_tensor_bytes(result):
            # These take only a shape from their first argument, or write it without reading it.
            skips_first = (
                name.startswith("new_") or name.endswith("_like") or name in ("copy_", "fill_", "zero_")
            )
            self.records.append(LaunchRecord("torch", name, count_tensor_bytes(args[skips_first:], result)))
        return result

    def record_launch(self, launch: Any) -> None:
        identity = ("triton", launch.kernel.__name__) if hasattr(launch, "kernel") else ("cuda", launch.name)
        self.records.append(LaunchRecord(*identity, count_tensor_bytes(launch.arguments)))


def record_launches(run: Callable[[], object]) -> list[LaunchRecord]:
    with _Counter() as counter, hooks.set_launch_handler(counter.record_launch):
        run()
    return counter.records
