"""The order of the arguments of an op's `torch.library` ops.

Saved programs pass arguments by position, so a schema may only gain arguments with defaults, at its end. An
op's arguments gain them as fields with defaults after the seed. They follow the runtime's own arguments.
"""

import typing
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from ..config import BackendConfig
from ..dispatch.candidates import BackwardInputs, ForwardInputs

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    int | None: "SymInt?",
    float: "float",
    float | None: "float?",
    bool: "bool",
    str: "str",
    str | None: "str?",
}
_FORWARD_EXTRAS = "bool save", "str backend", "bool autotune"
_BACKWARD_EXTRAS = (
    *("Tensor[] saved", "Tensor grad", "str needs_grad"),
    *("str backend", "bool autotune", "str forward_backend"),
)


class Schema:
    """The dispatcher drops trailing arguments that equal their defaults, so unpacking restores them."""

    def __init__(self, args_type: Any, seed_field: str | None) -> None:
        defaults = {field: value for field, value in args_type._field_defaults.items() if field != seed_field}
        self._args_type, self._num_required = args_type, len(args_type._fields) - len(defaults)
        assert args_type._fields[self._num_required :] == tuple(defaults)
        fields = [
            f"{_SCHEMA_TYPES[hint]} {field}" + (f"={defaults[field]!r}" if field in defaults else "")
            for field, hint in typing.get_type_hints(args_type).items()
        ]
        self.exported = ", ".join(fields)
        self.forward = ", ".join(self._insert_extras(fields, *_FORWARD_EXTRAS))
        self.backward = ", ".join(self._insert_extras(fields, *_BACKWARD_EXTRAS))

    def pack_forward(self, args: Iterable[Any], save: bool, config: BackendConfig) -> tuple[Any, ...]:
        return self._insert_extras(args, save, *config)

    def pack_backward(
        self, inputs: BackwardInputs, config: BackendConfig, forward_backend: str
    ) -> tuple[Any, ...]:
        args, saved, grad, needs_grad = inputs
        return self._insert_extras(args, saved, grad, ",".join(needs_grad), *config, forward_backend)

    def unpack_forward(self, values: Sequence[Any]) -> tuple[ForwardInputs, BackendConfig]:
        args, (save, backend, autotune) = self._split_extras(values, len(_FORWARD_EXTRAS))
        return ForwardInputs(args, save), BackendConfig(backend, autotune)

    def unpack_backward(self, values: Sequence[Any]) -> tuple[BackwardInputs, BackendConfig, str]:
        args, extras = self._split_extras(values, len(_BACKWARD_EXTRAS))
        saved, grad, needs_grad, backend, autotune, forward_backend = extras
        inputs = BackwardInputs(args, saved, grad, tuple(needs_grad.split(",")))
        return inputs, BackendConfig(backend, autotune), forward_backend

    def get_forward_index(self, field: str) -> int:
        index = self._args_type._fields.index(field)
        return index if index < self._num_required else index + len(_FORWARD_EXTRAS)

    def _insert_extras(self, fields: Iterable[Any], *extras: Any) -> tuple[Any, ...]:
        values = tuple(fields)
        return *values[: self._num_required], *extras, *values[self._num_required :]

    def _split_extras(self, values: Sequence[Any], count: int) -> tuple[Any, Sequence[Any]]:
        start, end = self._num_required, self._num_required + count
        return self._args_type(*values[:start], *values[end:]), values[start:end]
