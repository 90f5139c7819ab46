"""The image classifier that Mixer and gMLP share. Parameter names match timm's."""

from collections import OrderedDict
from collections.abc import Callable

from torch import Tensor, nn

from .._runtime import checks
from ..nn.token_mix import lecun_normal_
from ._layers import check_sizes, get_drop_path_rates, init_weights

NORM_EPS = 1e-6


class PatchClassifier(nn.Module):
    """Embeds patches, applies the blocks, and classifies the mean of the tokens."""

    def __init__(
        self,
        make_block: Callable[[int, float], nn.Module],  # (num_tokens, drop_path_p) -> block
        *,
        depth: int,
        width: int,
        image_size: int,
        patch_size: int,
        channels: int,
        classes: int,
        drop_path_p: float,
    ) -> None:
        super().__init__()
        check_sizes(
            depth=depth, image_size=image_size, patch_size=patch_size, channels=channels, classes=classes
        )
        if image_size % patch_size:
            raise ValueError(f"image_size must be a multiple of patch_size, {patch_size}, got {image_size}")
        self.image_shape = channels, image_size, image_size
        num_tokens, rates = (image_size // patch_size) ** 2, get_drop_path_rates(drop_path_p, depth)
        self.stem = nn.Sequential(OrderedDict(proj=nn.Conv2d(channels, width, patch_size, patch_size)))
        self.blocks = nn.Sequential(*(make_block(num_tokens, p) for p in rates))
        self.norm = nn.LayerNorm(width, NORM_EPS)
        self.head = nn.Linear(width, classes)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """LeCun-normal weights and a zero-initialised head."""
        init_weights(self, lecun_normal_)
        nn.init.zeros_(self.head.weight)

    def forward(self, images: Tensor) -> Tensor:
        """Logits `[batch, classes]` of `images`, `[batch, channels, image_size, image_size]`."""
        checks.check_float_tensors({"images": images})
        checks.check_shape(
            "images", images, (*images.shape[:1], *self.image_shape), "[batch, channels, height, width]"
        )
        tokens = self.stem(images).flatten(2).transpose(1, 2).contiguous()
        return self.head(self.norm(self.blocks(tokens)).mean(1))
