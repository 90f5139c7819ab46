"""OpInfos of the gate and of the gated feed-forward."""

import math
from typing import Any

from ..._ops.fp8.precision import get_device_unsupported_reason
from ..._ops.glu import api as ops
from ..._ops.glu import reference
from ..opinfo import Arguments, BadInput, Causality, Mutation, OpInfo, Sample, TensorFactory
from .builders import BF16, F16, F32, map_input, sample_builder, set_value, shorten_axis

_ALL = "gate up in down"  # biases


def get_fp8_option(factory: TensorFactory) -> Arguments:
    """Empty where FP8 cannot run: on an older GPU, and in the float32 of an exhaustive run."""
    return (
        {} if get_device_unsupported_reason(factory.device, factory.dtype, "triton") else {"precision": "fp8"}
    )


def _make_gate_samples(is_packed: bool) -> list[Sample]:
    @sample_builder
    def make_sample(
        factory: TensorFactory, shape: tuple[int, ...], std: float = 2, **options: Any
    ) -> Arguments:
        if is_packed:
            z = factory.normal(*shape[:-1], 2 * shape[-1], std=std)
            return {"z": z, "gate_first": len(shape) != 2, **options}
        return {"gate": factory.normal(*shape, std=std), "up": factory.normal(*shape, std=std), **options}

    return [
        make_sample("basic", BF16, (3, 7, 136)),
        make_sample("silu-3420", BF16, (3, 3420)),
        make_sample("silu-float32", F32, (19, 132)),
        make_sample("gelu-431", F32, (17, 431), activation="gelu"),
        make_sample("gelu-2730", F16, (2, 1, 2730), activation="gelu"),
        make_sample("gelu_tanh", F32, (2, 3, 4, 130), activation="gelu_tanh"),
        make_sample("relu-one-row", F16, (2100,), activation="relu"),
        make_sample("sigmoid", F32, (33, 64), activation="sigmoid"),
        make_sample("identity-one-column", BF16, (5, 1), activation="identity"),
        make_sample("saturated", F16, (9, 72), std=40, activation="gelu_tanh"),
        # In bfloat16 many values equal the limit, which is rounded up in the second sample.
        make_sample("limit", BF16, (40, 136), limit=2.0),
        make_sample("limit-rounded", BF16, (40, 136), activation="quick_gelu", limit=1.7, up_offset=1.0),
        make_sample("quick_gelu-scaled", F32, (9, 70), activation="quick_gelu", limit=1, gate_scale=0.6),
        make_sample("relu2", F16, (9, 72), activation="relu2", up_offset=-0.5, gate_scale=-1.5),
        make_sample("no-columns", BF16, (4, 0)),
    ]


