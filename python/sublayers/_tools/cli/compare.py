"""Measure a step of a transformers or timm model without and with `patch`."""

import argparse
import dataclasses
import math

import torch

from ...adapters._precision import find_exclusions
from ..bench.memory import is_out_of_memory
from ..comparing import compare, timm_workload, transformers_workload
from ..comparing.workloads import Request, apply_liger, get_timm_name, report_first_step_error
from ..options import DTYPES, UsageError, check_minimums
from .info import NO_GPU_NOTICE, get_default_device, get_environment
from .output import Output, redirect_messages

FORMAT_VERSION = 1
_PATCH_OPTIONS = ("recompute", "chunk_tokens", "unpad", "precision", "precision_exclude")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a name or directory of transformers, or a name of timm"
    )
    parser.add_argument("--batch", type=int, help="default: 4 texts or 64 images on a GPU, 1 or 2 on a CPU")
    parser.add_argument("--length", type=int, help="tokens or frames (default: 1024 on a GPU, 128 on a CPU)")
    parser.add_argument(
        "--ragged", action="store_true", help="pad texts of evenly spread lengths to --length"
    )
    parser.add_argument("--dtype", choices=DTYPES, help="default: bfloat16 on a GPU, float32 on a CPU")
    parser.add_argument("--lora", type=int, metavar="RANK", help="put peft's LoRA on every linear layer")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--checkpointing", action="store_true", help="train with gradient checkpointing")
    mode.add_argument("--generate", action="store_true", help="measure generation, and not training")
    parser.add_argument("--new-tokens", type=int, default=32, help="for --generate (default: 32)")
    parser.add_argument("--random-weights", action="store_true", help="fetch only the config")
    parser.add_argument("--recompute", action="store_true", help="patch with recompute=True")
    parser.add_argument("--chunk-tokens", type=int, metavar="N", help="patch with chunk_tokens=N")
    parser.add_argument("--unpad", action="store_true", help="patch with unpad=True")
    parser.add_argument("--precision", choices=["fp8"], help="patch with this precision")
    parser.add_argument(
        "--precision-exclude",
        action="append",
        default=[],
        metavar="NAME",
        help="a module to leave out of --precision; may be repeated",
    )
    parser.add_argument("--runs", type=int, default=10, help="timed steps of each model (default: 10)")
    parser.add_argument("--compile", action="store_true", help="run both models under torch.compile")
    parser.add_argument("--liger", action="store_true", help="apply Liger Kernel to both models")
    parser.add_argument(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="write the result here, or to the standard output",
    )


def run(options: argparse.Namespace) -> int:
    check_minimums(options, batch=1, length=1, lora=1, new_tokens=1, chunk_tokens=1, runs=1)
    output = None if options.json is None else Output("--json", options.json)
    device, environment = get_default_device(), get_environment()
    if options.compile and options.generate:
        raise UsageError("--compile measures training, so it cannot go with --generate")
    if options.liger and device.type != "cuda":
        raise UsageError("--liger needs a GPU, since Liger's kernels do not run on a CPU")
    if options.precision and options.dtype == "float32":
        raise UsageError(f"--precision {options.precision} needs --dtype bfloat16 or float16, got float32")
    dtype = options.dtype or ("bfloat16" if device.type == "cuda" or options.precision else "float32")
    sizes, new_tokens = (options.batch, options.length), options.new_tokens if options.generate else None
    modes = options.lora, options.checkpointing, new_tokens, options.random_weights, options.ragged
    request = Request(options.model, device, DTYPES[dtype], *sizes, *modes)
    torch.manual_seed(0)
    with redirect_messages(output):
        try:
            name = get_timm_name(request.name)
            model, step, shape = (
                timm_workload.load_workload(request, name)
                if name
                else transformers_workload.load_workload(request)
            )
            _check_exclusions(model, options)
            step = report_first_step_error(request, step)
            if options.liger:
                apply_liger(model)
            task = f"generating {new_tokens} tokens from" if options.generate else "forward and backward on"
            print(f"{request.name} in {dtype}: {task} {' x '.join(map(str, shape))}")
            print(environment["gpu"] or NO_GPU_NOTICE, flush=True)
            if options.unpad and not options.ragged:
                print("--unpad has no padding to skip without --ragged.")
            patch_options = {flag: getattr(options, flag) for flag in _PATCH_OPTIONS}
            result = compare(model, step, runs=options.runs, compile=options.compile, **patch_options)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise UsageError(
                f"{request.name!r} is too large: {device} ran out of memory; "
                "try a smaller --batch or --length, --lora or --checkpointing"
            ) from None
        print(f"\n{result}")

    if output:
        setup = {
            flag: getattr(options, flag)
            for flag in ("lora", "checkpointing", "random_weights", "runs", "ragged", *_PATCH_OPTIONS)
        }
        setup |= {"dtype": dtype, "input_shape": shape, "new_tokens": request.new_tokens}
        setup |= {"compile": options.compile, "liger": options.liger}
        metrics = dataclasses.asdict(result)
        for key in ("difference", "grad_difference"):
            if metrics[key] is not None and not math.isfinite(metrics[key]):
                metrics[key] = str(metrics[key])  # JSON has no such numbers
        header = {"format_version": FORMAT_VERSION, "environment": environment, "model": request.name}
        output.write_json(header | {"setup": setup} | metrics)
    return 0


def _check_exclusions(model: torch.nn.Module, options: argparse.Namespace) -> None:
    try:
        find_exclusions(model, options.precision_exclude, options.precision)
    except ValueError as error:
        raise UsageError(f"--precision-exclude: {error}") from None
