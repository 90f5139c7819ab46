"""OpInfos of `token_matmul` and `token_mlp`.

Weights have a std of N^-0.5. With the papers' initialisation, the bias would dominate a wrong matmul.
"""

import math
from typing import Any

from ..._ops.token_mix import api as ops
from ..._ops.token_mix import reference
from ..opinfo import Arguments, BadInput, Causality, Mutation, OpInfo, TensorFactory
from .builders import BF16, F16, F32, sample_builder, set_value


def make_layer_args(
    factory: TensorFactory,
    seqlen: int,
    rows: int | None = None,
    heads: int | None = None,
    bias: bool = True,
    toeplitz: bool = False,
    causal: bool = False,
) -> Arguments:
    """`rows` is M for a dense weight, and Nmax for a Toeplitz or causal one."""
    rows = seqlen if rows is None else rows
    head_shape = () if heads is None else (heads,)
    shape = (2 * rows - 1,) if toeplitz else (rows, rows if causal else seqlen)
    arguments = {"weight": factory.weight(*head_shape, *shape), "toeplitz": toeplitz, "causal": causal}
    return arguments | ({"bias": factory.normal(*head_shape, rows)} if bias else {})


def make_norm_args(factory: TensorFactory, num_channels: int, parameters: str = "weight bias") -> Arguments:
    means = {"weight": 1.0, "bias": 0.0}
    return {
        f"norm_{name}": factory.normal(num_channels, std=0.3, mean=means[name]) for name in parameters.split()
    }


def make_mlp_args(
    factory: TensorFactory,
    seqlen: int,
    hidden: int,
    outputs: int | None = None,
    heads: int | None = None,
    biases: str = "12",
) -> Arguments:
    fc1 = make_layer_args(factory, seqlen, hidden, heads)
    fc2 = make_layer_args(factory, hidden, seqlen if outputs is None else outputs, heads)
    b1, b2 = (layer["bias"] if index in biases else None for index, layer in (("1", fc1), ("2", fc2)))
    return {"w1": fc1["weight"], "w2": fc2["weight"], "b1": b1, "b2": b2}


@sample_builder
def _make_matmul(factory: TensorFactory, shape: tuple[int, ...], **layer: Any) -> Arguments:
    return {"x": factory.normal(*shape), **make_layer_args(factory, shape[-2], **layer)}


@sample_builder
def _make_mlp(
    factory: TensorFactory,
    shape: tuple[int, ...],
    sizes: dict[str, Any],
    norm: str = "weight bias",
    mean: float = 0.5,
    **options: Any,
) -> Arguments:
    return {
        "x": factory.normal(*shape, mean=mean),
        **make_mlp_args(factory, shape[-2], **sizes),
        **make_norm_args(factory, shape[-1], norm),
        **options,
    }


def get_max_reduction(arguments: Arguments) -> int:
    """The longest reduction: over tokens, hidden units, batch and channels, or a Toeplitz diagonal."""
    *batch_shape, seqlen, num_channels = next(iter(arguments.values())).shape
    weight = arguments["weight" if "weight" in arguments else "w2"]
    norm_terms = math.prod(batch_shape) * seqlen
    weight_terms = num_channels * (norm_terms if arguments.get("toeplitz") else math.prod(batch_shape))
    return max(norm_terms, weight_terms, *weight.shape)


def set_shapes(name: str, message: str, **shapes: tuple[int, ...]) -> BadInput:
    """Replace arguments by tensors of `shapes`, with the first argument's dtype and device."""

    def get_changes(arguments: Arguments) -> Arguments:
        return {field: next(iter(arguments.values())).new_zeros(shape) for field, shape in shapes.items()}

    return BadInput(name, get_changes, ValueError, message)


BAD_NORM_INPUTS = (
    set_value("norm_weight", None, ValueError, "norm_bias requires norm_weight"),
    set_value("eps", -1, ValueError, "eps must be finite and not negative, got -1"),
    set_value("eps", math.nan, ValueError, "eps must be finite and not negative, got nan"),
    set_value("eps", "1e-5", TypeError, "eps must be a number, got '1e-5'"),
    set_shapes(
        "norm-over-tokens", r"norm_weight must .* \[channels\] = \[32\], got \[24\]", norm_weight=(24,)
    ),
    set_shapes("short-norm_bias", r"norm_bias must .* \[channels\] = \[32\], got \[31\]", norm_bias=(31,)),
)

