"""A whole LoRA feed-forward on frozen dense weights as one op, which loops over chunks of the tokens.

`torch.compile` would unroll that loop, and so compile a graph for each count of chunks.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime import config
from ..._runtime.args import draw_seed
from ..._runtime.autograd.op import LIBRARY
from ..._runtime.config import BackendConfig
from ..._runtime.dispatch.candidates import BackwardInputs
from ..common.deferred import make_placeholder
from ..common.dropout import make_row_seeds
from ..fp8.api import FP8_LINEAR_OP
from ..fp8.args import FP8LinearArgs
from .api import LORA_GATE_OP
from .args import WEIGHTS, LoRAGateArgs

_BASES = ("w_gate", "bias_gate", "w_up", "bias_up", "w_down", "bias_down")
_ADAPTERS = (*WEIGHTS, "b_down")
_TENSORS = ("x", *_BASES, *_ADAPTERS, "seed")
_ARGUMENTS = (
    "".join(f"Tensor? {name}, " for name in _TENSORS)
    + "SymInt chunk_tokens, str backend, bool autotune, str? precision, float gate_scaling, "
    "float up_scaling, float down_scaling, float lora_dropout_p, float product_dropout_p, bool gate_first, "
    "str activation, float? limit, float up_offset, float gate_scale"
)


def chunked_lora_ffn(
    x: Tensor,
    bases: Sequence[Tensor | None],
    adapters: Sequence[Tensor | None],
    chunk_tokens: int,
    dropout_p: float,
    options: Sequence[Any],
    precision: str | None = None,
) -> Tensor:
    """The output in `x.dtype`, to which the bases are cast. Backward recomputes each chunk.

    Args:
        bases: The tensors of `_BASES`. `w_up` is None if `w_gate` packs both halves.
        adapters: The tensors of `_ADAPTERS`, in float32 or float64.
        dropout_p: Above zero if any dropout is active.
        options: The arguments of `lora_gate` that follow its tensors.
        precision: That of the bases' products, as `resolve_precision` returns it.
    """
    seed, current = draw_seed(dropout_p, x.device), config.current
    y = torch.ops.sublayers.chunked_lora_ffn(
        *(x.reshape(-1, x.shape[-1]), *bases, *adapters, seed),
        *(chunk_tokens, *current.backend_config, precision, *options),
    )
    return y.view(*x.shape[:-1], y.shape[-1])


class _ChunkedArgs(NamedTuple):
    tensors: dict[str, Any]
    chunk_tokens: int
    backend_config: BackendConfig
    precision: str | None
    gate_options: Sequence[Any]

    @staticmethod
    def from_values(values: Sequence[Any]) -> "_ChunkedArgs":
        tensors = dict(zip(_TENSORS, values, strict=False))
        tensors |= {name: tensors[name].to(values[0].dtype) for name in _BASES if tensors[name] is not None}
        chunk_tokens, backend, autotune, precision, *gate_options = values[len(_TENSORS) :]
        return _ChunkedArgs(tensors, chunk_tokens, BackendConfig(backend, autotune), precision, gate_options)

    def split_rows(self) -> Iterator[tuple[slice, Tensor | None]]:
        """The rows of each chunk, and the seed of their dropout masks."""
        starts, seed = range(0, len(self.tensors["x"]), self.chunk_tokens), self.tensors["seed"]
        seeds = None if seed is None else make_row_seeds(seed, starts)
        for index, start in enumerate(starts):
            yield slice(start, start + self.chunk_tokens), None if seeds is None else seeds[index, :1]

    def apply_bases(self, x: Tensor, *names: str) -> list[Any]:
        """The outputs of the named bases, with None for an absent one."""
        pairs = [(self.tensors[f"w_{name}"], self.tensors[f"bias_{name}"]) for name in names]
        if self.precision is None:
            return [None if weight is None else F.linear(x, weight, bias) for weight, bias in pairs]
        values = FP8_LINEAR_OP.schema.pack_forward(self.make_fp8_args(x, names), False, self.backend_config)
        return [*FP8_LINEAR_OP.forward_op(*values), None][: len(names)]

    def compute_fp8_gradient(self, x: Tensor, grads: Sequence[Tensor], *names: str) -> Tensor:
        """The gradient of `x` in `apply_bases`, which reads only the shape of `x`."""
        inputs = BackwardInputs(self.make_fp8_args(x, names), list(grads[1:]), grads[0], ("x",))
        return FP8_LINEAR_OP.backward_op(
            *FP8_LINEAR_OP.schema.pack_backward(inputs, self.backend_config, "")
        )[0]

    def make_fp8_args(self, x: Tensor, names: Sequence[str]) -> FP8LinearArgs:
        tensors = [self.tensors[f"{kind}_{name}"] for name in names for kind in ("w", "bias")]
        return FP8LinearArgs._make([x, *tensors, None, None][:5])

    def run_gate(self, rows: slice, seed: Tensor | None, save: bool) -> tuple[LoRAGateArgs, list[Tensor]]:
        tensors, x = self.tensors, self.tensors["x"][rows]
        inputs = self.apply_bases(x, "gate", "up")
        inputs.append(None if tensors["a_gate"] is None and tensors["a_up"] is None else x)
        args = LoRAGateArgs._make([*inputs, *(tensors[name] for name in WEIGHTS), *self.gate_options, seed])
        values = LORA_GATE_OP.schema.pack_forward(args, save, self.backend_config)
        return args, LORA_GATE_OP.forward_op(*values)

    def compute_output(self, rows: slice, seed: Tensor | None) -> Tensor:
        (postact, t), b_down = self.run_gate(rows, seed, False)[1], self.tensors["b_down"]
        (y,) = self.apply_bases(postact, "down")
        return y if b_down is None else y + F.linear(t, b_down.to(t.dtype))

    def accumulate_gradients(
        self, rows: slice, seed: Tensor | None, grad: Tensor, gradients: dict[str, Tensor]
    ) -> None:
        args, (postact, t, *all_s) = self.run_gate(rows, seed, True)
        del postact
        tensors, b_down = self.tensors, self.tensors["b_down"]
        if "b_down" in gradients:
            gradients["b_down"].addmm_(grad.T.to(b_down.dtype), t.to(b_down.dtype))
        needed = ["gate", "up", *gradients] if "x" in gradients else gradients
        if not (fields := tuple(field for field in needed if getattr(args, field, None) is not None)):
            return
        grad_t = torch.zeros_like(t) if b_down is None else grad.to(t.dtype) @ b_down.to(t.dtype)
        is_fp8 = self.precision is not None
        if is_fp8:
            grad = self.compute_fp8_gradient(make_placeholder(grad, args.output_shape), [grad], "down")
        else:
            grad = grad @ tensors["w_down"]
        inputs = BackwardInputs(args, [grad_t, *all_s], grad, fields)
        results = LORA_GATE_OP.backward_op(
            *LORA_GATE_OP.schema.pack_backward(inputs, self.backend_config, "")
        )
        for field, result in zip(fields, results, strict=True):
            if field not in ("gate", "up"):
                gradients[field][rows if field == "x" else ...].add_(result)
            elif not is_fp8:
                gradients["x"][rows].addmm_(result, tensors[f"w_{field}"])
        if is_fp8 and "x" in gradients:
            grad_preacts = results[: 1 if args.up is None else 2]
            gradients["x"][rows].add_(
                self.compute_fp8_gradient(tensors["x"][rows], grad_preacts, "gate", "up")
            )


def _run_forward(*values: Any) -> Tensor:
    y = _make_empty_output(*values)
    with torch.no_grad(), torch.autocast(y.device.type, enabled=False):
        args = _ChunkedArgs.from_values(values)
        for rows, seed in args.split_rows():
            y[rows] = args.compute_output(rows, seed)
    return y


def _run_backward(grad: Tensor, grad_indices: list[int], *values: Any) -> list[Tensor]:
    """The gradients of the `values` at `grad_indices`."""
    gradients = {_TENSORS[index]: values[index].new_zeros(values[index].shape) for index in grad_indices}
    with torch.no_grad(), torch.autocast(grad.device.type, enabled=False):
        args = _ChunkedArgs.from_values(values)
        for rows, seed in args.split_rows():
            args.accumulate_gradients(rows, seed, grad[rows], gradients)
    return list(gradients.values())


def _make_empty_output(*values: Any) -> Tensor:
    return values[0].new_empty(values[0].shape[0], values[_TENSORS.index("w_down")].shape[0])


def _make_empty_gradients(grad: Tensor, grad_indices: list[int], *values: Any) -> list[Tensor]:
    return [values[index].new_empty(values[index].shape) for index in grad_indices]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[: len(_TENSORS)])
    ctx.options = inputs[len(_TENSORS) :]


def _compute_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    indices = [index for index, needed in enumerate(ctx.needs_input_grad) if needed]
    results = torch.ops.sublayers.chunked_lora_ffn_backward(grad, indices, *ctx.saved_tensors, *ctx.options)
    return tuple(map(dict(zip(indices, results, strict=True)).get, range(len(ctx.needs_input_grad))))


def _define_op(schema: str, run: Any, make_fake: Any) -> str:
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sublayers::{name}", make_fake, lib=LIBRARY)
    return f"sublayers::{name}"


_define_op(
    f"chunked_lora_ffn_backward(Tensor grad, int[] grad_indices, {_ARGUMENTS}) -> Tensor[]",
    _run_backward,
    _make_empty_gradients,
)
torch.library.register_autograd(
    _define_op(f"chunked_lora_ffn({_ARGUMENTS}) -> Tensor", _run_forward, _make_empty_output),
    _compute_gradients,
    setup_context=_save_inputs,
    lib=LIBRARY,
)
