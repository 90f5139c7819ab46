"""Layers and argument checks that several models share."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional as F

from .._ops.common.activations import activate
from .._runtime import checks
from ..nn import _options


class FeedForward(nn.Module):
    """The feed-forward without a gate."""

    def __init__(
        self, width: int, hidden: int, activation: str, *, bias: bool = True, dropout_p: float = 0.0
    ) -> None:
        super().__init__()
        self.activation, self.dropout_p = activation, dropout_p
        self.fc1 = nn.Linear(width, hidden, bias)
        self.fc2 = nn.Linear(hidden, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.dropout(activate(self.fc1(x), self.activation), self.dropout_p, self.training))

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}, dropout_p={self.dropout_p}"


def drop_path(branch: Tensor, p: float, training: bool) -> Tensor:
    """Stochastic depth: dropout with one mask value per sample."""
    if p == 0 or not training:
        return branch
    return branch * F.dropout(branch.new_ones(branch.shape[0], 1, 1), p)


def get_drop_path_rates(max_rate: float, depth: int) -> list[float]:
    """A linear schedule from 0 in the first block to `max_rate` in the last."""
    checks.check_probability("drop_path_p", max_rate)
    return [max_rate * index / max(depth - 1, 1) for index in range(depth)]


def init_weights(model: nn.Module, init_weight: Callable[[Tensor], object]) -> None:
    """Apply `init_weight` to linear and conv layers and zero their biases. Reset the other leaf modules."""
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            init_weight(module.weight)
            if module.bias is not None:
                nn.init.zeros_(module.bias)
        elif not list(module.children()) and hasattr(module, "reset_parameters"):
            module.reset_parameters()  # type: ignore[operator]


def check_sizes(**sizes: object) -> None:
    for name, value in sizes.items():
        _options.check_size(name, value)
