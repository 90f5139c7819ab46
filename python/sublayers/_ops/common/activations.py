"""The activations, and their derivatives as PyTorch's own autograd computes them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten


class Activation(NamedTuple):
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]  # (output gradient, input) -> input gradient


# The order is that of the enum in csrc/common/params.h.
ACTIVATIONS = {
    "silu": Activation(F.silu, aten.silu_backward),
    "gelu": Activation(F.gelu, aten.gelu_backward),
    "gelu_tanh": Activation(
        lambda x: F.gelu(x, approximate="tanh"),
        lambda grad, x: aten.gelu_backward(grad, x, approximate="tanh"),
    ),
    "relu": Activation(F.relu, lambda grad, x: aten.threshold_backward(grad, x, 0)),
    "sigmoid": Activation(torch.sigmoid, lambda grad, x: aten.sigmoid_backward(grad, torch.sigmoid(x))),
    "identity": Activation(lambda x: x, lambda grad, x: grad),
    "quick_gelu": Activation(
        lambda x: x * torch.sigmoid(1.702 * x), lambda grad, x: aten.silu_backward(grad, 1.702 * x)
    ),
    "relu2": Activation(lambda x: F.relu(x).square(), lambda grad, x: F.relu(x).mul_(2).mul_(grad)),
}


def activate(x: Tensor, activation: str) -> Tensor:
    return ACTIVATIONS[activation].forward(x)
