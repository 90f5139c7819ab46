"""Recompute a function of tokens in backward, a chunk of them at a time."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from .._runtime import compat
from .._runtime.autograd.checkpointing import repeat_decision, run_module_call
from .._runtime.autograd.checkpointing import state as checkpoint_state
from ._bypass import get_compute_dtype, is_base_tensor
from ._replayable import find_restriction, is_fsdp_class, warn_not_applied
from ._snapshot import ModuleSnapshot, find_trainable_tensors

type TokenFunction = Callable[[Tensor], Tensor]


def run_children_in_chunks(
    fn: TokenFunction, x: Tensor, chunk_tokens: int | None, children: Sequence[tuple[str, Any]]
) -> Tensor:
    """`run_in_chunks` for an `fn` that calls `children`, as far as they allow. Warns where they do not."""
    if chunk_tokens is None and not (torch.is_grad_enabled() or checkpoint_state.is_active):
        return fn(x)
    restriction = repeat_decision("restriction", find_restriction(children))
    if restriction is not None:
        if chunk_tokens is not None or not restriction.can_recompute:
            warn_not_applied(chunk_tokens, restriction.reason, restriction.can_recompute)
        if not restriction.can_recompute:
            return fn(x)
        chunk_tokens = None
    if not is_base_tensor(x):
        warn_not_applied(chunk_tokens, "its input is not a dense floating-point tensor")
        return fn(x)
    ndim, owner = x.ndim, children[0][1]

    def run_chunk(chunk: Tensor) -> Tensor:
        chunk = chunk[(None,) * (ndim - chunk.ndim)]  # The forward may name a dimension by its index.
        return run_module_call(owner, fn, chunk)

    modules = [] if torch.compiler.is_compiling() else _list_modules([child for _, child in children])
    return run_in_chunks(run_chunk, x, chunk_tokens, modules)


def _list_modules(roots: Sequence[Any]) -> list[nn.Module]:
    """`roots` and their descendants, without those whose state FSDP changes on each call."""
    roots = [root for root in roots if root is not None and not is_fsdp_class(type(root))]
    return [module for root in roots for module in (root, *_list_modules([*root._modules.values()]))]


def run_in_chunks(fn: TokenFunction, x: Tensor, size: int | None, modules: Sequence[nn.Module]) -> Tensor:
    """`fn(x)` for a token-wise `fn` that reads the state of `modules`. Only `x` is saved for backward."""
    num_tokens = x.shape[:-1].numel()
    is_unchunked = size is None or num_tokens <= size
    chunks = [x] if size is None or is_unchunked else _split_rows(x.reshape(-1, x.shape[-1]), size)
    if not torch.is_grad_enabled():
        outputs = [fn(chunk) for chunk in chunks]
    elif compat.is_transforming():
        warn_not_applied(None, "torch.func's transforms do not support checkpoints")
        outputs = [fn(chunk) for chunk in chunks]
    elif torch.compiler.is_compiling():
        outputs = [checkpoint(fn, chunk, use_reentrant=False) for chunk in chunks]
    else:
        outputs = _checkpoint_chunks(fn, chunks, modules)
    if is_unchunked:
        return outputs[0]
    y = torch.cat([output.flatten(0, -2) for output in outputs])
    return (y[:num_tokens] if torch.compiler.is_compiling() else y).view(*x.shape[:-1], y.shape[-1])


def _split_rows(matrix: Tensor, size: int) -> Sequence[Tensor]:
    """A compiled graph has a fixed chunk count, so there it is a power of two, with zero rows appended."""
    if not torch.compiler.is_compiling():
        return matrix.split(size)
    num_rows, num_chunks = matrix.shape[0], 2
    while num_chunks * size < num_rows:
        num_chunks *= 2
    size = (num_rows + num_chunks - 1) // num_chunks
    return F.pad(matrix, (0, 0, 0, num_chunks * size - num_rows)).unflatten(0, (num_chunks, size)).unbind()


def _checkpoint_chunks(
    fn: TokenFunction, chunks: Sequence[Tensor], modules: Sequence[nn.Module]
) -> list[Tensor]:
    snapshot, outputs = ModuleSnapshot(modules), []
    fn = functools.partial(_run_restored, snapshot, fn)
    accumulators = _make_accumulators(modules) if len(chunks) > 1 else []
    is_saved_first = chunks[0].requires_grad and compat.has_saved_tensor_hooks()
    with snapshot.record():
        if is_saved_first:
            # An outer checkpoint's replay stops at the last save. With all saves first, it computes no chunk.
            chunks = [_SaveInput.apply(chunk) for chunk in chunks]
        for chunk in chunks:
            with _alias_weights(accumulators), _read_saved_input(chunk, is_saved_first):
                outputs.append(checkpoint(fn, chunk, use_reentrant=False))
    return outputs


def _run_restored(snapshot: ModuleSnapshot, fn: TokenFunction, chunk: Tensor) -> Tensor:
    with snapshot.restore():
        return fn(chunk)


class _SaveInput(torch.autograd.Function):
    """The identity, whose node saves its input. A checkpoint unpacks each saved tensor only once."""

    @staticmethod
    def forward(ctx: Any, chunk: Tensor) -> Tensor:
        ctx.save_for_backward(chunk)
        return chunk.view_as(chunk)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _read_saved_input(chunk: Tensor, enabled: bool) -> contextlib.AbstractContextManager[None]:
    """Makes a checkpoint read its input from the `_SaveInput` node of `chunk`."""
    if not enabled:
        return contextlib.nullcontext()
    node: Any = chunk.grad_fn
    return saved_tensors_hooks(
        lambda tensor: None if tensor.numel() else tensor,  # `checkpoint` may save an empty tensor too.
        lambda packed: node.saved_tensors[0] if packed is None else packed,
    )


# Autograd sums the gradients of a tensor's uses in that tensor's dtype, and autocast caches one 16-bit copy.
# So each chunk reads an alias of a trainable weight, whose gradient goes to a float32 placeholder.

type _Accumulators = list[tuple[dict[str, Any], str, Tensor, Tensor]]  # container, name, weight, placeholder


class _Float32Placeholder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        return weight.new_empty((), dtype=torch.float32).expand(weight.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _WeightAlias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, placeholder: Tensor, detached_weight: Tensor) -> Tensor:
        return detached_weight.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _make_accumulators(modules: Sequence[nn.Module]) -> _Accumulators:
    return [
        (container, name, weight, _Float32Placeholder.apply(weight))
        for module in modules
        for container, name, weight in find_trainable_tensors(vars(module))
        if get_compute_dtype(weight).itemsize == 2
    ]


@contextlib.contextmanager
def _alias_weights(accumulators: _Accumulators) -> Iterator[None]:
    try:
        for container, name, weight, placeholder in accumulators:
            container[name] = _WeightAlias.apply(placeholder, weight.detach())
        yield
    finally:
        for container, name, weight, _ in accumulators:
            container[name] = weight
