"""Detects the calls for which a fused op saves neither time nor memory."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._runtime import config
from .._runtime.autograd.checkpointing import repeat_decision
from .._runtime.autograd.checkpointing import state as checkpoint_state
from .._runtime.dispatch.backends import has_kernels
from .._runtime.launch import hooks

# Above this many query-key pairs, blockwise attention has a lower peak memory than the original.
_MAX_UNFUSED_PAIRS = 2**18
# Up to these sizes a GPU finishes the original layer before the host has launched it. The launches that
# fusion saves do not pay for its guards there, nor for the plan of each new length.
_MAX_LAUNCH_BOUND_PAIRS = 2**18
_MAX_LAUNCH_BOUND_WEIGHTS, _MAX_LAUNCH_BOUND_PREACTS = 2**23, 2**21  # of the gate and up projections


class LaunchBoundEvent:
    """Tells hooks that a call runs the original forward because of its size."""


def is_unprofitable(module: nn.Module, x: Tensor) -> bool:
    """Whether this is inference without kernels."""
    return not (_has_kernels(x) or module.training or torch.is_grad_enabled())


def is_gate_unprofitable(module: nn.Module, x: Tensor) -> bool:
    """On a CPU, recomputing gMLP's gate makes training slower than the original's."""
    return is_unprofitable(module, x) or (x.is_cpu and not _has_kernels(x) and not is_compiling())


def is_attention_unprofitable(module: nn.Module, x: Tensor, num_pairs: int) -> bool:
    """A compiled graph always uses the op, since it must serve longer inputs too."""
    if is_compiling():
        return False
    if num_pairs <= _MAX_LAUNCH_BOUND_PAIRS and _skips_small_calls(x):
        return True
    return is_unprofitable(module, x) and num_pairs <= _MAX_UNFUSED_PAIRS


def is_ffn_launch_bound(module: nn.Module, paths: Sequence[str], x: Tensor) -> bool:
    """`paths` names the gate and up projections. False for LoRA, whose original has many more launches."""
    if is_compiling():
        return False
    projection = module._modules.get(paths[0])
    if type(projection) is not nn.Linear:
        return False
    num_preacts = len(paths) * projection.out_features
    return (
        num_preacts * projection.in_features <= _MAX_LAUNCH_BOUND_WEIGHTS
        and num_preacts * x.numel() <= _MAX_LAUNCH_BOUND_PREACTS * projection.in_features
        and _skips_small_calls(x)
    )


def _skips_small_calls(x: Tensor) -> bool:
    """Whether "auto" would launch kernels for `x`. A forced backend runs at every size."""
    current = config.current
    is_skipped = current.backend == "auto" and (x.is_cuda or bool(current.simulated_backends))
    if checkpoint_state.is_active:
        is_skipped = repeat_decision("skips_small_calls", is_skipped)
    if is_skipped and hooks.registered:
        hooks.notify_hooks(LaunchBoundEvent())
    return is_skipped


def _has_kernels(x: Tensor) -> bool:
    """A checkpoint may replay the call outside the `use_backend` block of its forward pass."""
    return repeat_decision("has_kernels", has_kernels(x))
