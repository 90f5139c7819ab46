"""Relative attention's SASS for any head size, as JSON, beside that of standard attention.

The row "yardstick" is the default forward kernel of the same call without its tables.
"""

import argparse
import json
from collections.abc import Iterator

# First, because it turns the interpreter off.
from machine_code import DTYPES, Row, compile_launches, get_triton_candidates

# isort: split
import torch

from sublayers._runtime.hardware import KNOWN_GPUS
from sublayers._testing.opinfo import Arguments, TensorFactory, get_float_tensors
from sublayers._testing.opinfos.rel_attention import DENSE, PACKED, make_tensors

FAMILIES = {  # the terms of each, and whether its tables are clamped
    "transformer-xl": (("r", "content_bias", "position_bias"), False),
    "deberta": (("r", "r_key"), True),
    "t5": (("distance_bias",), True),
    "wavlm": (("distance_bias", "bias_gate"), True),
    "shaw": (("r",), True),
    "every-term": (("r", "r_key", "content_bias", "position_bias", "distance_bias", "bias_gate"), True),
}


def make_arguments(options: argparse.Namespace) -> Arguments:
    factory, (terms, clamp) = TensorFactory(DTYPES[options.dtype], "meta"), FAMILIES[options.family]
    tensor_args = make_tensors(factory, (4, 8, 2048, 2048, options.head))
    tensor_args |= {
        "r_key": tensor_args["r"],
        "distance_bias": factory.normal(8, 4095),
        "bias_gate": factory.normal(4, 8, 2048),
    }
    arguments: Arguments = {"r": None} | {name: tensor_args[name] for name in ("q", "k", "v", *terms)}
    arguments |= {"clamp": clamp, "zero_index": 2047}
    if options.masks or options.dropout:
        arguments["dropout_p"] = 0.1
    if options.masks:
        arguments["chunk"] = 16, 3
    if options.packed:
        for name in arguments.keys() & {"q", "k", "v", "bias_gate"}:
            arguments[name] = arguments[name].transpose(1, 2).flatten(0, 1)
        arguments |= {"cu_seqlens": torch.empty(9, dtype=torch.int32, device="meta"), "max_seqlen": 2048}
    elif options.masks or options.padded:
        mask = torch.empty(2048, 2048, dtype=torch.bool, device="meta")
        arguments |= {
            "attn_mask": mask if options.masks else None,
            "key_mask": mask[:4],
            "query_mask": mask[:4],
        }
    return arguments


def make_rows(options: argparse.Namespace) -> Iterator[Row]:
    gpu, opinfo = KNOWN_GPUS[options.arch], PACKED if options.packed else DENSE
    args = opinfo.make_args(make_arguments(options))
    forwards, backwards = (
        get_triton_candidates(op_pass, args, gpu)[: None if options.all else 1]
        for op_pass in opinfo.op.passes
    )
    for candidate in forwards:
        yield from compile_launches(gpu, candidate, args, True)
    results, needs = args.make_empty_results(True), tuple(options.needs or get_float_tensors(args._asdict()))
    for deterministic in (False, True) if options.all else (options.deterministic,):
        torch.use_deterministic_algorithms(deterministic)
        for candidate in backwards:
            yield from compile_launches(gpu, candidate, args, results, results[0], needs)

    if options.family == "transformer-xl" and not options.masks:
        standard = args._replace(r=None, position_bias=None)
        yield from (
            row | {"kernel": "yardstick"} for row in compile_launches(gpu, forwards[0], standard, True)
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", type=int, choices=KNOWN_GPUS, required=True)
    parser.add_argument("--head", type=int, default=64, help="the head size")
    parser.add_argument("--family", choices=FAMILIES, default="transformer-xl", help="whose position terms")
    parser.add_argument("--packed", action="store_true", help="of rel_attention_varlen")
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16")
    parser.add_argument("--tf32", action="store_true", help="let float32 matmuls use TF32")
    parser.add_argument("--dropout", action="store_true")
    parser.add_argument("--padded", action="store_true", help="with masks of keys and of queries")
    parser.add_argument("--masks", action="store_true", help="with every kind of mask, and dropout")
    parser.add_argument("--needs", action="append", help="only this input's gradient; may be repeated")
    parser.add_argument("--deterministic", action="store_true", help="the deterministic kernels")
    parser.add_argument("--all", action="store_true", help="every candidate, and the deterministic kernels")
    options = parser.parse_args()
    torch.backends.cuda.matmul.fp32_precision = "tf32" if options.tf32 else "ieee"
    print(json.dumps(list(make_rows(options)), indent=1))


if __name__ == "__main__":
    main()
