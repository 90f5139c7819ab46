"""The OpInfo of gMLP's spatial gate."""

from typing import Any

import torch

from ..._ops.spatial_gate import api as ops
from ..._ops.spatial_gate import reference
from ..opinfo import Arguments, BadInput, Causality, Mutation, OpInfo, TensorFactory
from .builders import BF16, F16, F32, map_input, sample_builder, set_value
from .token_mix import BAD_NORM_INPUTS, get_max_reduction, make_layer_args, make_norm_args, set_shapes


@sample_builder
def _make_gate(
    factory: TensorFactory,
    shape: tuple[int, ...],
    layer: dict[str, Any],
    norm: str = "weight bias",
    mean: float = 0.5,
    extra: tuple[int, ...] | None = None,
    padding: float | None = None,
    **options: Any,
) -> Arguments:
    """`shape` is the output's. With `padding`, some tokens are masked and hold that value."""
    *batch_shape, seqlen, num_channels = shape
    arguments = {
        "z": factory.normal(*batch_shape, seqlen, 2 * num_channels, mean=mean),
        **make_layer_args(factory, seqlen, **layer),
        **make_norm_args(factory, num_channels, norm),
        **({} if extra is None else {"extra": factory.normal(*extra)}),
        **options,
    }
    if padding is not None:
        # Every seventh token is masked, as is every token from 70% into the second sequence.
        index = torch.arange(arguments["z"][..., 0].numel(), device=factory.device).view(shape[:-1])
        mask = arguments["token_mask"] = (index % 7 != 3) & (index < 1.7 * seqlen)
        for field in ("z", "extra") if extra == shape else ("z",):
            arguments[field].masked_fill_(~mask[..., None], padding)
    return arguments


_TOEPLITZ, _CAUSAL_TOEPLITZ = {"toeplitz": True}, {"toeplitz": True, "causal": True}
_CAUSAL = _make_gate("causal-toeplitz", F16, (2, 40, 24), _CAUSAL_TOEPLITZ, extra=(2, 40, 24))
_FUSED = _make_gate("fused-backward", F16, (7, 18, 32), {})
_NAN = torch.nan