_CAUSAL = _make_matmul("causal-cropped", F16, (2, 70, 24), rows=90, causal=True)

_TOKEN_MATMUL = OpInfo(
    function=ops.token_matmul,
    autograd_function=ops.TokenMatmulFunction,
    reference=reference.token_matmul,
    basic=_make_matmul("basic", BF16, (2, 24, 32), rows=40),
    samples=(
        _make_matmul("196-tokens", BF16, (2, 196, 136)),
        _make_matmul("49-to-197-heads", F16, (2, 49, 3 * 22), rows=197, heads=3),
        _make_matmul("float32-odd", F32, (2, 2, 67, 35), rows=33, bias=False),
        _make_matmul("all-sizes-one", BF16, (1, 1)),
        _make_matmul("unfused-bias-gradient", BF16, (1, 520, 8), rows=70),
        _make_matmul("17-row-tiles", F32, (2, 8, 8), rows=1030),
        _CAUSAL,
        _make_matmul("causal-three-tiles", BF16, (1, 260, 2 * 8), heads=2, causal=True),
        _make_matmul("toeplitz-heads", F32, (3, 131, 2 * 36), heads=2, toeplitz=True),
        _make_matmul("toeplitz-cropped", F16, (2, 8, 16), rows=16, toeplitz=True, bias=False),
        _make_matmul("toeplitz-one-token", BF16, (2, 1, 16), rows=16, toeplitz=True, causal=True),
        _make_matmul("toeplitz-causal", BF16, (2, 290, 24), rows=300, toeplitz=True, causal=True),
        _make_matmul("toeplitz-large-tiles", BF16, (1, 1030, 8), toeplitz=True, causal=True),
        _make_matmul("toeplitz-by-fft", F32, (2, 600, 2 * 3), slow=True, rows=610, heads=2, toeplitz=True),
        _make_matmul("no-tokens", BF16, (2, 0, 8), rows=4, toeplitz=True),
        _make_matmul("no-channels", BF16, (2, 5, 0), rows=4),
        _make_matmul("toeplitz-2100", BF16, (1, 2100, 8), slow=True, toeplitz=True, causal=True),
        _make_matmul("dense-1100", BF16, (2, 1100, 136), slow=True),
    ),
    reduction=get_max_reduction,
    batched=("x",),
    bad_inputs=(
        set_shapes("tokens", r"x must have 24 tokens for weight of shape \[40, 24\], got 23", x=(2, 23, 32)),
        set_shapes("vector", r"x must have the shape \[..., tokens, channels\], got \[24\]", x=(24,)),
        set_shapes("weight-rank", r"weight must .* \[M, N\] or \[heads, M, N\], got \[47\]", weight=(47,)),
        set_shapes("bias", r"bias must have the shape \[M\] = \[40\], got \[24\]", bias=(24,)),
        set_shapes(
            "heads", r"heads of weight must divide 32 channels, got \[3, 40, 24\]", weight=(3, 40, 24)
        ),
        set_shapes(
            "no-heads", r"heads of weight must divide 32 channels, got \[0, 40, 24\]", weight=(0, 40, 24)
        ),
        set_shapes("bias-heads", r"bias must .* \[heads, M\] = \[2, 40\], got \[40\]", weight=(2, 40, 24)),
        set_value("causal", True, ValueError, r"causal weight must be square.* \[40, 24\]"),
        set_value("causal", 1, TypeError, "causal must be True or False, got 1"),
    ),
    mutations=(
        Mutation("token_mix.matmul", "bias, block, offs_m, seqlen_out)", "bias, block, offs_m, seqlen_in)"),
        Mutation("token_mix.matmul", "offs_m < seqlen_out, tile)", "offs_m <= seqlen_out, tile)"),
        Mutation("token_mix.weights", "int64) * column_stride", "int64) * (column_stride - 1)"),
        Mutation("token_mix.weight_grad", "= start // num_n_tiles", "= start * 0"),
    ),
    causality=Causality(_CAUSAL, {"x": 1}, output_axis=1),
    cuda_mutations=(
        Mutation("token_mix/weight_grad", "split / p.num_splits;", "split / (p.num_splits + 1);"),
    ),
)

