"""The op in PyTorch alone."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..common.dropout import Dropout, apply_drop_mask_, make_drop_mask
from ..common.gating import compute_gate_gradient, compute_postact, compute_up_gradient, split_gate_up
from ..glu.args import filter_none
from ..glu.passes import as_matrix
from .args import LoRAGateArgs
from .passes import UnfusedPasses
from .reference import DOWN_SALT


def _apply_mask(args: LoRAGateArgs, matrix: Tensor, salt: int) -> Tensor:
    if args.seed is None or args.lora_dropout_p == 0:
        return matrix
    drop_mask = make_drop_mask(matrix, Dropout(args.lora_dropout_p, args.seed ^ salt))
    assert drop_mask is not None
    return matrix.masked_fill(drop_mask, 0)


def _compute_preacts(args: LoRAGateArgs, all_s: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    preacts = dict(zip(("gate", "up"), map(as_matrix, filter_none(args.gate, args.up)), strict=False))
    for adapter, s in zip(args.adapters, all_s, strict=True):
        base = preacts[adapter.name]
        preacts[adapter.name] = torch.addmm(base.to(s.dtype), s, adapter.b.to(s.dtype).T).to(base.dtype)
    return split_gate_up([*preacts.values()], args.gate_first)


def _run_gate_forward(args: LoRAGateArgs, all_s: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
    postact = compute_postact(*_compute_preacts(args, all_s), args.gating)
    postact = apply_drop_mask_(postact, make_drop_mask(postact, args.postact_dropout), args.product_dropout_p)
    return postact, None if args.a_down is None else _apply_mask(args, postact, DOWN_SALT)


def _run_gate_backward(
    args: LoRAGateArgs, all_s: Sequence[Tensor], grad: Tensor, grad_t: Tensor, return_postact: bool
) -> tuple[list[Tensor], Tensor | None]:
    if args.a_down is None:
        grad = grad.clone(memory_format=torch.contiguous_format)
    else:
        grad = _apply_mask(args, grad_t @ args.a_down.to(grad_t.dtype), DOWN_SALT).add_(grad).to(grad.dtype)
    drop_mask = make_drop_mask(grad, args.postact_dropout)
    grad = apply_drop_mask_(grad, drop_mask, args.product_dropout_p)
    gate, up = _compute_preacts(args, all_s)
    grad_up = compute_up_gradient(grad, gate, up, args.gating)
    grad = compute_gate_gradient(grad, gate, up, args.gating, in_place=True)
    postact = None
    if return_postact:
        postact = apply_drop_mask_(compute_postact(gate, up, args.gating), drop_mask, args.product_dropout_p)
    del gate, up
    grad_preacts = [grad.contiguous(), grad_up]
    if args.up is None:
        grad_preacts = [torch.cat(grad_preacts if args.gate_first else grad_preacts[::-1], 1)]
    return grad_preacts, None if postact is None else _apply_mask(args, postact, DOWN_SALT)


PASSES = UnfusedPasses(_apply_mask, _run_gate_forward, _run_gate_backward)