def _make_ffn_samples(is_packed: bool) -> list[Sample]:
    @sample_builder
    def make_sample(
        factory: TensorFactory,
        shape: tuple[int, ...],
        hidden: int,
        out: int | None = None,
        biases: str = "",
        fp8: bool = False,
        **options: Any,
    ) -> Arguments:
        width = shape[-1]
        out_features = {"in": 2 * hidden} if is_packed else {"gate": hidden, "up": hidden}
        shapes = {name: (size, width) for name, size in out_features.items()}
        shapes["down"] = (width if out is None else out, hidden)
        return {
            "x": factory.normal(*shape, std=1.5),
            **{f"w_{name}": factory.weight(*size) for name, size in shapes.items()},
            **{f"b_{name}": factory.normal(shapes[name][0]) for name in shapes if name in biases.split()},
            **({"gate_first": len(shape) != 2} if is_packed else {}),
            **(get_fp8_option(factory) if fp8 else {}),
            **options,
        }

    return [
        make_sample("basic", BF16, (3, 7, 40), 48, out=24, biases=_ALL),
        # More tiles than CTAs, so that a persistent CTA computes a second tile.
        make_sample("silu-tiles", BF16, (2, 130, 72), 264, biases=_ALL, dropout_p=0.25),
        make_sample("gelu-float32", F32, (70, 36), 132, biases=_ALL, activation="gelu"),
        make_sample("gelu-recompute", F16, (130, 136), 136, out=72, activation="gelu", recompute=True),
        make_sample("gelu_tanh-dropout", F16, (2, 3, 23, 64), 136, activation="gelu_tanh", dropout_p=0.1),
        make_sample("relu-431", BF16, (33, 70), 431, biases="up in", activation="relu"),
        make_sample("sigmoid-odd", F32, (131, 33), 67, out=35, biases="gate down", activation="sigmoid"),
        make_sample("identity-one-token", F16, (72,), 80, biases=_ALL, activation="identity"),
        make_sample("dropout-recompute", BF16, (9, 24), 70, biases=_ALL, dropout_p=0.5, recompute=True),
        make_sample("decode", BF16, (13, 808), 40, out=8, biases=_ALL, dropout_p=0.25),
        make_sample("decode-16", F16, (2, 8, 264), 24, out=8, activation="gelu", recompute=True),
        make_sample(
            "limit", F16, (33, 24), 72, activation="quick_gelu", limit=2.0, up_offset=1.0, dropout_p=0.1
        ),
        make_sample("decode-relu2", BF16, (7, 72), 24, activation="relu2", limit=1.5, gate_scale=0.5),
        make_sample("chunks", F16, (3, 15, 24), 40, out=8, biases=_ALL, dropout_p=0.25, chunk_tokens=20),
        make_sample("padded", F16, (2, 257, 8), 21, biases=_ALL, dropout_p=0.1, up_offset=1.0),
        make_sample("padded-chunks", BF16, (520, 8), 12, biases="gate in", chunk_tokens=384),
        make_sample("drop-everything", F16, (5, 16), 24, biases=_ALL, dropout_p=1.0),
        make_sample("nine-tile-rows", BF16, (1100, 16), 136),
        make_sample("no-hidden-units", BF16, (4, 16), 0, biases=_ALL),
        make_sample("no-width", BF16, (4, 0), 16, out=8, biases=_ALL),
        make_sample("fp8", BF16, (3, 4, 48), 80, out=32, biases=_ALL, fp8=True),
        # Rows of several blocks, and transposed weights of several tiles.
        make_sample("fp8-long-rows", F16, (3, 144), 1040, out=16, activation="sigmoid", fp8=True),
        make_sample("fp8-chunks", F16, (9, 32), 48, biases="up in", dropout_p=0.25, chunk_tokens=5, fp8=True),
        make_sample("width-3420", BF16, (3, 20), 3420, dropout_p=0.1, slow=True),
        make_sample("large-k", BF16, (300, 1088), 520, biases=_ALL, slow=True),
    ]


def _get_ffn_reduction_size(arguments: Arguments) -> int:
    *leading, width = arguments["x"].shape
    return max(math.prod(leading), width, 2 * max(arguments["w_down"].shape))


_BAD_GATING = (
    set_value("activation", "swish", ValueError, "activation must be one of 'silu', .* got 'swish'"),
    set_value("limit", -7, ValueError, "limit must be above 0, or None, got -7"),
    set_value("limit", "7", TypeError, "limit must be a number, got '7'"),
    set_value("up_offset", None, TypeError, "up_offset must be a number, got None"),
    set_value("gate_scale", math.nan, ValueError, "gate_scale must be finite, got nan"),
)
_BAD_FFN_INPUTS = (
    *_BAD_GATING,
    set_value("dropout_p", 1.5, ValueError, "dropout_p must be from 0 to 1, got 1.5"),
    set_value("dropout_p", math.nan, ValueError, "dropout_p must be from 0 to 1, got nan"),
    set_value("dropout_p", "0.1", TypeError, "dropout_p must be a number from 0 to 1, got '0.1'"),
    set_value("recompute", "no", TypeError, "recompute must be True or False, got 'no'"),
    set_value("chunk_tokens", 0, ValueError, "chunk_tokens must be at least 1, got 0"),
    set_value("chunk_tokens", 1e3, TypeError, "chunk_tokens must be an integer or None, got 1000.0"),
    set_value("precision", "fp4", ValueError, "precision must be None or 'fp8', got 'fp4'"),
    set_value("precision", 8, TypeError, "precision must be None or 'fp8', got 8"),
    shorten_axis("w_down", 1, r"\[out, hidden\] = \[24, 48\], got \[24, 47\]"),
    shorten_axis("b_down", 0, r"\[out\] = \[24\], got \[23\]"),
    map_input("x", "scalar", lambda x: x[0, 0, 0], r".* got \[\]"),
)
_GATE_MUTATIONS = (
    Mutation("glu.gate", "grad_tile * dout_dgate", "grad_tile * dout_dup"),
    Mutation("glu.gate", "(M, N)\n    gate_tile", "(M + 1, N)\n    gate_tile"),
    Mutation("glu.gate", "(M, N)\n    gate_tile", "(M - 1, N)\n    gate_tile"),
)
_FFN_MUTATIONS = (
    Mutation("glu.ffn", "_add_bias(acc_up, b_up,", "_add_bias(acc_up, b_gate,"),
    Mutation("glu.ffn", "grad_postact * dout_dup", "grad_postact * dout_dup * 1.05"),
    Mutation("glu.ffn", "acc_gate, acc_up = split_columns", "acc_up, acc_gate = split_columns"),
)