_TOKEN_MLP = OpInfo(
    function=ops.token_mlp,
    autograd_function=ops.TokenMLPFunction,
    reference=reference.token_mlp,
    basic=_make_mlp("basic", BF16, (2, 24, 32), {"hidden": 40}),
    samples=(
        _make_mlp("196-tokens", BF16, (1, 196, 136), {"hidden": 136}, residual=True, eps=1e-6),
        _make_mlp("49-tokens-dropout", F16, (2, 49, 70), {"hidden": 98}, residual=True, dropout_p=0.25),
        _make_mlp("256-tokens", F16, (1, 256, 16), {"hidden": 40, "biases": ""}, "weight", activation="silu"),
        _make_mlp(
            "float32-heads", F32, (2, 35, 2 * 19), {"hidden": 21, "outputs": 50, "heads": 2}, dropout_p=0.1
        ),
        _make_mlp("large-mean", F16, (2, 20, 72), {"hidden": 24}, mean=100, activation="gelu_tanh"),
        _make_mlp("large-mean-float32", F32, (1, 20, 300), {"hidden": 24}, mean=100, residual=True),
        _make_mlp("no-norm", BF16, (2, 2, 17, 9), {"hidden": 70, "biases": "1"}, "", activation="sigmoid"),
        _make_mlp(
            "residual-without-norm", F16, (17, 16), {"hidden": 1}, "", activation="identity", residual=True
        ),
        _make_mlp(
            "off-chip", BF16, (1, 260, 24), {"hidden": 70}, residual=True, dropout_p=0.5, activation="relu"
        ),
        _make_mlp("several-channel-tiles", F16, (3, 20, 72), {"hidden": 70, "outputs": 37}, dropout_p=0.25),
        _make_mlp("dropout-one", BF16, (2, 8, 8), {"hidden": 8}, dropout_p=1.0),
        _make_mlp("no-hidden-units", BF16, (2, 8, 8), {"hidden": 0}, residual=True),
        _make_mlp("mixer-b16", BF16, (2, 196, 768), {"hidden": 384}, slow=True, residual=True),
        _make_mlp("large-tiles", BF16, (1, 1030, 8), {"hidden": 1030}, slow=True),
    ),
    reduction=get_max_reduction,
    batched=("x",),
    bad_inputs=(
        *BAD_NORM_INPUTS,
        set_shapes("tokens", r"x must have 24 tokens for w1 of shape \[40, 24\], got 25", x=(2, 25, 32)),
        set_shapes("b1", r"b1 must have the shape \[M\] = \[40\], got \[24\]", b1=(24,)),
        set_shapes("w2", r"w2 must have the shape \[M, hidden\] = \[40, 40\], got \[40, 24\]", w2=(40, 24)),
        set_shapes("w2-heads", r"w2 must have the shape \[M, hidden\], got \[2, 24, 40\]", w2=(2, 24, 40)),
        set_shapes("b2", r"b2 must have the shape \[M\] = \[24\], got \[40\]", b2=(40,)),
        BadInput(
            "residual-of-other-length",
            lambda arguments: {"w2": arguments["w2"][1:], "b2": None, "residual": True, "dropout_p": 0.5},
            ValueError,
            r"with residual=True, w2 must have 24 rows to match x, got \[23, 40\]",
        ),
        set_value("activation", "tanh", ValueError, "activation must be one of .* got 'tanh'"),
        set_value("dropout_p", -0.1, ValueError, "dropout_p must be from 0 to 1, got -0.1"),
    ),
    mutations=(
        Mutation("token_mix.mlp", "add_bias(preact, b1,", "add_bias(preact, None,"),
        Mutation("token_mix.mlp", "grads[idx] * dact", "grads[idx] * dact * 1.05"),
        Mutation("token_mix.mlp_grad", "dpreact *= dact", "dpreact *= dact * 1.05"),
        Mutation("token_mix.partials", "(offs_k < num_partials)", "(offs_k < num_partials - 1)"),
        Mutation("token_mix.norm", "g - (g_sum / N)[:, None] -", "g -"),
    ),
    cuda_mutations=(
        Mutation("token_mix/matmul", "grad[i] * dact[i]", "grad[i] * postact[i]"),
        Mutation("token_mix/mlp", "biases[i / 4].y : biases[i / 4].x", "biases[i / 4].x : biases[i / 4].y"),
        Mutation("token_mix/reduce_partials", "i < item.num_partials;", "i < item.num_partials - 1;"),
        Mutation("token_mix/norm", "g[row][i] - row_means[row] -", "g[row][i] -"),
    ),
)

OPINFOS = (_TOKEN_MATMUL, _TOKEN_MLP)
