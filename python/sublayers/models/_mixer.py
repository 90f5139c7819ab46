"""The model of "MLP-Mixer: An all-MLP Architecture for Vision" (Tolstikhin et al., 2021)."""

from torch import Tensor, nn

from ..nn import TokenMixingMLP
from ._classifier import NORM_EPS, PatchClassifier
from ._layers import FeedForward, check_sizes, drop_path


class MixerBlock(nn.Module):
    def __init__(
        self, num_tokens: int, width: int, token_hidden: int, hidden: int, activation: str, drop_path_p: float
    ) -> None:
        super().__init__()
        self.drop_path_p = drop_path_p
        self.norm1 = nn.LayerNorm(width, NORM_EPS)
        self.mlp_tokens = TokenMixingMLP(num_tokens, token_hidden, activation=activation)
        self.norm2 = nn.LayerNorm(width, NORM_EPS)
        self.mlp_channels = FeedForward(width, hidden, activation)

    def forward(self, x: Tensor) -> Tensor:
        if self.training and self.drop_path_p:
            x = x + drop_path(self.mlp_tokens(x, norm=self.norm1), self.drop_path_p, self.training)
        else:
            x = self.mlp_tokens(x, norm=self.norm1, residual=True)
        return x + drop_path(self.mlp_channels(self.norm2(x)), self.drop_path_p, self.training)


class Mixer(PatchClassifier):
    """`token_hidden` defaults to `width // 2`, and `hidden` to `4 * width`."""

    def __init__(
        self,
        *,
        depth: int,
        width: int,
        patch_size: int,
        token_hidden: int | None = None,
        hidden: int | None = None,
        activation: str = "gelu",
        image_size: int = 224,
        channels: int = 3,
        classes: int = 1000,
        drop_path_p: float = 0.0,
    ) -> None:
        check_sizes(width=width)
        token_hidden = width // 2 if token_hidden is None else token_hidden
        hidden = 4 * width if hidden is None else hidden
        check_sizes(token_hidden=token_hidden, hidden=hidden)
        super().__init__(
            lambda num_tokens, p: MixerBlock(num_tokens, width, token_hidden, hidden, activation, p),
            depth=depth,
            width=width,
            image_size=image_size,
            patch_size=patch_size,
            channels=channels,
            classes=classes,
            drop_path_p=drop_path_p,
        )
