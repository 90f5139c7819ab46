"""The cases of `bench --wide`: the sizes and dtypes in common use, for which no default was chosen."""

import torch

from . import transformers_models
from .case import DIRECTIONS, Case
from .cases import make_case

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_TOKEN_COUNTS = (1, 16, 128, 1024)
_ENCODER_LENGTHS = (64, 128, 256, 512)

# An op, its case for a GPU, and its case for a CPU. Each has a field for the number of tokens.
_BY_TOKEN_COUNT = (
    ("glu_ffn", "{}x2048x8192", "{}x32x64"),  # Llama-3.2-1B
    ("glu_ffn_packed", "{}x768x1152", "{}x32x64"),  # ModernBERT-base
    ("glu", "{}x8192", "{}x64"),
    ("lora_gate", "{}x2048x8192x16", "{}x32x64x8"),
    ("glu_experts", "{}x2048x768x128x8", "{}x32x48x4x2"),  # Qwen3-30B-A3B
    ("rel_attention", "causal-1x8x{}x1024x64", "causal-1x2x{}x24x16"),  # new tokens after a cache
    ("spatial_gate", "toeplitz-8x{}x1536", "toeplitz-2x{}x16"),
)
# These have a field for the longest sequence of a batch.
_BY_ENCODER_LENGTH = (
    ("rel_attention", "deberta-ragged-dropout-32x12x{0}x{0}x64", "deberta-ragged-dropout-3x1x{0}x{0}x64"),
    ("rel_attention", "t5-ragged-dropout-32x12x{0}x{0}x64", "t5-ragged-dropout-3x1x{0}x{0}x64"),
    ("rel_attention", "ragged-dropout-32x8x{0}x{0}x64", "ragged-dropout-3x2x{0}x{0}x16"),  # a Conformer
    ("rel_attention_varlen", "dropout-32x8x{}x64", "dropout-3x2x{}x16"),
)
# The field is the number of images, which have 196 tokens each.
_BY_IMAGE_COUNT = (
    ("token_mlp", "{}x196x768x384", "{}x9x16x8"),
    ("token_matmul", "{}x196x384", "{}x9x16"),
    ("spatial_gate", "{}x196x768", "{}x9x16"),
)


def get_wide_cases(small: bool) -> list[Case]:
    """The cases for a GPU, or if `small` the ones that a CPU runs quickly."""
    cases = []
    for templates, sizes, directions in (
        (_BY_TOKEN_COUNT, (1, 16) if small else _TOKEN_COUNTS, DIRECTIONS),
        (_BY_ENCODER_LENGTH, (24,) if small else _ENCODER_LENGTHS, ("train",)),
        (_BY_IMAGE_COUNT, (1,) if small else (1, 16), DIRECTIONS),
    ):
        for op, *names in templates:
            for size in sizes:
                case = make_case(op, names[small].format(size))
                assert case is not None
                is_decoding = templates is _BY_TOKEN_COUNT and size == 1
                cases.append(
                    case._replace(dtypes=_DTYPES, directions=("forward",) if is_decoding else directions)
                )
    return cases + transformers_models.get_cases(small)