_SPATIAL_GATE = OpInfo(
    function=ops.spatial_gate,
    autograd_function=ops.SpatialGateFunction,
    reference=reference.spatial_gate,
    basic=_make_gate(
        "basic",
        BF16,
        (2, 24, 32),
        _TOEPLITZ | {"rows": 28},
        extra=(2, 24, 32),
        padding=3.0,
        input_activation="gelu",
    ),
    samples=(
        _make_gate("196-tokens", BF16, (1, 196, 136), {}),
        _make_gate("gelu-49-tokens", F16, (2, 49, 390), {}, input_activation="gelu", eps=1e-6),
        _CAUSAL,
        _make_gate(
            "causal-heads", BF16, (1, 140, 2 * 20), {"causal": True, "heads": 2, "rows": 150}, "weight"
        ),
        _make_gate("float32-odd", F32, (2, 1, 67, 35), _TOEPLITZ, extra=(67, 1), gate_activation="silu"),
        _make_gate("large-mean", F16, (2, 20, 72), {}, mean=100),
        _make_gate("large-mean-float32", F32, (1, 20, 300), {}, mean=100, input_activation="gelu"),
        _make_gate(
            "nan-padding", BF16, (3, 20, 24), {}, extra=(3, 20, 24), padding=_NAN, gate_activation="sigmoid"
        ),
        _make_gate(
            "nan-padding-float32", F32, (3, 70, 10), _CAUSAL_TOEPLITZ, padding=_NAN, input_activation="silu"
        ),
        _make_gate(
            "nan-padding-no-norm",
            F16,
            (3, 9, 8),
            {},
            "",
            extra=(8,),
            padding=_NAN,
            input_activation="sigmoid",
        ),
        _make_gate("no-norm", F16, (33, 17), {"bias": False}, "", gate_activation="gelu_tanh"),
        _make_gate(
            "one-token", BF16, (3, 1, 16), _CAUSAL_TOEPLITZ | {"rows": 16}, "weight", input_activation="relu"
        ),
        _make_gate("three-tiles", BF16, (1, 270, 16), _TOEPLITZ | {"heads": 2}),
        _make_gate("large-tiles", BF16, (1, 1030, 8), _CAUSAL_TOEPLITZ),
        _make_gate(
            "long-toeplitz", F16, (1, 1026, 2 * 4), _TOEPLITZ | {"heads": 2}, extra=(8,), padding=_NAN
        ),
        _make_gate(
            "long-dense", BF16, (2, 1027, 8), {}, slow=True, input_activation="gelu", extra=(2, 1027, 8)
        ),
        _FUSED,
        _make_gate("fused-backward-padded", F16, (3, 37, 40), {}, "weight", extra=(3, 37, 40), padding=_NAN),
        _make_gate("rows-in-chunks", F16, (1, 3, 6200), {}, mean=100),
        _make_gate("no-channels", BF16, (2, 5, 0), {}),
        _make_gate("gmlp-s", BF16, (2, 196, 768), {}, slow=True, input_activation="gelu"),
        _make_gate("toeplitz-512", BF16, (2, 512, 1536), _TOEPLITZ, padding=_NAN, slow=True),
    ),
    reduction=get_max_reduction,
    batched=("z", "token_mask", "extra"),
    bad_inputs=(
        *BAD_NORM_INPUTS,
        set_shapes(
            "odd-z", r"z must have the shape \[..., tokens, 2 \* channels\], got \[2, 24, 63\]", z=(2, 24, 63)
        ),
        set_shapes("even-toeplitz", r"Toeplitz weight must have an odd length, .* got \[56\]", weight=(56,)),
        set_shapes(
            "too-long", r"z must have at most 28 tokens for weight of shape \[55\], got 29", z=(2, 29, 64)
        ),
        set_shapes("cropped-bias", r"bias must have the shape \[Nmax\] = \[28\], got \[24\]", bias=(24,)),
        set_shapes("extra", r"extra must broadcast to .* \[2, 24, 32\], got \[24, 64\]", extra=(24, 64)),
        set_shapes("extra-rank", r"extra must broadcast to .* got \[1, 2, 24, 32\]", extra=(1, 2, 24, 32)),
        BadInput(
            "non-square",
            lambda arguments: {"weight": arguments["z"].new_zeros(28, 24), "toeplitz": False},
            ValueError,
            r"weight must be square for the 24 tokens of z, got \[28, 24\]",
        ),
        map_input(
            "token_mask",
            "integer",
            torch.Tensor.long,
            "be torch.bool, with True meaning keep, got torch.int64",
            TypeError,
        ),
        map_input(
            "token_mask",
            "unbatched",
            lambda mask: mask[0],
            r"have the shape \[..., tokens\] = \[2, 24\], got \[24\]",
        ),
        set_value("gate_activation", None, ValueError, "gate_activation must be .* got None"),
    ),
    mutations=(
        Mutation("token_mix.spatial_gate", "g * gate * dact", "g * gate"),
        Mutation("token_mix.spatial_gate", "mask=gate.mask", "mask=None"),
        Mutation("token_mix.spatial_gate", "tl.sum(dpreact, 0)", "tl.sum(g, 0)"),
        Mutation("token_mix.gate_grad", "batch_idx == batch_start", "batch_idx >= batch_start", _FUSED),
        Mutation("token_mix.gate_grad", "w * gamma_term[:, None]", "w * beta_term[:, None]", _FUSED),
        Mutation("token_mix.gate_grad", "xhat * g_xhat_means[idx]", "xhat * g_means[idx]", _FUSED),
        Mutation("token_mix.weights", "(layer.seqlen_in - 1) * weight", "(layer.seqlen_in - 2) * weight"),
        Mutation("token_mix.weight_grad", "out + plane_stride - BLOCK_M", "out + plane_stride - BLOCK_M + 1"),
    ),
    causality=Causality(_CAUSAL, {"z": 1, "extra": 1}, output_axis=1),
    cuda_mutations=(Mutation("token_mix/gate", "loaded.is_unmasked ?", "true ?"),),
)

OPINFOS = (_SPATIAL_GATE,)
