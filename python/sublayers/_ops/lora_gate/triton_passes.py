"""The passes of the two Triton candidates: they allocate results and partial sums, and call the launchers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._runtime.args import NeedsGrad
from ...triton_kernels.lora_gate import gate, large_rank, lora_a
from ...triton_kernels.lora_gate.operands import Operands
from ...triton_kernels.lora_gate.reduce import Reduction, launch_reduce
from ..common.gating import split_gate_up
from ..glu.args import filter_none
from ..glu.passes import as_matrix
from .args import LoRAGateArgs
from .passes import UnfusedPasses


def run_fused_forward(args: LoRAGateArgs, save: bool) -> list[Tensor]:
    postact, t, *s = results = args.make_empty_results(True)
    operands = _get_operands(args)
    if args.x is not None:
        lora_a.launch_forward(operands, as_matrix(args.x), s)
    grid = gate.get_grid(operands, gate.FORWARD_WARPS)
    shape = grid.num_n_splits, *t.shape
    partials = None if args.a_down is None else t.new_zeros(shape, dtype=torch.float32)
    gate.launch_gate(operands, grid, s, None, {"t": partials}, postact=as_matrix(postact))
    if partials is not None:
        launch_reduce([Reduction(partials, t, args.down_factor)])
    return results if save else results[:2]


def run_fused_backward(
    args: LoRAGateArgs, saved: Sequence[Tensor], grad: Tensor, needs_grad: NeedsGrad
) -> dict[str, Tensor]:
    gradients = {field: getattr(args, field).new_empty(getattr(args, field).shape) for field in needs_grad}
    operands, s, halves = _get_operands(args), [each.contiguous() for each in saved[1:]], ("gate", "up")
    grid = gate.get_grid(operands, gate.BACKWARD_WARPS)
    weight_reductions: list[Reduction] = []

    def make_partials(out: Tensor | None, factor: float = 1.0) -> Tensor | None:
        if out is None:
            return None
        partials = out.new_empty((grid.num_m_splits, *out.shape), dtype=torch.float32)
        weight_reductions.append(Reduction(partials, out, factor))
        return partials

    grad_b = {name: gradients[f"b_{name}"] for name in halves if f"b_{name}" in needs_grad}
    partials: dict[str, Tensor | None] = {}
    partials["grad_b_gate"], partials["grad_b_up"] = map(make_partials, operands.get_halves(grad_b, 0))
    partials["grad_a_down"] = make_partials(gradients.get("a_down"), args.down_factor)

    # One buffer, zeroed in one launch. The halves of a packed projection double the partials of one sum.
    adapters = [each for each in args.adapters if each.needs_grad_s(needs_grad)]
    grad_s = {a.name: grad.new_empty((args.num_tokens, len(a.a)), dtype=args.rank_dtype) for a in adapters}
    num_partials = grid.num_n_splits * (2 if args.up is None else 1)
    sizes = [num_partials * out.numel() for out in grad_s.values()]
    zeros = grad.new_zeros(sum(sizes), dtype=torch.float32).split(sizes) if sizes else ()
    acc = {key: flat.view(num_partials, *grad_s[key].shape) for key, flat in zip(grad_s, zeros, strict=True)}
    partials["grad_s_gate"], partials["grad_s_up"] = operands.get_halves(acc, 0)

    grad_preacts = {name: as_matrix(gradients[name]) for name in halves if name in needs_grad}
    grad_gate, grad_up = operands.get_halves(grad_preacts, 1)
    grad_t, grad = None if args.a_down is None else as_matrix(saved[0]).contiguous(), as_matrix(grad)
    gate.launch_gate(operands, grid, s, grad_t, partials, grad=grad, grad_gate=grad_gate, grad_up=grad_up)
    launch_reduce([Reduction(acc[each.name], grad_s[each.name], each.factor) for each in adapters])

    if grad_s and args.x is not None:
        x = None if args.get_unsaved_inputs(needs_grad) else as_matrix(args.x)
        tensors = {f"grad_s_{name}": grad_s.get(name) for name in halves}
        tensors |= {f"grad_a_{name}": make_partials(gradients.get(f"a_{name}")) for name in halves}
        lora_a.launch_backward(operands, grid, x, grad_x=gradients.get("x"), **tensors)
    launch_reduce(weight_reductions)
    return gradients


def _apply_mask(args: LoRAGateArgs, matrix: Tensor, salt: int) -> Tensor:
    large_rank.launch_mask(matrix, masked := matrix.new_empty(matrix.shape), args.lora_dropout, salt)
    return masked


def _run_gate_forward(args: LoRAGateArgs, s: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
    postact = args.gate.new_empty((args.num_tokens, args.hidden_size))
    masked = postact.new_empty(postact.shape) if args.a_down is not None and args.lora_dropout_p > 0 else None
    large_rank.launch_gate(_get_operands(args), s, None, postact=postact, masked=masked)
    return postact, postact if masked is None else masked


def _run_gate_backward(
    args: LoRAGateArgs, s: Sequence[Tensor], grad: Tensor, grad_t: Tensor, return_postact: bool
) -> tuple[list[Tensor], Tensor | None]:
    gradients = [grad.new_empty((len(grad), each.shape[-1])) for each in filter_none(args.gate, args.up)]
    operands, masked = _get_operands(args), grad.new_empty(grad.shape) if return_postact else None
    dgate, dup = split_gate_up(gradients, args.gate_first)
    large_rank.launch_gate(operands, s, grad_t, grad=grad, grad_gate=dgate, grad_up=dup, masked=masked)
    return gradients, masked


def _get_operands(args: LoRAGateArgs) -> Operands:
    gates, ups = split_gate_up([as_matrix(each) for each in filter_none(args.gate, args.up)], args.gate_first)
    lora = args.adapters, args.a_down, args.down_factor, args.ranks, args.rank_dtype
    options = args.gating, args.postact_dropout, args.lora_dropout
    return Operands(*(gates, ups, args.up is None, args.gate_first, *lora, *options))


LARGE_RANK_PASSES = UnfusedPasses(_apply_mask, _run_gate_forward, _run_gate_backward)
