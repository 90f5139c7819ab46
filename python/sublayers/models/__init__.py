"""The models of the five papers behind the kernels, built from `sublayers.nn`. See docs/models.md."""

from ._gmlp import ImageGMLP, TextGMLP
from ._mixer import Mixer
from ._registry import create, names
from ._sandwich import Sandwich, SandwichCache, sandwich_order
from ._transformer_xl import TransformerXL

__all__ = [
    "ImageGMLP",
    "Mixer",
    "Sandwich",
    "SandwichCache",
    "TextGMLP",
    "TransformerXL",
    "create",
    "names",
    "sandwich_order",
]