def _make_opinfo(function: Any, autograd_function: Any, samples: list[Sample], **rest: Any) -> OpInfo:
    first = next(iter(samples[0].make_arguments("meta")))
    batched = ("gate", "up") if first == "gate" else (first,)
    return OpInfo(
        function=function,
        autograd_function=autograd_function,
        reference=getattr(reference, function.__name__),
        basic=samples[0],
        samples=tuple(samples[1:]),
        batched=batched,
        causality=Causality(samples[0], dict.fromkeys(batched, 1), output_axis=1),
        **rest,
    )


OPINFOS = (
    _make_opinfo(
        ops.glu,
        ops.GLUFunction,
        _make_gate_samples(is_packed=False),
        reduction=lambda arguments: 1,
        bad_inputs=(
            *_BAD_GATING,
            shorten_axis("up", 1, r"gate.shape = \[3, 7, 136\], got \[3, 6, 136\]"),
        ),
        mutations=_GATE_MUTATIONS,
        cuda_mutations=(Mutation("glu/gate", "* results[j].dout_dgate; }", "* results[j].dout_dup; }"),),
    ),
    _make_opinfo(
        ops.glu_packed,
        ops.GLUPackedFunction,
        _make_gate_samples(is_packed=True),
        reduction=lambda arguments: 1,
        bad_inputs=(
            shorten_axis("z", 2, r"\[..., 2 \* hidden\], got \[3, 7, 271\]"),
            set_value("gate_first", None, TypeError, "gate_first must be True or False, got None"),
        ),
        mutations=_GATE_MUTATIONS[:1],
    ),
    _make_opinfo(
        ops.glu_ffn,
        ops.GLUFFNFunction,
        _make_ffn_samples(is_packed=False),
        reduction=_get_ffn_reduction_size,
        bad_inputs=(
            *_BAD_FFN_INPUTS,
            BadInput(
                "x-axis2",
                lambda arguments: {"x": arguments["x"][..., 1:]},
                ValueError,
                r"w_gate must have the shape \[hidden, width\] = \[48, 39\], got \[48, 40\]",
            ),
            shorten_axis("w_up", 0, r"\[hidden, width\] = \[48, 40\], got \[47, 40\]"),
            shorten_axis("b_up", 0, r"\[hidden\] = \[48\], got \[47\]"),
        ),
        mutations=_FFN_MUTATIONS,
        cuda_mutations=(Mutation("glu/decode", "split < kWarps", "split < kWarps - 1"),),
    ),
    _make_opinfo(
        ops.glu_ffn_packed,
        ops.GLUFFNPackedFunction,
        _make_ffn_samples(is_packed=True),
        reduction=_get_ffn_reduction_size,
        bad_inputs=(
            *_BAD_FFN_INPUTS,
            shorten_axis("b_in", 0, r"\[2 \* hidden\] = \[96\], got \[95\]"),
            BadInput(
                "odd-w_in",
                lambda arguments: {"w_in": arguments["w_in"][1:], "b_in": None},
                ValueError,
                r"w_in must have the shape \[2 \* hidden, width\], got \[95, 40\]",
            ),
        ),
        mutations=_FFN_MUTATIONS[:1],
    ),
)
